"""Records calls of modules as CUDA graphs, and replays them. Begin with `region.py`."""

"""transformers' `generate`, with each decoding step replayed. Begin with `entry.py`."""

import gc
import math

import pytest
from simulated_gpu import SimulatedGpu

from fusewise._graphs import gpu, policy


@pytest.fixture
def device(device, monkeypatch):
    """With graphs that are recorded and kept however long they take. The CPU simulates them."""
    monkeypatch.setattr(policy, "HOST_SHARE", 0)
    monkeypatch.setattr(policy, "REPLAY_SHARE", math.inf)
    if device == "cpu":
        monkeypatch.setattr(gpu, "Gpu", SimulatedGpu)
        monkeypatch.setattr(gpu, "gpu_of", SimulatedGpu)
    gc.disable()  # What only the collector frees would keep a pool busy.
    yield device
    gc.enable()

"""The devices and CPU instruction sets that this machine and this build can run."""

import contextlib

import torch

import fusewise
from fusewise import _C

HAS_CUDA = torch.cuda.is_available() and fusewise.build_info()["cuda"] is not None
DEVICES = ["cpu", "cuda"] if HAS_CUDA else ["cpu"]
BACKENDS = [*fusewise.build_info()["cpu_isas"], *DEVICES[1:]]


@contextlib.contextmanager
def using(backend):
    """Selects one of BACKENDS, and gives its device."""
    if backend == "cuda":
        yield "cuda"
        return
    before = fusewise.build_info()["cpu_isa"]
    _C.use_cpu_isa(backend)
    try:
        yield "cpu"
    finally:
        _C.use_cpu_isa(before)

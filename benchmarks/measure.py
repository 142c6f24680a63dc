"""Measures rows. This runs in worker processes, which the runner replaces if they crash."""

import ctypes
import functools
import platform
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fusewise

from . import liger, timing
from .case import Case, as_tuple
from .inputs import size_in_bytes
from .suites import LARGE_SUITES, LAYOUT_SUITES, Row
from .workloads import HEADLINE

# Far above any rounding, FP8's included: this catches a kernel that is fast because it is wrong.
LARGEST_DIFFERENCE = 0.1


@dataclass(frozen=True)
class Settings:
    device: str
    peers: tuple[str, ...]
    rounds: int
    threads: int
    tiny: bool


def start_worker(settings: Settings) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(settings.threads)
    if "compile" in settings.peers:
        # Otherwise a launch configuration chosen while the GPU was shared would be kept.
        from torch._inductor import config

        config.autotune_local_cache = False
    if settings.device == "cuda":
        timing.use_capture_stream()
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed pages, or page faults would be most of what is timed.
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def peers_of(row: Row, settings: Settings) -> list[str]:
    peers = list(settings.peers)
    if row.suite == "scaling":
        return []
    if row.suite in LAYOUT_SUITES:
        return [peer for peer in peers if peer == "eager"]
    # A compiled call costs much the same for any formula.
    if row.suite == "avx2" or (row.suite == "call" and row.name not in HEADLINE):
        peers = [peer for peer in peers if peer != "compile"]
    if settings.device == "cpu" or not liger.version():
        peers = [peer for peer in peers if peer != "liger"]
    return peers


def warm(row: Row, settings: Settings) -> None:
    """Fill Inductor's and Triton's caches on disk with this row's kernels."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    # Timing launch configurations is wasted here, where all workers share the GPU.
    CachingAutotuner.bench = lambda *args, **kwargs: 1.0  # type: ignore[method-assign]
    try:
        case = Case(row, settings.device)
        for peer in peers_of(row, settings):
            if peer != "eager" and (step := case.step(peer)):
                step()
    finally:
        case = step = None  # type: ignore[assignment]
        torch.cuda.empty_cache()


@functools.cache
def _bandwidth(settings: Settings) -> float:
    return timing.copy_bandwidth(settings.device, 2**20 if settings.tiny else 2**30)


def describe_machine(settings: Settings) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    machine = {
        "cpu": named[1] if named else platform.machine(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    if settings.device == "cuda":
        return machine | {
            "gpu": torch.cuda.get_device_name(),
            "copy_tb_per_s": round(_bandwidth(settings) / 1e6, 3),
            "liger": liger.version(),
        }
    return machine | {
        "threads": torch.get_num_threads(),
        "fusewise_isa": fusewise.build_info()["cpu_isa"],
        "eager_isa": torch.backends.cpu.get_cpu_capability(),
    }


def summary_of(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:200]


def _samples(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    # Expert indices are left out: they may differ at ties, and their weights are compared.
    values = [y.reshape(-1) for y in as_tuple(result) if y.dtype != torch.int64]
    return [y[:: 1009 if y.numel() > 2**20 else 1].to(torch.float32, copy=True) for y in values]


def _difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return float(torch.stack([(a - b).norm() / (b.norm() + 1e-30) for a, b in pairs]).max())


def _check_inductor_vectorises() -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if not pick_vec_isa():
        raise RuntimeError("Inductor found no vector instructions here, so it is no fair peer")


def _times(case: Case, steps: dict[str, timing.Step], settings: Settings) -> dict[str, float]:
    if settings.device == "cpu" or case.row.suite in ("call", "products"):
        return timing.wall_times(steps, settings.device, 2 * settings.rounds)
    # Enough calls to hide the graph's own launch.
    calls = min(100, max(4, round(600 * _bandwidth(settings) / case.least_bytes)))
    return timing.graph_times(steps, calls, settings.rounds)


def _peak_gib(step: timing.Step) -> float:
    """Above the inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return round((torch.cuda.max_memory_allocated() - before) / 2**30, 4)


def _compare(row: Row, settings: Settings) -> dict[str, Any]:
    case = Case(row, settings.device)
    contenders = ["fusewise", *(["torch.ops", "one op"] if row.suite == "call" else [])]
    steps, samples, errors = {}, {}, {}
    for name in [*contenders, *peers_of(row, settings)]:
        try:
            if name == "compile" and settings.device == "cpu":
                _check_inductor_vectorises()
            if step := case.step(name):
                samples[name] = _samples(step())[: 1 if row.workload.ties else None]
                if settings.device == "cuda" and row.suite != "products":
                    timing.check_capturable(step)
                steps[name] = step
        except Exception as error:
            errors[name] = summary_of(error)

    result: dict[str, Any] = {"us": _times(case, steps, settings), "errors": errors}
    if row.suite == "products" and settings.device == "cuda":
        result["gib"] = {name: _peak_gib(step) for name, step in steps.items()}
    if row.suite in (*LARGE_SUITES, "awkward"):
        result["us"]["floor"] = case.least_bytes / _bandwidth(settings)
    if "fusewise" in samples and "eager" in samples:
        difference = _difference(samples["fusewise"], samples["eager"])
        if not difference <= LARGEST_DIFFERENCE:
            errors["fusewise"] = f"the result differs from eager's by {difference:.2g} of its norm"
    return result


def _scratch_percent(case: Case, step: timing.Step) -> float:
    """GPU memory that a call takes beyond its results, as a share of its inputs."""
    torch.cuda.reset_peak_memory_stats()
    results = step()
    stats = torch.cuda.memory_stats()
    scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    del results
    return 100 * scratch / size_in_bytes(case.inputs)


def _scale(row: Row, settings: Settings) -> dict[str, Any]:
    rows, width = row.size
    result: dict[str, Any] = {"us": {}, "errors": {}}
    for name, size in (("fusewise", row.size), ("10x rows", (10 * rows, width))):
        case = Case(replace(row, size=size), settings.device)
        step = case.step("fusewise")
        assert step is not None
        step()
        if settings.device == "cuda":
            result["scratch_percent"] = _scratch_percent(case, step)
        result["us"] |= _times(case, {name: step}, settings)
    return result


def measure(row: Row, settings: Settings) -> dict[str, Any]:
    """The µs of each contender under "us", and what went wrong for each under "errors"."""
    return (_scale if row.suite == "scaling" else _compare)(row, settings)

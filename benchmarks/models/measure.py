"""Takes the measurements. This runs in worker processes."""

import copy
import functools
import gc
import importlib
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

import fusewise

from ..timing import wall_times
from . import kernels
from .contenders import CONTENDERS, apply_compile, apply_liger
from .workloads import WORKLOADS, Built, Scale

Measurement = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    device: str
    rounds: int
    threads: int
    tiny: bool


def import_libraries(names: Iterable[str]) -> None:
    for name in names:
        importlib.import_module(WORKLOADS[name].library)


def _seconds(action: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - start


def _build(name: str, scale: Scale, device: str, threads: int) -> Built:
    # The last workload must not count towards this one's memory, nor make its shapes dynamic.
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    with torch.device(device):
        return WORKLOADS[name].build(scale)


def _start(name: str, contender: str, built: Built, device: str) -> Measurement:
    """Switches the contender on and takes the first step."""
    chosen, measured = CONTENDERS[contender], {}
    if chosen.patch is not None:
        patch = functools.partial(fusewise.patch, built.model, **chosen.patch)
        measured["patch_s"] = _seconds(patch, device)
    if chosen.liger is not None:
        apply_liger(built, chosen.liger)
    if chosen.compiles:
        apply_compile(built, WORKLOADS[name], device)
    # For dropout: `patch` may have drawn random numbers.
    torch.manual_seed(0)
    measured["first_step_s"] = _seconds(
        lambda: measured.update(result=built.step(built.model).item()), device
    )
    return measured


def one_layer_step(name: str, contender: str, settings: Settings) -> float:
    """Fills the compile cache, and returns the seconds that the step took."""
    built = _build(name, Scale(settings.tiny, one_layer=True), settings.device, settings.threads)
    return _start(name, contender, built, settings.device)["first_step_s"]


def alone(name: str, contender: str, settings: Settings) -> Measurement:
    device = settings.device
    built = _build(name, Scale(settings.tiny), device, settings.threads)
    measured = _start(name, contender, built, device)
    step = functools.partial(built.step, built.model)
    # Compiling leaves cycles that hold tensors.
    gc.collect()
    step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    measured["ms"] = 1e3 * statistics.median(_seconds(step, device) for _ in range(settings.rounds))
    if device == "cuda":
        measured["gib"] = torch.cuda.max_memory_allocated() / 2**30
        measured |= kernels.profile(step)
    return measured


def in_turns(name: str, contenders: list[str], settings: Settings) -> dict[str, Measurement]:
    """The contenders share their weights."""
    device = "cpu" if WORKLOADS[name].kind == "cpu" else settings.device
    built = _build(name, Scale(settings.tiny), device, settings.threads)
    measured, steps = {}, {}
    for contender in contenders:
        twin = copy.deepcopy(built.model, {id(p): p for p in built.model.parameters()})
        measured[contender] = _start(name, contender, Built(twin, built.step), device)
        steps[contender] = functools.partial(built.step, twin)
    times = wall_times(steps, device, settings.rounds)
    return {contender: measured[contender] | {"ms": us / 1e3} for contender, us in times.items()}

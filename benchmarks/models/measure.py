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
from torch._inductor import config as inductor_config

import fusewise
from fusewise._compare.trial import STEPS_TO_REPLAY

from ..timing import wall_times
from . import kernels
from .contenders import CONTENDERS, apply_compile, apply_liger, apply_torchao
from .workloads import WORKLOADS, Built, Scale

Measurement = dict[str, Any]
_INDUCTOR_DEFAULTS = inductor_config.get_config_copy()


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
    # The last workload must not count towards this one's memory, nor make its shapes dynamic. Nor
    # may it leave the settings of torchao's inference, with which compiling takes minutes.
    torch.compiler.reset()
    inductor_config.load_config(_INDUCTOR_DEFAULTS)
    gc.collect()
    torch.cuda.empty_cache()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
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
    if chosen.torchao is not None:
        apply_torchao(built, chosen.torchao)
    if chosen.compiles:
        apply_compile(built, WORKLOADS[name], device, whole=chosen.replays)
    # For dropout: `patch` may have drawn random numbers.
    torch.manual_seed(0)
    measured["first_step_s"] = _seconds(
        lambda: measured.update(result=built.step(built.model).item()), device
    )
    if chosen.replays and WORKLOADS[name].kind != "run":
        step = functools.partial(built.step, built.model)
        measured["recording_s"] = max(_seconds(step, device) for _ in range(STEPS_TO_REPLAY))
    return measured


def one_layer_step(name: str, contender: str, settings: Settings) -> float:
    """Fills the compile cache, and returns the seconds that the step took."""
    built = _build(name, Scale(settings.tiny, one_layer=True), settings.device, settings.threads)
    return _start(name, contender, built, settings.device)["first_step_s"]


def alone(name: str, contender: str, settings: Settings) -> Measurement:
    device = settings.device
    built = _build(name, Scale(settings.tiny), device, settings.threads)
    measured = _start(name, contender, built, device)
    if WORKLOADS[name].kind == "run":
        peak = {"gib": torch.cuda.max_memory_reserved() / 2**30} if device == "cuda" else {}
        return measured | peak | {"ms": 1e3 * measured["first_step_s"]}
    step = functools.partial(built.step, built.model)
    # Compiling leaves cycles that hold tensors.
    gc.collect()
    step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    measured["ms"] = 1e3 * statistics.median(_seconds(step, device) for _ in range(settings.rounds))
    if device == "cuda":
        # What a graph holds counts as reserved, not as allocated.
        replays = CONTENDERS[contender].replays
        most = torch.cuda.max_memory_reserved if replays else torch.cuda.max_memory_allocated
        measured["gib"] = most() / 2**30
        measured |= kernels.profile(step)
    return measured


class _Turns:
    """The contenders of one workload, which share their weights."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.device = name, "cpu" if WORKLOADS[name].kind == "cpu" else settings.device
        self.built = _build(name, Scale(settings.tiny), self.device, settings.threads)
        self.measured: dict[str, Measurement] = {}
        self.steps: dict[str, Callable[[], object]] = {}

    def start(self, contender: str) -> None:
        weights, step = list(self.built.model.parameters()), self.built.step
        twin = copy.deepcopy(self.built.model, {id(p): p for p in weights})
        if self.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            of_others = torch.cuda.memory_reserved() - sum(p.nbytes for p in weights)
        measured = _start(self.name, contender, Built(twin, step), self.device)
        if self.device == "cuda":
            measured["reserved_gib"] = (torch.cuda.max_memory_reserved() - of_others) / 2**30
            trained = (p.nbytes for p in weights if p.requires_grad and twin.training)
            measured["gradients_gib"] = sum(trained) / 2**30
        self.measured[contender], self.steps[contender] = measured, functools.partial(step, twin)


_started: dict[str, _Turns] = {}


def start_ahead(name: str, contender: str, settings: Settings) -> None:
    """For `in_turns`, so that several processes can compile at once."""
    _started[name] = turns = _Turns(name, settings)
    turns.start(contender)


def in_turns(name: str, contenders: list[str], settings: Settings) -> dict[str, Measurement]:
    turns = _started.pop(name, None) or _Turns(name, settings)
    for contender in contenders:
        if contender not in turns.steps:
            turns.start(contender)
    # A step of generation is many steps of the model already.
    rounds = -(-settings.rounds // 5) if WORKLOADS[name].kind == "generation" else settings.rounds
    times = wall_times(turns.steps, turns.device, rounds)
    if turns.device == "cuda" and WORKLOADS[name].kind == "small" and "fusewise" in times:
        turns.measured["fusewise"] |= kernels.profile(turns.steps["fusewise"])
    return {each: turns.measured[each] | {"ms": us / 1e3} for each, us in times.items()}

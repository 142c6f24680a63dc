"""Timers. Each takes the contenders in turns, so that a drift in speed hits them all alike."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Step = Callable[[], Any]


def _repeat(step: Step, calls: int) -> None:
    for _ in range(calls):
        step()


def wall_times(steps: Mapping[str, Step], device: str, rounds: int) -> dict[str, float]:
    """The median µs of a call by the host's clock, from samples of about 3 ms."""

    def sample(step: Step, calls: int) -> float:
        start = time.perf_counter()
        _repeat(step, calls)
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls * 1e6

    gc.disable()
    try:
        estimates = {name: min(sample(step, 1), sample(step, 3)) for name, step in steps.items()}
        samples: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(rounds):
            for name, step in steps.items():
                sample(step, 1)  # brings this contender's output back into the cache
                samples[name].append(sample(step, max(1, round(3000 / estimates[name]))))
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def _event_times(runs: Mapping[str, Step], rounds: int) -> dict[str, float]:
    # The untimed round also lets the host get ahead, so that the GPU never waits for a launch.
    for run in runs.values():
        run()
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            run()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3
        for name, pairs in spans.items()
    }


def _capture(step: Step, calls: int, pool: Any = None) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph, which would hand gigabytes back to the driver at every capture.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        _repeat(step, calls)
    finally:
        graph.capture_end()
    return graph


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Keeps one memory pool alive for all graphs. They can share it, as none keeps a result."""
    return _capture(lambda: torch.ones(1, device="cuda"), 1)


def use_capture_stream() -> None:
    """Leave the default stream, which cannot be captured."""
    torch.cuda.set_stream(torch.cuda.Stream())


def check_capturable(step: Step) -> None:
    """Raise if `step` waits for the GPU: a failed capture would spoil the rest of the process."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def graph_times(steps: Mapping[str, Step], calls: int, rounds: int) -> dict[str, float]:
    """The median µs of a call, from replays of a CUDA graph that holds `calls` of them."""
    # The allocator cannot give up its cache during a capture.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
        torch.cuda.empty_cache()
    graphs = {name: _capture(step, calls, _pool_owner().pool()) for name, step in steps.items()}
    times = _event_times({name: graph.replay for name, graph in graphs.items()}, rounds)
    return {name: total / calls for name, total in times.items()}


def copy_bandwidth(device: str, size: int) -> float:
    """Bytes read and written per µs by a plain copy: on a GPU, the better of graph and stream."""
    source = torch.randn(size // 4, device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    if device == "cpu":
        return 2 * size / wall_times({"copy": copy}, device, 9)["copy"]
    streamed = _event_times({"copy": lambda: _repeat(copy, 4)}, 25)["copy"] / 4
    return 2 * size / min(streamed, graph_times({"copy": copy}, 4, 9)["copy"])

"""What torch's profiler says of one step."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .comparison import Kernel

Step = Callable[[], object]

# The first that matches counts. Inductor names its kernels after the ops around them, attention
# among them, and attention kernels have CUTLASS in their names. Convolutions count as products.
KINDS = {
    "glue": re.compile(r"^triton_"),
    "attention": re.compile(r"attention|cudnn::fusion|flash|fmha|sdpa", re.IGNORECASE),
    "products": re.compile(
        r"cublas|cudnn|cutlass|gemm|gemv|nvjet|splitk|xmma|(conv|grad)[23]d_"
        r"|^aten::(\w*mm_?|\w*conv\w*)$",
        re.IGNORECASE,
    ),
}
_QUALIFIERS = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|native|c10|std)::")
_OURS = "fusewise::"


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in KINDS.items() if pattern.search(kernel)), "glue")


def is_left(kernel: Kernel) -> bool:
    """Whether it is glue that fusewise has not fused."""
    return kind_of(kernel.name) == "glue" and _OURS not in kernel.name


def gpu_kernels(step: Step) -> list[Kernel]:
    """The largest first."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        torch.cuda.synchronize()
    return _largest_first(
        Kernel(_QUALIFIERS.sub("", event.key), event.count, event.device_time_total / 1e6)
        for event in profiler.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
    )


def cpu_kernels(step: Step) -> list[Kernel]:
    """The dispatcher's ops, each without the time of those that it calls."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        step()
    return _largest_first(
        Kernel(event.key, event.count, event.self_cpu_time_total / 1e6)
        for event in profiler.key_averages()
        if re.fullmatch(r"\w+::\w+", event.key)
    )


def _largest_first(kernels: Iterable[Kernel]) -> list[Kernel]:
    return sorted(kernels, key=lambda kernel: kernel.seconds, reverse=True)


def fused_ops(step: Step) -> dict[str, int]:
    """The calls of each. An op that calls an overload of itself counts once."""
    calls, ends = Counter[str](), Counter[str]()
    for event in _host_events(step):
        name = event.name().removeprefix(_OURS)
        # Autograd's nodes have such names too.
        is_ours = name != event.name() and hasattr(torch.ops.fusewise, name)
        if is_ours and event.start_ns() >= ends[name]:
            calls[name], ends[name] = calls[name] + 1, event.end_ns()
    return dict(calls.most_common())


def cpu_peak(step: Step) -> int:
    """The most bytes that it has allocated at a time."""
    events = _host_events(step, profile_memory=True)
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def _host_events(step: Step, **options: Any) -> list[Any]:
    """In the order of their starts."""
    with torch.autograd.profiler.profile(use_kineto=True, **options) as profiler:
        step()
    return sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())

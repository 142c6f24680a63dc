"""Splits the device time of a step into matrix products, attention and glue."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

# The first that matches counts. Inductor names its kernels after the ops around them, attention
# among them, and attention kernels have CUTLASS in their names.
_KINDS = {
    "glue": re.compile(r"^triton_"),
    "attention": re.compile(r"attention|cudnn|flash|fmha|sdpa", re.IGNORECASE),
    "products": re.compile(r"cublas|cutlass|gemm|gemv|nvjet|splitk|xmma", re.IGNORECASE),
}
_QUALIFIERS = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|native|c10|std)::")
LARGEST = 10


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(kernel)), "glue")


def profile(step: Callable[[], object]) -> dict[str, Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    on_device = torch.autograd.DeviceType.CUDA
    kernels = [event for event in profiler.key_averages() if event.device_type == on_device]
    kernels.sort(key=lambda kernel: kernel.device_time_total, reverse=True)
    us: Counter[str] = Counter()
    for kernel in kernels:
        us[kind_of(kernel.key)] += kernel.device_time_total
    glue = [
        f"{kernel.device_time_total / 1e3:.2f} ms {kernel.count}x "
        + _QUALIFIERS.sub("", kernel.key)[:130]
        for kernel in kernels
        if kind_of(kernel.key) == "glue"
    ]
    return {
        **{f"{kind}_ms": us[kind] / 1e3 for kind in _KINDS},
        "kernels": sum(kernel.count for kernel in kernels),
        "largest_glue": glue[:LARGEST],
    }

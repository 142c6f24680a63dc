"""On a device for which this build has no kernels, an op runs its reference formula."""

import warnings
from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload

from . import reference
from ._registry import library, name_of, public_overloads

_warned: set[str] = set()


def _warn_once(device: str) -> None:
    if device in _warned:
        return
    _warned.add(device)
    advice = " Reinstall it with nvcc on PATH and FUSEWISE_CUDA=1." if device == "cuda" else ""
    warnings.warn(
        f"This build of fusewise has no {device} kernels, and runs plain PyTorch there.{advice}",
        RuntimeWarning,
        stacklevel=2,
    )


def _kernel(op: OpOverload) -> Callable[..., Any]:
    def run(*args: Any, **keywords: Any) -> Any:
        results = getattr(reference, name_of(op))(*args, **keywords)
        _warn_once((results[0] if isinstance(results, tuple) else results).device.type)
        return None if op._schema.is_mutable else results

    return run


def register() -> None:
    for op in public_overloads():
        library.impl(op, _kernel(op), "CompositeExplicitAutograd")
        if op._schema.is_mutable:
            # These devices functionalise below autograd, and cannot do that to a custom op.
            for key in ("AutogradLazy", "AutogradXLA"):
                library.impl(op, _kernel(op), key)

"""On a device for which this build has no kernels, an op runs its reference formula."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.ops import OpOverload, arguments_of
from .._ops.registry import (
    backward_overloads,
    checked_formula_of,
    kernel_overloads,
    library,
    name_of,
    writes_out,
)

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


def _meta_like(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _laid_out_as(result: Tensor, promised: Tensor) -> Tensor:
    if result.stride() == promised.stride():
        return result
    return result.new_empty_strided(promised.shape, promised.stride()).copy_(result)


def _strided_kernel(op: OpOverload) -> Callable[..., Any]:
    """A compiled graph relies on the strides that Meta has promised it."""
    compute = _kernel(op)

    def run(*args: Any, **keywords: Any) -> Any:
        results = compute(*args, **keywords)
        promised = op(*map(_meta_like, args), **keywords)
        if isinstance(results, Tensor):
            return _laid_out_as(results, promised)
        return tuple(map(_laid_out_as, results, promised))

    return run


def _kernel(op: OpOverload) -> Callable[..., Any]:
    def run(*args: Any, **keywords: Any) -> Any:
        # A call without any tensor has no device, and so comes here too.
        if not any(isinstance(value, Tensor) for value in (*args, *keywords.values())):
            first = next(a.name for a in arguments_of(op) if str(a.type) == "Tensor")
            raise RuntimeError(f"fusewise.{name_of(op)}: {first} is None, but must be a tensor")
        results = checked_formula_of(op)(*args, **keywords)
        _warn_once((results[0] if isinstance(results, tuple) else results).device.type)
        return None if writes_out(op) else results

    return run


def _refusal(op: OpOverload, backend: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"fusewise.{name_of(op)}: on the {backend.lower()} device, use torch.no_grad() in "
            "place of torch.inference_mode(), and fusewise.unfused() around compiled functions"
        )

    return refuse


def register() -> None:
    for op in kernel_overloads():
        kernel = _kernel if writes_out(op) else _strided_kernel
        library.impl(op, kernel(op), "CompositeExplicitAutograd")
    # Below autograd these devices have no views, so a formula can run only above it.
    for backend in ("Lazy", "XLA"):
        for op in kernel_overloads():
            library.impl(op, _kernel(op), f"Autograd{backend}")
        for op in (*kernel_overloads(), *backward_overloads()):
            library.impl(op, _refusal(op, backend), backend)

"""Transforms, compilers and function modes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from .lookup import find, need

_SEES_TRANSFORMS = find("_C._are_functorch_transforms_active") is not None and hasattr(
    forward_ad, "_current_level"
)


def may_be_transformed() -> bool:
    """False only if neither `torch.func` nor forward-mode AD is known to be at work."""
    return (
        not _SEES_TRANSFORMS
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def without_compile(function: Any) -> Any:
    """The function that `torch.compile` was given, or else this one."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def is_exporting() -> bool:
    # In torch 2.11, is_exporting() is true under torch.compile too; the flag behind it is right.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def as_constant(function: Callable[[], bool]) -> Callable[[], bool]:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


count_function_modes = torch._C._len_torch_function_stack


def only_sets_default_device() -> bool:
    """Whether the one function mode is that of `torch.set_default_device`."""
    return count_function_modes() == 1 and type(torch._C._get_function_stack_at(0)) is DeviceContext


class WithoutDefaultDevice:
    """For code that makes no tensor from nothing. The mode would slow each of its steps."""

    def __enter__(self) -> None:
        self._mode = torch._C._pop_torch_function_stack() if only_sets_default_device() else None

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:
            torch._C._push_on_torch_function_stack(self._mode)


class VmapLevel:
    """The level of `torch.vmap` for which a batching rule is running."""

    def __init__(self) -> None:
        self._level = need("_C._functorch.current_level", "vmap")()

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The whole batch and its dimension, or None if this level does not map over the tensor."""
        return need("_C._functorch._unwrap_batched", "vmap")(tensor, self._level)

    def wrap(self, batch: Tensor) -> Tensor:
        """One sample of a batch along the first dimension."""
        return need("_C._functorch._add_batch_dim", "vmap")(batch, 0, self._level)

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        key = need("_C.DispatchKey.FuncTorchBatched", "vmap")
        return need("_C._ExcludeDispatchKeyGuard", "vmap")(need("_C.DispatchKeySet", "vmap")(key))

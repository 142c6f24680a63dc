"""Transforms, compilers and function modes."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext


def may_be_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """By `vmap` at any level, or by `is_grads_batched`."""
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def without_compile(function: Any) -> Any:
    """The function that `torch.compile` was given, or else this one."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def is_exporting() -> bool:
    # In torch 2.11, is_exporting() is true under torch.compile too; the flag behind it is right.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def exports_to_onnx() -> bool:
    is_loaded = not torch.compiler.is_dynamo_compiling() and "torch.onnx" in sys.modules
    return is_loaded and torch.onnx.is_in_onnx_export()


def exports_our_ops() -> bool:
    """ONNX has nodes for PyTorch's norms and activations, and would get only our formulas."""
    return is_exporting() and not exports_to_onnx()


def as_constant(function: Callable[..., bool]) -> Callable[..., bool]:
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
        self._level = torch._C._functorch.current_level()

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The whole batch and its dimension, or None if this level does not map over the tensor."""
        return torch._C._functorch._unwrap_batched(tensor, self._level)

    def wrap(self, batch: Tensor) -> Tensor:
        """One sample of a batch along the first dimension."""
        return torch._C._functorch._add_batch_dim(batch, 0, self._level)

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        key = torch._C.DispatchKey.FuncTorchBatched
        return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))

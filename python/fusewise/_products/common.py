"""What the functions with a matrix product share: checks, autocast, and when to run unfused."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_exporting, may_autocast, may_be_transformed
from .._extension import build_info
from .._ops.unfused import is_unfused, switch

_HAS_CUDA = build_info()["cuda"] is not None
STOCK_TENSORS = (Tensor, torch.nn.Parameter)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_CASTABLE = FLOAT_DTYPES[:3]


def needs_plain_autograd() -> bool:
    """Whether an autograd.Function would get in the way. The ops have rules that it lacks."""
    return (
        bool(switch.blocks and is_unfused())
        or is_exporting()
        or may_be_transformed()
        or torch.jit.is_tracing()
    )


def runs_separately(*tensors: Tensor | None) -> bool:
    """The same, or whether a private op would meet a subclass or a device that it does not know."""
    for t in tensors:
        if t is None:
            continue
        if not (type(t) in STOCK_TENSORS and (_HAS_CUDA if t.is_cuda else t.is_cpu or t.is_meta)):
            return True
    return needs_plain_autograd()


def autocasts(tensor: Tensor) -> bool:
    if (tensor.is_cuda or tensor.is_cpu) and not may_autocast():
        return False
    device = tensor.device
    # Dynamo cannot trace is_autocast_available in torch 2.11.
    available = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return available and torch.is_autocast_enabled(device.type)


def autocast(*operands: Any) -> Sequence[Any]:
    """As autocast would hand them to `F.linear`. They are None, or on the device of the first."""
    if not autocasts(operands[0]):
        return operands
    dtype = torch.get_autocast_dtype(operands[0].device.type)
    return [
        t.to(dtype) if t is not None and t.dtype is not dtype and t.dtype in _CASTABLE else t
        for t in operands
    ]


class Checks:
    """Errors that name the function and the argument, as the ops' own do."""

    def __init__(self, function: str) -> None:
        self.function = function

    def fail(self, name: str, came: object, accepted: str) -> None:
        raise RuntimeError(f"fusewise.{self.function}: {name} is {came}, but must be {accepted}")

    def tensors(self, required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
        """That they are tensors, on the device of the first."""
        given = {**required, **{name: t for name, t in optional.items() if t is not None}}
        first = next(iter(given))
        for name, value in given.items():
            if not isinstance(value, Tensor):
                kind = type(value).__name__
                raise TypeError(
                    f"fusewise.{self.function}: {name} is a {kind}, but must be a tensor"
                )
            if value.device != given[first].device:
                self.fail(name, f"on {value.device}", f"on {given[first].device} like {first}")

    def shape(self, name: str, tensor: Tensor | None, *sizes: int | str) -> None:
        """A string stands for any size."""
        if tensor is None:
            return
        pairs = zip(tensor.shape, sizes, strict=False)
        if tensor.ndim != len(sizes) or any(not isinstance(b, str) and a != b for a, b in pairs):
            self.fail(name, list(tensor.shape), f"[{', '.join(map(str, sizes))}]")

    def floats(self, **tensors: Tensor | None) -> None:
        """That they have one float dtype."""
        first = next(iter(tensors))
        dtypes = {name: t.dtype for name, t in tensors.items() if t is not None}
        if dtypes[first] not in FLOAT_DTYPES:
            self.fail(first, dtypes[first], "float32, float16, bfloat16 or float64")
        for name, dtype in dtypes.items():
            if dtype != dtypes[first]:
                self.fail(name, dtype, f"{dtypes[first]} like {first}")

    def indices(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype != torch.int64:
            self.fail(name, tensor.dtype, "torch.int64")


def differentiable_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Any], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """For double backward: the gradients of `formula`, which is made of differentiable ops."""
    # A view each, or one tensor that is given twice would get both its gradients twice.
    inputs = [x.view_as(x) if wants else x for x, wants in zip(inputs, wanted, strict=False)]
    leaves = [x for x, wants in zip(inputs, wanted, strict=False) if wants]
    found = iter(
        torch.autograd.grad(
            formula(*inputs), leaves, grad, create_graph=True, materialize_grads=True
        )
    )
    return [next(found) if wants else None for wants in wanted]

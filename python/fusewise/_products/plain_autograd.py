"""When a product cannot be one node of autograd's graph, and must run as differentiable steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.tracing import is_batched, is_exporting, may_be_transformed
from .._extension import build_info
from .._ops.unfused import is_unfused, switch

_HAS_CUDA = build_info()["cuda"] is not None
STOCK_TENSORS = (Tensor, torch.nn.Parameter)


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


def distinct(*tensors: Any) -> list[Any]:
    """For a Function. In torch 2.11, Dynamo gives a repeated operand only one gradient."""
    found: list[Any] = []
    for t in tensors:
        is_repeated = t is not None and any([t is other for other in found])  # noqa: C419
        found.append(t.view_as(t) if is_repeated else t)
    return found


def needs_formula(grad: Tensor) -> bool:
    """Whether a backward pass is itself differentiated or batched, as a private op cannot be."""
    return not torch.compiler.is_compiling() and (torch.is_grad_enabled() or is_batched(grad))


def differentiable_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Any], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `formula`, which is made of differentiable ops."""
    options: Any = {"create_graph": torch.is_grad_enabled(), "materialize_grads": True}
    with torch.enable_grad():
        # A view each, or one tensor that is given twice would get both its gradients twice.
        inputs = [x.view_as(x) if wants else x for x, wants in zip(inputs, wanted, strict=False)]
        y = formula(*inputs)
    leaves = [x for x, wants in zip(inputs, wanted, strict=False) if wants]
    found = iter(
        torch.autograd.grad(y, leaves, grad, **options)
        if y.requires_grad
        else map(torch.zeros_like, leaves)
    )
    return [next(found) if wants else None for wants in wanted]

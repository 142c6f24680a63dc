"""A norm whose input also goes on along the residual path, as in a pre-norm block.

    y, x = fork_norm("rms_norm", x, weight, eps=1e-5)
    x = x + attention(y)

Autograd would add the two gradients of x in a pass of its own. Here the norm's backward adds them.
"""

import functools
from typing import Any, Literal

import torch
from torch import Tensor

import fusewise

from ._compat import Function, apply_of, arguments_of
from ._ops.declarations import DECLARATIONS
from ._ops.overloads import private_op
from ._ops.registry import with_defaults
from ._products.common import runs_separately

Norm = Literal["rms_norm", "layer_norm"]


def fork_norm(
    norm: Norm, x: Tensor, *parameters: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The norm of x, and the x to use from here on, which must not be changed in place."""
    trains = torch.is_grad_enabled() and x.requires_grad
    if not trains or torch.compiler.is_compiling() or runs_separately(x, *parameters):
        return getattr(fusewise, norm)(x, *parameters, **options), x
    absent = [None] * (len(DECLARATIONS[norm].inputs) - 1 - len(parameters))
    return _apply(norm, options, x, *parameters, *absent)


@functools.cache
def _backward_of(norm: Norm) -> tuple[Function, dict[str, Any]]:
    """The op, and the defaults of its options in their order."""
    name, forward = f"_{norm}_backward", getattr(torch.ops.fusewise, norm).default
    defaults = with_defaults(forward, {})
    arguments = arguments_of(getattr(torch.ops.fusewise, name).default)
    options = arguments[2 + len(DECLARATIONS[norm].inputs) : -1]
    return private_op(name), {option.name: defaults[option.name] for option in options}


class ForkedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, options: dict[str, Any], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.norm, ctx.options = norm, options
        return getattr(fusewise, norm)(*inputs, **options), inputs[0]

    @staticmethod
    def backward(ctx: Any, of_y: Tensor | None, of_x: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if of_y is None:
            return None, None, of_x, *[None] * (len(inputs) - 1)
        backward, defaults = _backward_of(ctx.norm)
        options = [ctx.options.get(name, default) for name, default in defaults.items()]
        mask = sum(wants << i for i, wants in enumerate(wanted))
        found = backward(of_y, of_x, *inputs, *options, mask)
        return None, None, *(g if wants else None for g, wants in zip(found, wanted, strict=True))


_apply = apply_of(ForkedNorm)

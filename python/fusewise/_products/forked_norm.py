"""A norm whose input also goes on along the residual path, as in a pre-norm block.

    y, x = fork_norm("rms_norm", x, weight, eps=1e-5)
    x = x + attention(y)

Autograd would add the two gradients of x in a pass of its own. Here the norm's backward adds them.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from .._extension import forked_norm_node
from .._ops import functions as ops
from .._schemas.declarations import DECLARATIONS
from .plain_autograd import runs_separately

Norm = Literal["rms_norm", "layer_norm"]


def fork_norm(
    norm: Norm, x: Tensor, *parameters: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The norm of x, and the x to use from here on, which must not be changed in place."""
    trains = torch.is_grad_enabled() and x.requires_grad
    if trains and not torch.compiler.is_compiling() and not runs_separately(x, *parameters):
        absent = [None] * (len(DECLARATIONS[norm].inputs) - 1 - len(parameters))
        if both := forked_norm_node(norm, x, [*parameters, *absent], options):
            return both[0], both[1]
    return getattr(ops, norm)(x, *parameters, **options), x

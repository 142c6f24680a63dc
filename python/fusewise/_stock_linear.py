"""When a fused product may stand in for a call of a linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ._compat.modules import may_have_hooks, parameters_of
from ._products.checks import FLOAT_DTYPES
from ._products.plain_autograd import STOCK_TENSORS
from ._recomputation import as_in_forward

# LoRA loaders may replace it, before or after this import.
_FORWARD = nn.Linear.forward if nn.Linear.forward.__module__ == nn.Linear.__module__ else None


def is_stock_weight(weight: Any) -> bool:
    """Not sparse or quantised, be it with a tensor subclass or as float8."""
    return (
        type(weight) in STOCK_TENSORS
        and weight.dtype in FLOAT_DTYPES
        and weight.layout is torch.strided
    )


def stock_parameters(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, unless a call of the layer would do more than `F.linear`."""
    if type(layer) is not nn.Linear or nn.Linear.forward is not _FORWARD:
        return None
    parameters = parameters_of(layer)
    if not (is_stock_weight(parameters.get("weight")) and "bias" in parameters):
        return None
    is_watched = may_have_hooks(layer) or "forward" in layer.__dict__
    if as_in_forward(layer, is_watched):
        return None
    return parameters["weight"], parameters["bias"]

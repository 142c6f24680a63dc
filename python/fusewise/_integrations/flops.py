"""Lets `FlopCounterMode` count the matrix products inside our private ops. It passes shapes."""

import math
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula

_ops = torch.ops.fusewise


@register_flop_formula(_ops._linear_cross_entropy)
def _of_loss(x: Size, weight: Size, *others: Any, **_: Any) -> int:
    gradients_with_products = (others[-1] & 0b11).bit_count()
    return 2 * math.prod(x) * weight[0] * (1 + gradients_with_products)


@register_flop_formula([_ops._grouped_product, _ops._grouped_product_from_host])
def _of_groups(a: Size, b: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a) * b[-1]


@register_flop_formula(_ops._gated_projections)
def _of_projections(x: Size, weights: list[Size], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * sum(weight[0] for weight in weights)


@register_flop_formula(_ops._gated_linear_backward)
def _of_backward(grad: Size, down: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(grad) * down[1]


@register_flop_formula(_ops._fp8_product)
def _of_fp8_product(left: Size, right: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left) * right[0]

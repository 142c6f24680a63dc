"""The experts of a mixture: sort the tokens by expert, run grouped products, and add them up."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from .._compat.autograd import release_saved_tensors
from .._compat.tracing import is_batched
from .._ops import functions as ops
from .._options import GateOptions
from ..reference._common import wide
from .autocast import autocast
from .checks import Checks
from .gate import checked_gate_options, gate_backward
from .grouped import grouped_product
from .plain_autograd import differentiable_gradients, distinct, needs_formula, runs_separately

_sort_by_expert = torch.ops.fusewise._sort_by_expert.default
_gather_add = torch.ops.fusewise._gather_add.default
_mul_backward = torch.ops.fusewise._mul_backward.default
MOST_CHOSEN = 64  # That _gather_add takes.

Expert = Callable[[Tensor], Tensor]


def gated_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    **gate_options: Unpack[GateOptions],
) -> Tensor:
    """Each token's weighted sum of the gated MLPs of its experts.

    x is [T, H], `indices` and `weights` are [T, K], `gate_up` is [E, 2I, H] and `down` [E, H, I].
    The biases are [E, 2I] and [E, H]. An index outside [0, E) adds nothing. Autocast acts as on
    `F.linear`.
    """
    gate_options = checked_gate_options("gated_experts", gate_options, without=("dim", "out_dtype"))
    check = Checks("gated_experts")
    check.tensors(
        {"x": x, "indices": indices, "weights": weights, "gate_up": gate_up, "down": down},
        {"gate_up_bias": gate_up_bias, "down_bias": down_bias},
    )
    x, gate_up, down, gate_up_bias, down_bias = autocast(x, gate_up, down, gate_up_bias, down_bias)
    check.floats(x=x, gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias)
    check.floats(weights=weights)
    check.indices("indices", indices)
    check.shape("x", x, "tokens", "hidden")
    check.shape("indices", indices, x.shape[0], "k")
    check.shape("weights", weights, *indices.shape)
    check.shape("down", down, "experts", x.shape[1], "intermediate")
    experts, hidden, intermediate = down.shape
    check.shape("gate_up", gate_up, experts, 2 * intermediate, hidden)
    check.shape("gate_up_bias", gate_up_bias, experts, 2 * intermediate)
    check.shape("down_bias", down_bias, experts, hidden)

    tensors = (x, indices, weights, gate_up, down, gate_up_bias, down_bias)
    if runs_separately(*tensors) or indices.shape[1] > MOST_CHOSEN:
        return _in_steps(*tensors, options=gate_options)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return GatedExperts.apply(*distinct(*tensors), gate_options)
    return _forward(*tensors, gate_options)[0]


def _in_steps(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    *,
    options: GateOptions,
) -> Tensor:
    """Of differentiable ops."""

    def mlp(first: Tensor, first_bias: Any, second: Tensor, second_bias: Any) -> Expert:
        return lambda rows: F.linear(
            ops.gated_act(F.linear(rows, first, first_bias), **options), second, second_bias
        )

    # Indexing would make a whole gradient for each expert.
    parts = (gate_up, gate_up_bias, down, down_bias)
    experts = list(map(mlp, *([None] * down.shape[0] if t is None else t.unbind() for t in parts)))
    add_terms = _on_own_rows if experts and _can_be_read(indices) else _on_all_rows
    total = torch.zeros_like(wide(x))
    return add_terms(total, x, indices, weights.to(total.dtype), experts).to(x.dtype)


def _on_own_rows(
    total: Tensor, x: Tensor, indices: Tensor, weights: Tensor, experts: list[Expert]
) -> Tensor:
    """It sorts with ATen, which unlike `_sort_by_expert` works on every device."""
    pairs = ((indices >= 0) & (indices < len(experts))).flatten().nonzero().squeeze(1)
    chosen, order = indices.flatten()[pairs].sort(stable=True)
    pairs = pairs[order]
    tokens = pairs // indices.shape[1]
    runs = x[tokens].split(chosen.bincount(minlength=len(experts)).tolist())
    terms = wide(torch.cat([expert(rows) for expert, rows in zip(experts, runs, strict=True)]))
    return total.index_put((tokens,), terms * weights.flatten()[pairs, None], accumulate=True)


def _on_all_rows(
    total: Tensor, x: Tensor, indices: Tensor, weights: Tensor, experts: list[Expert]
) -> Tensor:
    """For where no shape may depend on the routing."""
    for number, expert in enumerate(experts):
        hits = indices == number
        chosen = hits.any(-1, keepdim=True)
        share = torch.where(hits, weights, 0).sum(-1, keepdim=True)
        total = total + torch.where(chosen, expert(torch.where(chosen, x, 0)), 0) * share
    return total


def _can_be_read(indices: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(indices) is not Tensor:
        return False
    is_captured = indices.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_captured or indices.is_meta or is_batched(indices))


def _forward(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    options: GateOptions,
) -> tuple[Tensor, ...]:
    """The result, the gate's input, and the routing. Rows without an expert hold garbage."""
    ends, places, pairs, tokens = _sort_by_expert(indices, down.shape[0])
    packed = grouped_product(x.index_select(0, tokens), gate_up.mT, ends)
    if gate_up_bias is not None:
        # Not in place: a selective checkpoint may have kept the product.
        packed = packed + _gather_add(gate_up_bias, indices.flatten()[pairs, None])
    rows = grouped_product(ops.gated_act(packed, **options), down.mT, ends)
    y = _gather_add(rows, places, weights)
    if down_bias is not None:
        # Dynamo in torch 2.11 zeroes the gradient of a Function's output that is made in place.
        y = y + _gather_add(down_bias, indices, weights)
    return y, packed, ends, places, pairs, tokens


def _weight_gradient(grad: Tensor, rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    """In the weight's layout, or autograd would copy it."""
    if weight.stride(-1) == 1:
        return grouped_product(grad.T, rows, ends)
    return grouped_product(rows.T, grad, ends).mT


def _bias_gradient(grad: Tensor, scales: Tensor, ends: Tensor) -> Tensor:
    """Each expert's scaled sum of rows. The grouped product needs rows of 16 bytes."""
    return grouped_product(grad.T, scales.to(grad.dtype).repeat(1, 8), ends)[..., 0]


class GatedExperts(torch.autograd.Function):
    """Of the tensors with a row for each choice of an expert, it keeps only the gate's input."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.options = arguments
        y, *kept = _forward(*arguments)
        ctx.save_for_backward(*inputs, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, packed, ends, places, pairs, tokens = ctx.saved_tensors
        if needs_formula(grad):
            formula = functools.partial(_in_steps, options=ctx.options)
            return tuple(differentiable_gradients(formula, inputs, ctx.needs_input_grad, grad))
        release_saved_tensors(ctx)
        x, indices, weights, gate_up, down, _, down_bias = inputs
        wants_x, _, wants_weights, wants_gate_up, wants_down, *wants_biases, _ = (
            ctx.needs_input_grad
        )
        wants_packed = wants_x or wants_gate_up or wants_biases[0]
        of_x = of_weights = of_gate_up = of_down = of_gate_up_bias = of_down_bias = None

        grad_rows = grad.index_select(0, tokens)
        scales = weights.flatten()[pairs, None]
        product = ops.gated_act(packed, **ctx.options)
        if wants_down:
            scaled = ops.mul(product, scales, out_dtype=product.dtype)
            of_down = _weight_gradient(grad_rows, scaled, ends, down)
            del scaled
        if wants_biases[1]:
            of_down_bias = _bias_gradient(grad_rows, scales, ends)
        if wants_packed or wants_weights:
            of_scaled = grouped_product(grad_rows, down, ends)
            del grad_rows
            wanted = int(wants_packed) | int(wants_weights) << 1
            of_product, of_scales = _mul_backward(of_scaled, product, scales, None, wanted)
            del of_scaled, product

        if wants_weights:
            of_weights = _gather_add(of_scales, places.reshape(-1, 1)).view(places.shape)
            if down_bias is not None and down_bias.shape[0] > 0:
                of_all = grad @ down_bias.T
                of_chosen = of_all.gather(1, indices.clamp(0, down_bias.shape[0] - 1))
                of_weights += torch.where(places >= 0, of_chosen, 0)
        if wants_packed:
            of_packed = gate_backward(of_product, packed, None, ctx.options)[0]
            del of_product, packed
        if wants_gate_up:
            of_gate_up = _weight_gradient(of_packed, x.index_select(0, tokens), ends, gate_up)
        if wants_biases[0]:
            of_gate_up_bias = _bias_gradient(of_packed, torch.ones_like(scales), ends)
        if wants_x:
            of_x = _gather_add(grouped_product(of_packed, gate_up, ends), places)
        return of_x, None, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias, None

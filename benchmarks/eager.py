"""The ops as people write them in PyTorch: what fusewise is timed against.

Unlike `fusewise.reference`, these neither widen their inputs nor guard infinities.
"""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

import fusewise

Unary = Callable[[Tensor], Tensor]

_WITHOUT_A_NAMESAKE: dict[str, Unary] = {
    "identity": lambda x: x,
    "step": lambda x: (x > 0).to(x.dtype),
    "relu2": lambda x: F.relu(x).square(),
    "swish": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def activation(name: str) -> Unary:
    """PyTorch's own op if it has one, so that a new activation needs no line here."""
    if name in _WITHOUT_A_NAMESAKE:
        return _WITHOUT_A_NAMESAKE[name]
    for module in (torch, F, fusewise.reference):
        if hasattr(module, name):
            return getattr(module, name)
    act = cast(fusewise.Act, name)
    return lambda x: fusewise.reference.bias_act(x, x.new_zeros(x.shape[-1]), act=act)


def gated(act: str) -> Callable[..., Tensor]:
    function = activation(act)

    def unit(x: Tensor, up: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            x = x + bias
        a, b = x.chunk(2, -1) if up is None else (x, up)
        return function(a) * b

    return unit


def biased(act: str, *, channels: bool = False) -> Callable[[Tensor, Tensor], Tensor]:
    function = activation(act)
    return lambda x, bias: function(x + (bias[:, None, None] if channels else bias))


def swiglu_oai(x: Tensor) -> Tensor:
    a, b = x[..., ::2].clamp(max=7.0), x[..., 1::2].clamp(-7.0, 7.0)
    return a * torch.sigmoid(1.702 * a) * (b + 1)


def _quantised(z: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return (z / scale).round().clamp(-127, 127).to(dtype)
    return (z / scale).clamp(-448, 448).to(dtype)


def swiglu_quant(dtype: torch.dtype, group_size: int | None) -> Callable[..., tuple[Tensor, ...]]:
    swiglu, largest = gated("silu"), 127 if dtype == torch.int8 else 448

    def quantise(x: Tensor) -> tuple[Tensor, ...]:
        z = swiglu(x).float()
        groups = z.unflatten(-1, (-1, group_size or z.shape[-1]))
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / largest
        return _quantised(groups, scale, dtype).flatten(-2), scale.squeeze(-1)

    return quantise


def swiglu_to_fp8(x: Tensor, *rest: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return _quantised((F.silu(a) * b).float(), rest[-1], torch.float8_e4m3fn)


def int32_to_int8(act: Unary) -> Callable[..., Tensor]:
    def requantise(
        x: Tensor,
        up: None,
        bias: Tensor,
        dequant_scale: Tensor,
        row_scale: None,
        shift: Tensor,
        smooth: Tensor,
        scale: Tensor,
    ) -> Tensor:
        z = act(x * dequant_scale + bias)
        return _quantised((z + shift) * smooth, scale, torch.int8)

    return requantise


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, residual2: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    h = x + residual if residual2 is None else x + residual + residual2
    return rms_norm(h, weight), h


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    y = F.layer_norm(x, x.shape[-1:], weight, bias)
    return y if scale is None or shift is None else y * (1 + scale) + shift


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def channel_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    n = x.float() * (x.float().square().mean(1, keepdim=True) + 1e-6).rsqrt()
    return F.silu(n.to(x.dtype) * weight[:, None, None])


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None = None,
    *modulation: Tensor,
) -> tuple[Tensor, Tensor]:
    h = residual + (x if gate is None else gate * x)
    return layer_norm(h, weight, bias, *modulation), h


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight) * F.silu(gate)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def rms_norm_rope(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor) -> Tensor:
    return rope(rms_norm(x, weight), cos, sin)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def cross_entropy_argmax(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return cross_entropy(logits, target), logits.argmax(-1)


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(F.linear(x, weight), target)


def multi_add(x: Tensor, weights: Tensor | None = None) -> Tensor:
    return (x if weights is None else x * weights.unsqueeze(-1)).sum(-2)


def biased_sigmoid(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    p = x.float().sigmoid()
    return p, p + bias


def normalize_sum(x: Tensor) -> Tensor:
    return x / (x.sum(-1, keepdim=True) + 1e-20)


ROUTER = {"k": 8, "groups": 8, "top_groups": 4}


def sigmoid_topk(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    p, score = biased_sigmoid(logits, bias)
    grouped = score.unflatten(-1, (ROUTER["groups"], -1))
    group_score = grouped.topk(2).values.sum(-1)
    best = group_score.topk(ROUTER["top_groups"], sorted=False).indices
    kept = torch.zeros_like(group_score, dtype=torch.bool).scatter_(-1, best, True)
    allowed = grouped.masked_fill(~kept.unsqueeze(-1), -torch.inf).flatten(-2)
    indices = allowed.topk(ROUTER["k"]).indices
    return normalize_sum(p.gather(-1, indices)), indices


def softmax_topk(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, indices = logits.softmax(-1, dtype=torch.float32).topk(ROUTER["k"])
    return weights / weights.sum(-1, keepdim=True), indices

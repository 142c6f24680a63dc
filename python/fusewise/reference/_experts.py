"""Routing to a mixture of experts, and adding up their outputs."""

import math

import torch
from torch import Tensor

from ._checks import checked
from ._common import wide

__all__ = ["biased_sigmoid", "multi_add", "normalize_sum", "sigmoid_topk", "softmax_topk"]


@checked
def multi_add(x: Tensor, weights: Tensor | None = None) -> Tensor:
    """Σₖ weights[..., k] · x[..., k, :], in x's dtype. x is [..., K, D], and weights [..., K]."""
    terms = wide(x)
    if weights is not None:
        terms = terms * weights.to(terms.dtype).unsqueeze(-1)
    return terms.sum(-2).to(x.dtype)


@checked
def biased_sigmoid(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A router's (p, score): p = σ(x) and score = p + bias, with one bias for each column.

    Both are float32, or float64 for a float64 x.
    """
    p = torch.sigmoid(wide(x))
    return p, p + bias.to(p.dtype)


def _shares(p: Tensor, eps: float, scale: float) -> Tensor:
    return p / (p.sum(-1, keepdim=True) + eps) * scale


@checked
def normalize_sum(
    x: Tensor, *, sigmoid: bool = False, eps: float = 1e-20, scale: float = 1.0
) -> Tensor:
    """scale · p / (Σp + eps) over the last dimension, where p is x, or σ(x) with `sigmoid`."""
    return _shares(torch.sigmoid(wide(x)) if sigmoid else wide(x), eps, scale).to(x.dtype)


def _best(scores: Tensor, count: int) -> Tensor:
    """Indices, best first. torch.topk would put NaN first, and tied scores in any order."""
    # On CUDA, a NaN sorts last only if its sign bit is clear.
    keys = torch.where(scores.isnan(), math.nan, -scores)
    return keys.argsort(dim=-1, stable=True)[..., :count]


def _candidates(scores: Tensor, groups: int, top_groups: int) -> Tensor:
    """The experts of the best groups, in rising order."""
    size = scores.shape[-1] // groups
    grouped = scores.unflatten(-1, (groups, size))
    group_scores = grouped.gather(-1, _best(grouped, 2)).sum(-1)
    kept = _best(group_scores, top_groups).sort(dim=-1).values
    return (kept.unsqueeze(-1) * size + torch.arange(size, device=scores.device)).flatten(-2)


@checked
def sigmoid_topk(
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    k: int,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's router, for up to 1,024 experts: (weights, indices), each [..., k].

    An expert's score is σ(logit) + bias. The experts form `groups` equal runs, each scored by the
    sum of its two best, and the `top_groups` best runs stay. `indices` are the k best experts of
    those, best first; a tie goes to the lower index, and NaN ranks last.

    `weights` are σ(logit) there, divided by their sum if `normalize`, times `scale`. They are
    float32 (float64 for float64 logits), and differentiable in `logits`.
    """
    wide_logits = wide(logits)
    scores = torch.sigmoid(wide_logits.detach())
    if bias is not None:
        scores = scores + bias.detach().to(scores.dtype)
    if top_groups == groups:
        indices = _best(scores, k).contiguous()
    else:
        candidates = _candidates(scores, groups, top_groups)
        indices = candidates.gather(-1, _best(scores.gather(-1, candidates), k))
    # Gathering first keeps a NaN that was not chosen out of the gradient.
    p = torch.sigmoid(wide_logits.gather(-1, indices))
    return _shares(p, 1e-20, scale) if normalize else p * scale, indices


@checked
def softmax_topk(
    logits: Tensor, *, k: int, normalize: bool = True, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The router of Mixtral and Qwen3-MoE, for up to 1,024 experts: (weights, indices).

    `weights` are the k largest of softmax(logits), divided by their sum if `normalize`, times
    `scale`. Dtypes, order and ties are as in `sigmoid_topk`. A NaN ranks first, and makes its row's
    weights NaN.
    """
    wide_logits = wide(logits)
    # A NaN must come before an infinity too, so this sorts twice.
    order = _best(wide_logits.detach(), logits.shape[-1])
    indices = order.gather(-1, _best(logits.isnan().gather(-1, order).float(), k))
    if normalize:
        return wide_logits.gather(-1, indices).softmax(-1) * scale, indices
    return wide_logits.softmax(-1).gather(-1, indices) * scale, indices

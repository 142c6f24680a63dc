"""The loss of a classifier or a language model."""

import math

import torch
from torch import Tensor

from .._ops.arguments import check_kinds
from .._options import Reduction
from ._checks import checked
from ._common import wide

__all__ = ["cross_entropy"]


def row_losses(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The overload `cross_entropy.rows`: each row's loss, and two terms of its logsumexp."""
    check_kinds("cross_entropy", ("logits", "target"), {"logits": logits, "target": target})
    counts = target != ignore_index
    z = torch.where(counts.unsqueeze(-1), wide(logits), 0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    surprisals = -z.log_softmax(-1)
    # torch.arange would give a plain tensor, which a DTensor refuses.
    classes = z.new_ones(z.shape[-1], dtype=torch.int64).cumsum(0) - 1
    is_target = classes == target.unsqueeze(-1)
    losses = torch.where(is_target, surprisals, 0).sum(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprisals.mean(-1)
    losses = torch.where(counts, torch.where(is_target.any(-1), losses, math.nan), 0)
    total = z.detach().logsumexp(-1)
    return losses, torch.stack([total, torch.zeros_like(total)], -1)


@checked
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` in float32, with the classes last: logits are [..., V], `target` is [...].

    With `softcap`, the logits first become softcap · tanh(logits / softcap). An ignored row adds
    nothing, even if it holds NaN. A target that is neither a class nor ignored makes its row's loss
    NaN; the CPU's kernel raises instead.
    """
    losses, _ = row_losses(
        logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing, softcap=softcap
    )
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()

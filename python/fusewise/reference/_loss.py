"""The loss of a classifier or a language model."""

import torch
from torch import Tensor

from .._options import Reduction
from .._schemas.arguments import check_kinds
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
    # Indexing raises for a target that is no class: on any device, compiled, and under vmap.
    choices, index = surprisals, torch.where(counts, target, 0)
    if z.shape[-1] == 0:  # Only an ignored row is in range.
        choices, index = z.sum(-1, keepdim=True), counts.long()
    losses = choices.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprisals.mean(-1)
    losses = torch.where(counts, losses, 0)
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
    nothing, even if it holds NaN. A target that is neither a class nor ignored is an error.
    """
    losses, _ = row_losses(
        logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing, softcap=softcap
    )
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()

"""The loss of a classifier or a language model."""

from typing import Any

import torch
from torch import Tensor

from .._options import Reduction
from .._schemas.arguments import check_kinds
from ._checks import checked
from ._common import wide

__all__ = ["cross_entropy", "cross_entropy_argmax"]


def row_losses(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The overloads `rows` and `weighted_rows`: each row's loss, and two terms of its logsumexp."""
    tensors = {"logits": logits, "target": target, "class_weight": class_weight}
    check_kinds("cross_entropy", ("logits", "target"), tensors)
    counts = target != ignore_index
    z = torch.where(counts.unsqueeze(-1), wide(logits), 0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    surprisals = -z.log_softmax(-1)
    if class_weight is not None:
        surprisals = surprisals * class_weight.to(z.dtype)
    # Indexing raises for a target that is no class: on any device, compiled, and under vmap.
    choices, index = surprisals, torch.where(counts, target, 0)
    if z.shape[-1] == 0:  # Only an ignored row is in range.
        choices, index = z.sum(-1, keepdim=True), counts.long()
    losses = choices.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprisals.mean(-1)
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1).square()
    losses = torch.where(counts, losses, 0)
    total = z.detach().logsumexp(-1)
    return losses, torch.stack([total, torch.zeros_like(total)], -1)


def row_losses_and_argmax(logits: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    """The overload `cross_entropy_argmax.weighted_rows`."""
    check_kinds("cross_entropy_argmax", ("logits",), {"logits": logits})
    return *row_losses(logits, *args, **options), logits.argmax(-1)


def weight_for_mean(class_weight: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Scaled so that the weights of the targets that count have a mean of 1.

    A mean divides the weighted losses by the targets' weights, but the z-loss by their number.
    """
    if class_weight.shape[0] == 0:
        return class_weight
    # The loss reports a target that is no class.
    counts, index = target != ignore_index, target.clamp(0, class_weight.shape[0] - 1)
    of_targets = class_weight[index.unsqueeze(-1)].squeeze(-1)
    return class_weight * counts.sum() / torch.where(counts, of_targets, 0).sum()


def _reduced(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    reduction: Reduction,
    **options: Any,
) -> Tensor:
    if class_weight is not None and reduction == "mean":
        dtype = torch.promote_types(logits.dtype, torch.float32)
        class_weight = weight_for_mean(class_weight.to(dtype), target, ignore_index)
    losses, _ = row_losses(logits, target, class_weight, ignore_index=ignore_index, **options)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


@checked
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` in float32, with the classes last: logits are [..., V], `target` is [...].

    `class_weight` is its `weight`. With `softcap`, the logits first become
    softcap · tanh(logits / softcap). Each row adds z_loss · logsumexp(logits)². An ignored row adds
    nothing, even if it holds NaN. A target that is neither a class nor ignored is an error.
    """
    options = {"label_smoothing": label_smoothing, "softcap": softcap, "z_loss": z_loss}
    return _reduced(logits, target, class_weight, ignore_index, reduction, **options)


@checked
def cross_entropy_argmax(
    logits: Tensor,
    target: Tensor,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy` and `logits.argmax(-1)`, from one pass. Ignored rows have an argmax too."""
    options = {"label_smoothing": label_smoothing, "softcap": softcap, "z_loss": z_loss}
    loss = _reduced(logits, target, class_weight, ignore_index, reduction, **options)
    return loss, logits.argmax(-1)

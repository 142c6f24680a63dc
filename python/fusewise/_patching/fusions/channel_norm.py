"""An RMSNorm over the channels of an image or a video, and the activation after it."""

import math
from typing import Any

from torch import Tensor

from ..._ops import functions as ops
from ..match import Found, fusion
from ..operands import are_floats, converts, is_channels_last
from ..read.terms import Term, is_number, may_be_tensor
from ..sites import later
from .activations import activated, activation
from .norms import checked_eps, normalised


def channel_norm(
    x: Any, weight: Any, bias: Any, scale: Any, options: dict[str, Any], dtype: Any
) -> Any:
    """`scale` is what multiplies the result of `F.normalize`, where that is the norm."""
    if not (are_floats(x, weight, bias) and x.ndim > 2 and converts(x.dtype, dtype)):
        return None
    of_channels = (x.shape[1], *[1] * (x.ndim - 2))
    for vector in (weight, bias):
        if vector is not None and vector.shape not in (of_channels, (1, *of_channels)):
            return None
    if scale is not None and not (is_number(scale) and math.isclose(scale, x.shape[1] ** 0.5)):
        return None
    if not (x.is_contiguous() or is_channels_last(x)):
        return None
    return later(_with_vectors, x, weight, bias, **options, out_dtype=dtype)


def _with_vectors(x: Tensor, *vectors: Tensor | None, **options: Any) -> Tensor:
    return ops.channel_rms_norm(x, *[v if v is None else v.flatten() for v in vectors], **options)


def _replace(found: Found) -> Term:
    found.require(found.layout == "kept" and found.is_weight("W"))
    found.require(not may_be_tensor(found["ROOT"]))
    bias = found["B"] if may_be_tensor(found["B"]) else None
    found.require(found.is_weight("B") if bias else found.constant("B", 0) == 0)
    eps = checked_eps(found)
    options = {"eps": eps} if found["ROOT"] is None else {"eps": 0.0, "min_norm": eps}
    operands = found.saved("X"), found["W"], bias, found["ROOT"], options, found.dtype
    return found.call("channel_rms_norm", channel_norm, *operands)


@fusion(
    activated("channel_norm(X, W, B, ROOT, OPTIONS, DTYPE)"),
    channel_norm,
    activation,
    through_casts=False,
)
def _activated(found: Found) -> Term:
    options = found["OPTIONS"] | {"act": found["ACT"], "beta": found["BETA"]}
    operands = found["X"], found["W"], found["B"], found["ROOT"], options, found.dtype
    return found.call(f"channel_rms_norm({found['ACT']})", channel_norm, *operands)


_NORM = f"(F.normalize(X, 2, 1, EPS) * ROOT | {normalised('X', 1)})"
FUSIONS = [fusion(f"{_NORM} * W + B | {_NORM} * W | {_NORM}")(_replace)]
ACTIVATED = [_activated]

"""GroupNorm, which then takes in its modulation, its activation and the add before it."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..._isolation import in_plain_eager
from ..._ops import functions as ops
from ..._options import Act
from ..match import Found, fusion
from ..operands import are_floats, converts, is_channels_last
from ..read.dtypes import dtype_of
from ..read.terms import Term, may_be_tensor
from ..sites import later
from .activations import activated, activation
from .norms import checked_eps


class Kind(NamedTuple):
    eps: float
    act: Act | None = None
    beta: float = 1.0


# The variables for the arguments of `group_norm` after x, but for the last.
ARGUMENTS = ("GROUPS", "W", "B", "TERM", "SCALE", "SHIFT", "KIND")


def group_norm(x: Any, *arguments: Any) -> Any:
    """The last argument is the result's dtype."""
    *operands, kind, dtype = arguments
    if not (are_floats(x) and x.ndim >= 2 and converts(x.dtype, dtype)):
        return None
    if not takes(x, x.shape[1], *operands) or (is_last := gives_channels_last(x)) is None:
        return None
    options = {**kind._asdict(), "channels_last": is_last, "out_dtype": dtype}
    return later(ops.group_norm, x, *operands, **options)


def takes(like: Tensor, channels: int, groups: Any, weight: Any, bias: Any, *others: Any) -> bool:
    """For an image with the samples and the dimensions of `like`."""
    if not (are_floats(like, weight, bias, *others) and type(groups) is int and groups > 0):
        return False
    of_channels = (channels, *[1] * (like.ndim - 2))
    shapes = (of_channels, (1, *of_channels), (like.shape[0], *of_channels))
    return (
        channels % groups == 0
        and all([t is None or t.shape == (channels,) for t in (weight, bias)])  # noqa: C419
        and all([t is None or t.shape in shapes for t in others])  # noqa: C419
    )


def gives_channels_last(x: Tensor) -> bool | None:
    """Whether PyTorch's result for x has its channels last. None if it is not known."""
    if x.is_contiguous():
        return False
    is_known = is_channels_last(x) and not is_compiling()
    return keeps_channels_last(x.device) if is_known else None


@functools.cache
def keeps_channels_last(device: torch.device) -> bool:
    """It depends on the device and on torch's version."""

    def trial() -> Tensor:
        return F.group_norm(torch.ones(2, 2, 2, 2, device=device).movedim(-1, 1), 1)

    return not in_plain_eager(trial).is_contiguous()


def _found(x: str = "X") -> str:
    return f"group_norm({x}, {', '.join(ARGUMENTS)}, DTYPE)"


def _call(found: Found, dtype: Any, **changes: Any) -> Term:
    x, *operands = (changes.get(name, found[name]) for name in ("X", *ARGUMENTS))
    act = operands[-1].act
    return found.call(
        f"group_norm({act})" if act else "group_norm", group_norm, x, *operands, dtype
    )


@fusion("F.group_norm(X, GROUPS, W, B, EPS)")
def _plain(found: Found) -> Term:
    return _call(found, found.dtype, X=found.saved("X"), KIND=Kind(checked_eps(found)))


@fusion(f"{_found()} * (1 + NEW_SCALE) + NEW_SHIFT", group_norm)
def _modulated(found: Found) -> Term:
    found.require(may_be_tensor(found["NEW_SCALE"]) and may_be_tensor(found["NEW_SHIFT"]))
    return _call(found, found.dtype, SCALE=found.saved("NEW_SCALE"), SHIFT=found.saved("NEW_SHIFT"))


@fusion(activated(_found()), group_norm, activation, through_casts=False)
def _activated(found: Found) -> Term:
    kind = found["KIND"]._replace(act=found["ACT"], beta=found["BETA"])
    return _call(found, found.dtype, KIND=kind)


@fusion(_found("SUM := LEFT + RIGHT"), group_norm, through_casts=False)
def _of_sum(found: Found) -> Term:
    """Such as a time embedding, which comes second."""
    image, term = found["SUM"].args
    found.require(found["LEFT"] is image and may_be_tensor(image) and may_be_tensor(term))
    dtype = dtype_of(found.root, found.inner.__contains__)
    return _call(found, dtype, X=found.saved("LEFT"), TERM=found.saved("RIGHT"))


FUSIONS, STAGES = [_plain], ([_modulated], [_activated], [_of_sum])

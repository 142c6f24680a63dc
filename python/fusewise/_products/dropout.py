"""Dropout inside other kernels, with the masks that torch would draw.

    keep = draw(x, p)
    y = drop(x, None, keep, act="gelu")

On a GPU the kernels make the mask as they go, in backward too, so it takes no memory.
"""

import functools

import torch
from torch import Tensor

from .._compat.ops import dropout_with_generator
from .._isolation import in_plain_eager
from .._schemas.overloads import with_fast_call
from .plain_autograd import runs_separately

_draw = torch.ops.fusewise._draw_dropout.default
drop = with_fast_call("_dropout", torch.ops.fusewise._dropout)
DROP_ADD_NORM = {
    norm: with_fast_call(name := f"_dropout_add_{norm}", getattr(torch.ops.fusewise, name))
    for norm in ("rms_norm", "layer_norm")
}
_MOST_ELEMENTS = 2**28
LONGEST_NORMED_ROW = 8192


def can_draw(x: Tensor, p: object, dtype: torch.dtype | None = None) -> bool:
    """For a dropout of x, or of a cast of it to `dtype`."""
    if torch.compiler.is_compiling() or type(p) is not float or not 0 < p < 1:
        return False
    if runs_separately(x) or x.ndim == 0 or x.numel() == 0 or not x.is_contiguous():
        return False
    if not x.is_cuda:
        return x.is_cpu
    fits = x.shape[-1] % 8 == 0 and x.numel() <= _MOST_ELEMENTS
    return fits and torch.float64 not in (x.dtype, dtype) and _draws_as_torch(x.device)


def draw(x: Tensor, p: float, dtype: torch.dtype | None = None) -> Tensor | None:
    """None if x is misaligned, for which torch has other masks."""
    if x.is_cuda and x.data_ptr() % 16:
        return None
    return _draw(x.shape, p, dtype or x.dtype, x.device)


@functools.cache
def _draws_as_torch(device: torch.device) -> bool:
    """torch does not promise which random number an element gets, and has changed that before."""
    return not torch.cuda.is_current_stream_capturing() and in_plain_eager(_compare_masks, device)


def _compare_masks(device: torch.device) -> bool:
    ours, theirs = (torch.Generator(device).manual_seed(1) for _ in range(2))
    # With the larger size, each of torch's threads takes several turns.
    for size in (1000, 5_000_000):
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.ones(size, dtype=dtype, device=device)
            found = drop(x, None, _draw(x.shape, 0.25, dtype, device, ours))
            is_same = torch.equal(found, dropout_with_generator(x, 0.75, theirs)[0])
            if not is_same or ours.get_offset() != theirs.get_offset():
                return False
    return True

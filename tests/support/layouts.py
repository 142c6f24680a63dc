"""The same values, laid out in memory in other ways."""

import torch

from support.bounds import bits

GUARD_BYTE = 0x5A
GUARD_ELEMENTS = 64


def strides_for(shape, order=None, gaps=None, step=1):
    """`order` lists the dimensions from the innermost, and `gaps` the elements left after each."""
    order = reversed(range(len(shape))) if order is None else order
    strides, stride = [0] * len(shape), step
    for i, d in enumerate(order):
        strides[d] = stride
        stride = stride * max(shape[d], 1) + (gaps[i] if gaps and i < len(gaps) else 0)
    return strides


def guarded(shape, strides, offset, dtype, device):
    """A view into a buffer of guard bytes, and the buffer."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size)
    count = (offset + span + 2 * GUARD_ELEMENTS) * dtype.itemsize
    buffer = torch.full((count,), GUARD_BYTE, dtype=torch.uint8, device=device)
    return buffer.view(dtype).as_strided(shape, strides, GUARD_ELEMENTS + offset), buffer


def assert_guards_intact(view, buffer):
    buffer = buffer.to("cpu", copy=True)
    whole = bits(buffer.view(view.dtype))
    pattern = bits(torch.full((view.itemsize,), GUARD_BYTE, dtype=torch.uint8).view(view.dtype))
    whole.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(pattern.item())
    assert (buffer == GUARD_BYTE).all(), "bytes outside out were written"


def laid_out(x, order=None, gaps=None, step=1, offset=0):
    """A leaf with x's values. Anything but a tensor is passed through."""
    if not isinstance(x, torch.Tensor):
        return x
    view, _ = guarded(x.shape, strides_for(x.shape, order, gaps, step), offset, x.dtype, x.device)
    return view.copy_(x.detach()).detach().requires_grad_(x.requires_grad)


def _rank(x):
    return getattr(x, "ndim", 0)


def _channels_last(x):
    return laid_out(x, [1, *range(_rank(x) - 1, 1, -1), 0] if _rank(x) > 1 else None)


LAYOUTS = {
    "offset_1": lambda x: laid_out(x, offset=1),
    "offset_4": lambda x: laid_out(x, offset=4),
    "aligned_rows": lambda x: laid_out(x, gaps=[16, 32, 8, 8, 8]),
    "misaligned_rows": lambda x: laid_out(x, gaps=[3, 1, 2]),
    "every_other": lambda x: laid_out(x, step=2),
    "reversed_dims": lambda x: laid_out(x, range(_rank(x))),
    "channels_last": _channels_last,
}

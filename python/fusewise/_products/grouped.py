"""One matrix product for each expert, as an op, so that a compiler need not look at the groups."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.registry import define_private

_MOST_GROUPS = 1023  # Of torch's kernel.


def _empty(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(*([] if b.ndim == 3 else [ends.shape[0]]), a.shape[0], b.shape[-1])


def _is_aligned(matrix: Tensor) -> bool:
    *outer, row, column = matrix.stride()
    if min(row, column) != 1 or max(row, column) < matrix.shape[-1 if column == 1 else -2]:
        return False
    steps = (*outer, max(row, column))
    return matrix.data_ptr() % 16 == 0 and all(s * matrix.itemsize % 16 == 0 for s in steps)


def _grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`ends` cuts a's rows into runs, one for each matrix of a 3-D b. Later rows are left unset.

    With a 2-D b it cuts the dimension that is summed, and the result has a matrix for each run.
    """
    takes = a.itemsize < 8 and 0 < ends.shape[0] <= _MOST_GROUPS and a.numel() * b.numel() > 0
    if takes and _is_aligned(a) and _is_aligned(b):
        return F.grouped_mm(a, b, offs=ends).contiguous()
    result = _empty(a, b, ends)
    for group, (begin, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            torch.mm(a[begin:end], b[group], out=result[begin:end])
        else:
            torch.mm(a[:, begin:end], b[begin:end], out=result[group])
    return result


grouped_product = define_private(
    "_grouped_product(Tensor a, Tensor b, Tensor ends) -> Tensor", _grouped_product, _empty
)

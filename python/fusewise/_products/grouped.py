"""One matrix product for each expert, as an op, so that a compiler need not look at the groups."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.registry import define_private

_MOST_GROUPS = 1023  # Of torch's kernel.
_ALIGNMENT = 16  # Of its rows, in bytes.


def _empty(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(*([] if b.ndim == 3 else [ends.shape[0]]), a.shape[0], b.shape[-1])


def _is_aligned(matrix: Tensor) -> bool:
    *outer, row, column = matrix.stride()
    if min(row, column) != 1 or max(row, column) < matrix.shape[-1 if column == 1 else -2]:
        return False
    steps = (*outer, max(row, column))
    return matrix.data_ptr() % _ALIGNMENT == 0 and all(
        s * matrix.itemsize % _ALIGNMENT == 0 for s in steps
    )


def _multiply(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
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


def _aligned(matrix: Tensor) -> Tensor:
    if _is_aligned(matrix):
        return matrix
    if matrix.stride(-2) == 1 and matrix.stride(-1) != 1:
        return _aligned(matrix.mT).mT
    *outer, columns = matrix.shape
    padded = matrix.new_empty(*outer, columns + -columns % (_ALIGNMENT // matrix.itemsize))
    return padded[..., :columns].copy_(matrix)


def _multiply_on_device(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return (
        _multiply(_aligned(a), _aligned(b), ends) if a.numel() > 0 else _empty(a, b, ends).zero_()
    )


_SCHEMA = "(Tensor a, Tensor b, Tensor ends) -> Tensor"
_on_device = define_private(f"_grouped_product{_SCHEMA}", _multiply_on_device, _empty)
# The tag has a compiler leave it out of its CUDA graphs.
_from_host = define_private(
    f"_grouped_product_from_host{_SCHEMA}", _multiply, _empty, torch.Tag.cudagraph_unsafe
)


def grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`ends` cuts a's rows into runs, one for each matrix of a 3-D b. Later rows are left unset.

    With a 2-D b it cuts the dimension that is summed, and the result has a matrix for each run.
    """
    # For all else, torch too reads `ends` and multiplies run by run.
    is_one_kernel = (
        a.is_cuda
        and a.dtype is torch.bfloat16
        and torch.cuda.get_device_capability(a.device)[0] in (9, 10)
        and 0 < ends.shape[0] <= _MOST_GROUPS
        and b.shape[-1] > 0
    )
    return (_on_device if is_one_kernel else _from_host)(a, b, ends)

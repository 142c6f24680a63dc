"""A linear layer reads its input where it lies, in inference, and so needs no copy of it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._products.autocast import autocasts
from ..._products.plain_autograd import runs_separately
from ..match import Found, fusion
from ..operands import are_floats
from ..read.terms import Term, has_op, is_step
from ..sites import later
from .mlp import require_matrices

LABEL = "no copy before a linear layer"
_FEWEST_ELEMENTS = 2**20  # With fewer, a copy costs less than a further product does.
MOST_SAMPLES = 4  # That get a product each.


def _takes(weight: Any, bias: Any, *inputs: Any) -> bool:
    if is_compiling() or torch.is_grad_enabled() or not are_floats(*inputs, weight, bias):
        return False
    x, width = inputs[0], sum(t.shape[-1:].numel() for t in inputs)
    if autocasts(x) or runs_separately(*inputs, weight, bias) or x.ndim < 2:
        return False
    is_alike = all(t.dtype is weight.dtype and t.shape[:-1] == x.shape[:-1] for t in inputs)
    fits = weight.shape[1:] == (width,) and (bias is None or bias.shape == weight.shape[:1])
    return is_alike and fits and x.shape[:-1].numel() * width >= _FEWEST_ELEMENTS


def _into(out: Tensor, rows: Tensor, columns: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(rows, columns, out=out)
    else:
        torch.addmm(bias, rows, columns, out=out)


def project_each_sample(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For samples that are not evenly spaced rows, in x or in `out`."""
    columns = weight.t()
    for to, rows in zip(out.unbind(), x.unbind(), strict=True):
        _into(to, rows, columns, bias)
    return out


def linear_of_tokens(x: Any, weight: Any, bias: Any) -> Any:
    """Of some of each sample's tokens. PyTorch would copy them, and then add the bias apart."""
    if not (_takes(weight, bias, x) and x.ndim == 3 and x.stride(2) == 1) or x.is_contiguous():
        return None
    return later(_of_tokens, x, weight, bias)


def _of_tokens(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(x) > MOST_SAMPLES:
        return torch.nn.functional.linear(x.contiguous(), weight, bias)
    return project_each_sample(x.new_empty(*x.shape[:2], len(weight)), x, weight, bias)


def linear_of_both(a: Any, b: Any, dim: Any, weight: Any, bias: Any) -> Any:
    """Of `cat([a, b], dim)`. The first product is rounded before the second adds to it."""
    if b is None or not (_takes(weight, bias, a, b) and dim in (-1, a.ndim - 1)):
        return None
    is_dense = a.is_contiguous() and b.is_contiguous() and a.shape[-1] % 8 == 0
    # A part of the sum might overflow float16.
    return later(_of_both, a, b, weight, bias) if is_dense and a.dtype is not torch.half else None


def _of_both(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out, width = a.new_empty(*a.shape[:-1], len(weight)), a.shape[-1]
    _into(rows := out.flatten(0, -2), a.flatten(0, -2), weight[:, :width].T, bias)
    rows.addmm_(b.flatten(0, -2), weight[:, width:].T)
    return out


@fusion("F.linear(X, W, B)", through_casts=False)
def _tokens(found: Found) -> Term:
    index: Any = found["X"].args[1] if has_op(found["X"], "getitem") else None
    found.require(has_op(index, "tuple") and all(has_op(part, slice) for part in index.args))
    require_matrices(found, "W")
    return found.call(LABEL, linear_of_tokens, found["X"], found["W"], found["B"])


@fusion("F.linear(torch.cat((FIRST, SECOND), DIM), W, B)", through_casts=False)
def _both(found: Found) -> Term:
    require_matrices(found, "W")
    found.require(not (is_step(found["DIM"]) or has_op(found["FIRST"], "star")))
    found.require(not has_op(found["SECOND"], "star"))
    operands = (found[name] for name in ("FIRST", "SECOND", "DIM", "W", "B"))
    return found.call(LABEL, linear_of_both, *operands)


FUSIONS = [_both, _tokens]

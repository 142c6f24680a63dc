"""An RMSNorm of the heads, and their rotary embedding."""

from typing import Any

from torch import Tensor

from ..._ops import functions as ops
from ..match import Found, fusion
from ..operands import laid_out
from ..read.terms import Term, term
from ..sites import later
from . import norms, rotary


def norm_rope(x: Any, dims: Any, of_norm: tuple[Any, ...], of_rope: tuple[Any, ...]) -> Any:
    """`dims` are those that are transposed between the two, if any."""
    if (normed := norms.call_of(x, *of_norm)) is None:
        return None
    kind, parameters, options = normed
    if (x := laid_out(x, kind.layout)) is None or (dims and x.ndim - 1 in dims):
        return None
    given = x.transpose(*dims) if dims else x
    if (turned := rotary.call_of(given, *of_rope)) is None:
        return None
    (heads, cos, sin), more = turned
    options |= more | {"out_dtype": more["out_dtype"] or options["out_dtype"]}
    if dims and heads is given:
        return later(_of_transposed, dims, x, cos, sin, *parameters, **options)
    return later(ops.rms_norm_rope, heads, cos, sin, *parameters, **options)


def _of_transposed(dims: tuple[int, int], x: Tensor, *operands: Any, **options: Any) -> Tensor:
    return ops.rms_norm_rope(x.transpose(*dims), *operands, **options)


_NORMED = norms.normed("X")


@fusion(
    f"rope({_NORMED} | {_NORMED}.transpose(FIRST, SECOND), {', '.join(rotary.ARGUMENTS)})",
    norms.norm,
    rotary.rope,
    through_casts=False,
)
def _replace(found: Found) -> Term:
    found.require(found["KIND"].op == "rms_norm")
    dims = None if found["FIRST"] is None else (found.constant("FIRST"), found.constant("SECOND"))
    found.require(-1 not in (dims or ()))
    of_norm, of_rope = (
        term("tuple", *(found[name] for name in names))
        for names in (norms.ARGUMENTS, rotary.ARGUMENTS)
    )
    return found.call("rms_norm_rope", norm_rope, found["X"], dims, of_norm, of_rope)


FUSIONS = [_replace]

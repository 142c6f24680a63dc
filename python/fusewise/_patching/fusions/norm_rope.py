"""An RMSNorm of the heads, and their rotary embedding."""

from typing import Any

from torch import Tensor

from ..._ops import functions as ops
from ..match import Found, fusion
from ..operands import laid_out
from ..read.terms import Term, term
from . import norms, rotary


def norm_rope(
    x: Any, dims: Any, of_norm: tuple[Any, ...], of_rope: tuple[Any, ...]
) -> Tensor | None:
    """`dims` are those that are transposed between the two, if any."""
    if (normed := norms.call_of(x, *of_norm)) is None:
        return None
    kind, parameters, options = normed
    if (x := laid_out(x, kind.layout)) is None or (dims and x.ndim - 1 in dims):
        return None
    if (turned := rotary.call_of(x.transpose(*dims) if dims else x, *of_rope)) is None:
        return None
    operands, more = turned
    more["out_dtype"] = more["out_dtype"] or options["out_dtype"]
    return ops.rms_norm_rope(*operands, *parameters, **{**options, **more})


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

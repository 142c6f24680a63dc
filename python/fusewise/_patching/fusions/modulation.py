"""A LayerNorm with the scale and the shift of a diffusion transformer after it."""

from ..match import Found, fusion
from ..read.terms import Term, may_be_tensor
from .norms import norm


@fusion(
    "norm(X, W, B, None, None, SHAPE, KIND, None, NORM_DTYPE) * (1 + SCALE) + SHIFT",
    norm,
)
def _replace(found: Found) -> Term:
    found.require(found["KIND"].op == "layer_norm")
    found.require(may_be_tensor(found["SCALE"]) and may_be_tensor(found["SHIFT"]))
    kind = found["KIND"] if found.layout == "kept" else found["KIND"]._replace(layout="other")
    kind = kind._replace(is_for_products=found.is_for_products)
    operands = found.saved("X"), found["W"], found["B"], found.saved("SCALE"), found.saved("SHIFT")
    return found.call("layer_norm", norm, *operands, found["SHAPE"], kind, None, found.dtype)


FUSIONS = [_replace]

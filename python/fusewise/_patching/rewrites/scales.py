"""A branch that is scaled on its way into an add: by a gate, or by LayerScale.

x + gate * y   →   add(x, multiply_later(gate, y))
"""

import ast
from collections.abc import Iterator
from typing import Any

from ..formulas.neighbours import Scaled, scaled
from ..formulas.pattern import OpCall
from ..operands import broadcasts_to, converts, promoted
from .body import Body, path_of
from .callees import Callee, Prepare
from .casts import drop_widening, unwidened, widened
from .flow import Binding
from .modulation import scale_of
from .passing import pass_through


def defer_scale(body: Body, add: ast.BinOp) -> list[Callee] | None:
    """Lets one of the addends be a `Scaled`. It gives the submodules that this takes over."""
    for addend, other in ((add.right, add.left), (add.left, add.right)):
        if isinstance(other, ast.Constant):
            continue
        for origin, dropouts in body.through_dropouts(addend, add):
            layer_scale = body.callee(origin, "scale")
            if isinstance(origin, ast.Call) and layer_scale and layer_scale.submodule:
                body.replace(origin, scale_later, layer_scale.prepare, origin.func, origin.args[0])
            elif isinstance(origin, ast.BinOp) and _is_gated_branch(body, origin):
                for factor in (origin.left, origin.right):
                    drop_widening(body, factor, origin)
                body.replace(origin, multiply_later, origin.left, origin.right)
            else:
                continue
            for call, _ in dropouts:
                body.replace(call, pass_through, call.func, call.args[0])
            drop_widening(body, other, add)
            return [layer_scale] if layer_scale else []
    return None


def _is_gated_branch(body: Body, product: ast.BinOp) -> bool:
    """A submodule's result times a tensor, or a modulation. Other products are mostly small."""
    if not (isinstance(product.op, ast.Mult) and body.is_free(product)):
        return False
    factors = (product.left, product.right)
    if any(map(scale_of, factors)):
        return True
    sources = [source for factor in factors for source in _sources(body, factor)]
    if any(isinstance(s, ast.Constant) or body.is_option(s) for s in sources):
        return False
    return any(_is_branch(body, source) for source in sources)


def _sources(body: Body, factor: ast.expr) -> Iterator[ast.expr | Binding]:
    match factor:
        case ast.Call(ast.Attribute(x, "float"), [], []):
            yield from body.flow.sources(x)
        case _:
            yield from body.flow.sources(factor)


def _is_branch(body: Body, source: ast.expr | Binding) -> bool:
    if isinstance(source, Binding):
        return source.unpacked is not None and any(
            _is_branch(body, whole) for whole in body.flow.sources(source.unpacked)
        )
    path = path_of(source.func) if isinstance(source, ast.Call) else None
    return path is not None and len(path) == 2 and path[0] == body.self_name


def scale_later(prepare: Prepare, layer_scale: Any, x: Any) -> Any:
    call = prepare(layer_scale, x)
    return call if isinstance(call, Scaled) else layer_scale(x)


def multiply_later(left: Any, right: Any) -> Any:
    (a, a_dtype), (b, b_dtype) = unwidened(left), unwidened(right)
    if a_dtype is not None and b_dtype is not None:
        dtype = promoted(a_dtype, b_dtype)
        if (product := scaled(a, b, dtype)) is not None or (
            product := scaled(b, a, dtype)
        ) is not None:
            return product
    return widened(left) * widened(right)


def add_product(left: Any, right: Any) -> OpCall | None:
    product, other = (left, right) if isinstance(left, Scaled) else (right, left)
    if not isinstance(product, Scaled):
        return None
    addend, dtype = unwidened(other)
    if dtype is None or not converts(dtype, product.dtype) or addend.device != product.x.device:
        return None
    if addend.ndim == 0 or not broadcasts_to(addend.shape, product.x.shape):
        return None
    options = {"out_dtype": promoted(dtype, product.dtype)}
    return OpCall("addcmul", addend, (product.x, product.gate), options)


def value_of(addend: Any) -> Any:
    return addend.run() if isinstance(addend, Scaled) else widened(addend)

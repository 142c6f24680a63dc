"""The norms on a residual stream.

    h = a + b                  h = stream.add(a, b, self.norm)
    y = self.norm(h)      →    y = stream.norm(self.norm, h)

The add runs both as one op, and keeps y for the next line. A norm whose input was not made by an
add, but goes into one later, adds the two gradients of that input in its own backward pass.
"""

import ast
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

import fusewise

from ..._compat import version_of
from ..._prenorm import fork_norm
from ..formulas.neighbours import Scaled
from ..operands import converts, is_dense_float, is_like, is_row_major, promoted
from .body import Body, has_one_argument
from .callees import Prepare
from .casts import Uncast, Widened, is_cast
from .scales import add_product, defer_scale, value_of

_STAND_INS = (Scaled, Widened)


def rewrite(body: Body) -> None:
    flow, adds = body.flow, list(body.operations(ast.Add))
    norms, joins, detours = [], [], []
    fused: dict[ast.BinOp, tuple[Any, ...]] = {}
    for call, norm in body.calls("norm"):
        if not has_one_argument(call):
            continue
        sources = flow.sources(call.args[0])
        earlier = {
            add: branches
            for add in adds
            if add in sources and add not in fused and flow.always_leads_to(add, call)
            if (branches := flow.detours(add, call)) is not None
        }
        later = [
            add
            for add in adds
            if flow.leads_to(call, add) and sources in map(flow.sources, (add.left, add.right))
        ]
        if earlier:
            fused |= {add: (norm.prepare, call.func, _is_seen(body, add)) for add in earlier}
            joins += later if any(fused[add][2] for add in earlier) else []
            detours += [branch.test for branches in earlier.values() for branch in branches]
            body.note(call, f"add_{norm.name}", norm)
        elif later:
            joins += later
            body.note(call, "residual gradient", norm._replace(formula=None))
        else:
            continue
        norms.append((call, norm))
    scaled = {add: found for add in adds if (found := defer_scale(body, add)) is not None}
    for add, layer_scales in scaled.items():
        body.note(add, "addcmul", *layer_scales)
    if not norms and not scaled:
        return
    stream = body.state(Stream)
    for call, norm in norms:
        body.replace(call, stream.method("norm"), norm.prepare, call.func, call.args[0])
    for add in dict.fromkeys([*fused, *joins, *scaled]):
        method = "add_uncast" if add in scaled and is_cast(body, add) else "add"
        after = fused.get(add, ()) if method == "add" else ()
        body.replace(add, stream.method(method), add.left, add.right, *after)
    for test in dict.fromkeys(detours):
        body.wrap(test, stream.method("forget_if"))


def _is_seen(body: Body, add: ast.BinOp) -> bool:
    """Whether the sum goes where someone might ask for its gradient, or change it in place.

    After one op for both steps, the sum's own gradient lacks what comes through the norm.
    """
    for use in body.flow.uses(add):
        parent = body.flow.parent_of(use)
        is_added = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add)
        is_read = body.flow.attribute_of(use) in ("dtype", "shape", "device", "ndim")
        if not (is_added or is_read or body.callee(parent, "norm", "absent")):
            return True
    return False


class Stream:
    def __init__(self) -> None:
        self._normed: tuple[Any, Tensor, Tensor] | None = None
        self._forks: list[tuple[Tensor, int, Tensor]] = []

    def norm(self, prepare: Prepare, norm: Any, x: Any) -> Any:
        ready, self._normed = self._normed, None
        if ready is not None and ready[0] is norm and ready[1] is x:
            return ready[2]
        call = prepare(norm, x)
        if call is None:
            return norm(x)
        if not (torch.is_grad_enabled() and x.requires_grad and call.x is x) or is_compiling():
            return call.run()
        y, carried = fork_norm(call.name, x, *call.operands, **call.options)
        self._forks.append((x, version_of(x), carried))
        return y

    def add(
        self,
        a: Any,
        b: Any,
        prepare: Prepare | None = None,
        norm: Any = None,
        is_seen: bool = False,
    ) -> Any:
        if is_seen and torch.is_grad_enabled():
            prepare = None
        if self._forks:
            a, b = self._carried(a), self._carried(b)
        if isinstance(a, _STAND_INS) or isinstance(b, _STAND_INS):
            return self._add_scaled(a, b, prepare, norm)
        call = None if prepare is None else _norm_of_sum(prepare, norm, a, b)
        if call is None:
            return a + b
        y, total = getattr(fusewise, f"add_{call.name}")(a, b, *call.operands, **call.options)
        self._normed = norm, total, y
        return total

    def add_uncast(self, a: Any, b: Any) -> Any:
        call = add_product(self._carried(a), self._carried(b))
        return value_of(a) + value_of(b) if call is None else Uncast(call)

    def _add_scaled(self, a: Any, b: Any, prepare: Prepare | None, norm: Any) -> Any:
        product = add_product(a, b)
        if product is None:
            return value_of(a) + value_of(b)
        residual, (x, gate) = product.x, product.operands
        call = None if prepare is None else _norm_of_sum(prepare, norm, x, residual)
        if (
            call is None
            or call.name != "layer_norm"
            or call.x.dtype is not product.options["out_dtype"]
        ):
            return product.run()
        weight, bias = call.operands
        y, total = fusewise.add_layer_norm(x, residual, weight, bias, gate, **call.options)
        self._normed = norm, total, y
        return total

    def forget_if(self, condition: Any) -> bool:
        """For a branch between an add and its norm, which might change the sum in place."""
        if condition:
            self._normed = None
            return True
        return False

    def _carried(self, addend: Any) -> Any:
        """The same values, by way of the norm that they went into."""
        for x, version, carried in self._forks:
            if addend is x and version_of(x) == version:
                return carried
        return addend


def _norm_of_sum(prepare: Prepare, norm: Any, a: Any, b: Any) -> Any:
    if not (is_dense_float(a) and is_like(b, a) and converts(a.dtype, b.dtype)):
        return None
    if not (is_row_major(a) and is_row_major(b)):
        return None
    # The norm's options may depend on the dtype of the sum, which the wider addend has.
    dtype = promoted(a.dtype, b.dtype)
    like_sum = a if a.dtype is dtype else b
    return prepare(norm, like_sum) if like_sum.dtype is dtype else None

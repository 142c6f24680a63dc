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
from ..operands import converts, is_dense_float, is_like
from .body import Body
from .callees import Prepare


def rewrite(body: Body) -> None:
    flow, adds = body.flow, list(body.operations(ast.Add))
    norms, joins, detours = [], [], []
    fused: dict[ast.BinOp, tuple[Any, ...]] = {}
    for call, norm in body.calls("norm"):
        if len(call.args + call.keywords) > 1:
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
            fused |= dict.fromkeys(earlier, (norm.prepare, call.func))
            detours += [branch.test for branches in earlier.values() for branch in branches]
            body.note(call, f"add_{norm.name}", norm)
        elif later:
            joins += later
            body.note(call, "residual gradient", norm._replace(formula=None))
        else:
            continue
        norms.append((call, norm))
    if not norms:
        return
    stream = body.state(Stream)
    for call, norm in norms:
        body.replace(call, stream.method("norm"), norm.prepare, call.func, call.args[0])
    for add in dict.fromkeys([*fused, *joins]):
        body.replace(add, stream.method("add"), add.left, add.right, *fused.get(add, ()))
    for test in dict.fromkeys(detours):
        body.wrap(test, stream.method("forget_if"))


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
        if not (torch.is_grad_enabled() and x.requires_grad) or is_compiling():
            return call.run()
        y, carried = fork_norm(call.name, x, *call.operands, **call.options)
        self._forks.append((x, version_of(x), carried))
        return y

    def add(self, a: Any, b: Any, prepare: Prepare | None = None, norm: Any = None) -> Any:
        if self._forks:
            a, b = self._carried(a), self._carried(b)
        if prepare is None or not (
            is_dense_float(a) and is_like(b, a) and converts(a.dtype, b.dtype)
        ):
            return a + b
        # The norm's options may depend on the dtype of the sum, which the wider addend has.
        dtype = a.dtype if a.dtype is b.dtype else torch.promote_types(a.dtype, b.dtype)
        like_sum = a if a.dtype is dtype else b
        call = prepare(norm, like_sum) if like_sum.dtype is dtype else None
        if call is None:
            return a + b
        y, total = getattr(fusewise, f"add_{call.name}")(a, b, *call.operands, **call.options)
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

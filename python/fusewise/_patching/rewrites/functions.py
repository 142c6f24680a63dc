"""Calls of functions that are one of our ops, such as `F.gelu` or a library's rotary embedding.

An RMSNorm whose result goes only into a rotary embedding waits for it, and the two run as one op.
"""

import ast
from collections.abc import Iterator
from typing import Any

from ..formulas.activations import ONLY_IN_GATES
from ..formulas.rotary import Normed
from ..operands import shares_memory
from ..stamps import stamp_of
from .body import Body
from .callees import Callee, Prepare


def rewrite(body: Body) -> None:
    for call, function in list(body.calls("rope")) + list(body.calls(*_OTHER_ROLES)):
        if (
            function.submodule is not None
            or function.name in ONLY_IN_GATES
            or not body.is_free(call)
        ):
            continue
        norms = list(_norms_before(body, call, function)) if function.role == "rope" else []
        for norm_call, norm, exposed in norms:
            args = norm.prepare, exposed, norm_call.func, *norm_call.args
            body.replace(norm_call, norm_later, *args, keywords=norm_call.keywords)
            body.note(call, "rms_norm_rope", norm)
        body.replace(call, run, function.prepare, call.func, *call.args, keywords=call.keywords)
        if all(norm.obstacle for _, norm, _ in norms):
            body.note(call, function.name)


_OTHER_ROLES: Any = ("activation", "norm", "gated norm", "gate", "router")


def _norms_before(
    body: Body, rope: ast.Call, function: Callee
) -> Iterator[tuple[Any, Callee, Any]]:
    assert function.formula is not None
    pending = []
    for parameter, argument in zip(function.formula.parameters, rope.args, strict=False):
        if isinstance(argument, ast.Starred):
            break
        pending += [argument] if parameter in function.formula.data else []
    while pending:
        for origin in body.flow.origins(pending.pop(0)):
            match origin:
                case ast.Call(ast.Attribute(inner, "transpose"), [_, _], []):
                    pending.append(inner)
                case ast.Call() if norm := body.callee(origin, "norm"):
                    if norm.name == "rms_norm" and (exposed := body.exposed(origin, rope)):
                        yield origin, norm, exposed


def norm_later(prepare: Prepare, exposed: Any, norm: Any, /, *args: Any, **keywords: Any) -> Any:
    call = prepare(norm, *args, **keywords)
    if call is None or call.name != "rms_norm" or shares_memory(call.x, exposed):
        return norm(*args, **keywords)
    return Normed(call, stamp_of(call.x, *call.operands))


def run(prepare: Prepare, function: Any, /, *args: Any, **keywords: Any) -> Any:
    call = prepare(function, *args, **keywords)
    if call is None or getattr(call, "in_place", False):
        return function(*[a.take().run() if isinstance(a, Normed) else a for a in args], **keywords)
    return call.run()

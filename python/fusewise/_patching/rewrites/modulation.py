"""A norm with the modulation of a diffusion transformer after it, or with casts around it.

self.norm(x) * (1 + scale) + shift   →   modulate(norm_later(self.norm, x), 1, scale, shift)
"""

import ast
from typing import Any

import torch

from ..formulas.pattern import OpCall
from ..operands import (
    is_broadcast_operand,
    is_row_major,
    promoted,
)
from .body import Body, has_one_argument
from .callees import Prepare
from .casts import Uncast, Widened, drop_widening, is_cast, widened


def rewrite(body: Body) -> None:
    for add in body.operations(ast.Add):
        match add.left:
            case ast.BinOp(normed, ast.Mult(), factor) if scale := scale_of(factor):
                _rewrite_modulated(body, add, normed, factor, scale)
    for call, norm in list(body.calls("norm")):
        if (
            has_one_argument(call)
            and is_cast(body, call)
            and drop_widening(body, call.args[0], call)
        ):
            body.replace(call, norm_uncast, norm.prepare, call.func, call.args[0])
            body.note(call, f"{norm.name} without casts", norm)


def scale_of(factor: ast.expr) -> ast.expr | None:
    """The s of `1 + s`."""
    match factor:
        case ast.BinOp(ast.Constant(1), ast.Add(), s) | ast.BinOp(s, ast.Add(), ast.Constant(1)):
            return s
    return None


def _rewrite_modulated(
    body: Body, add: ast.BinOp, normed: ast.expr, factor: Any, scale: ast.expr
) -> None:
    for call in body.flow.origins(normed):
        norm = body.callee(call, "norm")
        if not (isinstance(call, ast.Call) and norm and norm.name == "layer_norm"):
            continue
        if has_one_argument(call) and body.flow.is_quiet(call, add) and body.is_free(add.left):
            drop_widening(body, call.args[0], call)
            body.replace(call, norm_later, norm.prepare, call.func, call.args[0])
            one = factor.left if scale is factor.right else factor.right
            body.replace(add, modulate, normed, one, scale, add.right, is_cast(body, add))
            body.claim(add.left)
            body.note(add, "modulated layer_norm", norm)
            return


def norm_later(prepare: Prepare, norm: Any, x: Any) -> Any:
    if not isinstance(x, Widened):
        call = prepare(norm, x)
        return call if isinstance(call, OpCall) else norm(x)
    call = prepare(norm, torch.empty_like(x.x, dtype=torch.float32)) if is_row_major(x.x) else None
    if not isinstance(call, OpCall):
        return norm(widened(x))
    options = {name: value for name, value in call.options.items() if name != "round_before_weight"}
    return OpCall(call.name, x.x, call.operands, options)


def norm_uncast(prepare: Prepare, norm: Any, x: Any) -> Any:
    y = norm_later(prepare, norm, x)
    return Uncast(y) if isinstance(y, OpCall) else y


def modulate(normed: Any, one: float, scale: Any, shift: Any, uncast: bool) -> Any:
    if not isinstance(normed, OpCall):
        return normed * (one + scale) + shift
    if not (
        normed.name == "layer_norm"
        and is_broadcast_operand(scale, normed.x)
        and is_broadcast_operand(shift, normed.x)
    ):
        return normed.run() * (one + scale) + shift
    dtype = promoted(normed.options["out_dtype"], scale.dtype, shift.dtype)
    operands = (*normed.operands, scale, shift)
    call = OpCall("layer_norm", normed.x, operands, {**normed.options, "out_dtype": dtype})
    return Uncast(call) if uncast else call.run()

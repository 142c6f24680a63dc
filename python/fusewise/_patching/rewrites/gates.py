"""`act(a) * b`, and the projection after it.

    self.down(self.act(a) * b)   →   project_gate(self.down, gate(activate_later(self.act, a), b))

Each helper stands where the original operation did, and either runs it or hands on a stand-in.
"""

import ast
from typing import Any

from torch import Tensor

from ..._submodules import gate_and_project
from ..formulas.activations import ONLY_IN_GATES, Activation
from ..operands import broadcasts_to, converts, is_dense_float, promoted, shares_memory
from ..stamps import check_unchanged, stamp_of
from .body import Body, State
from .callees import Callee, Prepare, Site
from .flow import Binding
from .passing import Gated, pass_through


def rewrite(body: Body) -> None:
    gates: dict[ast.BinOp, tuple[ast.Call, Callee, ast.expr, ast.expr]] = {}
    for product in body.operations(ast.Mult):
        if found := _activated(body, product):
            gates[product] = found
    projections = {}
    for call, projection in body.calls("projection"):
        for origin, dropouts in body.through_dropouts(call.args[0], call, ("dtype", "to")):
            projections[origin] = [*dropouts, (call, projection)]

    operands = {operand for call, _, up, _ in gates.values() for operand in (call.args[0], up)}
    for product, (call, activation, up, exposed) in gates.items():
        may_overwrite = body.projects(call.args[0])
        checks = activation.prepare, may_overwrite, exposed
        body.replace(call, activate_later, *checks, call.func, *call.args, keywords=call.keywords)
        halves = _halves(body, call.args[0], up, operands)
        after = projections.get(product, [])
        helper = gate_later if after else gate
        body.replace(product, helper, product.left, product.right, halves and halves.node)
        for step, callee in after:
            step_helper = project_gate if callee.role == "projection" else pass_through
            body.replace(step, step_helper, step.func, step.args[0])
        called = [callee.submodule for _, callee in after if callee.obstacle or callee.formula]
        op = "gated_linear" if after and not called else "gated_act"
        before = f" before the module {called[0]}" if called else ""
        body.note(product, f"{op}({activation.name}){before}", activation)


def _activated(
    body: Body, product: ast.BinOp
) -> tuple[ast.Call, Callee, ast.expr, ast.expr] | None:
    for side, up in ((product.left, product.right), (product.right, product.left)):
        origins = body.flow.origins(side)
        if len(origins) != 1 or not all(map(_is_computed, body.flow.sources(up))):
            continue
        call = origins[0]
        if isinstance(call, ast.Call) and (activation := body.callee(call, "activation")):
            # PyTorch keeps only their result for backward, so their input may be overwritten later.
            is_risky = activation.name in ONLY_IN_GATES and not _is_private(body, call.args[0])
            if not is_risky and (exposed := body.exposed(call, product)):
                return call, activation, up, exposed
        elif isinstance(call, ast.Call) and (other := body.callee(call, "other")):  # noqa: SIM102
            if body.projects(call.args[0]) and body.projects(up):
                body.sites.append(Site("", f"no fused gate has its activation, {other.name}"))
    return None


def _is_computed(source: ast.expr | Binding) -> bool:
    """An argument or an attribute is more likely a scale than the other half of a gate."""
    if isinstance(source, Binding):
        return source.unpacked is not None
    return isinstance(source, ast.Call | ast.BinOp | ast.Subscript)


def _is_private(body: Body, operand: ast.expr) -> bool:
    sources = body.flow.sources(operand)
    return bool(body.makers(operand)) or all(
        isinstance(source, ast.Subscript) or (isinstance(source, Binding) and source.unpacked)
        for source in sources
    )


def _halves(body: Body, a: ast.expr, b: ast.expr, operands: set[ast.expr]) -> State | None:
    """If the two come from one `chunk`, the op can take the whole, and make one gradient.

    `operands` are those of all gates. A half that goes elsewhere too must stay in the graph.
    """
    chunks: set[Any] = set()
    for source in body.flow.sources(a) | body.flow.sources(b):
        if not operands.issuperset(body.flow.uses(source)):
            return None
        if isinstance(source, ast.Subscript):
            chunks |= body.flow.sources(source.value)
        else:
            chunks.add(source.unpacked if isinstance(source, Binding) else None)
    match [*chunks]:
        case [
            ast.Call(
                ast.Attribute(ast.Name("torch"), "chunk"), [whole, ast.Constant(2), *dim]
            ) as call
        ]:
            chunk: ast.expr | None = call.func
        case [ast.Call(ast.Attribute(whole, "chunk"), [ast.Constant(2), *dim]) as call]:
            chunk = None
        case _:
            return None
    if any(keyword.arg != "dim" for keyword in call.keywords):
        return None
    if call not in body.shared:
        body.shared[call] = halves = body.state(Halves)
        body.replace(call, halves.method("cut_in_two"), chunk, whole, *dim, keywords=call.keywords)
    return body.shared[call]


class Halves:
    """Remembers what was cut in two."""

    def __init__(self) -> None:
        self.cut: tuple[Any, int, Any] | None = None

    def cut_in_two(self, chunk: Any, whole: Any, *args: Any, **keywords: Any) -> Any:
        """`chunk` is the function, or None for the method."""
        if chunk is None:
            parts = whole.chunk(2, *args, **keywords)
        else:
            parts = chunk(whole, 2, *args, **keywords)
        dim = args[0] if args else keywords.get("dim", 0)
        if is_dense_float(whole) and whole.shape[dim] % 2 == 0:
            self.cut = whole, dim, parts
        return parts


def activate_later(
    prepare: Prepare, may_overwrite: bool, exposed: Any, activation: Any, /, *args: Any, **keys: Any
) -> Any:
    call = prepare(activation, *args, **keys)
    if call is None or (call.in_place and not may_overwrite) or shares_memory(call.x, exposed):
        return activation(*args, **keys)
    return call._replace(stamp=stamp_of(call.x))


def gate_later(left: Any, right: Any, halves: Halves | None) -> Any:
    cut = None
    if halves is not None:
        cut, halves.cut = halves.cut, None
    is_left = isinstance(left, Activation)
    if not (is_left or isinstance(right, Activation)):
        return left * right
    activation, up = (left, right) if is_left else (right, left)
    check_unchanged(activation.stamp, activation.name)
    if not _can_gate(activation.x, up):
        return activation.run() * up if is_left else up * activation.run()
    dtype = promoted(activation.dtype, up.dtype)
    options = {"act": activation.name, "beta": activation.beta, "out_dtype": dtype}
    if cut is not None:
        whole, dim, (first, second) = cut
        swap = activation.x is second and up is first
        if swap or (activation.x is first and up is second):
            return Gated(whole, None, {**options, "dim": dim, "swap": swap})
    return Gated(activation.x, up, options)


def _can_gate(x: Tensor, up: Any) -> bool:
    if not (is_dense_float(up) and up.device == x.device and converts(x.dtype, up.dtype)):
        return False
    a, b = x.shape, up.shape
    return a == b or (len(a) > 0 and len(b) > 0 and (broadcasts_to(a, b) or broadcasts_to(b, a)))


def gate(left: Any, right: Any, halves: Halves | None) -> Any:
    product = gate_later(left, right, halves)
    return product.run() if isinstance(product, Gated) else product


def project_gate(projection: Any, x: Any) -> Any:
    if isinstance(x, Gated):
        return gate_and_project(x.x, x.up, projection, **x.options)
    return projection(x)

"""The head of a language model, and transformers' causal loss.

    logits = self.lm_head(h)                    logits = head.project(self.lm_head, h, ...)
    loss = self.loss_function(logits, ...)  →   loss = head.loss(self.loss_function, logits, ...)
    return Output(logits=logits)                return Output(logits=head.returned(logits))

The first and the last line change only if the logits need not be kept.
"""

import ast
from typing import Any

from ..causal_loss import Head
from .body import Body, path_of
from .callees import Site

LOSS = ("self", "loss_function")


def rewrite(body: Body, stock: Any, keep_logits: bool) -> None:
    """`stock` is the library's loss function, which `Head` has been checked against."""
    calls = [n for n in body.flow.order if isinstance(n, ast.Call) and path_of(n.func) == LOSS]
    if not calls:
        return
    head = body.state(Head, stock)
    for call in calls:
        body.replace(call, head.method("loss"), call.func, *call.args, keywords=call.keywords)
    uses = None if keep_logits or len(calls) > 1 else _Uses(body, calls[0])
    if uses is None or not uses.are_known:
        body.note(calls[0], "cross_entropy")
        if not keep_logits:
            body.sites.append(Site("", "its code needs the logits, so they are kept"))
        return

    for call, projection in uses.projections:
        context = (ast.Name(name, ast.Load()) for name in (body.self_name, "labels"))
        body.replace(call, head.method("project"), call.func, call.args[0], *context)
        body.note(calls[0], "linear_cross_entropy", projection)
        if projection.obstacle:
            body.note(calls[0], "cross_entropy")
    for call in uses.tanh:
        body.replace(call, ast.Attribute(call.args[0], "tanh", ast.Load()))
    for name in uses.returned:
        body.wrap(name, head.method("returned"))


class _Uses:
    """All that happens to the logits. Each step must be one that `Logits` can stand in for."""

    def __init__(self, body: Body, loss: ast.Call) -> None:
        self._body, self._loss = body, loss
        self.projections: list[Any] = []
        self.tanh: list[ast.Call] = []
        self.returned: list[ast.Name] = []
        self._steps: list[ast.Name] = []
        logits = [*loss.args[:1], *(k.value for k in loss.keywords if k.arg == "logits")]
        self.are_known = (
            "labels" in body.flow.parameters
            and len(logits) == 1
            and self._follow(logits[0])
            and all(map(self._is_expected, self._readers()))
        )

    def _follow(self, node: ast.expr) -> bool:
        """Back to the head."""
        flow = self._body.flow
        match node:
            case ast.Name() if node in self._steps:
                return True
            case ast.Name():
                self._steps.append(node)
                values = [binding.value for binding in flow.reaching[node]]
                return flow.is_tracked(node) and all(
                    v and self._follow(v) for v in values or [None]
                )
            case ast.BinOp(logits, ast.Mult() | ast.Div(), ast.Attribute() | ast.Constant()):
                return self._follow(logits)
            case ast.Call(ast.Attribute(ast.Name("torch"), "tanh"), [logits], []):
                self.tanh.append(node)
                return self._follow(logits)
            case ast.Call(ast.Attribute(logits, "float" | "tanh"), [], []):
                return self._follow(logits)
            case ast.Call() if projection := self._body.callee(node, "projection"):
                self.projections += [(node, projection)] * (
                    (node, projection) not in self.projections
                )
                return flow.leads_to(node, self._loss) and flow.is_quiet(node, self._loss)
        return False

    def _readers(self) -> set[ast.Name]:
        bindings = (b for name in self._steps for b in self._body.flow.reaching[name])
        return {reader for binding in bindings for reader in binding.readers}

    def _is_expected(self, name: ast.Name) -> bool:
        if name in self._steps or self._body.flow.attribute_of(name) in ("device", "dtype"):
            return True
        for node in self._body.flow.order:
            match node:
                case ast.keyword("logits", value) | ast.Tuple([value]) if value is name:
                    if self._is_in_result(node):
                        self.returned.append(name)
                        return True
        return False

    def _is_in_result(self, part: ast.AST) -> bool:
        """An argument of the call that is returned, or `(logits,) + rest` that only is returned."""
        flow = self._body.flow
        match flow.parent_of(part):
            case ast.Call(ast.Name()) as call if isinstance(part, ast.keyword):
                return isinstance(flow.parent_of(call), ast.Return)
            case ast.BinOp(left, ast.Add()) as joined if left is part:
                return all(map(self._is_returned, flow.uses(joined)))
        return False

    def _is_returned(self, node: ast.AST) -> bool:
        parent = self._body.flow.parent_of(node)
        if isinstance(parent, ast.BinOp | ast.IfExp):
            return self._is_returned(parent)
        return isinstance(parent, ast.Return)

"""Variables that are not needed any more, which would keep their tensors until the return.

y = self.out(attended)   →   y = self.out(attended)
                             attended = None
"""

import ast

from .body import Body
from .flow import VIEW_METHODS, Binding


def rewrite(body: Body) -> None:
    if any(map(_may_outlast_its_statement, body.flow.order)):
        return
    reads = body.flow.reaching
    # Any other object might act when it is destroyed.
    others = {
        read.id
        for read, bindings in reads.items()
        if not (
            bindings and body.flow.is_tracked(read) and all(_is_result(body, b) for b in bindings)
        )
    }
    body.release({read.id for read in reads} - others)


def _may_outlast_its_statement(node: ast.AST) -> bool:
    """Work on another stream, or through an address, counts on the variable to keep the memory."""
    name = getattr(node, "attr", None) or getattr(node, "id", "")
    return isinstance(node, ast.With) or "stream" in name.lower() or name == "data_ptr"


def _is_result(body: Body, binding: Binding) -> bool:
    """Whether a submodule or an operator made its value."""
    value = binding.value or binding.unpacked
    while True:
        match value:
            case ast.Call(ast.Attribute(viewed, method)) if method in VIEW_METHODS:
                value = viewed
            case _:
                return isinstance(value, ast.BinOp) or body.calls_submodule(value)

"""A norm whose input goes on to an add, as in a pre-norm block.

Autograd would add the two gradients of that input in a pass of its own. Here the add gets it by way
of the norm, whose backward adds them.
"""

from functools import partial
from typing import Any

from ..._products.forked_norm import fork_norm
from ..match import RETURNED, Graph
from ..operands import is_row_major
from ..read.terms import Term, call, has_op, substituted, subterms, term
from ..sites import for_training, later
from .addcmul import addcmul
from .norms import call_of, norm


@for_training
def forked_norm(x: Any, *arguments: Any) -> Any:
    """The norm of x, and x."""
    if (found := call_of(x, *arguments)) is None:
        return None
    kind, parameters, options = found
    return later(fork_norm, kind.op, x, *parameters, **options) if is_row_major(x) else None


def _is_made_from(value: Any, source: Term) -> bool:
    return source in subterms([value], lambda step: step.position > source.position)


def _rejoins(user: Term, x: Term, y: Term) -> bool:
    """Whether it adds x to what is made from y. Only then do their gradients come together."""
    steps = user.args[0] if has_op(user, "getitem") and user.args[0].fusion else user
    while steps.fusion and steps.op is not addcmul:
        steps = steps.fusion.fallback
    if steps.op == "add" or (steps.op == "tuple" and steps is not user):
        user = steps if steps.op == "add" else steps.args[1]  # The sum of an add and a norm.
    if has_op(user, "add"):
        return any(a is x and _is_made_from(b, y) for a, b in (user.args, user.args[::-1]))
    is_scaled = has_op(user, addcmul) and user.args[0] is x
    return is_scaled and any(_is_made_from(factor, y) for factor in user.args[1:3])


def _branch(graph: Graph, y: Term) -> list[str]:
    return [name for name, value in graph.outputs.items() if _is_made_from(value, y)]


def only_rejoins(graph: Graph, x: Term, y: Term, inner: set[Term]) -> bool:
    """Whether x has no use but in the inner steps, and in adds of what is made from y."""
    users = (user for user in graph.users[x] if user.is_data and user not in inner)
    names = graph.names_of(x)
    return (
        all(_rejoins(user, x, y) for user in users)
        and RETURNED not in names
        and graph.around.later.only_rejoins(names, _branch(graph, y))
    )


def _is_new_or(add: Term, live: set[Term], step: Term) -> bool:
    """The steps of a fallback are copies, and not among those of the graph."""
    return step is add or step not in live


def fuse(graph: Graph) -> None:
    for y in [step for step in graph.steps if step.op is norm]:
        x, rest, branch = y.args[0], graph.around.later, _branch(graph, y)
        adds = [user for user in graph.users[x] if _rejoins(user, x, y)]
        names = [n for n in graph.names_of(x) if n in rest.live and rest.only_rejoins([n], branch)]
        if not (adds or names) or graph.may_change_later(x) or graph.is_overwritten([x], {y}):
            continue
        assert y.fusion is not None
        live = {x, *graph.steps}
        carried = term("same", x).spelt("{0}", x)
        carried.line, carried.position, carried.key = y.line, y.position, x.key
        graph.fuse(y.fusion.label, call(forked_norm, *y.args), [y, carried], [y])
        graph.outputs.update(dict.fromkeys(names, carried))
        for add in adds:
            add.become(substituted(add, {x: carried}, partial(_is_new_or, add, live)))
        graph.survey()

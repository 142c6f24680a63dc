"""Autograd's graph of a captured call, and whether one node can stand for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._compat.graphs import python_function_of
from .._extension import Observer
from .keys import Refusal


class Wiring(NamedTuple):
    """That node's edges."""

    sources: list[int]
    """The places, among the inputs and then the module's tensors, of those that get gradients."""
    constants: list[int]
    """The places of the results that have no gradient."""
    inner: list[int]
    """Those of the results from which others were computed."""


class Tape:
    def __init__(
        self, results: Sequence[Tensor], sources: Sequence[Tensor], inputs: int, observer: Observer
    ) -> None:
        """The first so many `sources` are the inputs."""
        self.inputs, self.observer = sources[:inputs], observer
        nodes = _nodes_of([result.grad_fn for result in results if result.grad_fn])
        leaves = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
        reached = [
            i for i, source in enumerate(sources) if leaves.pop(id(source), None) is not None
        ]
        if not all(map(observer.has_made, leaves.values())):
            raise Refusal("it trains a tensor that is no parameter of the module")
        if any(t.grad_fn is None and t.requires_grad for t in results) or (nodes and not reached):
            raise Refusal("it makes a tensor that needs a gradient")
        # A reentrant checkpoint hides its parameters, and adds to their gradients by itself.
        hides = sum(source.requires_grad for source in sources) > len(reached)
        if any(_may_reenter(python_function_of(node), hides) for node in nodes):
            raise Refusal("it holds a reentrant checkpoint, or a Function that may be one")

        feeding = {edge for node in nodes for edge in node.next_functions}
        self.results, self.sources = list(results), [sources[i] for i in reached]
        self.wiring = Wiring(
            reached,
            [i for i, result in enumerate(results) if not result.requires_grad],
            [i for i, t in enumerate(results) if t.grad_fn and (t.grad_fn, t.output_nr) in feeding],
        )


def _may_reenter(function: type | None, hides: bool) -> bool:
    if function is None or function.__module__.startswith("fusewise."):
        return False
    return hides or "checkpoint" in function.__name__.lower()


def _nodes_of(roots: Sequence[Any]) -> dict[Any, int]:
    """Each with the first root that leads to it."""
    owners: dict[Any, int] = {}
    groups = [{number} for number in range(len(roots))]
    for number, root in enumerate(roots):
        pending = [root]
        while pending:
            if (node := pending.pop()) not in owners:
                owners[node] = number
                pending += [earlier for earlier, _ in node.next_functions if earlier]
            elif node.next_functions and number not in groups[owners[node]]:
                joined = groups[number] | groups[owners[node]]
                for member in joined:
                    groups[member] = joined
    # Each could have a backward pass of its own, and one node has only one.
    if groups and len(groups[0]) < len(roots):
        raise Refusal("its results are trained apart")
    return owners

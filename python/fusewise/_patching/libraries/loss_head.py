"""The linear layer before a loss. With `keep_logits=False` the two run as one, without logits."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._compat.modules import has_global_hooks, hooks_of
from ..._loss_only import is_loss_only
from ..._products.autocast import autocast_dtype
from ..._products.loss import linear_cross_entropy
from ..._recomputation import as_in_forward
from ..fusions.activations import is_positive
from ..fusions.mlp import is_matrix
from ..match import RETURNED, Found, Graph
from ..operands import are_floats
from ..read.facts import STATE
from ..read.reader import Reader, Variables
from ..read.steps import memory_of
from ..read.terms import UNKNOWN, Term, attribute, has_op, may_be_tensor, present, subterms, term

_NO_EFFECT = "keep_logits=False has no effect"


def are_logits(x: Any, *others: Any) -> bool:
    """Not a DTensor: under `loss_parallel`, torch's loss keeps the classes split."""
    if not are_floats(x, *others):
        return False
    return x.ndim > 0 and not any([type(t).__name__ == "DTensor" for t in (x, *others)])  # noqa: C419


class Head(NamedTuple):
    """The logits are `(layer(x) + added)[index] * scale`, and then capped."""

    is_wanted: bool
    x: Any
    layer: Any
    """A weight and a bias, or a module that FSDP2 has sharded."""
    added: Any
    index: Any
    least_rank: int
    """Below it, `index` would reach the classes."""
    scale: float
    softcap: float | None
    skipped: int
    """How many values the code gets None for."""

    def shape(self) -> tuple[int, ...] | None:
        """Of the logits. None if they have to be made."""
        x, added, is_sharded = self.x, self.added, isinstance(self.layer, nn.Module)
        if not (self.is_wanted and are_logits(x, added, *(() if is_sharded else self.layer))):
            return None
        if not is_sharded and autocast_dtype(x) is not autocast_dtype(self.layer[0]):
            return None
        shape = _shape_of_product(x, self.layer.weight if is_sharded else self.layer[0])
        if x.ndim < self.least_rank:
            return None
        if added is not None and added.shape != (*[1] * (min(added.ndim, x.ndim) - 1), shape[-1]):
            return None
        return shape if self.index is None else (*x[self.index].shape[:-1], shape[-1])

    def loss(self, target: Tensor, options: dict[str, Any]) -> tuple[Tensor, torch.dtype]:
        """With the dtype that the layer's result would have had."""
        if not isinstance(self.layer, nn.Module):
            weight, bias = self.layer
            return self._loss(self.x, weight, bias, target, options), autocast_dtype(self.x)
        layer: Any = self.layer
        losses = []

        # Only inside its call is the weight whole. The hooks may round what it returns, so that is
        # empty, and serves to bring them the start of backward.
        def forward(x: Tensor) -> Tensor:
            losses.append(self._loss(x, layer.weight, layer.bias, target, options))
            return losses[0].flatten()[:0].to(autocast_dtype(x))

        vars(layer)["forward"] = forward
        try:
            empty = layer(self.x)
        finally:
            del vars(layer)["forward"]
        return losses.pop() + empty.sum(), empty.dtype

    def _loss(
        self, x: Tensor, weight: Tensor, bias: Any, target: Tensor, options: dict[str, Any]
    ) -> Tensor:
        if self.index is not None:
            x = x[self.index]
        if self.added is not None:
            added = self.added.flatten()
            bias = (added if bias is None else bias + added).to(weight.dtype)
        if abs(self.scale - 1) > 1e-12:
            x, bias = x * self.scale, None if bias is None else bias * self.scale
        return linear_cross_entropy(x, weight, target, bias, softcap=self.softcap, **options)

    def results(self, loss: Tensor) -> Any:
        return (loss, *[None] * self.skipped) if self.skipped else loss


def read_sharded(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    """A linear layer that FSDP2 has sharded by itself, as accelerate does with a head."""
    layer = present(callee)
    if not isinstance(layer, nn.Linear) or len(args) != 1 or keywords or not _is_sharded(layer):
        return UNKNOWN
    reader.facts.assume_type(callee)
    reader.facts.assume(term(_is_sharded, callee))
    step = Term("projection", (callee, *args), "{0}({1})", (callee, *args), is_data=True)
    return reader.steps.add_effect(step)


def _is_sharded(layer: nn.Module) -> bool:
    """Whether FSDP2's hooks are all that would see its result."""
    if is_dynamo_compiling() or has_global_hooks() or {"forward", STATE} & vars(layer).keys():
        return False
    hooks = [getattr(hook, "func", hook) for hook in hooks_of(layer)]
    homes = {str(getattr(hook, "__module__", None)) for hook in hooks}
    is_stock = (
        type(layer).forward is nn.Linear.forward and type(layer).__call__ is nn.Module.__call__
    )
    return is_stock and bool(homes) and all(h.startswith("torch.distributed.fsdp.") for h in homes)


def take_head(found: Found, of_any_width: bool = False) -> Term:
    """Adds the steps that make LOGITS to a match, and gives the parts of their `Head`."""
    graph = found.graph
    found.require(not graph.around.keep_logits)
    steps, parts = _steps_of_head(found)
    if steps[-1].op == "linear":
        x, weight, bias = steps[-1].args
        found.require(is_matrix(weight), f"{_NO_EFFECT} on a quantised head")
        layer = term("tuple", weight, bias)
    else:
        layer, x = steps[-1].args
        weight = attribute(layer, "weight", layer.value.weight)
    if not of_any_width and isinstance(present(weight), Tensor):
        widens = graph.facts.decide(term(_widens, weight).now(_widens(weight.value)))
        found.require(widens, f"{_NO_EFFECT}, since its logits are no larger than their input")

    found.inner.update(steps)
    is_needed = any(_is_needed(graph, step, found.inner) for step in steps)
    found.require(not is_needed, f"{_NO_EFFECT}, since its code needs the logits")
    look_past(graph, steps, _shapes(steps, x, weight), x)
    found.results += [step for step in steps if graph.is_used_outside(step, found.inner)]
    model = next(part for part in subterms([weight]) if has_op(part, "input"))
    return term("tuple", term(_skips_logits, model), x, layer, *parts, len(found.results) - 1)


def _skips_logits(model: nn.Module) -> bool:
    return model.training or as_in_forward(model, is_loss_only())


def _widens(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.shape[0] > weight.shape[1]


def _steps_of_head(found: Found) -> tuple[list[Term], tuple[Any, ...]]:
    """From the logits back to the product, and the fields of `Head` from `added` to `softcap`."""
    steps, step = [], found["LOGITS"]
    added, index, least_rank, scale, softcap = None, None, 0, 1.0, None
    while not _is_product(step):
        steps.append(step)
        other = step.args[-1] if isinstance(step, Term) else None
        if has_op(step, "mul", "div") and added is None and is_positive(present(other)):
            factor = found.graph.facts.constant(other)
            scale = scale * factor if step.op == "mul" else scale / factor
        elif has_op(step, "tanh") and added is None and softcap is None:
            softcap = scale
        elif has_op(step, "add") and added is None and _is_parameter(other):
            added = other
        elif has_op(step, "getitem") and index is None and (rank := _least_rank(other)):
            index, least_rank = other, rank
        else:
            is_copy = has_op(step, "contiguous") or (has_op(step, "to") and other is torch.float32)
            found.require(is_copy, f"{_NO_EFFECT} on this head")
        step = step.args[0]
    return [*steps, step], (added, index, least_rank, scale, softcap)


def _is_product(step: Any) -> bool:
    return has_op(step, "linear") or (
        has_op(step, "projection") and _is_sharded(step.args[0].value)
    )


def _is_parameter(value: Any) -> bool:
    return may_be_tensor(value) and isinstance(present(memory_of(value)), Tensor)


def _least_rank(index: Any) -> int | None:
    """Of a tensor whose last dimension these slices leave whole. None for any other index."""
    items = index.args if has_op(index, "tuple") else (index,)
    if not items or not all(item is ... or has_op(item, slice) for item in items):
        return None
    if items[-1] is ... or all(bound is None for bound in items[-1].args):
        return 1
    return None if ... in items else len(items) + 1


def _is_needed(graph: Graph, step: Term, inner: set[Term]) -> bool:
    """For more than its shape and its device, or to be returned beside the loss."""
    names, returned = graph.names_of(step), graph.outputs.get(RETURNED)
    if RETURNED in names or not all(map(graph.around.later.only_returns_logits, names)):
        return True
    return any(
        user.is_data or graph.is_used_outside(user, inner)
        for user in graph.users[step]
        if user not in inner
        and not (user is returned and has_op(user, "tuple") and len(user.args) > 1)
        and not (has_op(user, "attr") and user.args[1] in ("shape", "device"))
    )


def _shapes(steps: list[Term], x: Term, weight: Any) -> dict[Term, Term]:
    shapes, shape = {}, term(_shape_of_product, x, weight)
    for step in reversed(steps):
        if step.op == "add":
            shape = term(torch.broadcast_shapes, shape, attribute(step.args[1], "shape"))
        elif step.op == "getitem":
            shape = term(_shape_of_slice, shape, step.args[1])
        shapes[step] = shape
    return shapes


def _shape_of_product(x: Tensor, weight: Tensor) -> torch.Size:
    return x.shape[:-1] + weight.shape[:-1]


def _shape_of_slice(shape: torch.Size, index: Any) -> torch.Size:
    return torch.empty(shape, device="meta")[index].shape


def look_past(graph: Graph, steps: Iterable[Term], shapes: Mapping[Term, Term], x: Term) -> None:
    """Code that reads these steps' device gets that of x, and their shapes from `shapes`."""
    for step in steps:
        for user in (user for user in graph.users[step] if has_op(user, "attr")):
            if user.args[1] == "device":
                user.become(attribute(x, "device"))
            elif user.args[1] == "shape" and step in shapes:
                user.become(shapes[step])
    graph.survey()

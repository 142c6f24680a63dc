"""transformers' causal loss, and the head before it if the logits need not be kept."""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.tracing import without_compile
from ..._ops import functions as ops
from ..._products.autocast import autocasts
from ..._products.loss import linear_cross_entropy
from ..fusions.activations import is_positive
from ..fusions.mlp import is_matrix
from ..match import Found, fusion
from ..operands import are_floats
from ..probe import TOKENS, WIDTH, Samples, compare, isolated
from ..read.reader import Reader, Variables
from ..read.source import Unsupported
from ..read.terms import UNKNOWN, Term, argument_list, attribute, call, has_op, present, term
from ..read.vocabulary import is_torchs_own
from .known_code import is_defined_in, require_known

_NAME = "loss_function"
_KNOWN = {
    *("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"),
    *("source", "target", "kwargs", "sum", "mean"),
}


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    is_named = has_op(callee, "attr") and callee.args[1] == _NAME
    if not (is_named and isinstance(model := present(callee.args[0]), nn.Module)):
        return UNKNOWN
    found = inspect.getattr_static(model, _NAME, None)
    if isinstance(found, property) and is_defined_in(found.fget, "transformers.modeling_utils"):
        found = model.loss_function
    stock = getattr(sys.modules.get("transformers.loss.loss_utils"), "ForCausalLMLoss", UNKNOWN)
    is_stock = term("is", term(without_compile, callee), stock)
    if without_compile(found) is not stock:
        if not isinstance(found, property):
            reader.facts.assume(term("not", is_stock))
        raise Unsupported("its loss is another")
    _check(stock, stock.__globals__.get("fixed_cross_entropy"))
    reader.facts.assume_same(of_torch := attribute(F, "cross_entropy", F.cross_entropy))
    if not is_torchs_own(of_torch.value):
        raise Unsupported("F.cross_entropy has been replaced")
    # Not in the guard, since for some models transformers warns as it looks the function up.
    reader.steps.conditions.append(is_stock)

    keywords = dict(keywords)
    logits, *args = args or [keywords.pop("logits")]
    named = term("tuple", *keywords.values())
    named.spelt(f"{{0}}({argument_list(1, (), keywords)})", dict, *keywords.values())
    return reader.steps.add(call(_call, callee, logits, term("tuple", *args), named))


def _call(function: Any, logits: Any, args: Any, keywords: Any) -> Any:
    return function(logits, *args, **keywords)


@functools.cache
def _check(function: Any, helper: Any) -> None:
    require_known(function, _KNOWN, parameters=True)
    require_known(helper, _KNOWN, parameters=True)
    isolated(_probe, function)


def _probe(function: Any) -> None:
    logits = Samples(torch.float32).normal(2, TOKENS // 2, WIDTH)
    labels = torch.arange(TOKENS).view(2, -1)
    for options in ({}, {"ignore_index": 3}, {"num_items_in_batch": 5, "shift_labels": labels}):
        rest = {"args": (labels, WIDTH), "keywords": options}
        compare(functools.partial(loss, **rest), functools.partial(_call, function, **rest), logits)


def _targets(
    shape: tuple[int, ...],
    device: torch.device,
    /,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **_: Any,
) -> tuple[Tensor, dict[str, Any], Any] | None:
    """For logits of this shape: the targets, the op's options, and what divides its result."""
    target = labels if shift_labels is None else shift_labels
    is_index = isinstance(target, Tensor) and target.dtype is torch.int64
    if not (
        is_index and shape[-1] == vocab_size and target.numel() == torch.Size(shape[:-1]).numel()
    ):
        return None
    if shift_labels is None:
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    reduction = "mean" if num_items_in_batch is None else "sum"
    options = {"ignore_index": ignore_index, "reduction": reduction}
    return target.to(device).reshape(shape[:-1]), options, num_items_in_batch


def _divided(total: Tensor, count: Any) -> Tensor:
    total = total.float()
    if isinstance(count, Tensor):
        return total / count.to(total.device)
    return total if count is None else total / count


def loss(logits: Any, args: Any, keywords: Any) -> Tensor | None:
    if not are_floats(logits) or not logits.ndim or type(logits).__name__ == "DTensor":
        return None
    if (found := _targets(logits.shape, logits.device, *args, **keywords)) is None:
        return None
    target, options, count = found
    return _divided(ops.cross_entropy(logits, target, **options), count)


def loss_without_logits(
    x: Any,
    weight: Any,
    bias: Any,
    scale: float,
    softcap: Any,
    training: bool,
    args: Any,
    keywords: Any,
) -> tuple[Tensor, None] | None:
    if (
        not (training and are_floats(x, weight, bias) and x.ndim)
        or type(weight).__name__ == "DTensor"
    ):
        return None
    if x.dtype is not weight.dtype and not autocasts(x):
        return None
    if (found := _targets((*x.shape[:-1], len(weight)), x.device, *args, **keywords)) is None:
        return None
    target, options, count = found
    if abs(scale - 1) > 1e-12:
        x, bias = x * scale, None if bias is None else bias * scale
    total = linear_cross_entropy(x, weight, target, bias, softcap=softcap, **options)
    return _divided(total, count), None


@fusion("_call(FUNCTION, LOGITS, ARGS, KEYWORDS)", _call)
def _with_logits(found: Found) -> Term:
    found.require(found.root.op is _call)
    return found.call(
        "cross_entropy", loss, found.saved("LOGITS"), found["ARGS"], found["KEYWORDS"]
    )


@fusion("loss(LOGITS, ARGS, KEYWORDS)", loss, through_casts=False)
def _without_logits(found: Found) -> Term:
    """The logits may be `outer * tanh(inner * z)` or `outer * z`, with z from the head."""
    graph, step = found.graph, found["LOGITS"]
    found.require(not graph.around.keep_logits)
    reason = "keep_logits=False has no effect, since its code needs the logits"
    is_returned = map(graph.around.later.only_returns_logits, graph.names_of(step))
    users = [user for user in graph.users[step] if user is not found.root and user.is_data]
    found.require(all(is_returned) and not users, reason)
    found.results.append(step)
    scale, softcap = 1.0, None
    while not has_op(step, "linear"):
        found.inner.add(step)
        if has_op(step, "mul", "div") and is_positive(present(step.args[1])):
            factor = graph.facts.constant(step.args[1])
            scale = scale * factor if step.op == "mul" else scale / factor
        elif has_op(step, "tanh") and softcap is None:
            softcap = scale
        else:
            is_widened = has_op(step, "to") and step.args[1] is torch.float32
            found.require(is_widened, "keep_logits=False has no effect on this head")
        step = step.args[0]
    found.inner.add(step)
    found.require(is_matrix(step.args[1]), "keep_logits=False has no effect on a quantised head")
    assert found.root.fusion is not None
    model = found.root.fusion.fallback.args[0].args[0]
    options = scale, softcap, attribute(model, "training"), found["ARGS"], found["KEYWORDS"]
    return found.call("linear_cross_entropy", loss_without_logits, *step.args, *options)


FUSIONS = [_with_logits], [_without_logits]

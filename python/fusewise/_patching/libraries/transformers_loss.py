"""transformers' `loss_function`, and the head before it if the logits need not be kept."""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.tracing import without_compile
from ..._ops import functions as ops
from ..match import Found, fusion
from ..probe import TOKENS, WIDTH, Samples, compare, isolated
from ..read.reader import Reader, Variables
from ..read.source import Unsupported
from ..read.terms import UNKNOWN, Term, argument_list, attribute, call, has_op, present, term
from ..read.vocabulary import is_torchs_own
from .known_code import is_defined_in, require_known
from .loss_head import Head, are_logits, take_head

_NAME, _HOME = "loss_function", "transformers.loss.loss_utils"
# These get the model's `**kwargs`, so they cannot be read. With each, whether it shifts its labels.
_OF_LANGUAGE_MODELS = {"ForCausalLMLoss": True, "ForMaskedLMLoss": False}
_KNOWN = {
    *("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"),
    *("source", "target", "kwargs", "sum", "mean"),
}


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    is_named = has_op(callee, "attr") and callee.args[1] == _NAME
    if not (is_named and isinstance(model := present(callee.args[0]), nn.Module)):
        return UNKNOWN
    found = inspect.getattr_static(model, _NAME, None)
    is_theirs = isinstance(found, property) and is_defined_in(
        found.fget, "transformers.modeling_utils"
    )
    function = without_compile(model.loss_function if is_theirs else found)
    home = sys.modules.get(_HOME)
    name = next((n for n in _OF_LANGUAGE_MODELS if getattr(home, n, UNKNOWN) is function), None)
    if name is None and not is_defined_in(function, _HOME):
        if is_theirs:
            raise Unsupported("its loss is another")
        return UNKNOWN
    # Not in the guard, since for some models transformers warns as it looks the function up.
    reader.steps.conditions.append(term("is", term(without_compile, callee), function))
    if name is None:
        return reader.call(function, args, keywords)
    shifts = _OF_LANGUAGE_MODELS[name]
    _check(function, function.__globals__.get("fixed_cross_entropy"), shifts)
    reader.facts.assume_same(of_torch := attribute(F, "cross_entropy", F.cross_entropy))
    if not is_torchs_own(of_torch.value):
        raise Unsupported("F.cross_entropy has been replaced")

    keywords = dict(keywords)
    logits, *args = args or [keywords.pop("logits")]
    named = term("tuple", *keywords.values())
    named.spelt(f"{{0}}({argument_list(1, (), keywords)})", dict, *keywords.values())
    return reader.steps.add(call(_call, callee, logits, shifts, term("tuple", *args), named))


def _call(function: Any, logits: Any, shifts: bool, args: Any, keywords: Any) -> Any:
    return function(logits, *args, **keywords)


@functools.cache
def _check(function: Any, helper: Any, shifts: bool) -> None:
    require_known(function, _KNOWN, parameters=True)
    require_known(helper, _KNOWN, parameters=True)
    isolated(_probe, function, shifts)


def _probe(function: Any, shifts: bool) -> None:
    logits = Samples(torch.float32).normal(2, TOKENS // 2, WIDTH)
    labels = torch.arange(TOKENS).view(2, -1)
    for options in ({}, {"ignore_index": 3}, {"num_items_in_batch": 5, "shift_labels": labels}):
        rest: dict[str, Any] = {"shifts": shifts, "args": (labels, WIDTH), "keywords": options}
        compare(functools.partial(loss, **rest), functools.partial(_call, function, **rest), logits)


def _targets(
    shape: tuple[int, ...],
    device: torch.device,
    shifts: bool,
    /,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **_: Any,
) -> tuple[Tensor, dict[str, Any], Any] | None:
    """For logits of this shape: the targets, the op's options, and what divides its result."""
    target = shift_labels if shifts and shift_labels is not None else labels
    is_index = isinstance(target, Tensor) and target.dtype is torch.int64
    if not (
        is_index and shape[-1] == vocab_size and target.numel() == torch.Size(shape[:-1]).numel()
    ):
        return None
    if shifts and shift_labels is None:
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    reduction = "mean" if num_items_in_batch is None else "sum"
    options = {"ignore_index": ignore_index, "reduction": reduction}
    return target.to(device).reshape(shape[:-1]), options, num_items_in_batch


def _divided(total: Tensor, count: Any) -> Tensor:
    total = total.float()
    if isinstance(count, Tensor):
        return total / count.to(total.device)
    return total if count is None else total / count


def loss(logits: Any, shifts: bool, args: Any, keywords: Any) -> Tensor | None:
    if not are_logits(logits):
        return None
    if (found := _targets(logits.shape, logits.device, shifts, *args, **keywords)) is None:
        return None
    target, options, count = found
    return _divided(ops.cross_entropy(logits, target, **options), count)


def loss_without_logits(parts: tuple[Any, ...], shifts: bool, args: Any, keywords: Any) -> Any:
    head = Head(*parts)
    if (shape := head.shape()) is None:
        return None
    if (found := _targets(shape, head.x.device, shifts, *args, **keywords)) is None:
        return None
    target, options, count = found
    return head.results(_divided(head.loss(target, options)[0], count))


@fusion("_call(FUNCTION, LOGITS, SHIFTS, ARGS, KEYWORDS)", _call)
def _with_logits(found: Found) -> Term:
    found.require(found.root.op is _call)
    return found.call("cross_entropy", loss, found.saved("LOGITS"), *found.root.args[2:])


@fusion("loss(LOGITS, SHIFTS, ARGS, KEYWORDS)", loss, through_casts=False)
def _without_logits(found: Found) -> Term:
    head = take_head(found, of_any_width=True)
    return found.call("linear_cross_entropy", loss_without_logits, head, *found.root.args[1:])


FUSIONS = [_with_logits], [_without_logits]

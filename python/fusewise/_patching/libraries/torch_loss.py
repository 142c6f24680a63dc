"""`F.cross_entropy`, and an `nn.CrossEntropyLoss` that a forward builds for itself.

One that a module holds is read like any other submodule.
"""

import ast
import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._compat.modules import has_global_hooks, hooks_of
from ..._ops import functions as ops
from ..._products.autocast import autocasts
from ..match import Found, fusion
from ..read.dtypes import dtype_of
from ..read.facts import Obstacle
from ..read.reader import Reader, Variables
from ..read.source import Unsupported, definition_of
from ..read.terms import UNKNOWN, Term, argument_list, attribute, call, has_op, present, term
from ..read.vocabulary import is_torchs_own
from ..sites import later
from .known_code import is_defined_in
from .loss_head import Head, are_logits, look_past, take_head

# Our loss has more steps around its kernel than torch's. It wins with so many classes, or with so
# many logits.
MANY_CLASSES = 1024
MANY_LOGITS = {"cpu": 2**17, "cuda": 2**22}
# Too many for a lane to take a row, and too few to pay for a row's own steps.
_SLOWER_ON_CPU = range(33, 256)

_MODULE = nn.CrossEntropyLoss
# Of the function and of the module alike.
_OPTIONS = {
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}
_DEPRECATED = ("size_average", "reduce")
_KEPT = [name for name in _OPTIONS if name not in _DEPRECATED]


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    if is_defined_in(callee, "torch.nn.functional", "cross_entropy"):
        reader.facts.assume_code(callee)
        return _add_loss(reader, *_bound(("input", "target"), args, keywords))
    if callee is _MODULE:
        _assume_stock_module(reader)
        text = f"{{0}}({argument_list(1, args, keywords)})"
        step = term(_MODULE, *_bound((), args, keywords))
        step.key = hash((_MODULE, step.position))  # Each call makes another.
        return reader.steps.add(step.spelt(text, _MODULE, *args, *keywords.values()))
    if has_op(callee, _MODULE):
        options = callee.args
    elif has_op(callee, "input") and _may_hold_module(reader.outermost, callee.args[0]):
        _assume_stock_module(reader)
        reader.steps.conditions.append(term(_is_plain_module, callee))
        options = tuple(reader.steps.add(attribute(callee, name)) for name in _KEPT)
    else:
        return UNKNOWN
    given = inspect.signature(_MODULE.forward).bind(None, *args, **keywords).arguments
    return _add_loss(reader, given["input"], given["target"], *options)


def _bound(tensors: tuple[str, ...], args: list[Any], keywords: Variables) -> list[Any]:
    """The values of `tensors` and of the options that are kept."""
    names = (*tensors, *_OPTIONS)
    given = dict(zip(names, args, strict=False))
    is_usual = len(args) <= len(names) and keywords.keys() <= set(names) - given.keys()
    bound = _OPTIONS | given | keywords
    if not is_usual or any(bound[name] is not None for name in _DEPRECATED):
        raise Unsupported("it calls cross_entropy with other arguments")
    return [bound[name] for name in (*tensors, *_KEPT)]


def _add_loss(reader: Reader, *args: Any) -> Term:
    if any(has_op(argument, "star") for argument in args):
        raise Unsupported("it calls cross_entropy with other arguments")
    logits, target, *options = args
    named = dict(zip(_KEPT, options, strict=True))
    spelling = call(F.cross_entropy, logits, target, **named)
    return reader.steps.add(call(_of_torch, *args).spelt(spelling.text, *spelling.operands))


def _of_torch() -> None:
    """Names the step, whichever function `F.cross_entropy` is by the time that it is read."""


def _assume_stock_module(reader: Reader) -> None:
    facts = reader.facts
    facts.assume_same(function := attribute(F, "cross_entropy", F.cross_entropy))
    methods = [facts.of_class(_MODULE, name) for name in ("__init__", "forward")]
    if not (all(map(is_torchs_own, [function.value, *methods])) and facts.calls_forward(_MODULE)):
        raise Unsupported("nn.CrossEntropyLoss has been changed")
    if facts.decide(term(has_global_hooks).now(has_global_hooks())):
        raise Obstacle("its loss has hooks, so it is called as it is")


def _may_hold_module(function: Any, variable: str) -> bool:
    """For one that was built before unknown code. A condition makes sure."""
    return _MODULE.__name__ in function.__code__.co_names and any(
        isinstance(node, ast.Assign)
        and variable in map(ast.unparse, node.targets)
        and _MODULE.__name__ in ast.unparse(node.value)
        for node in ast.walk(definition_of(function))
    )


def _is_plain_module(module: Any) -> bool:
    if is_dynamo_compiling():  # It has a stand-in for this class, whose type cannot be asked.
        return False
    return type(module) is _MODULE and not hooks_of(module) and "forward" not in module.__dict__


def _targets_after(view: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The targets' shape, if after this view the classes are the last dimension of `shape`."""
    if not view:
        return shape[:-1] if len(shape) == 2 else None
    name, first, second, *third = view
    rows, classes, rank = math.prod(shape[:-1]), shape[-1], len(shape)
    if name == "reshape":
        fits = (first == -1 and second == classes) or (first == rows and second in (-1, classes))
        return (rows,) if fits else None
    if name == "flatten":
        return (rows,) if rank > 1 and first in (0, -rank) and second in (-2, rank - 2) else None
    dims = [dim + 3 if dim < 0 else dim for dim in (first, second, *third)]
    return shape[:-1] if rank == 3 and dims in ([1, 2], [2, 1], [0, 2, 1]) else None


def _options(
    like: Tensor,
    dtype: torch.dtype | None,
    targets: tuple[int, ...],
    classes: int,
    target: Any,
    weight: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
) -> dict[str, Any] | None:
    """The op's keywords, but for the weight. None for soft targets, and for what torch refuses."""
    is_stock = type(target) is Tensor or (is_compiling() and isinstance(target, Tensor))
    if not is_stock or target.dtype is not torch.int64 or target.layout is not torch.strided:
        return None
    if target.is_nested or target.device != like.device or target.shape != targets:
        return None
    if weight is not None:
        if not are_logits(like, weight) or weight.requires_grad or weight.shape != (classes,):
            return None
        if dtype and _result_dtype(like, weight.dtype) is not _result_dtype(like, dtype):
            return None
    if type(ignore_index) is not int or reduction not in ("none", "sum", "mean"):
        return None
    if type(label_smoothing) not in (int, float) or not 0 <= label_smoothing <= 1:
        return None
    return {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }


def _result_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Autocast runs torch's loss in float32."""
    return torch.promote_types(dtype, torch.float32) if autocasts(like) else dtype


def _is_faster(logits: Tensor) -> bool:
    classes = logits.shape[-1]
    # A traced graph would be tied to one side of the limit on the size.
    if classes >= MANY_CLASSES or is_compiling():
        return classes >= MANY_CLASSES
    if logits.is_cpu and classes in _SLOWER_ON_CPU:
        return False
    return logits.numel() >= MANY_LOGITS.get(logits.device.type, math.inf)


def _as_torchs(losses: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    return (losses.view(target.shape) if losses.ndim else losses).to(dtype)


def loss(logits: Any, view: Any, dtype: Any, target: Any, weight: Any, *options: Any) -> Any:
    """`dtype` is that of the logits as torch's loss would get them."""
    if not are_logits(logits):
        return None
    if (targets := _targets_after(view, logits.shape)) is None:
        logits = getattr(logits, view[0])(*view[1:]) if view else logits
        if logits.ndim < 2:
            return None
        logits = logits.movedim(1, -1)
        targets = logits.shape[:-1]
    if not _is_faster(logits):
        return None
    keywords = _options(logits, dtype, targets, logits.shape[-1], target, weight, *options)
    if keywords is None:
        return None
    return later(_fused, logits, target, weight, _result_dtype(logits, dtype), **keywords)


def _fused(
    logits: Tensor, target: Tensor, weight: Any, dtype: torch.dtype, **options: Any
) -> Tensor:
    by_row = target.reshape(logits.shape[:-1])
    return _as_torchs(
        ops.cross_entropy(logits, by_row, class_weight=weight, **options), target, dtype
    )


def loss_without_logits(
    parts: tuple[Any, ...], view: Any, dtype: Any, target: Any, weight: Any, *options: Any
) -> Any:
    """`dtype` leaves out a sharded layer's say, and may be None then."""
    head = Head(*parts)
    if (shape := head.shape()) is None or (targets := _targets_after(view, shape)) is None:
        return None
    if (keywords := _options(head.x, dtype, targets, shape[-1], target, weight, *options)) is None:
        return None
    losses, of_layer = head.loss(target.reshape(shape[:-1]), {"class_weight": weight, **keywords})
    return head.results(_as_torchs(losses, target, _result_dtype(head.x, dtype or of_layer)))


_DENSE = "(LOGITS.contiguous() | LOGITS)"
_VIEWS = ("reshape(A, B)", "flatten(A, B)", "transpose(A, B)", "permute(A, B, C)")
_VIEWED = " | ".join(f"{_DENSE}.{view}" for view in _VIEWS)
_OTHERS = "TARGET, WEIGHT, IGNORED, REDUCTION, SMOOTHING"


@fusion(f"_of_torch(({_VIEWED}).contiguous() | {_VIEWED} | {_DENSE}, {_OTHERS})", _of_torch)
def _with_logits(found: Found) -> Term:
    """The op needs neither a copy of the logits nor a cast."""
    found.require(found.root.op is _of_torch and not any(has_op(found[n], "star") for n in "ABC"))
    given, *others = found.root.args
    logits, steps, step = found["LOGITS"], [], given
    while step is not logits:
        steps.append(step)
        step = step.args[0]
    # A cast of the other operands has to run.
    found.inner = {found.root, *steps}
    view = next((step for step in steps if step.op not in ("to", "contiguous")), None)
    below = steps[steps.index(view) + 1 :] if view else steps
    look_past(found.graph, steps, dict.fromkeys(below, attribute(logits, "shape")), logits)
    form = term("tuple", view.op, *view.args[1:]) if view else ()
    dtype = dtype_of(given, found.inner.__contains__)
    # A site cannot remember its answer for a string that is an operand.
    others = [found.graph.facts.constant(v) if type(present(v)) is str else v for v in others]
    return found.call("cross_entropy", loss, found.saved("LOGITS"), form, dtype, *others)


@fusion(f"loss(LOGITS, VIEW, DTYPE, {_OTHERS})", loss, through_casts=False)
def _without_logits(found: Found) -> Term:
    head = take_head(found)
    return found.call("linear_cross_entropy", loss_without_logits, head, *found.root.args[1:])


FUSIONS = [_with_logits], [_without_logits]

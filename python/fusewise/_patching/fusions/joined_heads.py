"""Q, K or V of several streams, such as image and text, that `cat` joins along their tokens.

In inference the kernel that makes each part writes it into the joined tensor, and a rotary
embedding after that joins the parts' norms. If only attention sees the result, its tokens come
before its heads in memory, as they do in the parts.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._ops import functions as ops
from ..._products.autocast import autocasts
from ..._products.plain_autograd import runs_separately
from ..match import Graph
from ..operands import are_floats
from ..read.dtypes import without
from ..read.source import Unsupported
from ..read.terms import Term, attribute, call, has_op, is_step, term
from ..sites import later
from . import norms, rotary
from .attention_copies import SWAPS, is_seen_only_by_attention
from .fp8 import may_gain
from .linear_inputs import MOST_SAMPLES, project_each_sample
from .mlp import is_matrix

LABEL = "joined heads"

# The function that writes a part, its arguments after `out`, and a tensor like the part.
Part = tuple[Callable[..., Any], tuple[Any, ...], Tensor]


def _project(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    project_each_sample(out.flatten(2), x, weight, bias)


def _write(out: Tensor, op: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> None:
    op(*operands, **options, out=out)


def _turn(out: Tensor, x: Tensor, tables: Any, weight: Any, tokens: slice, options: Any) -> None:
    ops.rms_norm_rope(
        x, *[table[..., tokens, :, :] for table in tables], weight, **options, out=out
    )


def projected(x: Any, weight: Any, bias: Any, heads: Any, width: Any) -> Part | None:
    if not (are_floats(x, weight, bias) and x.ndim == 3 and weight.ndim == 2) or autocasts(x):
        return None
    shape = (*x.shape[:2], len(weight))
    like = x.new_empty(shape, device="meta").unflatten(2, (heads, width))
    return (_project, (x, weight, bias), like) if len(x) <= MOST_SAMPLES else None


def normed(x: Any, *arguments: Any) -> Part | None:
    if (found := norms.call_of(x, *arguments)) is None or x.ndim != 4 or not x.is_contiguous():
        return None
    kind, parameters, options = found
    like = x.new_empty(x.shape, dtype=options["out_dtype"], device="meta")
    return _write, (getattr(ops, kind.op), (x, *parameters), options), like


def joined_heads(given: Any, is_swapped: bool, of_rope: Any) -> Any:
    """Each of `given` is one of the two functions above, and its arguments."""
    tensors = [x for part in (*given, of_rope or ()) for x in part if isinstance(x, Tensor)]
    if is_compiling() or torch.is_grad_enabled() or runs_separately(*tensors):
        return None
    parts = [function(*arguments) for function, *arguments in given]
    if None in parts or not are_floats(*tensors):
        return None
    likes = [like for *_, like in parts]
    if len({(like.dtype, like.shape[0], like.shape[2:]) for like in likes}) > 1:
        return None
    samples, _, heads, width = likes[0].shape
    lengths = [like.shape[1] for like in likes]
    shape, writers = (samples, sum(lengths), heads, width), [part[:2] for part in parts]
    if of_rope is not None and not (writers := _with_rope(writers, likes[0], shape, of_rope)):
        return None
    return later(_joined, tensors[0], shape, likes[0].dtype, lengths, is_swapped, *writers)


def _with_rope(writers: list[Any], like: Tensor, shape: Any, of_rope: Any) -> list[Any]:
    (cos, sin, *_), start, turned = of_rope, 0, []
    whole = cos.new_empty(shape, dtype=like.dtype)
    if cos.ndim < 3 or cos.shape[-3] != shape[1] or not (found := rotary.call_of(whole, *of_rope)):
        return []
    (_, *tables), more = found
    if tables[0] is not cos or more["out_dtype"] not in (None, like.dtype):
        return []
    for _, (_, (x, weight), options) in writers:
        tokens = slice(start, start + x.shape[1])
        start = tokens.stop
        options = options | {"interleaved": more["interleaved"]}
        turned.append((_turn, (x, (cos, sin), weight, tokens, options)))
    return turned


def _joined(
    first: Tensor, shape: Any, dtype: Any, lengths: list[int], is_swapped: bool, *writers: Any
) -> Tensor:
    whole = first.new_empty(shape, dtype=dtype)
    for out, (write, arguments) in zip(whole.split_with_sizes(lengths, 1), writers, strict=True):
        write(out, *arguments)
    return whole.transpose(1, 2) if is_swapped else whole


def _swapped_cat(parts: Any, dim: int) -> Any:
    """For all other calls. It is faster than a `cat` across the order of memory."""
    is_usual = all([x.ndim == 4 and x.transpose(1, 2).is_contiguous() for x in parts])  # noqa: C419
    if is_compiling() or not is_usual:
        return torch.cat(parts, dim)
    return torch.cat([x.transpose(1, 2) for x in parts], 1).transpose(1, 2)


def _is_swap(step: Any) -> bool:
    return is_step(step) and (step.op, *step.args[1:]) in SWAPS


def _unswapped(x: Any) -> Any:
    return x.transpose(1, 2) if isinstance(x, Tensor) and x.ndim == 4 else None


def _part_of(step: Term, is_swapped: bool, inner: set[Term]) -> Term:
    """It adds the steps that the part stands for to `inner`."""
    inner.add(step)
    if is_swapped and _is_swap(step):
        return _part_of(step.args[0], False, inner)
    if step.op is norms.norm and step.args[6].op == "rms_norm":
        x = call(_unswapped, step.args[0]) if is_swapped else step.args[0]
        return term("tuple", normed, x, *step.args[1:])
    layer: Any = step.args[0] if has_op(step, "reshape", "unflatten") and not is_swapped else None
    if not (has_op(layer, "linear") and is_matrix(layer.args[1])):
        raise Unsupported
    inner.add(layer)
    if step.op == "unflatten" and step.args[1] in (-1, 2) and has_op(step.args[2], "tuple"):
        sizes = step.args[2].args
    elif step.op == "reshape" and len(step.args) == 5 and step.args[2] == -1:
        sizes = step.args[3:]
    else:
        raise Unsupported
    if len(sizes) != 2:
        raise Unsupported
    return term("tuple", projected, *layer.args, *sizes)


def _without_widths(graph: Graph) -> None:
    """`linear(x, weight).shape[-1]` must not keep that step from being fused."""
    for step in graph.steps:
        match step.op, step.args:
            case "getitem", (Term("attr", (Term("linear", (_, weight, _)), "shape")), -1):
                if is_matrix(weight) and getattr(weight.value, "ndim", None) == 2:
                    graph.facts.assume(term("==", attribute(weight, "ndim"), 2))
                    step.become(term("getitem", attribute(weight, "shape"), 0))
    graph.survey()


def _fuse(graph: Graph, cat: Term, is_swapped: bool) -> None:
    inner, last, of_rope = {cat, cat.args[0]}, cat, None
    parts = [_part_of(step, is_swapped, inner) for step in cat.args[0].args]
    for rope in graph.users[cat]:
        is_only_user = rope.op is rotary.rope and not graph.is_used_outside(cat, {rope})
        if is_only_user and not is_swapped and all(part.args[0] is normed for part in parts):
            inner.add(last := rope)
            of_rope = term("tuple", *rope.args[1:])
    if any(graph.is_used_outside(step, inner) for step in inner - {last}):
        raise Unsupported
    if any(step.op == "linear" and may_gain(graph, step.args[1]) for step in inner):
        raise Unsupported
    arguments = (term("tuple", *parts), is_swapped, of_rope)
    new = call(joined_heads, *(without(x, inner.__contains__) for x in arguments))
    graph.fuse_steps(LABEL, new, last, inner)


def fuse(graph: Graph) -> None:
    for cat in [step for step in graph.steps if step.op == "cat"]:
        parts, dim = cat.args
        is_swapped = dim in (2, -2) and is_seen_only_by_attention(graph, cat)
        if not (has_op(parts, "tuple", "list") and (is_swapped or dim == 1)):
            continue
        if not all(is_step(part) and part.op != "star" for part in parts.args):
            continue
        if is_swapped:
            cat.spelt("{0}({1}, {2})", _swapped_cat, parts, dim)
        _without_widths(graph)
        with contextlib.suppress(Unsupported):
            _fuse(graph, cat, is_swapped)
        graph.survey()

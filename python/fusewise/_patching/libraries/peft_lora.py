"""PEFT's LoRA layer, with its scaling and its add inside the matrix products.

PEFT widens the input for float32 adapters, and autocast narrows it again. Both casts go too,
and a dropout between them draws the mask of the wide input.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._extension import low_rank_linear_node
from ..._ops import functions as ops
from ..._products import fp8
from ..._products.autocast import autocast, autocast_dtype, with_autocast
from ..._products.dropout import can_draw, draw
from ..._products.fp8 import Fp8Input
from ..._products.plain_autograd import runs_separately
from ..fusions.dropout import dropped
from ..fusions.fp8 import FORMS, Form
from ..fusions.fp8_forms import is_layer, takes
from ..fusions.mlp import require_matrices
from ..match import Found, fusion
from ..operands import are_floats, converts
from ..probe import WIDTH, Samples, compare, isolated
from ..read.facts import Obstacle
from ..read.reader import Reader, Variables
from ..read.terms import UNKNOWN, Term, is_number, present
from ..sites import later
from .known_code import is_defined_in, require_known

_KNOWN = {
    *("base_layer", "lora_A", "lora_B", "lora_dropout", "scaling", "lora_variant"),
    *("active_adapters", "disable_adapters", "merged", "unmerge"),
    *("_cast_input_dtype", "cast_input_dtype_enabled"),
    # Of a call that names an adapter for each sample.
    *("adapter_names", "_check_forward_args", "_mixed_batch_forward"),
}


def is_forward(function: Any) -> bool:
    is_theirs = is_defined_in(function, "peft.tuners.lora.layer", "forward")
    return is_theirs and function.__qualname__ == "Linear.forward"


def is_plain_lora(reader: Reader, layer: Term) -> bool:
    """Not a variant such as DoRA, nor about to unmerge."""

    def has(name: str) -> bool:
        return reader.is_true(reader.attribute(layer, name))

    if not is_forward(type(layer.value).forward) or has("lora_variant"):
        return False
    return not (has("merged_adapters") and has("disable_adapters"))


def _formula(layer: Any, x: Any) -> Any:
    """What such a layer computes, in a form that can be read."""
    y = base = layer.base_layer(x)
    if layer.merged_adapters or layer.disable_adapters:
        return base
    for name in layer.active_adapters:
        if name in layer.lora_A:
            down, up = layer.lora_A[name], layer.lora_B[name]
            if getattr(layer, "cast_input_dtype_enabled", True):
                x = x.to(down.weight.dtype)
            y = y + up(down(layer.lora_dropout[name](x))) * layer.scaling[name]
    return y.to(base.dtype)


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    if not is_forward(callee) or len(args) != 2 or keywords:
        return UNKNOWN
    if not is_plain_lora(reader, args[0]):
        raise Obstacle("its adapter is a variant such as DoRA")
    cls: Any = type(present(args[0]))
    _check(cls, callee, reader.facts.of_class(cls, "_cast_input_dtype"))
    reader.facts.assume_code(callee)
    return reader.call(_formula, args, {})


@functools.cache
def _check(cls: Any, forward: Any, cast: Any) -> None:
    require_known(forward, _KNOWN)
    require_known(cast, _KNOWN)
    isolated(_probe, cls, forward)


def _probe(cls: Any, forward: Any) -> None:
    layer, rank = object.__new__(cls), 4
    nn.Module.__init__(layer)
    layer.base_layer = nn.Linear(WIDTH, WIDTH, dtype=torch.float32)
    for name, sizes in (("lora_A", (WIDTH, rank)), ("lora_B", (rank, WIDTH))):
        factor = nn.Linear(*sizes, False, dtype=torch.float32)
        setattr(layer, name, nn.ModuleDict({"probe": factor}))
    layer.lora_dropout = nn.ModuleDict({"probe": nn.Identity()})
    layer.scaling, layer.lora_variant, layer.merged_adapters = {"probe": 1.5}, {}, []
    layer._active_adapter, layer._disable_adapters = ["probe"], False
    x = Samples(torch.float32).tokens(WIDTH)
    compare(functools.partial(_formula, layer), functools.partial(forward, layer), x)


def _takes(scaling: Any, x: Any, *others: Any) -> bool:
    """A compiler cannot trace the node, and fuses the steps."""
    if is_compiling() or not (is_number(scaling) and are_floats(x, *others) and x.ndim > 0):
        return False
    return not runs_separately(x, *others)


def add_update(base: Any, hidden: Any, b: Any, scaling: Any) -> Tensor | None:
    """For a base layer that is quantised, or has another dtype than its adapter."""
    if not (_takes(scaling, base, hidden, b) and converts(base.dtype, b.dtype)):
        return None
    if base.shape != (*hidden.shape[:-1], len(b)) or not base.is_contiguous():
        return None
    hidden, b = autocast(hidden, b)
    rows = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
    update = torch.addmm(rows.new_empty(()), rows, b.T, beta=0, alpha=scaling)
    return ops.add(base, update.view(base.shape), out_dtype=base.dtype)


def lora_linear(
    x: Any,
    weight: Any,
    bias: Any,
    dropped: Any,
    a: Any,
    b: Any,
    scaling: Any,
    shared: Fp8Input | None = None,
) -> Any:
    if not _takes_all(scaling, x, a, b, weight, bias, dropped):
        return None
    node = with_autocast(low_rank_linear_node, x)
    return later(node, x, weight, bias, dropped, a, b, scaling, shared, None)


def lora_with_dropout(
    x: Any,
    weight: Any,
    bias: Any,
    a: Any,
    b: Any,
    scaling: Any,
    p: Any,
    dtype: Any,
    shared: Fp8Input | None = None,
) -> Any:
    """`dtype` is the one in which the dropout would have had x, if not its own."""
    if not (_takes_all(scaling, x, a, b, weight, bias) and dtype in (None, x.dtype, a.dtype)):
        return None
    node = with_autocast(low_rank_linear_node, x)
    operands = x, weight, bias, None, a, b, scaling, shared
    return later(_drawing, node, p, dtype, *operands) if can_draw(x, p, dtype) else None


def _drawing(node: Any, p: float, dtype: Any, x: Tensor, *others: Any) -> Tensor | None:
    return None if (keep := draw(x, p, dtype)) is None else node(x, *others, keep)


def fp8_lora(shared: Fp8Input, x: Tensor, weight: Any, bias: Any, *others: Any) -> Any:
    if not (takes(x, (weight,), bias) and is_layer(x.shape[-1], weight, bias)):
        return None
    dropped, a, b, scaling = others
    return lora_linear(x, weight, bias, dropped, a, b, scaling, shared) or later(
        _in_steps, shared, x, weight, bias, *others
    )


def fp8_lora_with_dropout(shared: Fp8Input, x: Tensor, weight: Any, bias: Any, *others: Any) -> Any:
    if not (takes(x, (weight,), bias) and is_layer(x.shape[-1], weight, bias)):
        return None
    a, b, scaling, p, dtype = others
    return lora_with_dropout(x, weight, bias, a, b, scaling, p, dtype, shared) or later(
        _in_steps, shared, x, weight, bias, None, a, b, scaling, p
    )


def _in_steps(
    shared: Fp8Input,
    x: Tensor,
    weight: Any,
    bias: Any,
    dropped: Any,
    a: Any,
    b: Any,
    scaling: Any,
    p: float = 0,
) -> Tensor:
    """For a compiler, and for an adapter of another dtype than its layer."""
    base = fp8.linear(shared, x, weight, bias)
    source = F.dropout(x.to(a.dtype), p) if dropped is None else dropped
    return (base + F.linear(F.linear(source, a), b) * scaling).to(base.dtype)


def _takes_all(scaling: Any, x: Any, a: Any, b: Any, *others: Any) -> bool:
    if not _takes(scaling, x, a, b, *others):
        return False
    # The node takes one dtype, and would keep the input, which a frozen `a` is meant to avoid.
    return autocast_dtype(x) is autocast_dtype(a) and (a.requires_grad or not b.requires_grad)


@fusion("cast(BASE + F.linear(HIDDEN, UP) * SCALING, BASE.dtype)", through_casts=False)
def _update(found: Found) -> Term:
    require_matrices(found, "UP")
    found.require(is_number(present(found["SCALING"])))
    return found.call("LoRA", add_update, *(found[n] for n in ("BASE", "HIDDEN", "UP", "SCALING")))


@fusion(
    "add_update(F.linear(X, W, B), F.linear(X | cast(X, DTYPE) | DROPPED, DOWN), UP, SCALING)",
    add_update,
    through_casts=False,
)
def _whole(found: Found) -> Term:
    require_matrices(found, "W", "DOWN")
    dropped = found["DROPPED"]
    found.require(dropped is None or getattr(dropped, "op", None) == "dropout")
    operands = (found[name] for name in ("X", "W", "B", "DROPPED", "DOWN", "UP", "SCALING"))
    return found.call("LoRA", lora_linear, *operands)


@fusion(
    f"lora_linear(X, W, B, {dropped('X | cast(X, DTYPE)')}, DOWN, UP, SCALING)",
    lora_linear,
    through_casts=False,
)
def _with_dropout(found: Found) -> Term:
    operands = (found[name] for name in ("X", "W", "B", "DOWN", "UP", "SCALING", "P", "DTYPE"))
    return found.call("LoRA", lora_with_dropout, *operands)


FUSIONS = [_update], [_whole], [_with_dropout]
# An FP8 product cannot add the update, so that reads the result again.
FORMS[lora_linear] = Form(fp8_lora, slice(1, 2), passes=2)
FORMS[lora_with_dropout] = Form(fp8_lora_with_dropout, slice(1, 2), passes=2)

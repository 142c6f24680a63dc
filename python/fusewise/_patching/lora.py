"""PEFT's LoRA layer, with its scaling and its add inside the matrix products.

PEFT widens the input for float32 adapters, and autocast narrows it again. Unless a dropout lies
between them, both casts go too.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusewise

from .._compat import parameters_of, submodule, submodules_of
from .._extension import low_rank_linear_node
from .._products.common import autocast, runs_separately
from .._submodules import does_nothing, has_hooks, is_stock_linear, weights_without_bias
from .operands import converts, is_dense_float, is_number
from .pins import pin
from .probe import WIDTH, Samples, compare, probing
from .subclass import Method

_BY_ADAPTER = ("lora_A", "lora_B", "lora_dropout")
_KNOWN = {
    *("base_layer", *_BY_ADAPTER, "scaling", "lora_variant"),
    *("active_adapters", "disable_adapters", "merged", "unmerge"),
    *("_cast_input_dtype", "cast_input_dtype_enabled"),
    # Of a call that names an adapter for each sample.
    *("adapter_names", "_check_forward_args", "_mixed_batch_forward"),
}


class Adapted(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dropout: nn.Module
    a: Tensor
    b: Tensor
    scaling: float


def is_lora(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "Linear")


def adapted(layer: Any) -> Adapted | str:
    """What the layer computes with at present, or why its own code must run."""
    if layer.disable_adapters or layer.merged:
        return "its adapters are disabled or merged"
    all_a, all_b, dropouts = [submodules_of(submodule(layer, name)) for name in _BY_ADAPTER]
    names = [name for name in layer.active_adapters if name in all_a]
    if len(names) != 1:
        return "it has no active adapter, or several"
    name, base = names[0], submodule(layer, "base_layer")
    if not is_stock_linear(base):
        return "its base_layer is hooked, quantised or no nn.Linear"
    factors, scaling = weights_without_bias((all_a[name], all_b[name])), layer.scaling[name]
    if factors is None or name in layer.lora_variant or not is_number(scaling):
        return "its adapter has hooks, a bias or a tensor as its scaling, or is a variant like DoRA"
    dropout = dropouts[name]
    # Not in place, since it runs before the base layer here.
    is_stock = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.inplace)
    if not is_stock or has_hooks(dropout):
        return "its dropout has hooks, or is not the usual one"
    parameters, (a, b) = parameters_of(base), factors
    return Adapted(parameters["weight"], parameters["bias"], dropout, a, b, scaling)


@functools.cache
def fused_forward(cls: Any, original: Any) -> Method:
    pin(original, _KNOWN)
    with probing():
        pin(cls._cast_input_dtype, _KNOWN)  # In here, since a release of PEFT may lack it.
        _probe(cls, original)

    def forward(layer: Any, /, *args: Any, **keywords: Any) -> Any:
        # A compiler cannot trace the node, and fuses the original.
        is_ours = len(args) == 1 and not keywords and not torch.compiler.is_compiling()
        result = _run(layer, args[0]) if is_ours else None
        return original(layer, *args, **keywords) if result is None else result

    return Method("forward", original, forward)


def _run(layer: Any, x: Any) -> Tensor | None:
    parts = adapted(layer)
    if isinstance(parts, str) or not _takes(x, parts):
        return None
    weight, bias, dropout, a, b, scaling = parts
    cast, weight, bias, a, b = autocast(x, weight, bias, a, b)
    # The node takes one dtype, and would keep the input, which a frozen `a` is meant to avoid.
    is_one_node = cast.dtype is a.dtype and (a.requires_grad or not b.requires_grad)
    if is_one_node and does_nothing(dropout):
        return low_rank_linear_node(cast, weight, bias, None, a, b, scaling)
    # In PEFT's dtype, on which a GPU's random numbers depend.
    (dropped,) = autocast(dropout(layer._cast_input_dtype(x, parts.a.dtype)))
    if is_one_node:
        return low_rank_linear_node(cast, weight, bias, dropped, a, b, scaling)

    base, hidden = F.linear(cast, weight, bias), F.linear(dropped, a)
    rows = hidden.reshape(x.shape[:-1].numel(), len(a))
    update = torch.addmm(rows.new_empty(()), rows, b.T, beta=0, alpha=scaling)
    return fusewise.add(base, update.view(base.shape), out_dtype=base.dtype)


def _takes(x: Any, parts: Adapted) -> bool:
    return (
        is_dense_float(x)
        and x.ndim > 0
        and not runs_separately(x, parts.weight, parts.bias, parts.a, parts.b)
        and converts(x.dtype, parts.b.dtype)
        # Autograd refuses to save such a tensor, but takes the copy that PEFT's cast makes.
        and not (torch.is_grad_enabled() and x.is_inference())
    )


def _probe(cls: Any, original: Any) -> None:
    layer, rank = object.__new__(cls), 4
    nn.Module.__init__(layer)
    layer.base_layer = nn.Linear(WIDTH, WIDTH, dtype=torch.float32)
    for name, sizes in (("lora_A", (WIDTH, rank)), ("lora_B", (rank, WIDTH))):
        setattr(
            layer, name, nn.ModuleDict({"probe": nn.Linear(*sizes, False, dtype=torch.float32)})
        )
    layer.lora_dropout = nn.ModuleDict({"probe": nn.Identity()})
    layer.scaling, layer.lora_variant, layer.merged_adapters = {"probe": 1.5}, {}, []
    layer._active_adapter, layer._disable_adapters = ["probe"], False
    x = Samples(torch.float32).tokens(WIDTH)
    compare(functools.partial(_run, layer), functools.partial(original, layer), x)

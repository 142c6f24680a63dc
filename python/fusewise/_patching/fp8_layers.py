"""Which layers `fp8=True` is about, and from how many tokens they gain."""

import math
import re
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from .._compat.modules import parameters_of
from .._products.fp8 import MULTIPLE, fits, has_fp8

Fp8 = bool | Literal["always"]

MARK = "_fusewise_fp8"
_STAYS_WIDE = re.compile(r"embed|head(?!s)|classifier|router|lora_|adapter|(^|\.)gate$")
# FP8 saves a share of each multiplication, and costs a pass over each element of the operands. On
# an H100 they are level at so many multiplications for each element.
_BREAK_EVEN = 850
# It also takes more launches. With fewer multiplications in a block's mean layer, the host would
# then set the time.
_FEWEST_MULTIPLICATIONS = 5.2e10


class Mark(NamedTuple):
    """What a layer that may use FP8 has under the name MARK, as a plain tuple."""

    outputs: int
    inputs: int
    tokens_for_host: int


def fewest_tokens(layers: Sequence[Mark], fp8: Fp8, passes: int = 1) -> int | None:
    """For layers that run together. None if they are too narrow for any number.

    `passes` is how many FP8 adds over each of their results. Each has launches of its own.
    """
    if fp8 == "always":
        return 0
    weights = sum(layer.outputs * layer.inputs for layer in layers)
    of_a_token = sum({layer.inputs for layer in layers})
    of_a_token += passes * sum(layer.outputs for layer in layers)
    if (gain := weights / _BREAK_EVEN - of_a_token) <= 0:
        return None
    return max(math.ceil(weights / gain), *(passes * layer.tokens_for_host for layer in layers))


def mark_of(layer: nn.Module) -> Mark | None:
    return Mark(*vars(layer)[MARK]) if MARK in vars(layer) else None


def gains_alone(layer: Mark | None, fp8: Fp8) -> bool:
    return layer is not None and fewest_tokens([layer], fp8) is not None


def when_used(layer: nn.Module, tokens: int) -> str:
    size = f"from {tokens:,} tokens" if tokens else "at any size"
    is_narrow = parameters_of(layer)["weight"].element_size() == 2
    return size if is_narrow else f"{size}, but only under autocast or as a 16-bit layer"


def mark(
    roots: Sequence[nn.Module], fp8: Fp8, graphs: bool, excluded: set[nn.Module]
) -> dict[nn.Module, str]:
    """Marks the layers, and gives each the reason that holds if no plan has it in FP8."""
    for module in (module for root in roots for module in root.modules()):
        vars(module).pop(MARK, None)
    if not fp8 or not _may_run(roots, fp8):
        return {}
    reasons = {}
    for layers in (layers for root in roots for layers in _layers_by_block(root)):
        mean = statistics.mean(math.prod(_shape_of(layer)) for layer in layers)
        for layer in set(layers) - excluded:
            reasons[layer] = f"FP8 needs sizes that are multiples of {MULTIPLE}"
            if fits(shape := _shape_of(layer)):
                for_host = 0 if graphs else math.ceil(_FEWEST_MULTIPLICATIONS / mean)
                vars(layer)[MARK] = (*shape, for_host)
                reasons[layer] = "it is too narrow to gain by FP8"
    return reasons


def _shape_of(layer: nn.Module) -> tuple[int, ...]:
    weight: Any = parameters_of(layer).get("weight")
    if weight is None or nn.parameter.is_lazy(weight):
        return ()
    return tuple(getattr(weight, "ds_shape", weight.shape))  # ZeRO-3 has emptied it.


def _may_run(roots: Sequence[nn.Module], fp8: Fp8) -> bool:
    """A model that is on no GPU yet may be moved to any."""
    used = {p.device for root in roots for p in root.parameters() if p.is_cuda}
    gpus = used or [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if any(map(has_fp8, gpus)) or (fp8 == "always" and not used):
        return True
    message = "fusewise.patch: FP8 needs a GPU of sm_89 or newer, so the products stay 16-bit"
    warnings.warn(message, stacklevel=4)
    return False


def _layers_by_block(root: nn.Module) -> Iterator[list[nn.Module]]:
    """A model without a list of blocks is taken for one block."""
    tied = {id(m.weight) for m in root.modules() if isinstance(m, nn.Embedding)}
    for block in [*_blocks_in(root)] or [root]:
        layers = [
            module
            for name, module in block.named_modules()
            if _is_layer(module) and not (_STAYS_WIDE.search(name) or id(module.weight) in tied)
        ]
        if layers:
            yield layers


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists that have several layers."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in module.children():
        if is_list and sum(map(_is_layer, child.modules())) > 1:
            yield child
        else:
            yield from _blocks_in(child)


def _is_layer(module: nn.Module) -> bool:
    return len(_shape_of(module)) == 2

"""Which layers `fp8=True` is about, and from how many tokens they gain."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import nn

from .._compat.modules import parameters_of
from .._products.fp8 import MULTIPLE, fits, has_fp8

Fp8 = bool | Literal["always"]
Shape = tuple[int, ...]

# Under this name a layer that may use FP8 has the shape of its weight.
MARK = "_fusewise_fp8"
_STAYS_WIDE = re.compile(r"embed|head(?!s)|classifier|router|lora_|adapter|(^|\.)gate$")
# FP8 saves a share of each multiplication, and costs a pass over each element of the operands. On
# an H100 they are level at so many multiplications for each element.
_BREAK_EVEN = 850


def fewest_tokens(shapes: Sequence[Shape], fp8: Fp8) -> int | None:
    """For the layers that run together. None if they are too narrow for any number."""
    if fp8 == "always":
        return 0
    weights = sum(map(math.prod, shapes))
    of_a_token = sum({inputs for _, inputs in shapes}) + sum(outputs for outputs, _ in shapes)
    gain = weights / _BREAK_EVEN - of_a_token
    return math.ceil(weights / gain) if gain > 0 else None


def gains_alone(layer: nn.Module, fp8: Fp8) -> bool:
    shape = vars(layer).get(MARK)
    return shape is not None and fewest_tokens([shape], fp8) is not None


def mark(roots: Sequence[nn.Module], fp8: Fp8, excluded: set[nn.Module]) -> dict[nn.Module, str]:
    """Marks the layers, and gives each the reason that holds if no plan has it in FP8."""
    for module in (module for root in roots for module in root.modules()):
        vars(module).pop(MARK, None)
    if not fp8 or not _may_run(roots, fp8):
        return {}
    reasons = {}
    for layer in (layer for root in roots for layer in _layers_of_blocks(root)):
        if layer not in excluded and len(shape := _shape_of(layer)) == 2:
            reasons[layer] = f"FP8 needs sizes that are multiples of {MULTIPLE}"
            if fits(shape):
                vars(layer)[MARK] = shape
                reasons[layer] = "it is too narrow to gain by FP8"
    return reasons


def _shape_of(layer: nn.Module) -> Shape:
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


def _layers_of_blocks(root: nn.Module) -> Iterator[nn.Module]:
    """A model without a list of blocks is taken for one block."""
    lists = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
    named = dict(root.named_modules())
    blocks = {
        name: module
        for name, module in named.items()
        if name
        and isinstance(named[name.rpartition(".")[0]], lists)
        and sum(len(_shape_of(each)) == 2 for each in module.modules()) > 1
    }
    inside = {module for block in blocks.values() or [root] for module in block.modules()}
    tied = {id(m.weight) for m in named.values() if isinstance(m, nn.Embedding)}
    for name, module in named.items():
        is_wide = _STAYS_WIDE.search(name) or id(parameters_of(module).get("weight")) in tied
        if module in inside and not is_wide:
            yield module

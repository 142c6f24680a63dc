"""The quantised and adapted linear layers of well-known libraries.

They cannot be read, but all that they do is make a new tensor. So a fusion may reach across one.
"""

from typing import Any

from torch import nn

from ..._compat.modules import may_have_hooks
from ..read.facts import STATE, Obstacle, path_of
from ..read.reader import Reader, Variables
from ..read.terms import UNKNOWN, Term, present, term
from .peft_lora import is_plain_lora

_PACKAGES = (
    *("awq.", "bitsandbytes.", "compressed_tensors.", "gptqmodel.", "hqq.", "optimum.quanto."),
    *("diffusers.quantizers.", "peft.", "torch.ao.", "torchao.", "transformers.integrations."),
)


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    layer = present(callee)
    if not isinstance(layer, nn.Module) or len(args) != 1 or keywords:
        return UNKNOWN
    is_theirs = type(layer).__module__.startswith(_PACKAGES) and "in_features" in vars(layer)
    if not is_theirs or is_plain_lora(reader, callee):
        return UNKNOWN
    is_watched = term(_has_watched_part, callee)
    is_watched.value = _has_watched_part(layer)
    if reader.is_true(is_watched):
        raise Obstacle(f"a part of its {path_of(callee)[-1]} has hooks")
    step = Term("projection", (callee, *args), "{0}({1})", (callee, *args), is_data=True)
    return reader.steps.add_effect(step)


def _has_watched_part(layer: nn.Module) -> bool:
    for part in layer.modules():
        if may_have_hooks(part) or ("forward" in part.__dict__ and STATE not in part.__dict__):
            return True
    return False

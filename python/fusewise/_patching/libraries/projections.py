"""Linear layers that well-known libraries have quantised, adapted, sharded or offloaded.

They must be called, but all that they do is make a new tensor. So a fusion may reach across one.
"""

from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._compat.modules import hooks_of
from ..read.facts import STATE
from ..read.reader import Reader, Variables
from ..read.terms import UNKNOWN, Term, present, term
from .peft_lora import is_plain_lora

_OF_LAYERS = (
    *("awq.", "bitsandbytes.", "compressed_tensors.", "gptqmodel.", "hqq.", "optimum.quanto."),
    *("diffusers.quantizers.", "peft.", "torch.ao.", "torchao.", "transformers.integrations."),
)
_OF_HOOKS = ("accelerate.", "deepspeed.", "peft.", "torch.distributed.", "transformers.")


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    layer = present(callee)
    if not isinstance(layer, nn.Module) or len(args) != 1 or keywords:
        return UNKNOWN
    is_theirs = type(layer).__module__.startswith(_OF_LAYERS) and "in_features" in vars(layer)
    if not (is_theirs or type(layer) is nn.Linear):
        return UNKNOWN
    if not _wrappers(layer) and (not is_theirs or is_plain_lora(reader, callee)):
        return UNKNOWN
    reader.facts.assume_type(callee)
    if not reader.is_true(term(_is_trusted, callee).now(_is_trusted(layer))):
        return UNKNOWN
    if not is_theirs:  # Without its hooks it can be read.
        reader.facts.assume(term(_wrappers, callee))
    step = Term("projection", (callee, *args), "{0}({1})", (callee, *args), is_data=True)
    return reader.steps.add_effect(step)


def _wrappers(layer: nn.Module) -> list[Any]:
    """The hooks of the layer and its parts, and what has replaced a forward among them."""
    found = []
    for part in layer.modules():
        own = part.__dict__
        found += [*hooks_of(part), own.get("_hf_hook")]
        if getattr(own.get("forward"), "__self__", part) is not own.get(STATE):
            found.append(own.get("forward"))
    return [wrapper for wrapper in found if wrapper is not None]


def _is_trusted(layer: nn.Module) -> bool:
    if is_dynamo_compiling():  # It could not trace this, and has no need of the fusion.
        return False
    return all(_home_of(wrapper).startswith(_OF_HOOKS) for wrapper in _wrappers(layer))


def _home_of(wrapper: Any) -> str:
    function = getattr(wrapper, "func", getattr(wrapper, "__func__", wrapper))
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__

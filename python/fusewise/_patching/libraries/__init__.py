"""What fusewise knows about particular libraries, whose code cannot simply be read.

None is imported here. Each file recognises its library's functions when a model calls them.
"""

import contextlib
import functools
from types import FunctionType
from typing import Any

from . import (
    loss_head,
    peft_lora,
    projections,
    stochastic_depth,
    torch_loss,
    transformers_attention,
    transformers_experts,
    transformers_layers,
    transformers_loss,
)
from .signatures import signature as signature
from .transformers_layers import see_through_call as see_through_call

READERS = (
    loss_head.read_sharded,
    peft_lora.read,
    projections.read,
    stochastic_depth.read,
    transformers_attention.read,
    torch_loss.read,
    transformers_experts.read,
    transformers_layers.read_chunking,
    transformers_layers.read_hub_function,
    transformers_loss.read,
)
FUSIONS = (
    *peft_lora.FUSIONS,
    *transformers_experts.FUSIONS,
    *torch_loss.FUSIONS,
    *transformers_loss.FUSIONS,
)


def methods_of(cls: type) -> tuple[str, ...]:
    """Those that are to be patched. transformers calls the experts' gate from outside."""
    return ("forward", *[transformers_experts.GATE] * hasattr(cls, transformers_experts.GATE))


def catches_nothing(maker: Any) -> bool:
    """Whether it makes a context manager that only switches a mode, such as `torch.no_grad`."""
    is_code = isinstance(maker, type | FunctionType)
    package = str(maker.__module__).partition(".")[0] if is_code else None
    return package in ("torch", "transformers", "fusewise") or maker is contextlib.nullcontext


@functools.cache
def stand_in(method: Any) -> FunctionType | None:
    """For a method that only `READERS` can read: a function that calls it, which can be planned."""
    if not (peft_lora.is_forward(method) or transformers_experts.is_forward(method)):
        return None

    def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if not keywords and len(args) == 1:
            return method(self, args[0])
        if not keywords and len(args) == 3:
            return method(self, args[0], args[1], args[2])
        return method(self, *args, **keywords)

    return forward  # type: ignore[return-value]

"""transformers' wrappers around a layer's code, and when each only passes a call on."""

from types import FunctionType
from typing import Any

from torch import nn

from ..read.facts import Facts, Obstacle
from ..read.reader import Reader, Variables
from ..read.source import Unsupported, enclosed
from ..read.terms import UNKNOWN, Term, present, term
from .known_code import is_defined_in, require_known

_CHECKPOINTING = "transformers.modeling_layers"
_OF_CHECKPOINTING = {
    *("gradient_checkpointing", "training", "_gradient_checkpointing_func"),
    *("_can_checkpoint_with_cache", "__class__"),
}


def see_through_call(facts: Facts, layer: Term, forward: FunctionType) -> tuple[str, ...]:
    """Raises unless calling the layer only runs `forward`, given none of the keywords returned."""
    facts.assume_unwatched(layer)
    cls, refused = type(layer.value), []
    callers = [base for base in cls.__mro__ if "__call__" in vars(base)]
    wraps_call = len(callers) == 2 and is_defined_in(cls.__call__, _CHECKPOINTING)
    if wraps_call:
        _assume_no_checkpoint(facts, layer, facts.of_class(cls, "__call__"))
    if not facts.calls_forward(nn.Module if wraps_call else cls):
        raise Unsupported("it has a __call__ of its own")
    facts.attribute(layer, "forward")
    function = cls.forward
    while function is not forward:
        if is_defined_in(function, _CHECKPOINTING):
            _assume_no_checkpoint(facts, layer, function)
        elif is_defined_in(function, "transformers.utils.deprecation"):
            refused.append(enclosed(function, "old_name"))
        else:
            raise Unsupported("its forward has a decorator")
        function = function.__wrapped__
    return tuple(refused)


def _assume_no_checkpoint(facts: Facts, layer: Term, wrapper: FunctionType) -> None:
    require_known(wrapper, _OF_CHECKPOINTING, constants=False)
    names = ("gradient_checkpointing", "training")
    if all(facts.decide(facts.attribute(layer, name)) for name in names):
        raise Unsupported("it is checkpointed")


def read_chunking(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    """BERT's way to call its MLP, which without a chunk size is a plain call."""
    is_it = is_defined_in(callee, "transformers.pytorch_utils", "apply_chunking_to_forward")
    if not is_it or keywords or reader.is_true(args[1]):
        return UNKNOWN
    return reader.call(args[0], args[3:], {})


def read_hub_function(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    """Where the package `kernels` is installed, some functions are wrapped in modules."""
    if not isinstance(layer := present(callee), nn.Module):
        return UNKNOWN
    forward: Any = type(layer).forward
    function = forward.__module__.startswith("kernels.") and enclosed(forward, "func")
    if not function:
        return UNKNOWN
    reader.facts.assume_same(callee)
    reader.facts.assume_unwatched(callee)
    is_replaced = term(_has_hub_kernel, layer).now(_has_hub_kernel(layer))
    reader.facts.assume_same(is_replaced)
    if is_replaced.value:
        raise Obstacle("a kernel from the hub runs in place of one of its functions")
    return reader.call(function, args, keywords)


def _has_hub_kernel(layer: nn.Module) -> bool:
    """Whether `kernelize` has chosen one for the model that is running."""
    forward = type(layer).forward
    active = forward.__globals__.get("_ACTIVE_KERNEL_FUNCS")
    chosen = active and (active.get() or {}).get(id(layer))
    return bool(chosen and chosen[1] is not forward)

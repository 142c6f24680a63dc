"""Gives a module the class that its plan asks for, also when it is copied or unpickled.

What is stored is the original class and the settings. The plan is made anew on loading, from the
code that is installed then.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from . import subclass
from .plan import Plan, Settings, plan_for


def apply(module: nn.Module, plan: Plan, settings: Settings) -> None:
    if plan.methods:
        subclass.fuse(module, plan.methods, _reducer(settings))
    else:
        subclass.restore(module)


@functools.cache
def _reducer(settings: Settings) -> Callable[..., Any]:
    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return new_fused, (subclass.original_class(type(module)), *settings), module.__getstate__()

    return reduce


def new_fused(cls: type, keep_logits: bool = True, excluded: tuple[str, ...] = ()) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_awaiting_state(cls, Settings(keep_logits, excluded)))


@functools.cache
def _awaiting_state(cls: type[nn.Module], settings: Settings) -> type:
    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = cls
        module.__setstate__(state)
        apply(module, plan_for(module, settings), settings)

    return subclass.lookalike(cls, {"__setstate__": set_state})

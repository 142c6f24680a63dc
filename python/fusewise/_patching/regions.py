"""What in a submodule keeps `graphs=True` from recording a module."""

import functools
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from .._compat.modules import HOOKS, NO_SAY_IN_A_CALL
from .._extension import ModuleRules
from .._graphs.libraries import is_harmless
from .._graphs.region import Region
from .read.facts import STATE
from .selection import EXCLUDED


def new_region(state_class: type) -> Region:
    """`state_class` is that of what `patch` puts on a module."""
    return Region(_rules(state_class))


@functools.cache
def _rules(state_class: type) -> ModuleRules:
    ignored, vetted = ([*map(hash, names)] for names in (NO_SAY_IN_A_CALL, (*HOOKS, STATE)))
    return ModuleRules(nn.Module, state_class, RemovableHandle, ignored, vetted, _objection)


def _objection(module: nn.Module, name: str, value: Any) -> str | None:
    if name == STATE:
        return f"a {type(module).__name__} in it is excluded" if value == EXCLUDED else None
    is_hooked = not all(map(is_harmless, value.values()))
    return f"a {type(module).__name__} in it has a hook" if is_hooked else None

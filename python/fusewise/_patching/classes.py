"""Opens the pickles of releases 0.1 and 0.2, which name `new_fused` in this module."""

import functools
from typing import Any

from torch import nn

from .install import leave, new_patched
from .libraries import methods_of
from .rewrite import Settings
from .selection import EXCLUDED


def new_fused(cls: type, keep_logits: bool = True, excluded: tuple[str, ...] = ()) -> nn.Module:
    """`excluded` has the names of submodules, which arrive later with the module's state."""
    module = new_patched(cls, *Settings(keep_logits), methods_of(cls), False)
    vars(module)["__setstate__"] = functools.partial(_set_state, module, excluded)
    return module


def _set_state(module: nn.Module, excluded: tuple[str, ...], state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    for name in excluded:
        leave(module.get_submodule(name), EXCLUDED)

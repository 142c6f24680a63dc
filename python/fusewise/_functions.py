"""The Python functions, one for each reference formula."""

import functools
from typing import Any

from . import reference
from ._overloads import Function, plain_and_out
from ._switch import is_unfused, switch


def _function(name: str) -> Function:
    formula = getattr(reference, name)
    op, op_out = plain_and_out(name)

    def call(*args: Any, out: Any = None, **keywords: Any) -> Any:
        if switch.blocks and is_unfused():
            return formula(*args, out=out, **keywords)
        if out is None:
            return op(*args, **keywords)
        if op_out is None:
            raise TypeError(f"fusewise.{name} has no argument out")
        op_out(*args, out=out, **keywords)
        return out

    # torch.compile caches by code object, and gives up on one that it has compiled eight times.
    call.__code__ = call.__code__.replace(co_name=name)
    functools.update_wrapper(call, formula)
    call.__module__ = "fusewise"
    return call


FUNCTIONS = {name: _function(name) for name in reference.__all__}

"""The Python functions, one for each reference formula."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import reference
from .._compat import Function
from ..reference._common import promoted
from .declarations import DECLARATIONS
from .overloads import functional_and_out, use_fast_call_in_packet, with_fast_call
from .unfused import is_unfused, switch


def _with_one_out(name: str) -> Function:
    formula = getattr(reference, name)
    traced, traced_out = functional_and_out(name)
    direct, direct_out = with_fast_call(name, traced), with_fast_call(name, traced_out)

    def call(*args: Any, out: Any = None, **keywords: Any) -> Any:
        if switch.blocks and is_unfused():
            return formula(*args, out=out, **keywords)
        if out is None:
            return (traced if is_dynamo_compiling() else direct)(*args, **keywords)
        if is_dynamo_compiling():
            _trace_write(traced_out, out, args, keywords)
        else:
            direct_out(*args, out=out, **keywords)
        return out

    return call


def _with_two_outs(name: str) -> Function:
    """`out` may come without the second, which has the dtype of the data."""
    formula = getattr(reference, name)
    traced, traced_out = functional_and_out(name)
    direct, direct_out = with_fast_call(name, traced), with_fast_call(name, traced_out)
    declaration = DECLARATIONS[name]
    inputs, data, (_, second) = tuple(declaration.inputs), declaration.data, declaration.outs

    def call(*args: Any, out: Any = None, **keywords: Any) -> Any:
        if switch.blocks and is_unfused():
            return formula(*args, out=out, **keywords)
        other = keywords.pop(second, None)
        if out is None and other is None:
            return (traced if is_dynamo_compiling() else direct)(*args, **keywords)
        if out is None:
            raise RuntimeError(f"fusewise.{name}: {second} is given, but needs out as well")
        if other is None:
            given = dict(zip(inputs, args, strict=False)) | keywords
            other = torch.empty_like(out, dtype=promoted(*[given.get(key) for key in data]))
        keywords[second] = other
        if is_dynamo_compiling():
            _trace_write(traced_out, out, args, keywords)
        else:
            direct_out(*args, out=out, **keywords)
        return out, other

    return call


def _trace_write(
    op: Function, out: Tensor, args: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    """Dynamo breaks the graph at any op whose `out` is not contiguous."""
    if out.is_contiguous():
        op(*args, out=out, **keywords)
        return
    # Only a copy would show the op that `out` needs a gradient.
    dense = out.contiguous() if out.requires_grad else out.new_empty(out.shape)
    op(*args, out=dense, **keywords)
    out.copy_(dense)


def _function(name: str) -> Function:
    use_fast_call_in_packet(name)
    call = (_with_two_outs if len(DECLARATIONS[name].outs) == 2 else _with_one_out)(name)
    # torch.compile caches by code object, and gives up on one that it has compiled eight times.
    call.__code__ = call.__code__.replace(co_name=name)
    functools.update_wrapper(call, getattr(reference, name))
    call.__module__ = "fusewise"
    return call


FUNCTIONS = {name: _function(name) for name in reference.__all__}

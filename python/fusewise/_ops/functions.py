"""The Python functions, one for each reference formula."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import reference
from ..reference._common import promoted
from .overloads import Function, functional_and_out, use_fast_call_in_packet, with_fast_call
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


def _with_residual_out(name: str) -> Function:
    formula = getattr(reference, name)
    traced, traced_out = functional_and_out(name)
    direct, direct_out = with_fast_call(name, traced), with_fast_call(name, traced_out)

    def call(*args: Any, out: Any = None, residual_out: Any = None, **keywords: Any) -> Any:
        if switch.blocks and is_unfused():
            return formula(*args, out=out, residual_out=residual_out, **keywords)
        if out is None and residual_out is None:
            return (traced if is_dynamo_compiling() else direct)(*args, **keywords)
        if out is None:
            raise RuntimeError(f"fusewise.{name}: residual_out is given, but needs out as well")
        if residual_out is None:
            residual_out = torch.empty_like(out, dtype=_residual_dtype(*args, **keywords))
        if is_dynamo_compiling():
            _trace_write(traced_out, out, args, {"residual_out": residual_out, **keywords})
        else:
            direct_out(*args, out=out, residual_out=residual_out, **keywords)
        return out, residual_out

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


def _residual_dtype(
    x: Tensor, residual: Tensor, weight: Any = None, residual2: Any = None, **_: Any
) -> torch.dtype:
    return promoted(x, residual, residual2)


def _function(name: str) -> Function:
    use_fast_call_in_packet(name)
    call = (_with_residual_out if name == "add_rms_norm" else _with_one_out)(name)
    # torch.compile caches by code object, and gives up on one that it has compiled eight times.
    call.__code__ = call.__code__.replace(co_name=name)
    functools.update_wrapper(call, getattr(reference, name))
    call.__module__ = "fusewise"
    return call


FUNCTIONS = {name: _function(name) for name in reference.__all__}

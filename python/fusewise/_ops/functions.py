"""The Python functions, one for each reference formula."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import reference
from .._compat.ops import Function, OpOverload, wrap_overload, wrap_packet
from .._compat.tracing import exports_to_onnx
from .._extension import fast_call
from .._schemas.arguments import check_kinds, without_numpy
from .._schemas.declarations import DECLARATIONS
from .._schemas.overloads import functional_and_out, with_fast_call
from ..reference._common import promoted
from .registry import bind, overloads
from .unfused import is_unfused, run_unfused, switch

# What each function calls if it has no `out`, and neither Dynamo nor `unfused` is at work.
DIRECT: dict[Function, Function] = {}


def _general(name: str, op: Function) -> Function:
    """`op`, for the calls that the fast call declines and those that Dynamo traces."""
    formula = getattr(reference, name)
    parameters = formula.__wrapped__.__code__.co_varnames
    operands = DECLARATIONS[name].operands
    takes_numbers = "Scalar" in getattr(torch.ops.fusewise, name).overloads()

    def call(*args: Any, **keywords: Any) -> Any:
        if exports_to_onnx():
            return formula(*args, **keywords)
        check_kinds(name, operands, dict(zip(parameters, args, strict=False)) | keywords)
        if takes_numbers:
            args = tuple(without_numpy(value) for value in args)
            keywords = {key: without_numpy(value) for key, value in keywords.items()}
        return op(*args, **keywords)

    call.__doc__ = op.__doc__
    return call


def _named(name: str, overload: OpOverload, parser: Function) -> Function:
    """What `NAME.OVERLOAD` calls. Compiled graphs hold these."""
    operands = DECLARATIONS[name].operands

    def general(*args: Any, **keywords: Any) -> Any:
        check_kinds(name, operands, bind(overload, args, keywords))
        return parser(*args, **keywords)

    return fast_call(name, [overload.name().partition(".")[2]], general)


def _routes(name: str) -> tuple[Function, Function, Function, Function]:
    """The op and its `out` overload for Dynamo, and the same two for calls that it does not see."""
    traced, traced_out = (_general(name, op) for op in functional_and_out(name))
    return traced, traced_out, with_fast_call(name, traced), with_fast_call(name, traced_out)


def _with_one_out(name: str) -> Function:
    formula = getattr(reference, name)
    traced, traced_out, direct, direct_out = _routes(name)

    def call(*args: Any, out: Any = None, **keywords: Any) -> Any:
        if switch.blocks and is_unfused():
            return run_unfused(formula, *args, out=out, **keywords)
        if out is None:
            return (traced if is_dynamo_compiling() else direct)(*args, **keywords)
        if is_dynamo_compiling():
            _trace_write(traced_out, out, args, keywords)
        else:
            direct_out(*args, out=out, **keywords)
        return out

    DIRECT[call] = direct
    return call


def _with_two_outs(name: str) -> Function:
    """`out` may come without the second, which has the dtype of the data."""
    formula = getattr(reference, name)
    traced, traced_out, direct, direct_out = _routes(name)
    declaration = DECLARATIONS[name]
    inputs, data, (_, second) = tuple(declaration.inputs), declaration.data, declaration.outs

    def call(*args: Any, out: Any = None, **keywords: Any) -> Any:
        if switch.blocks and is_unfused():
            return run_unfused(formula, *args, out=out, **keywords)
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

    DIRECT[call] = direct
    return call


def _trace_write(
    op: Function, out: Tensor, args: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    """Dynamo breaks the graph at any op whose `out` is not contiguous, so the op gets a new one."""
    # Only a copy would show the op that `out` needs a gradient.
    dense = out.contiguous().clone() if out.requires_grad else out.new_empty(out.shape)
    op(*args, out=dense, **keywords)
    out.copy_(dense)


def _function(name: str) -> Function:
    # This changes the hashes of the op and its overloads, which must not be in a dict or a set yet.
    for overload in overloads(name):
        wrap_overload(overload, functools.partial(_named, name, overload))
    wrap_packet(name, lambda op: with_fast_call(name, _general(name, op)))
    call = (_with_two_outs if len(DECLARATIONS[name].outs) == 2 else _with_one_out)(name)
    # torch.compile caches by code object, and gives up on one that it has compiled eight times.
    call.__code__ = call.__code__.replace(co_name=name)
    functools.update_wrapper(call, getattr(reference, name))
    call.__module__ = "fusewise"
    return call


FUNCTIONS = {name: _function(name) for name in reference.__all__}
globals().update(FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Function: ...

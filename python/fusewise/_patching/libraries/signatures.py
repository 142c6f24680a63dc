"""`inspect.signature`, which diffusers' attention asks in every call, at several kernels' cost."""

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling


def signature(callee: Any) -> inspect.Signature:
    if is_dynamo_compiling() or type(callee) is not MethodType:
        return inspect.signature(callee)
    function = callee.__func__
    if type(function) is not FunctionType or vars(function):
        return inspect.signature(callee)
    parts = function.__code__, function.__defaults__, function.__kwdefaults__
    return _of_method(function, *map(id, parts))[0]


@functools.lru_cache
def _of_method(function: FunctionType, *_: int) -> tuple[Any, ...]:
    """It keeps the parts whose ids are its key."""
    parts = function.__code__, function.__defaults__, function.__kwdefaults__
    return inspect.signature(MethodType(function, object())), parts

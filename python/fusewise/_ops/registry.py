"""The registered ops, for the rules that every one of them gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from .. import reference

library = torch.library.Library("fusewise", "FRAGMENT")


def overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.fusewise, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


def public_overloads() -> Iterator[OpOverload]:
    for name in reference.__all__:
        yield from overloads(name)


def backward_overloads() -> Iterator[OpOverload]:
    for name in reference.__all__:
        if hasattr(torch.ops.fusewise, backward := f"_{name}_backward"):
            yield from overloads(backward)


def name_of(op: OpOverload) -> str:
    """The name of the op, or for a backward op that of the op it belongs to."""
    return op._schema.name.removeprefix("fusewise::").removeprefix("_").removesuffix("_backward")


def formula_of(op: OpOverload) -> Callable[..., Any]:
    """The op in plain PyTorch, which does not check its arguments."""
    return getattr(reference, name_of(op)).__wrapped__


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by name."""
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def with_defaults(op: OpOverload, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, in order. The dispatcher leaves out those that have their default."""
    return {a.name: arguments.get(a.name, a.default_value) for a in op._schema.arguments}

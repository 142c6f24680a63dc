"""The registered ops, for the rules that every one of them gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from . import reference

library = torch.library.Library("fusewise", "FRAGMENT")


def overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.fusewise, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


def public_overloads() -> Iterator[OpOverload]:
    for name in reference.__all__:
        yield from overloads(name)


def name_of(op: OpOverload) -> str:
    return op._schema.name.removeprefix("fusewise::")


def formula_of(op: OpOverload) -> Callable[..., Any]:
    """The op in plain PyTorch, which does not check its arguments."""
    return getattr(reference, name_of(op)).__wrapped__


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name. The dispatcher leaves out those that have their default."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
    }

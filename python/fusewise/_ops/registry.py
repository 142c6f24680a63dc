"""The registered ops, for the rules that every one of them gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import reference
from .._compat.ops import OpOverload, arguments_of
from .._schemas.declarations import DECLARATIONS, Declaration
from ..reference._images import group_norm_and_statistics
from ..reference._loss import row_losses, row_losses_and_argmax

library = torch.library.Library("fusewise", "FRAGMENT")


def define_private(
    schema: str, kernel: Callable[..., Any], meta: Callable[..., Any], *tags: torch.Tag
) -> OpOverload:
    """An op written in Python, without autograd. A compiler calls it, and does not look inside."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, meta, "Meta")
    return getattr(torch.ops.fusewise, name).default


def overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.fusewise, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


def public_overloads() -> Iterator[OpOverload]:
    for name in reference.__all__:
        yield from overloads(name)


def kernel_overloads() -> Iterator[OpOverload]:
    """The public ones that need rules of their own."""
    return (op for op in public_overloads() if not declaration_of(op).composite)


def backward_overloads() -> Iterator[OpOverload]:
    for name, declaration in DECLARATIONS.items():
        if declaration.backward_of and "." not in name:
            yield from (op for op in overloads(name) if not writes_out(op))


def _own_name(op: OpOverload) -> str:
    return op.name().removeprefix("fusewise::").partition(".")[0]


def declaration_of(op: OpOverload) -> Declaration:
    return DECLARATIONS[
        op.name().removeprefix("fusewise::").removesuffix(".out").removesuffix("_out")
    ]


def name_of(op: OpOverload) -> str:
    """The name of the op, or for a backward op that of the op it belongs to."""
    return declaration_of(op).backward_of or _own_name(op)


def writes_out(op: OpOverload) -> bool:
    return op.name().partition(".")[2].endswith("out")


def formula_of(op: OpOverload) -> Callable[..., Any]:
    """The op in plain PyTorch, which does not check its arguments."""
    return _inner_formula_of(op) or checked_formula_of(op).__wrapped__


def checked_formula_of(op: OpOverload) -> Any:
    return _inner_formula_of(op) or getattr(reference, name_of(op))


def _inner_formula_of(op: OpOverload) -> Any:
    """Of the overloads that also give what backward needs, as no function of the same name does."""
    if op.name().endswith(".statistics"):
        return group_norm_and_statistics
    if not op.name().endswith("rows"):
        return None
    return row_losses_and_argmax if "argmax" in declaration_of(op).results else row_losses


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by name."""
    names = (argument.name for argument in arguments_of(op))
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def with_defaults(op: OpOverload, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, in order. The dispatcher leaves out those that have their default."""
    return {a.name: arguments.get(a.name, a.default_value) for a in arguments_of(op)}

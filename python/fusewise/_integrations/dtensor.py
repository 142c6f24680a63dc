"""The sharding rules. This module is imported as soon as `torch.distributed.tensor` is.

Along each mesh dimension, a call is either replicated or split along one axis of its geometry.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._compat.dtensor import DTensorRules
from .._compat.ops import OpOverload, arguments_of
from .._ops.registry import (
    backward_overloads,
    bind,
    declaration_of,
    kernel_overloads,
    name_of,
    with_defaults,
    writes_out,
)
from ..reference._checks import on_meta
from .geometry import Axes, geometry

_rules = DTensorRules()


@dataclass(frozen=True)
class _Split:
    """Placements on one mesh dimension with which each rank can work on its own."""

    inputs: dict[str, Placement]
    result: Placement


def _splits(op: OpOverload, arguments: dict[str, Any], mesh: DeviceMesh) -> Iterator[_Split]:
    shape = geometry(declaration_of(op), arguments)
    tensors = shape.operands | shape.parameters
    yield _Split(dict.fromkeys(tensors, Replicate()), Replicate())

    for axis in range(shape.rank):
        sizes = {
            name: arguments[name].shape[axes.index(axis)]
            for name, axes in tensors.items()
            if axis in axes
        }
        if axis in shape.units:
            unit = shape.units[axis]
            # Any of the mesh's dimensions may split the same axis again.
            if unit is None or max(sizes.values()) % (unit * mesh.size()):
                continue
        split = {name for name, size in sizes.items() if size != 1} or set(sizes)
        yield _Split(
            {name: _shard(axes if name in split else (), axis) for name, axes in tensors.items()},
            _shard(shape.result, axis),
        )


def _shard(axes: Axes, axis: int) -> Placement:
    return Shard(axes.index(axis)) if axis in axes else Replicate()


def _gradients(op: OpOverload, arguments: dict[str, Any], split: _Split) -> list[Placement]:
    """The placements of a backward op's results."""
    placements: list[Placement] = []
    for i, name in enumerate(declaration_of(op).results):
        if name not in split.inputs or not arguments["wanted"] >> i & 1:
            placements.append(Replicate())
        elif split.inputs[name].is_replicate() and split.result.is_shard():
            placements.append(Partial())
        else:
            placements.append(split.inputs[name])
    return placements


def _strategy(schema: Any) -> Any:
    op = schema.op
    arguments = with_defaults(op, bind(op, schema.args_schema, schema.kwargs_schema))
    tensors = [name for name, value in arguments.items() if isinstance(value, _rules.strategy_type)]
    mesh = _one_mesh(op, {name: arguments[name].mesh for name in tensors})
    results, is_backward = len(declaration_of(op).results), declaration_of(op).backward_of
    choices: list[Any] = [
        (_gradients(op, arguments, split) if is_backward else [split.result] * results)
        + [split.inputs[name] for name in tensors]
        for split in _splits(op, arguments, mesh)
    ]
    return _rules.expand_to_mesh(mesh, schema, choices, input_index=results)


def _one_mesh(op: OpOverload, meshes: dict[str, DeviceMesh]) -> DeviceMesh:
    (first, mesh), *others = meshes.items()
    for name, other in others:
        if other != mesh:
            raise RuntimeError(
                f"fusewise.{name_of(op)}: {name} is on {other}, but must be on {mesh} like {first}"
            )
    return mesh


def _write_out(op: OpOverload, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Brings the inputs to out's placements. DTensor expects an out op to return what it writes."""
    given = bind(op, args, keywords)
    op(**{name: on_meta(value) for name, value in given.items()})
    outs = declaration_of(op).outs
    tensors = {name: value for name, value in given.items() if isinstance(value, DTensor)}
    for name, value in given.items():
        plain = isinstance(value, torch.Tensor) and name not in tensors
        if plain and (value.numel() != 1 or name in outs):
            raise RuntimeError(
                f"fusewise.{name_of(op)}: {name} is a plain tensor, "
                f"but must be a DTensor like {next(iter(tensors))}"
            )
    mesh = _one_mesh(op, {name: tensor.device_mesh for name, tensor in tensors.items()})

    inputs = {name: value for name, value in with_defaults(op, given).items() if name not in outs}
    splits = {split.result: split for split in _splits(op, inputs, mesh)}
    placements = given["out"].placements
    for name in outs:
        if given[name].placements != placements or not splits.keys() >= set(placements):
            raise RuntimeError(
                f"fusewise.{name_of(op)}: {name} has placements {given[name].placements}, but must "
                + (f"have {placements} like out" if name != "out" else f"use only {[*splits]}")
            )
    if mesh.get_coordinate() is None:
        return
    for name, tensor in tensors.items():
        if name not in outs:
            wanted = tuple(splits[placement].inputs[name] for placement in placements)
            given[name] = _redistributed(tensor, wanted)
        else:
            given[name] = _rules.local(tensor)
    op(**given)


def _redistributed(tensor: DTensor, placements: tuple[Placement, ...]) -> torch.Tensor:
    if tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return _rules.local(tensor)


def _refuse_gradient(op: OpOverload, args: tuple[Any, ...], _: dict[str, Any]) -> Any:
    """Raises on real tensors. A trace gets a gradient that is placed like the input."""
    grad, tensor, name = args
    return _rules.placed_like(op(_rules.local(grad), _rules.local(tensor), name), tensor)


def _register() -> None:
    _rules.set_handler(torch.ops.fusewise._no_gradient.default, _refuse_gradient)
    for op in (*kernel_overloads(), *backward_overloads()):
        if writes_out(op):
            _rules.set_handler(op, _write_out)
        else:
            # Every option may change the placements or the dtypes.
            options = [argument.name for argument in arguments_of(op) if argument.kwarg_only]
            _rules.set_strategy(op, _strategy, cache_keywords=options)


_register()

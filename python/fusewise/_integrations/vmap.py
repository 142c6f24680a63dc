"""The batching rule: the batch becomes the first dimension of a single fused call."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.ops import OpOverload
from .._compat.tracing import VmapLevel
from .._ops.registry import (
    bind,
    declaration_of,
    formula_of,
    kernel_overloads,
    library,
    name_of,
    with_defaults,
    writes_out,
)
from ..reference._checks import on_meta
from .geometry import Geometry, geometry


# torch.library.register_vmap would not let a rule run the reference formula on the batch.
def _rule(op: OpOverload, *args: Any, **keywords: Any) -> Any:
    level = VmapLevel()
    sample = bind(op, args, keywords)
    with level.suspended():
        batches = _batches(sample, level)
        if not batches:
            return op(**sample)
        # A call on one sample finds the errors, and names the shapes that the caller knows.
        expected = op(**{name: on_meta(value) for name, value in sample.items()})

    shape = geometry(declaration_of(op), with_defaults(op, sample))
    by_column = sample.pop("scale_layout", "row") != "row"
    if _fits_one_call(shape, sample, set(batches)):
        with level.suspended():
            arguments = _with_batch_first(shape, sample, batches)
            is_image = declaration_of(op).reduced_axis == 1
            results = _as_more_samples(op, shape, arguments) if is_image else op(**arguments)
        results = (
            level.wrap(results) if isinstance(results, Tensor) else (*map(level.wrap, results),)
        )
    else:
        if not declaration_of(op).differentiable:
            sample = {name: _refusing_gradients(value) for name, value in sample.items()}
        results = formula_of(op)(**sample)
    return (results[0], _by_column(results[1], expected[1].stride(1))) if by_column else results


def _batches(sample: dict[str, Any], level: VmapLevel) -> dict[str, Tensor]:
    """The tensors that this level maps over, with the batch as their first dimension."""
    batches = {}
    for name, value in sample.items():
        if isinstance(value, Tensor):
            batch, dim = level.unwrap(value)
            if dim is not None:
                batches[name] = batch.movedim(dim, 0)
    return batches


def _fits_one_call(shape: Geometry, sample: dict[str, Any], batched: set[str]) -> bool:
    if batched & shape.parameters.keys():
        return False
    # A 0-d tensor has less say in the result's dtype than a batch of them would have.
    one_dtype = len({sample[name].dtype for name in shape.operands}) == 1
    expanded = batched if shape.broadcasts else shape.operands
    return one_dtype or all(sample[name].ndim > 0 for name in expanded)


def _with_batch_first(
    shape: Geometry, sample: dict[str, Any], batches: dict[str, Tensor]
) -> dict[str, Any]:
    arguments = dict(sample)
    size = next(iter(batches.values())).shape[0]
    for name, missing in shape.missing.items():
        if name in batches:
            arguments[name] = batches[name][(slice(None), *[None] * missing)]
        elif not shape.broadcasts:
            arguments[name] = sample[name].expand(size, *[1] * missing, *sample[name].shape)
    if arguments.get("dim", -1) >= 0:
        arguments["dim"] += 1
    return arguments


def _as_more_samples(op: OpOverload, shape: Geometry, arguments: dict[str, Any]) -> Any:
    """The channels of an image must stay second."""
    sizes = arguments["x"].shape[:2]
    for name in shape.operands:
        arguments[name] = arguments[name].expand(*sizes, *arguments[name].shape[2:]).flatten(0, 1)
    if isinstance(results := op(**arguments), Tensor):
        return results.unflatten(0, sizes)
    return [result.unflatten(0, sizes) for result in results]


def _refusing_gradients(value: Any) -> Any:
    """A formula cannot see that a batched tensor needs a gradient. This copy's backward raises."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return torch.ops.fusewise.scaled_act.default(torch.atleast_1d(value)).reshape(value.shape)


def _by_column(scales: Tensor, stride: int) -> Tensor:
    """The same matrix with strides (1, stride)."""
    rows = scales.shape[0]
    return F.pad(scales.mT, (0, max(stride - rows, 0))).contiguous()[:, :rows].mT


def _refuse(op: OpOverload, *_: Any, **__: Any) -> None:
    raise RuntimeError(f"fusewise.{name_of(op)}: out= does not work under vmap; leave it away")


def register() -> None:
    for op in kernel_overloads():
        rule = _refuse if writes_out(op) else _rule
        library.impl(op, functools.partial(rule, op), "FuncTorchBatched")

"""The tensors in what a step returns, and how far two sets of them differ."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
# Of elements. Logits are too large to widen at once.
_CHUNK = 2**22


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """With names such as "hidden_states.0". Numbers, arrays and images count; a cache does not."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))

    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from tensors_in(member, f"{name}.{key}" if name else str(key))
        return
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=torch.float64)
    elif isinstance(value, str):
        value = torch.tensor([*map(ord, value)], dtype=torch.int32)
    elif not isinstance(value, Tensor) and hasattr(value, "__array_interface__"):
        import numpy  # It is installed, or there would be no array.

        value = torch.tensor(numpy.array(value))
    if isinstance(value, Tensor):
        yield name or "result", value


def losses_in(tensors: Tensors) -> list[Tensor]:
    """The one that is named so, or all numbers that require a gradient."""
    losses = {name: t for name, t in tensors.items() if t.requires_grad and t.numel() == 1}
    return [losses["loss"]] if "loss" in losses else [*losses.values()]


def leaves_under(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that its `backward` gives a gradient."""
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (source for source, _ in node.next_functions)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf


def error(found: Tensors, expected: Tensors) -> float:
    """The norm of the difference over the norm expected, or the share of integers that differ."""
    shapes = [{name: t.shape for name, t in each.items()} for each in (found, expected)]
    if shapes[0] != shapes[1]:
        return math.inf
    difference = size = 0.0
    for name, tensor in found.items():
        for ours, theirs in zip(_chunks(tensor), _chunks(expected[name]), strict=True):
            parts = _squares(ours, theirs.to(ours.device))
            difference, size = difference + parts[0], size + parts[1]
    if size == 0:
        return 0 if difference == 0 else math.inf
    is_exact = not any(t.is_floating_point() or t.is_complex() for t in expected.values())
    return difference / size if is_exact else math.sqrt(difference / size)


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().split(_CHUNK)


def _squares(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """Of the difference and of what was expected. Like infinities and NaNs are no difference."""
    if not expected.is_floating_point():
        return float((found != expected).sum()), expected.numel()
    found, expected = found.double(), expected.double()
    same = (found == expected) | (found.isnan() & expected.isnan())
    parts = (found - expected).where(~same, 0), expected.nan_to_num(0, 0, 0)
    return float(parts[0].square().sum()), float(parts[1].square().sum())

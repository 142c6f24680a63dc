"""The sizes of a step's result, from the inputs, so that a branch on them ends no stretch."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .terms import ARITHMETIC, Term, attribute, has_op, may_be_tensor, substituted, subterms, term

_KEEP_SHAPE = (
    *("to", "move", "contiguous", "clone", "dropout", "neg", "tanh", "sigmoid", "relu", "silu"),
    *("gelu", "softmax", "layer_norm", "rms_norm", "group_norm", "normalize", "drop_path"),
)
_KEEP_NDIM = (
    *(*_KEEP_SHAPE, "linear", "conv", "conv_transpose", "pad", "interpolate"),
    *("transpose", "permute", "movedim"),
)


class Conditions(Protocol):
    """The part of `Steps` that this needs."""

    conditions: list[Term]

    def is_tensor(self, value: Any) -> bool: ...

    def require_type(self, value: Any, kinds: Any) -> None: ...


def with_sizes_foreseen(condition: Term, steps: Conditions) -> Any:
    """It adds the conditions under which that is right. What it cannot foresee stays."""

    def enters(part: Term) -> bool:
        return not part.is_data

    new: dict[Term, Any] = {}
    for part in sorted(subterms([condition], enters), key=lambda part: part.position):
        if tensor := _measured(part, "ndim", steps):
            sources = _of_most_dimensions(tensor, steps)
            new[part] = term(max, 0, *(attribute(source, "ndim") for source in sources))
        elif tensor := _measured(part, "shape", steps):
            new[part] = _shape_of(tensor, steps)
    return substituted(condition, new, enters)


def _measured(value: Any, name: str, steps: Conditions) -> Term | None:
    """The step of which the value is this attribute."""
    is_it = has_op(value, "attr") and value.args[1] == name and steps.is_tensor(value.args[0])
    return value.args[0] if is_it else None


def _shape_of(tensor: Term, steps: Conditions) -> Term:
    while has_op(tensor, *_KEEP_SHAPE):
        tensor = tensor.args[0]
    if tensor.op == "pad":
        return term(_padded, _shape_of(tensor.args[0], steps), tensor.args[1])
    steps.require_type(tensor, Tensor)
    return attribute(tensor, "shape")


def _padded(shape: torch.Size, pads: Sequence[int]) -> torch.Size:
    sizes = list(shape)
    for index, pad in enumerate(pads[: 2 * len(sizes)]):
        sizes[-1 - index // 2] += pad
    return torch.Size(sizes)


def _of_most_dimensions(tensor: Term, steps: Conditions) -> list[Term]:
    """Tensors, among which one has as many dimensions as this, and none has more."""
    pending, seen, sources = [tensor], set[Term](), []
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        if step.op in ARITHMETIC and step.op != "matmul":
            pending += filter(may_be_tensor, step.args)
        elif step.op == "getitem" and has_op(step.args[0], "chunk", "split"):
            pending.append(step.args[0].args[0])
        elif step.op == "projection":
            pending.append(step.args[1])
        elif step.op in _KEEP_NDIM and not (step.op == "linear" and steps.is_tensor(step.args[1])):
            pending.append(step.args[0])
            if step.op == "linear":
                steps.conditions.append(term("==", attribute(step.args[1], "ndim"), 2))
        else:
            steps.require_type(step, Tensor)
            sources.append(step)
    return sources

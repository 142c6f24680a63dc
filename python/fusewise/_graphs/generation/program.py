"""One decoding step as a list of ops, which can be fused, and run again on another cache.

It is taken from a real run of the model. Views leave no trace: an operand is a place in a numbered
piece of memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ..._compat.graphs import DispatchMode, leaves_of, map_leaves, read_scalar, written_by


@dataclass(frozen=True)
class Place:
    memory: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    is_dense: bool
    """Whether it is contiguous, and starts its memory."""


@dataclass(eq=False)
class Step:
    op: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Place | None] = field(default_factory=list)
    """For each tensor that the op gives, its place if that is new memory."""
    writes: list[int] = field(default_factory=list)
    has_effect: bool = False
    """Whether it must run even if nothing uses what it makes."""

    def reads(self) -> set[int]:
        return {place.memory for place in leaves_of((self.args, self.keywords), Place)}

    def makes(self) -> set[int]:
        return {place.memory for place in self.results if place is not None}


@dataclass
class Program:
    device: torch.device
    steps: list[Step] = field(default_factory=list)
    outside: dict[int, UntypedStorage] = field(default_factory=dict)
    """The memory that no step makes."""
    result: Any = None
    draws: bool = False

    def run(self, context: Any) -> Tensor | None:
        """Gives None if a condition differs. `context` takes the place of `CONTEXT`."""
        memories = dict(self.outside)
        last_use = {memory: step for step in self.steps for memory in step.reads()}
        last_use.pop(self.result.memory, None)

        def tensor_at(place: Place) -> Tensor:
            empty = torch.empty(0, dtype=place.dtype, device=self.device)
            return empty.set_(memories[place.memory], place.offset, place.shape, place.strides)

        for step in self.steps:
            args, keywords = map_leaves(Place, tensor_at, (step.args, step.keywords))
            made = step.op(*(context if arg is CONTEXT else arg for arg in args), **keywords)
            if step.op is expect and not made:
                return None
            for place, tensor in zip(step.results, leaves_of(made, Tensor), strict=True):
                if place is not None:
                    memories[place.memory] = tensor.untyped_storage()
            for memory in step.reads():
                if last_use.get(memory) is step:
                    del memories[memory]
        return tensor_at(self.result)

    def written(self) -> set[int]:
        """The memory that some step changes in place."""
        return {memory for step in self.steps for memory in step.writes}

    def drop_unused_steps(self) -> None:
        needed, kept = {self.result.memory, *self.outside}, []
        for step in reversed(self.steps):
            if step.has_effect or not needed.isdisjoint([*step.makes(), *step.writes]):
                needed |= step.reads()
                kept.append(step)
        self.steps = kept[::-1]


CONTEXT: Any = object()


def expect(condition: Tensor, value: bool) -> bool:
    return bool(condition) == value


class Tracer(DispatchMode):
    """Appends the ops that run under it to its program."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.program = Program(device)
        self.refusal: str | None = None
        self._numbers: dict[StorageWeakRef, int] = {}
        self._is_inside_a_step = False

    def __torch_dispatch__(
        self, op: Any, _: Any, args: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self._is_inside_a_step:
            return op(*args, **keywords)
        with self:  # In inference mode, such an op as `linear` comes whole.
            if (result := op.decompose(*args, **keywords)) is not NotImplemented:
                return result
        return self.step(op, *args, **keywords)

    def step(self, op: Any, /, *args: Any, **keywords: Any) -> Any:
        given = map_leaves(Tensor, self.place_of, (args, keywords))
        self._is_inside_a_step = True
        try:
            result = op(*args, **keywords)
        finally:
            self._is_inside_a_step = False
        step, tags = Step(op, *given), getattr(op, "tags", ())
        tensors = leaves_of(result, Tensor)
        step.results = [*map(self._if_new, tensors)]
        if not (step.reads() or step.makes()) or torch.Tag.inplace_view in tags:
            return result  # It is the host's own business, or changes only a shape.
        step.writes = [self.place_of(t).memory for t in written_by(op, args, keywords)]
        step.has_effect = not tensors or torch.Tag.nondeterministic_seeded in tags
        if op is read_scalar and isinstance(result, bool):
            step.op, step.args = expect, (*step.args, result)
        elif torch.Tag.data_dependent_output in tags or any(
            t.device != self.program.device for t in tensors
        ):
            self.refusal = "the host reads one of its tensors"
        if step.makes() or step.writes or step.has_effect:
            self.program.steps.append(step)
        return result

    def place_of(self, tensor: Tensor) -> Any:
        """A tensor of the host stays, as a constant."""
        if tensor.device != self.program.device:
            return tensor
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in self._numbers:
            number = self._numbers[storage] = len(self._numbers)
            self.program.outside[number] = tensor.untyped_storage()
        offset = int(tensor.storage_offset())
        is_dense = offset == 0 and tensor.is_contiguous()
        return Place(
            self._numbers[storage], tensor.dtype, offset, tensor.shape, tensor.stride(), is_dense
        )

    def _if_new(self, tensor: Tensor) -> Place | None:
        if (
            tensor.device != self.program.device
            or StorageWeakRef(tensor.untyped_storage()) in self._numbers
        ):
            return None
        place = self.place_of(tensor)
        del self.program.outside[place.memory]
        return place

"""Describes a workload's tensors, makes them, and counts the bytes that an op must move."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None  # None: the row's
    between: tuple[float, float] | None = None  # uniform in this range; None: standard normal
    channels_last: bool = False
    chunk_of: int = 1  # the first of this many chunks of a wider tensor
    view: Callable[[Tensor], Tensor] = lambda x: x  # what the op gets of it
    trained: bool = True
    # What the best possible backward does with it.
    reread: bool = True
    own_gradient: bool = True  # False: its gradient is a tensor that exists anyway

    def make(self, dtype: torch.dtype, generator: torch.Generator, offset: int = 0) -> Tensor:
        shape = [*self.shape[:-1], self.shape[-1] * self.chunk_of]
        size = math.prod(shape) + offset
        data = torch.empty(size, dtype=self.dtype or dtype, device=generator.device)
        if self.between is None:
            data.normal_(generator=generator)
        elif data.is_floating_point():
            data.uniform_(*self.between, generator=generator)
        else:
            data.random_(int(self.between[0]), int(self.between[1]), generator=generator)
        if self.channels_last:
            return data[offset:].view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        return self.view(data[offset:].view(shape)[..., : self.shape[-1]])


def size_in_bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if t is not None)


def backward_bytes(
    specs: Sequence[Input | None],
    tensors: Sequence[Tensor | None],
    gradients_read: Sequence[Tensor],
) -> int:
    def is_written(spec: Input, tensor: Tensor) -> bool:
        # An incoming gradient can be handed on only if it has the input's dtype.
        return spec.own_gradient or all(g.dtype != tensor.dtype for g in gradients_read)

    pairs = [
        (spec, tensor)
        for spec, tensor in zip(specs, tensors, strict=True)
        if spec and tensor is not None
    ]
    written = size_in_bytes(t for spec, t in pairs if spec.trained and is_written(spec, t))
    reread = size_in_bytes(t for spec, t in pairs if spec.reread)
    return size_in_bytes(gradients_read) + reread + written if written else 0

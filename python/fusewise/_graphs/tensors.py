"""Moves tensors into and out of a graph's memory, with their strides and their containers."""

import io
import pickle
from collections import Counter, defaultdict
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.graphs import multiply_each
from .keys import Refusal


class Template:
    """A value with holes where it has tensors of the device. Pickle takes any class apart."""

    def __init__(self, value: Any, device: torch.device, tensors: list[Tensor]) -> None:
        """A hole's number is a place in `tensors`, to which it adds those that are new."""
        pickler = _Pickler(file := io.BytesIO(), device, tensors)
        pickler.dump(value)
        self._pickle, self._code = file.getvalue(), pickler.code[::-1]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        unpickler = _Unpickler(io.BytesIO(self._pickle))
        unpickler.parts = [*tensors, *self._code]
        return unpickler.load()


class _Pickler(pickle.Pickler):
    """Classes and functions get holes too, numbered from the end, since they may have no name."""

    def __init__(self, file: io.BytesIO, device: torch.device, tensors: list[Tensor]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._device, self._tensors, self.code = device, tensors, list[Any]()
        self._places = {id(tensor): place for place, tensor in enumerate(tensors)}

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, Tensor) and part.device == self._device:
            if self._places.setdefault(id(part), len(self._tensors)) == len(self._tensors):
                self._tensors.append(part)
            return self._places[id(part)]
        if isinstance(part, nn.Module):
            raise Refusal("its result holds a module")
        if isinstance(part, type | FunctionType | ModuleType):
            self.code.append(part)
            return -len(self.code)
        return None


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.parts[place]


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def described(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)


def laid_out_like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """To autograd it is no view, so its owner may change it in place."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(storage, *layout)  # type: ignore[call-overload]


def span_of(tensor: Tensor) -> Tensor:
    """From its first element to its last. A copy of that works also where elements overlap."""
    steps = (
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.as_strided([1 + sum(steps) if tensor.numel() else 0], [1])


class Results:
    """A forward graph's. Those that share memory go on sharing it in the copies."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        self._results = [(address_of(result), result) for result in results]
        sharers = Counter(address for address, _ in self._results)
        self._partial = {
            address: result.untyped_storage()
            for address, result in self._results
            if sharers[address] > 1 or not _fills_its_storage(result)
        }

    def copies(self) -> list[Tensor]:
        storages = {address: storage.clone() for address, storage in self._partial.items()}
        return [
            laid_out_like(result, storages[address]) if address in storages else result.clone()
            for address, result in self._results
        ]


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


class Gradients:
    """A backward graph's results, of which there may be hundreds."""

    def __init__(self, gradients: Sequence[Tensor | None]) -> None:
        self._count = len(gradients)
        self._by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for place, gradient in enumerate(gradients):
            if gradient is not None:
                self._by_dtype[gradient.dtype][place] = gradient

    def copies(self) -> list[Tensor | None]:
        copies: list[Tensor | None] = [None] * self._count
        for group in self._by_dtype.values():
            for place, copy in zip(group, multiply_each([*group.values()], 1), strict=True):
                copies[place] = copy
        return copies

"""A cache of keys and values at a fixed address, and its exchange with transformers' own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.graphs import copy_each
from ..._products.decoding import LayerCache

_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
# It has room for a multiple of so many positions, and for half as many again as are filled.
POSITIONS_STEP = 256


def name_of_cache(keywords: Mapping[str, Any]) -> str:
    """It differs among versions of transformers."""
    return "cache" if "cache" in keywords else "past_key_values"


def why_unknown(keywords: Mapping[str, Any]) -> str | None:
    cache: Any = keywords.get(name_of_cache(keywords))
    if type(cache).__name__ != "DynamicCache":
        return f"the cache is a {type(cache).__name__}"
    for layer in cache.layers:
        if type(layer).__name__ not in _LAYERS or getattr(layer, "record_past", False):
            return f"the cache has a {type(layer).__name__}"
    return "the cache is offloaded" if cache.offloading else None


class Layout(NamedTuple):
    """Of one layer."""

    sequences: int
    heads: int
    width: int
    dtype: torch.dtype
    window: int | None


def layouts_of(dynamic: Any) -> tuple[Layout, ...]:
    return tuple(
        Layout(
            layer.keys.shape[0],
            layer.keys.shape[1],
            layer.keys.shape[3],
            layer.keys.dtype,
            getattr(layer, "sliding_window", None),
        )
        for layer in dynamic.layers
    )


def room_for(length: int, longest: int) -> int:
    wanted = max(min(length + length // 2, longest), length + 1)
    return wanted + -wanted % POSITIONS_STEP


class Cache:
    """A layer with a sliding window has only so many slots, which it uses in turn."""

    def __init__(self, layouts: tuple[Layout, ...], room: int, position: Tensor) -> None:
        self.room, self._layouts, self._position = room, layouts, position
        self.is_padded = False
        self._visible = position.new_empty(layouts[0].sequences, room, dtype=torch.bool)
        self._memory = [
            position.new_empty(2, sequences, heads, min(window or room, room), width, dtype=dtype)
            for sequences, heads, width, dtype, window in layouts
        ]

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self._memory)

    def layer(self, index: int, finished: Tensor) -> LayerCache:
        keys, values = self._memory[index]
        return LayerCache(keys, values, self._position, self._visible, finished, self.is_padded)

    def load(self, dynamic: Any, length: int, mask: Tensor | None) -> None:
        self._visible.fill_(True)
        if mask is not None:
            self._visible[:, :length] = mask[:, :length]
        self.is_padded = mask is not None and not self._visible.all()
        self._position.fill_(length)
        targets, sources = list[Tensor](), list[Tensor]()
        for memory, layer in zip(self._memory, dynamic.layers, strict=True):
            for slots, columns in _runs(memory.shape[3], length, layer.keys.shape[2]):
                targets += memory[:, :, :, slots].unbind()
                sources += (layer.keys[:, :, columns], layer.values[:, :, columns])
        copy_each(targets, sources)

    def store(self, dynamic: Any, length: int) -> None:
        for memory, layout, layer in zip(self._memory, self._layouts, dynamic.layers, strict=True):
            count = min(length, (layout.window or self.room + 1) - 1)
            runs = [memory[:, :, :, slots] for slots, _ in _runs(memory.shape[3], length, count)]
            layer.keys = torch.cat([run[0] for run in runs], 2)
            layer.values = torch.cat([run[1] for run in runs], 2).to(layer.values.dtype)
            if layout.window is not None:
                layer.cumulative_length = length

    def grow(self, room: int) -> None:
        """A layer at a time, so that it never takes twice its memory."""
        self.room, self._visible = room, F.pad(self._visible, (0, room - self.room), value=True)
        for index, layout in enumerate(self._layouts):
            more = min(layout.window or room, room) - self._memory[index].shape[3]
            if more > 0:
                self._memory[index] = F.pad(self._memory[index], (0, 0, 0, more))


def _runs(slots: int, length: int, count: int) -> list[tuple[slice, slice]]:
    """The slots of the last `count` of `length` positions, and their places among those."""
    start = (length - count) % slots
    first = min(count, slots - start)
    runs = [(slice(start, start + first), slice(0, first))]
    return runs if first == count else [*runs, (slice(0, count - first), slice(first, count))]

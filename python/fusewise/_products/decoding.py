"""The fused steps of decoding one token. Each is one kernel where it can be, and else its ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C
from .._compat.ops import flash_attention
from .._ops import functions as ops
from ..reference._common import wide

# From here on, torch's attention makes up for the kernels that it needs around it.
_LONG_CONTEXT = 32768


class Norm(NamedTuple):
    """The arguments of `rms_norm` after x."""

    weight: Tensor | None
    eps: float
    weight_offset: float
    round_before_weight: bool


class Rotation(NamedTuple):
    """The arguments of `rope`, or of `rms_norm_rope` with norms that differ only in weight."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    query_norm: Norm | None
    key_norm: Norm | None


class LayerCache(NamedTuple):
    keys: Tensor
    """[sequences, heads, slots, width]. Position p lies in slot p % slots."""
    values: Tensor
    position: Tensor
    """Of the new token, which sees as many as there are slots, itself included."""
    visible: Tensor
    """[sequences, positions]. It is False for padding."""
    finished: Tensor
    """Zeros, [sequences, query heads], with which the kernel counts its blocks."""
    is_padded: bool = True
    """Whether `visible` may hold a False."""


def layers(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gate: dict[str, Any] | None = None,
    norm: Norm | None = None,
    addend: Tensor | None = None,
) -> list[Tensor]:
    """Linear layers of the norm of x + addend: each one's result or their gate's, then that sum.

    It starts to read the weights while the kernel before it runs, so that must not write them.
    """
    if made := _C.few_rows(x, weights, biases, gate, norm and _C.Norm(*norm), addend, early=True):
        return made
    if norm is not None:
        x, *total = (
            [ops.rms_norm(x, **norm._asdict())]
            if addend is None
            else ops.add_rms_norm(x, addend, **norm._asdict())
        )
        return [*layers(x, weights, biases, gate), *total]
    results = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return results if gate is None else [ops.gated_act(*results, **gate)]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    scale: float,
    softcap: float | None,
    rotation: Rotation | None = None,
) -> Tensor:
    """Caches key and value. It takes [sequences, heads, 1, width], and swaps the middle two."""
    turn = rotation and _C.Rotation(
        *rotation[:3],
        rotation.query_norm and _C.Norm(*rotation.query_norm),
        rotation.key_norm and rotation.key_norm.weight,
    )
    is_for_torch = softcap is None and _suits_flash_attention(cache)
    if not is_for_torch:
        layer = _C.LayerCache(*cache[:-1])
        made = _C.decode_attention(query, key, value, turn, layer, scale, softcap)
        if made is not None:
            return made
    if rotation is not None:
        query = _rotated(query, rotation, rotation.query_norm)
        key = _rotated(key, rotation, rotation.key_norm)
        return attention(query, key, value, cache, scale, softcap)
    if is_for_torch:
        return _flash_attention(query, key, value, cache, scale)
    return attention_in_steps(query, key, value, cache, scale, softcap)


def _suits_flash_attention(cache: LayerCache) -> bool:
    """It takes no mask, and the slots of a sliding window are out of order."""
    keys, (slots, width) = cache.keys, cache.keys.shape[2:]
    return (
        cache.visible.shape[1] == slots >= _LONG_CONTEXT
        and not cache.is_padded
        and (keys.is_cuda and keys.itemsize == 2 and width % 8 == 0 and width <= 128)
        and torch.cuda.get_device_capability(keys.device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, scale: float
) -> Tensor:
    """Each head of the cache is a sequence of its own, whose length lies on the device."""
    sequences, kv_heads, slots, width = cache.keys.shape
    cache.keys.index_copy_(2, cache.position.view(1), key)
    cache.values.index_copy_(2, cache.position.view(1), value)
    count = sequences * kv_heads
    starts = [
        torch.arange(0, (count + 1) * step, step, dtype=torch.int32, device=query.device)
        for step in (1, slots)
    ]
    lengths = torch.add(cache.position.expand(count), 1, out=starts[0].new_empty(count))
    rows = query.reshape(count, -1, width), *(t.view(-1, 1, width) for t in cache[:2])
    result = flash_attention(
        *rows, *starts, 1, slots, 0.0, False, False, scale=scale, seqused_k=lengths
    )
    return result[0].reshape(sequences, 1, -1, width)


def _rotated(x: Tensor, rotation: Rotation, norm: Norm | None) -> Tensor:
    rotate, options = (ops.rope, {}) if norm is None else (ops.rms_norm_rope, norm._asdict())
    return rotate(x, rotation.cos, rotation.sin, interleaved=rotation.interleaved, **options)


def attention_in_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """It reads every slot, filled or not."""
    sequences, kv_heads, slots, width = cache.keys.shape
    slot = cache.position.view(1) % slots
    cache.keys.index_copy_(2, slot, key)
    cache.values.index_copy_(2, slot, value)
    positions = cache.position - (slot - torch.arange(slots, device=slot.device)) % slots
    counts = (cache.visible[:, positions.clamp(min=0)] & (positions >= 0))[:, None, :, None]
    scores = wide(cache.keys) @ wide(query).reshape(sequences, kv_heads, -1, width).mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.where(counts, -torch.inf).softmax(2)
    result = weights.mT @ wide(cache.values).where(counts, 0)
    return result.to(query.dtype).view(sequences, 1, -1, width)

"""Times the kernels of decoding in bfloat16, in CUDA graphs, against torch and the memory floor.

Each graph goes through more weights, or caches, than the L2 cache holds, as a model does.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusewise
from fusewise._products import decoding

from .timing import Step, copy_bandwidth, graph_times, use_capture_stream

ROWS = (1, 2, 4, 8, 16)
# The depth, each layer's columns, and whether a norm comes before and a gate after.
PRODUCTS = {
    "Qwen3 0.6B: norm, Q, K, V": (1024, (2048, 1024, 1024), True, False),
    "Qwen3 0.6B: down": (3072, (1024,), False, False),
    "Llama 1B: norm, Q, K, V": (2048, (2048, 512, 512), True, False),
    "Llama 1B: out": (2048, (2048,), False, False),
    "Llama 1B: norm, gate, up": (2048, (8192, 8192), True, True),
    "Llama 1B: down": (8192, (2048,), False, False),
    "Llama 1B: head": (2048, (128256,), False, False),
    "Llama 8B: norm, gate, up": (4096, (14336, 14336), True, True),
    "Llama 8B: down": (14336, (4096,), False, False),
}
# Sequences, query heads, key heads, their width, and the length.
ATTENTIONS = [
    (1, 32, 8, 64, 96),
    (1, 32, 8, 64, 4096),
    (1, 32, 8, 128, 32768),
    (16, 16, 8, 128, 96),
    (64, 16, 8, 128, 1024),
]
CYCLED_BYTES, CALLS = 2**28, 32

randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def _cycling(steps: dict[str, Callable[[Any], object]], operands: Sequence[Any]) -> dict[str, Step]:
    def step(function: Callable[[Any], object], cycle: Iterator[Any]) -> Step:
        return lambda: function(next(cycle))

    for function in steps.values():
        function(operands[0])
    return {name: step(function, itertools.cycle(operands)) for name, function in steps.items()}


def _copies(size: int) -> range:
    return range(min(CALLS, CYCLED_BYTES // size + 1))


def product(
    rows: int, depth: int, columns: Sequence[int], norms: bool, gates: bool
) -> tuple[dict[str, Step], int]:
    """The contenders, and the bytes that they must read."""
    x, addend, scale, size = (
        randn(rows, depth),
        randn(rows, depth),
        randn(depth),
        2 * depth * sum(columns),
    )
    norm = {"norm": decoding.Norm(scale, 1e-6, 0.0, True), "addend": addend} if norms else {}

    def fused(weights: list[Tensor]) -> object:
        return decoding.layers(x, weights, [None] * len(weights), {} if gates else None, **norm)  # type: ignore[arg-type]

    def cublas(weights: list[Tensor]) -> object:
        y = fusewise.add_rms_norm(x, addend, scale)[0] if norms else x
        results = [F.linear(y, weight) for weight in weights]
        return fusewise.swiglu(*results) if gates else results

    weights = [[randn(n, depth) for n in columns] for _ in _copies(size)]
    return _cycling({"fusewise": fused, "torch": cublas}, weights), size


def attention(
    sequences: int, heads: int, kv_heads: int, width: int, length: int
) -> tuple[dict[str, Step], int]:
    query, (key, value) = randn(sequences, heads, 1, width), randn(2, sequences, kv_heads, 1, width)
    cos, sin = randn(2, sequences, 1, 1, width)
    slots, size = length + 256 - length % 256, 4 * sequences * kv_heads * length * width
    position = torch.tensor(length - 1, device="cuda")
    visible = position.new_ones(sequences, slots, dtype=torch.bool)
    zeros = position.new_zeros(sequences, heads, dtype=torch.int32)
    steps = torch.arange(sequences + 1, device="cuda", dtype=torch.int32)
    starts, lengths = steps * slots, torch.full_like(steps[1:], length)

    def fused(memory: Tensor) -> object:
        cache = decoding.LayerCache(memory[0], memory[1], position, visible, zeros, False)
        rotation = decoding.Rotation(cos, sin, False, None, None)
        return decoding.attention(query, key, value, cache, width**-0.5, None, rotation)

    def flash(memory: Tensor) -> object:
        """With the lengths on the device. One kernel stands for RoPE and the cache's write."""
        keys, values = memory.view(2, sequences * slots, kv_heads, width)
        rotated = fusewise.rope(query, cos, sin)[:, :, 0]
        arguments = rotated, keys, values, steps, starts, 1, slots, 0.0, False, False
        return torch.ops.aten._flash_attention_forward(*arguments, seqused_k=lengths)

    caches = [randn(2, sequences, kv_heads, slots, width) for _ in _copies(size)]
    return _cycling({"fusewise": fused, "torch": flash}, caches), size


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the rows here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    use_capture_stream()
    bandwidth, rows = copy_bandwidth("cuda", 2**30), []
    cases = [
        (name, n, functools.partial(product, n, *sizes))
        for name, sizes in PRODUCTS.items()
        for n in ROWS
    ]
    for sizes in ATTENTIONS:
        name = "attention: {1} heads on {2} of width {3}, {4:,} keys".format(*sizes)
        cases.append((name, sizes[0], functools.partial(attention, *sizes)))
    for name, count, build in cases:
        steps, size = build()
        times = graph_times(steps, CALLS, rounds=5) | {"floor": size / bandwidth}
        rows.append({"name": name, "rows": count} | times)
        print(f"{name:50}{count:3}", *(f"{key} {us:7.1f}" for key, us in times.items()), sep="  ")
    if args.json:
        machine = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
        args.json.write_text(json.dumps({"machine": machine, "decoding": rows}))


if __name__ == "__main__":
    main()

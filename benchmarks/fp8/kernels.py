"""Times the kernels that make FP8 operands, against a copy of as many bytes."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import fusewise

from ..timing import copy_bandwidth, graph_times, use_capture_stream
from . import write

# Of Llama 3.1 8B.
TOKENS, HIDDEN, INNER = 8192, 4096, 14336
ops = torch.ops.fusewise


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _cases() -> Iterator[tuple[str, Callable[[], object], int]]:
    """Each with the bytes that it must move."""
    gate, up, grad = (_randn(TOKENS, INNER) for _ in range(3))
    values, scales = fusewise.act_quant(gate)
    size = gate.numel()
    yield (
        "transpose, from FP8",
        functools.partial(ops._fp8_transposed, [values], [scales]),
        2 * size,
    )
    yield (
        "transpose, from 16 bits",
        functools.partial(ops._fp8_transposed, [gate], [scales]),
        3 * size,
    )
    yield "quantise", functools.partial(fusewise.act_quant, gate), 3 * size
    yield "SwiGLU", functools.partial(ops._fp8_gate, gate, up, None), 5 * size
    backward = functools.partial(ops._fp8_gate_backward, gate, up, None, grad, scales)
    yield "SwiGLU's backward", backward, 9 * size
    yield (
        "bias + GELU",
        functools.partial(ops._fp8_gate, gate, None, up[0], act="gelu_tanh"),
        3 * size,
    )
    x, residual, row = _randn(2 * TOKENS, HIDDEN), _randn(2 * TOKENS, HIDDEN), _randn(1, HIDDEN)
    yield (
        "add + RMSNorm",
        functools.partial(ops._add_rms_norm_fp8, x, residual, row[0]),
        9 * x.numel(),
    )
    modulated = functools.partial(ops._layer_norm_fp8, x, None, None, row, row)
    yield "modulated LayerNorm", modulated, 5 * x.numel()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fp8.kernels", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the rows here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    use_capture_stream()
    bandwidth, rows = copy_bandwidth("cuda", 2**30), []
    for name, step, size in _cases():
        us, floor = graph_times({name: step}, 10, rounds=7)[name], size / bandwidth
        rows.append({"name": name, "us": us, "floor": floor})
        print(f"{name:30}{us:7.1f} µs  {us / floor:.3f}x floor")
    write(arguments.json, "fp8_kernels", rows, on_gpu=True)


if __name__ == "__main__":
    main()

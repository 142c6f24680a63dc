"""The functions that hold a matrix product. They are timed by the host's clock, as some peers wait
for the GPU."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, int64

from . import eager
from .inputs import Input
from .workloads import WORKLOADS, Inputs, Workload, targets

TOKENS = 8192
# Qwen3-30B-A3B. An expert's intermediate size is 3/8 of the hidden size.
EXPERTS, CHOSEN, HIDDEN = 128, 8, 2048


def _weight(*shape: int) -> Input:
    return Input(shape, between=(-0.05, 0.05))


def _head(classes: int) -> Inputs:
    # A trial on few rows has few classes too.
    def inputs(rows: int, width: int) -> list[Input | None]:
        count = classes if rows >= TOKENS else rows
        return [Input((rows, width)), _weight(count, width), targets(rows, count)]

    return inputs


def _routed(rows: int, width: int) -> list[Input | None]:
    inner = width * 3 // 8
    return [
        Input((rows, width)),
        Input((rows, CHOSEN), int64, (0, EXPERTS), trained=False),
        Input((rows, CHOSEN), between=(0, 1)),
        _weight(EXPERTS, 2 * inner, width),
        _weight(EXPERTS, width, inner),
    ]


class _Experts:
    """What transformers' implementations read of their module."""

    num_experts, has_gate, has_bias, is_transposed = EXPERTS, True, False, False
    is_concatenated, has_post_expert_norm, _is_expert_parallel = True, False, False
    _apply_gate = staticmethod(eager.gated("silu"))

    def __init__(self, gate_up_proj: Tensor, down_proj: Tensor) -> None:
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj


def _grouped(x: Tensor, indices: Tensor, weights: Tensor, *matrices: Tensor) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    return grouped_mm_experts_forward(_Experts(*matrices), x, indices, weights)


def _batched(x: Tensor, indices: Tensor, weights: Tensor, *matrices: Tensor) -> Tensor:
    from transformers.integrations.moe import batched_mm_experts_forward

    return batched_mm_experts_forward(_Experts(*matrices), x, indices, weights)


def _workloads() -> Iterator[Workload]:
    op = "linear_cross_entropy"
    for hidden, classes in ((1024, 151936), (2048, 128256), (4096, 128256)):
        name = f"{op}, {classes} classes, width {hidden}"
        yield Workload(name, op, eager.linear_cross_entropy, _head(classes), (TOKENS, hidden))
    yield replace(WORKLOADS["cross_entropy"], name="cross_entropy, host included")

    # transformers trains with the first, and `generate` decodes with the second.
    op = "gated_experts"
    yield Workload(op, op, _grouped, _routed, (TOKENS, HIDDEN))
    yield Workload(f"{op}, one token", op, _batched, _routed, (1, HIDDEN), differentiable=False)


PRODUCTS = {workload.name: workload for workload in _workloads()}

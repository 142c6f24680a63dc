"""Narrow, transposed and many-dimensional layouts, and other rare calls, where a cliff could hide.

Only the product of a row's rows and width counts: it is about the number of elements.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from . import eager
from .inputs import Input
from .workloads import FP8, POSITIVE, Workload

ByElements = Callable[[int], list[Input | None]]


def _workload(name: str, formula: Callable[..., object], inputs: ByElements) -> Workload:
    return Workload(name, name.partition(",")[0], formula, lambda rows, width: inputs(rows * width))


def _rows(elements: int, width: int, between: tuple[float, float] | None = None) -> Input:
    return Input((max(elements // width, 1), width), between=between)


def _one_input(elements: int, width: int) -> list[Input | None]:
    return [_rows(elements, width)]


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    z = x.float()
    scale = z.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (z / scale).to(FP8), scale


def _act_quant(name: str, inputs: ByElements) -> Workload:
    return replace(_workload(f"act_quant, {name}", _quantise, inputs), differentiable=False)


def _narrow(width: int) -> Iterator[Workload]:
    def with_vector(n: int) -> list[Input | None]:
        return [_rows(n, width), Input((width,))]

    def terms(n: int) -> list[Input | None]:
        return [Input((n // width // 8, 8, width)), Input((n // width // 8, 8))]

    name = f"width {width}"
    yield _workload(f"bias_gelu, {name}", eager.biased("gelu"), with_vector)
    yield _workload(f"mul, {name} by a vector", torch.mul, with_vector)
    yield _workload(
        f"mul, {name} by a column", torch.mul, lambda n: [_rows(n, width), _rows(n // width, 1)]
    )
    yield _workload(f"swiglu, {name}", eager.gated("silu"), lambda n: [_rows(n, 2 * width)])
    yield _workload(f"rms_norm, {name}", eager.rms_norm, with_vector)
    yield _workload(f"multi_add, {name}", eager.multi_add, terms)
    yield _act_quant(name, lambda n: [_rows(n, width)])


def _transposed() -> Iterator[Workload]:
    def square(n: int) -> Input:
        return Input((math.isqrt(n), math.isqrt(n)))

    def turned(n: int) -> Input:
        return replace(square(n), view=lambda x: x.T)

    yield _workload("add, one transposed", torch.add, lambda n: [square(n), turned(n)])
    yield _workload(
        "swiglu, transposed",
        eager.gated("silu"),
        lambda n: [turned(2 ** (n.bit_length() // 2 * 2))],
    )
    yield _workload(
        "rms_norm, transposed", eager.rms_norm, lambda n: [turned(n), Input((math.isqrt(n),))]
    )
    yield _act_quant("transposed", lambda n: [turned(n)])


def _many_dimensions() -> Iterator[Workload]:
    def alternating(n: int) -> list[Input | None]:
        pairs = min(n.bit_length() // 2, 9)
        return [Input((2, 2) * pairs), Input((2, 1) * pairs)]

    def corners(n: int) -> list[Input | None]:
        return [Input((n // 16, 4, 4), view=lambda x: x[:, :2, :2])]

    yield _workload("mul, 18 dimensions", torch.mul, alternating)
    yield _workload("relu, 2 by 2 corners", torch.relu, corners)


def _long() -> Iterator[Workload]:
    yield _workload("rms_norm, one row", eager.rms_norm, lambda n: [Input((1, n)), Input((n,))])
    yield _workload(
        "normalize_sum, one row", eager.normalize_sum, lambda n: [Input((1, n), between=POSITIVE)]
    )
    yield _act_quant("one row", lambda n: [Input((1, n))])
    for width in (2, 8):
        inputs = functools.partial(_one_input, width=width)
        yield _workload(f"multi_add, many terms of width {width}", eager.multi_add, inputs)


def _rare_values_and_options() -> Iterator[Workload]:
    for name in ("gelu", "tanh", "sin", "silu"):
        yield _workload(
            f"{name}, values near 1e-20",
            eager.activation(name),
            lambda n: [_rows(n, 256, between=(5e-21, 2e-20))],
        )

    def best_of_groups(logits: Tensor) -> tuple[Tensor, Tensor]:
        p, indices = logits.float().sigmoid().topk(512)
        p, best = p.topk(8)
        return eager.normalize_sum(p), indices.gather(-1, best)

    router = _workload(
        "sigmoid_topk, 1,024 groups", best_of_groups, lambda n: [_rows(n // 4, 1024)]
    )
    yield replace(router, options={"k": 8, "groups": 1024, "top_groups": 512}, differentiable=False)

    for act in ("silu", "gelu"):
        options = {"act": act, "round_steps": True}
        gate = _workload(
            f"gated_act, {act}, round_steps", eager.gated(act), lambda n: [_rows(n, 256)] * 2
        )
        bias = _workload(
            f"bias_act, {act}, round_steps",
            eager.biased(act),
            lambda n: [_rows(n, 256), Input((256,))],
        )
        yield from (replace(workload, options=options) for workload in (gate, bias))


LAYOUTS = {
    workload.name: workload
    for family in (
        *(_narrow(width) for width in (2, 8, 20)),
        _transposed(),
        _many_dimensions(),
        _long(),
        _rare_values_and_options(),
    )
    for workload in family
}

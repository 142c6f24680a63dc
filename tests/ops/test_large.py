"""Sizes at which the engines split their work: many threads, many blocks, a ragged end."""

import itertools

import pytest
import torch

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check, draw_grads, gradients_of
from support.layouts import assert_guards_intact, guarded, laid_out, strides_for
from support.op_table import (
    ACTS,
    CASES,
    E4M3,
    ELEMENTWISE,
    HALVES,
    UNARY,
    Draw,
    arithmetic,
    as_tuple,
    biased,
    each,
    each_dtype,
    float_tensors,
    gated,
    has_rows,
    is_float,
    quantised,
    unary,
)
from support.sweeps import every_value

PERIOD = 1009
# CUDA has other forward kernels for tensors up to this size.
SMALL = 2**16


def check_repeated_rows(case, short, layouts=({},), **keywords):
    """A few rows, repeated past SMALL, give the same bits again in each layout."""
    results = as_tuple(check(case, short, **keywords))
    times = SMALL // results[0].numel() + 2

    def tiled(x, **layout):
        return laid_out(x.detach().repeat(times, *[1] * (x.ndim - 1)), **layout)

    def repeated(x, **layout):
        if not has_rows(x):
            return x
        return tiled(x, **layout).requires_grad_(x.requires_grad and case.differentiable)

    def run(inputs, grads):
        results = as_tuple(case.fused(*inputs, **keywords))
        gradients = gradients_of(inputs, results, grads) if grads else []
        size = max(x.numel() for x in float_tensors(inputs)) if grads else 0
        return [*results, *[g for g in gradients if has_rows(g) and g.numel() == size]]

    grads = draw_grads(results) if case.differentiable else []
    expected = [tiled(t) for t in run(short, grads)]
    for layout in layouts:
        long = [repeated(x, **layout) for x in short]
        assert_same_bits(run(long, [tiled(g, **layout) for g in grads]), expected, str(layout))
        if case.has_out:
            shape, offset = expected[0].shape, layout.get("offset", 0)
            strides = strides_for(shape, gaps=layout.get("gaps"))
            out, buffer = guarded(shape, strides, offset, expected[0].dtype, expected[0].device)
            with torch.no_grad():
                case.fused(*[repeated(x) for x in short], **keywords, out=out)
            assert_same_bits(out, expected[0], f"out, {layout}")
            assert_guards_intact(out, buffer)


@each_dtype()
@each([case for case in CASES if "dim" not in case.options and not case.name.endswith("_topk")])
def test_widths_and_alignments(case, dtype, device):
    """Widths that divide by 8, 4, 2 and nothing. Only CUDA picks its kernels by these."""
    moved = [{"offset": n} for n in range(1, 8)] + [{"gaps": [n]} for n in (1, 2, 4, 8)]
    for width in (40, 44, 42, 37) if device == "cuda" else (42,):
        short = case.make(device, dtype, (7, 3, width), grad=case.differentiable)
        layouts = [{}] + (moved if width == 40 else [{"offset": 1}, {"gaps": [2]}])
        check_repeated_rows(case, short, layouts if device == "cuda" else [{}])


@each([case for case in ELEMENTWISE if "dim" not in case.options])
def test_mixed_dtypes(case, device):
    for dtype in HALVES if device == "cuda" else HALVES[:1]:
        x, *rest = case.make(device, dtype, (7, 3, 40), grad=True)
        check_repeated_rows(case, [x, *rest], out_dtype=torch.float32)
        if is_float(x) and float_tensors(rest):
            check_repeated_rows(
                case, [x, *case.make(device, torch.float32, (7, 3, 40), grad=True)[1:]]
            )


@each_dtype()
@pytest.mark.parametrize(
    "limits", [{}, {"limit": 1.5, "offset": 1.0}, {"limit": 1.5, "limit_after": True}], ids=str
)
@pytest.mark.parametrize("bias", ["", "bias"])
def test_gate_options(bias, limits, dtype, device):
    for interleaved, swap in itertools.product([False, True], repeat=2):
        gate = {"act": "silu", "interleaved": interleaved, "swap": swap, **limits}
        for case in (
            gated("gated_act", bias or "packed", **gate),
            quantised("scaled_act", f"{bias}-scale", gated=True, **gate, out_dtype=E4M3),
            quantised("act_quant", bias, gated=True, **gate),
            quantised("act_quant", f"int32-{bias}", gated=True, **gate, out_dtype=torch.int8),
            quantised("act_quant", bias, gated=True, **gate, group_size=64),
        ):
            for width in (136, 42) if device == "cuda" else (136,):
                short = case.make(device, dtype, (3, 3, width), grad=case.differentiable)
                check_repeated_rows(case, short)


@each_dtype(HALVES)
@each(
    [
        *UNARY,
        *[biased("bias_act", act=act) for act in ACTS],
        *[gated("gated_act", "up", act=act) for act in ACTS],
    ]
)
def test_every_16_bit_input_in_a_larger_tensor(case, dtype, device):
    x = every_value(dtype).to(device).view(-1, 64)
    others = case.make(device, dtype, x.shape)[1:]
    twice = [t.repeat(2, 1) if t.ndim == 2 else t for t in (x, *others)]
    assert_same_bits(case.fused(*twice), case.fused(x, *others).repeat(2, 1))


@each_dtype()
@pytest.mark.parametrize("count", [2**20, 2**20 + 1, 2**21 + 7])
@each([unary("silu"), gated("swiglu", "up"), arithmetic("addcmul")])
def test_long_flat_tensor_repeats_a_short_one(case, count, dtype, device, set_threads):
    set_threads(2)

    def tile(x):
        return x.detach().repeat(count // PERIOD + 1)[:count]

    short = case.make(device, dtype, (PERIOD,), grad=True)
    result = case.fused(*short)
    grads = draw_grads(result)
    expected = [tile(t) for t in (result, *gradients_of(short, result, grads))]
    long = [tile(x).requires_grad_() for x in short]
    result = case.fused(*long)
    assert_same_bits([result, *gradients_of(long, result, [tile(grads[0])])], expected)


@each([biased("bias_gelu"), gated("swiglu_oai", "bias"), arithmetic("mul", "per_row")])
@pytest.mark.parametrize("shape", [(70001, 8), (3, 200003), (515, 1032)])
def test_many_rows_and_wide_rows(case, shape, device, set_threads):
    set_threads(3)
    check(case, case.make(device, torch.bfloat16, shape, grad=True))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("shape", [(3, 2, 50021), (3, 47, 1032), (7, 3, 1032), (2, 9001, 3)])
def test_cpu_threads_take_runs_of_blocks(shape, threads, set_threads):
    """A run ends at the end of a thread's share, of a row, or of an outer dimension."""
    set_threads(threads)
    outer, rows, width = shape
    a = torch.randn(outer, rows + 1, width + 1)[:, :rows, :width]
    b = torch.randn(outer, 1, width)
    padded = torch.zeros(outer, rows + 2, width + 2)
    expected = padded.clone()
    expected[:, 1:-1, 1:-1] = a + b
    fusewise.add(a, b, out=padded[:, 1:-1, 1:-1])
    assert_same_bits(padded, expected)


def test_transposed_operand(device):
    case = arithmetic("sub")
    a, b = case.make(device, torch.float16, (1025, 1031))
    assert_same_bits(fusewise.sub(a, laid_out(b, [0, 1])), a - b)


@each_dtype()
@each([case for case in CASES if case.name == "scaled_act"])
def test_a_few_long_rows_with_a_given_scale(case, dtype, device):
    """CUDA has a kernel of its own for these."""
    for width in (1032, 1030):
        check_repeated_rows(case, case.make(device, dtype, (3, 1, width)))


@pytest.mark.parametrize("rows", [32, 67, 70])
@each([case for case in CASES if case.name == "scaled_act"])
def test_many_rows_with_a_given_scale(case, rows, device):
    """With float32 or int32, a CUDA thread takes several rows, of which the last may be missing."""
    inputs = case.make(device, torch.float32, (rows, 2052))
    apart = [laid_out(x, step=2) for x in inputs]
    assert_same_bits(check(case, inputs), case.fused(*apart))


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("gated", [False, True])
def test_int32_with_any_of_its_vectors(gated, rows, device):
    """CUDA has a lean kernel for dense float32 vectors, and must know which are missing."""
    draw = Draw(device)
    x = (1000 * draw((rows, 4104))).int()
    columns = x.shape[1] // (2 if gated else 1)
    sizes = {"bias": [4104], "row_scale": [rows, 1], "shift": [columns], "smooth": [columns]}
    optional = {name: draw(size) for name, size in sizes.items()}
    always = {"dequant_scale": draw([4104]) / 1000, "act": "silu", "gated": gated}
    for count in range(len(optional) + 1):
        for names in itertools.combinations(optional, count):
            given = always | {name: optional[name] for name in names} | {"out_dtype": torch.float32}
            strided = fusewise.scaled_act(laid_out(x, step=2), **given)
            assert_same_bits(fusewise.scaled_act(x, **given), strided, str(names))

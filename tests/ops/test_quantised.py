"""scaled_act and act_quant, beyond what every op is tested for."""

import itertools
import math

import pytest
import torch

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check
from support.layouts import laid_out
from support.op_table import (
    ACTS,
    E4M3,
    FLOATS,
    HALVES,
    QUANTISED,
    TUNED,
    Draw,
    as_tuple,
    both_implementations,
    each,
    each_dtype,
    quantised,
)
from support.oracle import LARGEST
from support.sweeps import every_value, float32_sweep

INF, NAN = math.inf, math.nan
each_target = each_dtype(list(LARGEST), "target")


def stored(module, values, device, scale=1.0, **options):
    x, scale = torch.tensor(values, device=device).float(), torch.tensor([scale], device=device)
    return module.scaled_act(x, scale=scale, **options).float().tolist()


def clamped_cast(z, target):
    z = z.clamp(-LARGEST[target], LARGEST[target])
    return (z.round().nan_to_num(0) if target == torch.int8 else z).to(target)


@each_target
@each_dtype()
def test_same_byte_as_a_clamped_cast(dtype, target, backend):
    x = every_value(dtype) if dtype in HALVES else _float32_ties_and_sweep()
    for scale in (1.0, 2.0**-6, 8.0):
        given = torch.tensor([scale], device=backend)
        for act in (None, "identity"):
            q = fusewise.scaled_act(x.to(backend), scale=given, act=act, out_dtype=target)
            assert_same_bits(q.cpu(), clamped_cast(x.float() / scale, target))


def _float32_ties_and_sweep():
    """Every tie of the narrow types is a bfloat16 value. Rounding twice fails right beside them."""
    ties = every_value(torch.bfloat16).float()
    ties = ties[(ties.abs() > 2**-24) & (ties.abs() < 2**20)]
    return torch.cat([ties.nextafter(ties * side) for side in (0, 1, 2)] + [float32_sweep()[::5]])


@both_implementations
def test_ties(module, backend):
    ties = [0.5, 1.5, 2.5, 126.5, 0.49999997, 2.4999998, 0.50000006]
    expected = {"even": [0, 2, 2, 126, 0, 2, 1], "away": [1, 2, 3, 127, 0, 2, 1]}
    for rounding, sign in itertools.product(expected, (1, -1)):
        options = {"out_dtype": torch.int8, "rounding": rounding}
        found = stored(module, [sign * tie / 4 for tie in ties], backend, 0.25, **options)
        assert found == [sign * value for value in expected[rounding]]


@both_implementations
@each_target
def test_saturation_and_nan(module, target, backend):
    top = LARGEST[target]
    *found, nan = stored(
        module, [top * 1.1, 1e30, INF, -INF, -top * 1.1, NAN], backend, out_dtype=target
    )
    assert found == [top, top, top, -top, -top]
    assert nan == 0 if target == torch.int8 else math.isnan(nan)


@both_implementations
@pytest.mark.parametrize("rounding", ["even", "away"])
def test_qmin_and_qmax(module, rounding, backend):
    def clamped(**bounds):
        values = [-INF, -200, -8.6, 0, 7.5, 3e9, NAN]
        return stored(module, values, backend, out_dtype=torch.int8, rounding=rounding, **bounds)

    assert clamped(qmin=-128) == [-128, -128, -9, 0, 8, 127, 0]
    assert clamped(qmin=-8, qmax=7) == [-8, -8, -8, 0, 7, 7, 0]
    assert clamped(qmin=3, qmax=3) == [3, 3, 3, 3, 3, 3, 0]


@both_implementations
def test_order_of_the_steps(module, backend):
    def row(*values):
        return torch.tensor(values, device=backend).float()

    q = module.scaled_act(
        torch.tensor([[8, -8, 40], [16, 4, -2]], dtype=torch.int32, device=backend),
        dequant_scale=row(0.5, 0.25, 1),
        row_scale=row([1], [2]),
        bias=row(1, 1, -2),
        shift=row(1, -3, 2),
        smooth=row(2, 3, -0.5),
        scale=row(0.5),
        act="relu",
        out_dtype=torch.int8,
    )
    assert q.tolist() == [[24, -18, -40], [72, 0, -2]]


def test_large_accumulators(backend):
    x = torch.tensor([2**31 - 1, -(2**31), 2**24 - 1], dtype=torch.int32, device=backend)
    one = torch.ones(1, device=backend)
    z = fusewise.scaled_act(x, dequant_scale=one, out_dtype=torch.float32)
    assert z.tolist() == [2**31, -(2**31), 2**24 - 1]


def test_z_stays_in_float32(backend):
    x = torch.full((16,), 256, dtype=torch.bfloat16, device=backend)
    assert fusewise.scaled_act(x, bias=x / 512, shift=-x).tolist() == [0.5] * 16
    _, scale = fusewise.act_quant(x, bias=x / 512)
    assert scale.item() == pytest.approx(256.5 / 448, rel=1e-6)


@each_dtype()
@pytest.mark.parametrize("act", ACTS)
def test_each_act(act, dtype, backend):
    for gate in ({}, {"gated": True}, {"gated": True, "interleaved": True, "swap": True}):
        for case in (
            quantised("scaled_act", "bias-shift-smooth", act=act, **gate),
            quantised("scaled_act", "scale", act=act, **gate, out_dtype=E4M3),
            quantised("act_quant", "int32", act=act, **gate, out_dtype=torch.int8),
            quantised("act_quant", act=act, **gate, group_size=32),
        ):
            check(case, case.make(backend, dtype, (5, 48)))


@each_dtype(TUNED, "out_dtype")
@each_dtype(FLOATS)
def test_float_results(dtype, out_dtype, backend):
    for form in ("up-smooth", "int32-row_scale-bias"):
        case = quantised("scaled_act", form, act="gelu", out_dtype=out_dtype)
        assert check(case, case.make(backend, dtype)).dtype == out_dtype


@pytest.mark.parametrize("shapes", [[(5, 40), (40,)], [(40,), (5, 40)], [(5, 1), (3, 1, 40)]])
@each([case for case in QUANTISED if case.variant.startswith("up")])
def test_up_broadcasts_and_promotes(case, shapes, backend):
    draw = Draw(backend, torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float32):
        check(case, [draw(shapes[0]), draw(shapes[1], dtype), *case.make(backend)[2:]])


WIDTHS = [1, 7, 8, 31, 128, 129, 264, 1000, 2049, 3584, 4096, 8200, 14336, 16384, 16391, 28672]


@pytest.mark.parametrize("width", [*WIDTHS, 65544, 131072])
@each(
    [
        quantised("act_quant", act="silu", gated=True),
        quantised("act_quant", act="silu", gated=True, group_size=128),
        quantised("act_quant", "int32-bias", out_dtype=torch.int8),
        quantised("scaled_act", "int32-row_scale-smooth-scale", out_dtype=torch.int8),
    ]
)
def test_row_widths(case, width, backend):
    inputs = case.make(backend, torch.bfloat16, (2 if width > 5000 else 5, width))
    misaligned = [laid_out(x, gaps=[3], offset=1) for x in inputs]
    assert_same_bits(case.fused(*misaligned), check(case, inputs))


@each(QUANTISED)
def test_many_rows(case, device, set_threads):
    set_threads(3)
    check(case, case.make(device, torch.float16, (2051, 136)))


@each_target
@pytest.mark.parametrize("group_size", [None, 32, 64, 128])
@pytest.mark.parametrize("pow2_scale", [False, True])
def test_groups_of_very_different_sizes(target, group_size, pow2_scale, backend):
    """The last group is short, and what follows it in memory is large."""
    case = quantised("act_quant", out_dtype=target, group_size=group_size, pow2_scale=pow2_scale)
    draw = Draw(backend)
    for width in (296, 301):
        memory = draw((5, 320)) * torch.exp2(4 * draw((5, 10))).repeat_interleave(32, dim=1)
        memory[:, width:] = 1e30
        q, scale = check(case, [memory.bfloat16()[:, :width]])
        assert scale.shape == (5, math.ceil(width / (group_size or width)))
        assert pow2_scale or (q.float().abs().amax(-1) == LARGEST[target]).all()


@both_implementations
@pytest.mark.parametrize("group_size", [None, 128])
def test_power_of_two_scale(module, group_size, backend):
    rows = [500, -500, 448, 448.0001, 896, 0]
    x = torch.tensor(rows, device=backend)[:, None].repeat(1, 128)
    q, scale = module.act_quant(x, group_size=group_size, pow2_scale=True)
    assert scale.flatten().tolist() == [2, 2, 1, 2, 2, 2.0**-42]
    assert q.float().tolist() == [[value] * 128 for value in (256, -256, 448, 224, 448, 0)]


@each_target
@each_dtype(HALVES)
def test_dynamic_bytes_equal_a_clamped_cast(dtype, target, backend):
    x = every_value(dtype).nan_to_num(0, 0, 0).view(-1, 128)
    q, scale = fusewise.act_quant(x.to(backend), out_dtype=target, group_size=32, pow2_scale=True)
    expected = clamped_cast(x.float() / scale.cpu().repeat_interleave(32, dim=1), target)
    assert_same_bits(q.cpu(), expected)


@both_implementations
@each_target
@pytest.mark.parametrize("min_amax", [1e-30, 1e-10, 1e-4, 3.0])
def test_all_zero_group(module, target, min_amax, backend):
    x = torch.zeros(2, 64, dtype=torch.float16, device=backend)
    x[1, 40] = -4
    q, scale = module.act_quant(x, out_dtype=target, group_size=32, min_amax=min_amax)
    amax = torch.tensor([[min_amax, min_amax], [min_amax, 4]], device=backend)
    torch.testing.assert_close(scale, amax / LARGEST[target], rtol=1e-6, atol=0)
    assert torch.equal(q.float(), x.float() / 4 * LARGEST[target])


@both_implementations
@each_target
@pytest.mark.parametrize("group_size", [None, 32, 128])
def test_nan_and_infinity_spoil_only_their_group(module, target, group_size, backend):
    clean = Draw(backend, torch.bfloat16)((3, 300))
    for bad, column, pow2_scale in itertools.product(
        [NAN, INF, -INF], [0, 133, 299], [False, True]
    ):
        options = {"out_dtype": target, "group_size": group_size, "pow2_scale": pow2_scale}
        x = clean.clone()
        x[1, column] = bad
        (q, scale), (usual_q, usual_scale) = (module.act_quant(v, **options) for v in (x, clean))
        spoilt = ~scale.isfinite()
        assert spoilt.nonzero().tolist() == [[1, column // (group_size or 300)]]
        assert torch.equal(scale[~spoilt], usual_scale[~spoilt])
        others = ~spoilt.repeat_interleave(group_size or 300, dim=1)[:, :300]
        assert torch.equal(q.float()[others], usual_q.float()[others])
        assert target != torch.int8 or q[1, column] == 0


@both_implementations
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize(("rows", "aligned"), [(1, 4), (3, 4), (4, 4), (5, 8), (130, 132)])
def test_scale_layouts(module, group_size, rows, aligned, backend):
    x = Draw(backend, torch.bfloat16)((rows, 384))
    usual = module.act_quant(x, group_size=group_size)
    assert usual[1].is_contiguous()
    for layout, stride in [("column", rows), ("column_aligned", aligned)]:
        results = module.act_quant(x, group_size=group_size, scale_layout=layout)
        assert results[1].stride() == (1, stride)
        assert_same_bits(results, usual)


@each([case for case in QUANTISED if case.result_dtypes(torch.float32)[-1].is_floating_point])
def test_backward_raises(case, device):
    for function in (case.fused, case.reference):
        result = as_tuple(function(*case.make(device, grad=True)))[-1]
        with pytest.raises(RuntimeError, match=f"fusewise.{case.name}.*inference"):
            result.backward(torch.ones_like(result))

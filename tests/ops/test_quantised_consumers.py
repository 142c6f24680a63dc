"""The quantised results go into torch's own matrix products as they are."""

import pytest
import torch
import torch.nn.functional as F

import fusewise
from support.op_table import E4M3, Draw

INNER, COLUMNS = 512, 256


def operands(rows, device):
    """A packed input, its swiglu, and a weight. Rows, blocks and columns differ in size."""
    draw = Draw(device)
    x = draw((rows, 2 * INNER)) * draw.positive((rows, 1))
    x[:, INNER:] *= draw.positive((rows, INNER // 128)).repeat_interleave(128, dim=1)
    gate, up = x.bfloat16().float().chunk(2, dim=1)
    return x.bfloat16(), F.silu(gate) * up, draw((COLUMNS, INNER)) * draw.positive((COLUMNS, 1))


def assert_rows_close(found, z, weight, tolerance):
    """`weight` has been through its own quantisation, so the error is that of z's alone."""
    expected = z.double() @ weight.double().T
    assert ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def needs_compute_capability(*accepted):
    if torch.cuda.get_device_capability() not in accepted:
        pytest.skip(f"torch._scaled_mm has this form for compute capability {accepted}")


# Three bits of fraction: no element is off by more than this share of itself.
E4M3_ERROR = 2**-4


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 3, 5, 300])
def test_scaled_mm_by_row(rows):
    needs_compute_capability((8, 9), (9, 0), (10, 0))
    x, z, weight = operands(rows, "cuda")
    weight_scale = weight.abs().amax(1, keepdim=True) / 448
    weight_q = (weight / weight_scale).clamp(-448, 448).to(E4M3)

    q, scale = fusewise.act_quant(x, act="silu", gated=True)
    y = torch._scaled_mm(q, weight_q.T, scale, weight_scale.view(1, -1), out_dtype=torch.bfloat16)
    assert_rows_close(y, z, weight_q.float() * weight_scale, E4M3_ERROR)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 3, 4, 5, 300])
def test_scaled_mm_by_block(rows):
    needs_compute_capability((9, 0))
    x, z, weight = operands(rows, "cuda")
    blocks = weight.unflatten(1, (-1, 128))
    weight_scale = blocks.abs().amax(2, keepdim=True) / 448
    weight_q = (blocks / weight_scale).clamp(-448, 448).to(E4M3)

    def product(q, scale):
        by_block = weight_scale.squeeze(2).T.contiguous()
        return torch._scaled_mm(q, weight_q.flatten(1).T, scale, by_block, out_dtype=torch.bfloat16)

    try:
        ones = torch.ones(INNER // 128, rows, device="cuda")
        product(torch.zeros(rows, INNER, device="cuda").to(E4M3), ones.T)
    except (RuntimeError, ValueError) as error:
        if rows % 4 == 0 and tuple(map(int, torch.version.cuda.split("."))) >= (12, 9):
            raise
        pytest.skip(f"torch._scaled_mm does not take {rows} rows by block: {error}")
    y = product(
        *fusewise.act_quant(x, act="silu", gated=True, group_size=128, scale_layout="column")
    )
    assert_rows_close(y, z, (weight_q.float() * weight_scale).flatten(1), E4M3_ERROR)


@pytest.mark.parametrize("rows", [1, 3, 5, 17, 300])
def test_int_mm_and_back(rows, device):
    if device == "cuda" and rows <= 16:
        pytest.skip("on CUDA, torch._int_mm needs more than 16 rows")
    x, z, weight = operands(rows, device)
    weight_scale = weight.abs().amax(1) / 127
    weight_q = (weight / weight_scale[:, None]).round().to(torch.int8)
    bias = Draw(device)((COLUMNS,))

    q, scale = fusewise.act_quant(x, act="silu", gated=True, out_dtype=torch.int8)
    accumulator = torch._int_mm(q, weight_q.T)
    y = fusewise.scaled_act(accumulator, None, bias, weight_scale, scale, out_dtype=torch.float32)

    weight = weight_q * weight_scale[:, None]
    # Each element of z is off by up to half a step, which is 0.29 steps in the root mean square.
    noise = 0.29 * scale.flatten() * weight.norm()
    assert ((y - bias - z @ weight.T).norm(dim=1) <= 1.5 * noise).all()
    assert_rows_close(y - bias, q * scale, weight, 1e-5)

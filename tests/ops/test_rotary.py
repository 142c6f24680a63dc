"""What the op table does not cover of rotary embedding."""

import pytest
import torch

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check
from support.layouts import laid_out
from support.op_table import Draw, both_implementations, each_dtype, rotary

each_pairing = pytest.mark.parametrize("interleaved", [False, True])
each_op = pytest.mark.parametrize("name", ["rope", "rms_norm_rope"])
# (the head's width, the rotated columns)
SIZES = [(16, 16), (64, 64), (128, 128), (256, 64), (80, 32), (96, 96), (24, 24), (21, 6), (7, 0)]
SIZES += [(1024, 1024), (2000, 1600), (8208, 8192), (33000, 32992)]


@both_implementations
def test_known_values(module, device):
    x = torch.tensor([1.0, 2, 3, 4, torch.inf], device=device)
    cos, sin = torch.tensor([[1.0, 0, 2, 0], [10, 1, 1, 100]], device=device)
    assert module.rope(x, cos, sin).tolist() == [-29, -4, 7, 200, torch.inf]
    assert module.rope(x, cos, sin, interleaved=True).tolist() == [-19, 1, 2, 300, torch.inf]


@each_dtype([torch.float32, torch.bfloat16])
@each_pairing
@each_op
def test_each_size_has_the_same_bits_in_place_and_strided(name, interleaved, dtype, backend):
    case, draw = rotary(name, interleaved=interleaved), Draw(backend, dtype)
    for width, columns in SIZES:
        shapes = [(2, 3, width), (3, columns), (3, columns), [width]][: 3 + (name != "rope")]
        inputs = [draw(shape).requires_grad_() for shape in shapes]
        y = check(case, inputs)
        x, *others = (t.detach() for t in inputs)
        assert_same_bits(case.fused(laid_out(x, step=2), *others), y)
        assert_same_bits(case.fused(x, *others, out=x), y)


@each_pairing
@each_op
def test_heads_of_a_packed_projection_keep_their_layout(name, interleaved, device):
    case, draw = rotary(name, interleaved=interleaved), Draw(device, torch.bfloat16)
    packed = draw((2, 70, 3 * 4 * 64)).requires_grad_()
    q = packed.chunk(3, -1)[1].unflatten(-1, (4, 64)).transpose(1, 2)
    angles = draw((2, 2, 1, 70, 64), torch.float32)
    weight = [draw([64]).requires_grad_()] * (name != "rope")
    y = check(case, [q, *angles, *weight])
    assert y.dtype == torch.bfloat16
    assert y.transpose(1, 2).is_contiguous()


def test_a_gradient_is_as_wide_as_x(device):
    x, cos, sin = rotary("rope").make(device, grad=True)
    ones = torch.ones_like(x)
    (narrow,) = torch.autograd.grad(
        fusewise.rope(x, cos, sin, out_dtype=torch.bfloat16), x, ones.bfloat16()
    )
    assert_same_bits(narrow, torch.autograd.grad(fusewise.rope(x, cos, sin), x, ones)[0])

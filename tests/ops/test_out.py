"""`out=`: any strides, in place, and nothing written on an error."""

import pytest
import torch

import fusewise
from support.bounds import assert_same_bits
from support.layouts import assert_guards_intact, guarded, strides_for
from support.op_table import WITH_OUT, Draw, as_tuple, each, each_dtype, float_tensors

OUT_LAYOUTS = [
    ({}, 0),
    ({}, 1),
    ({"gaps": [8, 16]}, 0),
    ({"gaps": [3, 1]}, 2),
    ({"step": 2}, 0),
    ({"order": [0, 1, 2]}, 0),
]


def first(results):
    return as_tuple(results)[0]


@each_dtype([torch.float32, torch.bfloat16])
@each(WITH_OUT)
def test_any_strides(case, dtype, backend):
    for shape in [(3, 2, 40), (2, 3, 37)]:
        inputs = case.make(backend, dtype, shape)
        usual = first(case.fused(*inputs))
        for layout, offset in OUT_LAYOUTS:
            out, buffer = guarded(shape, strides_for(shape, **layout), offset, usual.dtype, backend)
            version = out._version
            assert first(case.fused(*inputs, out=out)) is out
            assert out._version > version
            assert_same_bits(out, usual)
            assert_guards_intact(out, buffer)


@each(WITH_OUT)
def test_in_place(case, backend):
    shape = (3, 5, 67)
    usual = first(case.fused(*case.make(backend, torch.bfloat16, shape)))
    for position in range(len(case.make())):
        inputs = case.make(backend, torch.bfloat16, shape)
        out = inputs[position]
        if isinstance(out, torch.Tensor) and (out.shape, out.dtype) == (shape, usual.dtype):
            assert_same_bits(first(case.fused(*inputs, out=out)), usual)


@each([case for case in WITH_OUT if case.has_out_dtype])
def test_with_out_dtype(case, device):
    inputs = case.make(device, torch.float16)
    usual = first(case.fused(*inputs, out_dtype=torch.float32))
    out = torch.empty_like(usual)
    case.fused(*inputs, out_dtype=torch.float32, out=out)
    assert_same_bits(out, usual)


def test_overload_returns_nothing(device):
    x = Draw(device)((4, 8))
    out = torch.empty(4, 4, device=device)
    assert torch.ops.fusewise.swiglu.out(x, out=out) is None
    assert_same_bits(out, fusewise.swiglu(x))


def test_into_one_half_of_the_buffer_that_holds_both_operands(backend):
    a, b = Draw(backend)((9, 70)).chunk(2, dim=1)
    usual, b_before = fusewise.swiglu(a, b), b.clone()
    fusewise.swiglu(a, b, out=a)
    assert_same_bits([a, b], [usual, b_before])


def test_between_the_elements_of_the_input(backend):
    x, out = Draw(backend)((9, 35, 2)).unbind(-1)
    assert_same_bits(fusewise.gelu(x, out=out), fusewise.gelu(x))


def test_writing_a_saved_tensor_is_noticed(device):
    x = torch.ones(4, device=device, requires_grad=True)
    factor = torch.ones(4, device=device)
    product = x * factor
    fusewise.exp(factor, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def assert_refused(case, inputs, out, message):
    before = out.clone()
    with pytest.raises(RuntimeError, match=f"fusewise.{case.name}: {message}"):
        case.fused(*inputs, out=out)
    assert_same_bits(out, before)


@each(WITH_OUT)
def test_unfit_out_is_refused(case, device):
    inputs = case.make(device)
    out = first(case.fused(*inputs))
    assert_refused(case, inputs, out[:2], r"out has shape \[2, 5, 24\], but .* \[3, 5, 24\]")
    assert_refused(case, inputs, out[None], r"out has shape \[1, 3, 5, 24\]")
    assert_refused(case, inputs, out.float().double(), "out is float64, but must be ")
    assert_refused(case, inputs, out[:1].expand(out.shape), "out .* must not share memory")
    assert_refused(case, inputs, out.as_strided(out.shape, (24, 23, 1)), "out .* share memory")


@each(WITH_OUT)
def test_partial_overlap_is_refused(case, device):
    inputs = list(case.make(device))
    usual = first(case.fused(*inputs))
    for position, x in enumerate(inputs):
        if not isinstance(x, torch.Tensor):
            continue
        memory = torch.zeros(x.nbytes + usual.nbytes + 8, dtype=torch.uint8, device=device)
        moved = memory[8 : 8 + x.nbytes].view(x.dtype).view(x.shape).copy_(x)
        out = memory[: usual.nbytes].view(usual.dtype).view(usual.shape)
        assert_refused(
            case, [*inputs[:position], moved, *inputs[position + 1 :]], out, "out overlaps part of "
        )


@each(WITH_OUT)
def test_input_that_needs_a_gradient_is_refused(case, device):
    inputs = case.make(device)
    usual = first(case.fused(*inputs))
    out = torch.zeros_like(usual)
    for x in float_tensors(inputs):
        x.requires_grad_()
        assert_refused(case, inputs, out, r"\w+ needs a gradient, but a call with out= has none")
        x.requires_grad_(False)
    with torch.no_grad():
        case.fused(*case.make(device, grad=True), out=out)
    assert_same_bits(out, usual)


def test_out_that_needs_a_gradient_is_refused():
    with pytest.raises(RuntimeError, match=r"fusewise\.relu: out needs a gradient"):
        fusewise.relu(torch.ones(3), out=torch.ones(3, requires_grad=True))


def test_inference_tensor_is_written_only_in_inference_mode():
    with torch.inference_mode():
        out = fusewise.relu(torch.ones(3), out=torch.zeros(3))
    with pytest.raises(RuntimeError, match=r"fusewise\.neg: out is an inference tensor"):
        fusewise.neg(torch.ones(3), out=out)
    assert out.tolist() == [1, 1, 1]

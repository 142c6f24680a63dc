"""What the op table does not cover of LayerNorm and the gated norm."""

import pytest
import torch
import torch.nn.functional as F

import fusewise
from fusewise._products.forked_norm import fork_norm
from support.bounds import assert_same_bits
from support.expectations import check
from support.op_table import (
    NORMS,
    Draw,
    both_implementations,
    each,
    each_dtype,
    float_tensors,
    gated_norm,
    layer_norm,
)

MODEL_WIDTHS = [64, 128, 768, 1152, 1536, 2880, 3072, 4096, 5120, 7168]
each_width = pytest.mark.parametrize("width", [5, 128, 1000, 4096, 9000, 40000])


@each_dtype([torch.float32, torch.bfloat16])
@each(
    [
        layer_norm("layer_norm", "weight-bias"),
        layer_norm("add_layer_norm", "float32-weight-bias-gate-scale-shift"),
        layer_norm("layer_norm", "scale-shift", "full"),
        gated_norm(),
        gated_norm(gate_first=True),
    ]
)
def test_model_widths_and_long_rows(case, dtype, device):
    for width in [*MODEL_WIDTHS, 8200, 33001]:
        check(case, case.make(device, dtype, (2, 3, width), grad=True))


@both_implementations
@each_width
def test_the_variance_does_not_cancel(module, width, backend):
    x = (Draw(backend)((6, width)) / 2 + 1000).requires_grad_()
    exact = x.detach().double().requires_grad_()
    grad = Draw(backend, seed=1)(x.shape)
    y, expected = module.layer_norm(x), F.layer_norm(exact, [width])
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=2e-6)
    y.backward(grad)
    expected.backward(grad.double())
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=2e-6, atol=4e-6)


@each_dtype()
@each_width
def test_constant_rows_give_the_bias(width, dtype, backend):
    draw = Draw(backend, dtype)
    x = (draw((9, 1)) * 1000).expand(9, width).contiguous()
    weight, bias = draw([width]), draw([width])
    assert torch.equal(fusewise.layer_norm(x, weight, bias), bias.expand(x.shape))


@each([case for case in NORMS if case.name == "add_layer_norm"])
@each_width
def test_y_has_the_bits_of_the_norm_of_h_also_in_place(case, width, backend):
    x, residual, *others = case.make(backend, torch.bfloat16, (2, 3, width))
    y, h = case.fused(x, residual, *others)
    assert_same_bits(y, fusewise.layer_norm(h, *others[:2], *others[3:]))
    case.fused(x, residual, *others, out=x, residual_out=residual)
    assert_same_bits((x, residual), (y, h))


@pytest.mark.parametrize(
    "shape", [(3, 700, 40), (2, 300, 1152), (150, 3, 8), (2, 70, 8200)], ids=str
)
@pytest.mark.parametrize("kind", ["column", "sample", "position"])
def test_modulation_as_chunks_with_gradients_summed_over_many_rows(kind, shape, device):
    for form in ("float32-gate-scale-shift", "weight-bias-scale"):
        case = layer_norm("add_layer_norm", form, kind)
        inputs = list(case.make(device, torch.bfloat16, shape))
        for i in range(4, 7):
            if inputs[i] is not None:
                inputs[i] = inputs[i].repeat_interleave(3, -1)[..., : shape[-1]]
        for x in float_tensors(inputs):
            x.requires_grad_()
        check(case, inputs)


def test_scale_and_shift_that_are_summed_over_different_dimensions(device):
    case, draw = layer_norm("layer_norm", "scale-shift"), Draw(device)
    for scale, shift in [((4, 1, 24), (5, 24)), ((24,), (4, 5, 24)), ((), (4, 1, 1))]:
        inputs = [draw(size).requires_grad_() for size in ((4, 5, 24), [24], scale, shift)]
        check(case, [*inputs[:2], None, *inputs[2:]])


@pytest.mark.parametrize("size", [12, (3, 12)], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_the_module_stands_in_for_torchs(size, options, device):
    theirs = torch.nn.LayerNorm(size, 0.1, device=device, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = fusewise.nn.LayerNorm(size, 0.1, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    x = Draw(device)((5, 3, 12))
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), theirs(x))
    with pytest.raises(RuntimeError, match=r"x has shape \[5, 3, 6\], but must end in"):
        ours(x[..., :6])


@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("used", ["both", "norm", "residual"])
def test_a_forked_norm_adds_the_residuals_gradient_itself(norm, used, device):
    draw = Draw(device, torch.float64)
    x, weight = draw((4, 24)).requires_grad_(), draw([24]).requires_grad_()

    def loss(y, residual):
        terms = {"norm": y.sin().sum(), "residual": residual.cos().sum()}
        return terms.get(used, terms["norm"] + terms["residual"])

    y, residual = fork_norm(norm, x, weight, eps=0.1)
    assert residual.grad_fn is y.grad_fn
    found, expected = (
        torch.autograd.grad(loss(*pair), (x, weight), materialize_grads=True)
        for pair in [(y, residual), (getattr(fusewise, norm)(x, weight, eps=0.1), x)]
    )
    torch.testing.assert_close(found, expected)
    assert torch.autograd.gradgradcheck(
        lambda *inputs: fork_norm(norm, *inputs), (x, weight), fast_mode=True
    )

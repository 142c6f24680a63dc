"""Arguments at the edge of what a type or a dtype allows give the right result or a clear error."""

import inspect

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import fusewise
from support.bounds import assert_same_bits
from support.op_table import (
    CASES,
    E4M3,
    ONE_PER_OP,
    WITH_OUT,
    Draw,
    as_tuple,
    both_implementations,
    each,
    each_dtype,
)

every_route = pytest.mark.parametrize(
    "module", [fusewise, fusewise.reference, torch.ops.fusewise], ids=["fused", "reference", "op"]
)


def float_options(case):
    parameters = inspect.signature(getattr(fusewise, case.name)).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return {k: v for k, v in (defaults | case.options).items() if isinstance(v, float)}


@every_route
@each([case for case in CASES if float_options(case)])
def test_a_tensor_for_a_number(case, module):
    inputs, function = case.make(), getattr(module, case.name)
    for name, value in float_options(case).items():
        given = torch.nn.Parameter(torch.tensor(value, dtype=torch.float64))
        with pytest.raises(
            RuntimeError, match=f"{case.name}: {name} is a tensor that needs a grad"
        ):
            function(*inputs, **case.options | {name: given})
        with torch.no_grad():
            found = function(*inputs, **case.options | {name: given})
        for a, b in zip(as_tuple(found), as_tuple(function(*inputs, **case.options)), strict=True):
            torch.testing.assert_close(a.double(), b.double())


def test_a_trained_number_by_any_other_way():
    x, beta = Draw()((2, 8)).requires_grad_(), torch.tensor(1.5, requires_grad=True)
    weight = torch.ones(3, 4, requires_grad=True)
    with forward_ad.dual_level():
        for call in (
            lambda: fusewise.swish(x, beta),
            lambda: fusewise.nn.Swish(torch.nn.Parameter(beta))(x),
            lambda: fusewise.gated_linear(x, None, weight, act="swish", beta=beta),
            lambda: torch.compile(fusewise.swish, backend="eager")(x, beta),
            lambda: fusewise.swish(x, forward_ad.make_dual(beta.detach(), torch.ones(()))),
        ):
            with pytest.raises(RuntimeError, match="beta is a tensor that needs a gradient"):
                call()
    with pytest.raises(RuntimeError, match="beta is a tensor that needs a gradient"):
        torch.func.grad(lambda beta: fusewise.swish(x, beta).sum())(beta.detach())


@every_route
@pytest.mark.parametrize("number", [np.float32(2.5), np.float64(2.5), np.float16(2.5), np.int64(3)])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_numpy_scalars(name, number, module):
    x, function = Draw(dtype=torch.bfloat16).positive((4, 8)), getattr(module, name)
    assert_same_bits(function(x, number), function(x, number.item()))
    assert_same_bits(function(number, b=x), function(number.item(), x))


def test_a_numpy_scalar_in_a_compiled_function(device):
    x = Draw(device, torch.bfloat16)((4, 8))
    compiled = torch.compile(
        lambda x: fusewise.mul(x, 1 / np.sqrt(8)), backend="aot_eager", fullgraph=True
    )
    assert_same_bits(compiled(x), fusewise.mul(x, 8**-0.5))


@pytest.mark.filterwarnings("ignore")
@every_route
@each(ONE_PER_OP)
def test_quantized_and_nested_tensors(case, module):
    first, *rest = case.make()
    kinds = {
        "a nested tensor": torch.nested.nested_tensor([first[0], first[0, 1:]], layout=torch.jagged)
    }
    if hasattr(torch, "quantize_per_tensor"):
        kinds["a quantized tensor"] = torch.quantize_per_tensor(first, 0.1, 0, torch.quint8)
    for kind, tensor in kinds.items():
        with pytest.raises(RuntimeError, match=f"fusewise.{case.name}: .* is {kind}"):
            getattr(module, case.name)(tensor, *rest, **case.options)


@each(CASES)
def test_a_freed_storage(case, device):
    names = list(inspect.signature(getattr(fusewise, case.name)).parameters)
    for position, x in enumerate(case.make()):
        if not isinstance(x, torch.Tensor):
            continue
        for size in (0, x.nbytes - 1):
            inputs = case.make(device)
            inputs[position].untyped_storage().resize_(size)
            with pytest.raises(RuntimeError, match=f"{names[position]} has a storage of {size} by"):
                case.fused(*inputs)


@each(WITH_OUT)
def test_a_freed_out(case, device):
    inputs = case.make(device)
    out = as_tuple(case.fused(*inputs))[0]
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out has a storage of 0 bytes"):
        case.fused(*inputs, out=out)


def test_a_storage_that_is_freed_before_backward(device):
    x, weight = (Draw(device)(shape).requires_grad_() for shape in [(4, 8), [8]])
    results = {"weight": fusewise.rms_norm(x, weight), "bias": fusewise.bias_gelu(x, weight)}
    weight.untyped_storage().resize_(0)
    for name, y in results.items():
        with pytest.raises(RuntimeError, match=f"{name} has a storage of 0 bytes"):
            y.sum().backward()


def test_out_is_a_lazy_copy_of_the_input(device):
    x = Draw(device)((4, 8))
    before, out = x.clone(), x._lazy_clone()
    fusewise.add(x, x[0], out=out)
    assert_same_bits((out, x), (before + before[0], before))


def test_host_scalars_go_with_any_device(device):
    x, one = Draw(device, torch.bfloat16)((4, 8)).requires_grad_(), torch.tensor(1.5)
    calls = [
        lambda one: fusewise.add_rms_norm(x, one),
        lambda one: fusewise.add_rms_norm(x, x, None, one),
        lambda one: fusewise.act_quant(x.detach(), one, act="silu"),
        lambda one: fusewise.scaled_act(x.detach(), scale=one, out_dtype=E4M3),
        lambda one: fusewise.scaled_act(x.int(), dequant_scale=one, out_dtype=torch.float16),
    ]
    for call in calls:
        assert_same_bits(as_tuple(call(one)), as_tuple(call(one.to(device))))
    (gradient,) = torch.autograd.grad(fusewise.add_rms_norm(x, one.requires_grad_())[1].sum(), one)
    assert gradient.device.type == "cpu" and gradient == 32


def test_backward_of_host_scalars_with_a_gradient_on_the_device(device):
    a, b, grad = torch.tensor(2.0), torch.tensor(3.0), torch.tensor(5.0, device=device)
    found = torch.ops.fusewise._mul_backward(grad, a, b, None, 3)
    assert [gradient.item() for gradient in found] == [15, 10]


@each_dtype()
def test_an_eps_or_a_total_that_is_tiny_or_huge(dtype, backend):
    zeros = torch.zeros(3, 40, dtype=dtype, device=backend)
    for eps in (1e-38, 1e-60):
        assert torch.equal(fusewise.normalize_sum(zeros, eps=eps, scale=16.0), zeros)
        assert torch.equal(fusewise.rms_norm(zeros, eps=eps), zeros)
    if dtype != torch.float16:
        for value, scale in [(2.0**-133, 16.0), (2.0**122, 2.0**-20), (2.0**-60, 2.0**100)]:
            found = fusewise.normalize_sum(zeros[:, :32] + value, eps=0.0, scale=scale)
            assert (found == scale / 32).all()


@each_dtype()
def test_swish_with_a_huge_beta(dtype, backend):
    x = torch.tensor([0.0, 1.0, -1.0], dtype=dtype, device=backend, requires_grad=True)
    for y in (
        fusewise.swish(x, 3e38),
        fusewise.gated_act(x, torch.ones_like(x), act="swish", beta=3e38),
    ):
        assert y.tolist() == [0, 1, 0]
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0.5, 1, 0]
    assert fusewise.scaled_act(x.detach(), act="swish", beta=3e38).tolist() == [0, 1, 0]


@both_implementations
@pytest.mark.parametrize("out_dtype", [torch.int8, E4M3])
@pytest.mark.parametrize("width", [4, 400])
def test_a_subnormal_scale(module, out_dtype, width, backend):
    scale = torch.tensor([2.0**-130], device=backend)
    wanted = torch.tensor([0.0, 1.0, -3.0, 96.0], device=backend).repeat(5, width // 4)
    found = module.scaled_act(wanted * scale, scale=scale, out_dtype=out_dtype)
    assert torch.equal(found.float(), wanted)

"""Double backward, forward mode, and the differentiating transforms of torch.func."""

import pytest
import torch
from harness import F64, INFERENCE_ONLY, assert_close, gradients, like, of_floats, outs_for
from torch import func
from torch.autograd import forward_ad

from support.op_table import DIFFERENTIABLE, WITH_OUT, each, float_tensors

SMALL = (2, 3, 16)


def assert_like_eager(transform, case, device, shape=SMALL):
    inputs = case.make(device, F64, shape)
    torch.testing.assert_close(
        transform(*of_floats(case.fused, inputs)), transform(*of_floats(case.eager, inputs))
    )


def as_loss(function):
    # Not linear, so that second derivatives pass through the incoming gradient too.
    return lambda *floats: sum((r.tanh() * r).sum() for r in function(*floats))


def everything(floats):
    return tuple(range(len(floats)))


@each(DIFFERENTIABLE)
def test_double_and_triple_backward(case, device):
    def derivatives(function, floats):
        leaves = [x.clone().requires_grad_() for x in floats]
        found = [as_loss(function)(*leaves)]
        for _ in range(3):
            found.append(gradients(found[-1], leaves, create_graph=True))
        return found

    assert_like_eager(derivatives, case, device)


@each(DIFFERENTIABLE)
def test_forward_mode_for_each_input_alone(case, device):
    def tangents(function, floats):
        found = []
        for i, tangent in enumerate(like(floats)):
            with forward_ad.dual_level():
                duals = [*floats[:i], forward_ad.make_dual(floats[i], tangent), *floats[i + 1 :]]
                for result in function(*duals):
                    moved = forward_ad.unpack_dual(result).tangent
                    found.append(torch.zeros_like(result) if moved is None else moved)
        return found

    assert_like_eager(tangents, case, device)


@each(DIFFERENTIABLE)
def test_forward_mode_over_backward(case, device):
    def hessian_vector_product(function, floats):
        leaves = [x.clone().requires_grad_() for x in floats]
        with forward_ad.dual_level():
            duals = list(map(forward_ad.make_dual, leaves, like(floats)))
            found = gradients(as_loss(function)(*duals), duals)
            moved = [forward_ad.unpack_dual(g).tangent for g in found]
        return [torch.zeros_like(x) if t is None else t for x, t in zip(floats, moved, strict=True)]

    assert_like_eager(hessian_vector_product, case, device)


@each(DIFFERENTIABLE)
def test_16_bit_tangents_and_second_gradients_have_their_tensors_dtypes(case, device):
    function, floats = of_floats(case.fused, case.make(device, torch.bfloat16, SMALL, grad=True))
    results, tangents = func.jvp(function, floats, like(floats))
    assert [t.dtype for t in tangents] == [r.dtype for r in results]
    torch.testing.assert_close(results, function(*floats), rtol=0, atol=0)
    first = gradients(function(*floats), floats, create_graph=True)
    assert [g.dtype for g in (*first, *gradients(first, floats))] == [x.dtype for x in floats] * 2


TRANSFORMS = {
    "grad": lambda f, x: func.grad(as_loss(f), everything(x))(*x),
    "vjp": lambda f, x: func.vjp(f, *x)[1](like(f(*x))),
    "jvp": lambda f, x: func.jvp(f, x, like(x)),
    "jacrev": lambda f, x: func.jacrev(f, everything(x))(*x),
    "jacfwd": lambda f, x: func.jacfwd(f, everything(x))(*x),
    "hessian": lambda f, x: func.hessian(as_loss(f), everything(x))(*x),
    "jvp_of_jvp": lambda f, x: func.jvp(lambda *y: func.jvp(f, y, like(x))[1], x, like(x, 2)),
    "grad_of_jvp": lambda f, x: func.grad(
        as_loss(lambda *y: func.jvp(f, y, like(x))[1]), everything(x)
    )(*x),
    "vectorised_jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
@each(DIFFERENTIABLE)
def test_transforms(case, transform, device):
    assert_like_eager(TRANSFORMS[transform], case, device, shape=(1, 2, 16))


@each(DIFFERENTIABLE)
def test_a_tangent_is_not_shared_with_an_input(case, device):
    function, floats = of_floats(case.fused, case.make(device, F64, SMALL))
    tangents = like(floats)
    with forward_ad.dual_level():
        for result in function(*map(forward_ad.make_dual, floats, tangents)):
            result.mul_(2)
    assert_close(tangents, like(floats))


@each(WITH_OUT)
def test_out_refuses_tangents(case, device):
    inputs = case.make(device)
    outs = outs_for(case.fused(*inputs))
    function, floats = of_floats(lambda *x: case.fused(*x, **outs), inputs)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="out= has none"):
        function(*map(forward_ad.make_dual, floats, like(floats)))


@each(INFERENCE_ONLY)
def test_inference_ops_refuse_every_kind_of_derivative(case, device):
    inputs = case.make(device, grad=True)
    function, floats = of_floats(case.fused, inputs)
    if not function(*floats):
        return  # Integer results have no derivatives.

    def loss(*x):
        return sum(r.float().sum() for r in function(*x))

    detached = tuple(x.detach() for x in float_tensors(inputs))
    for differentiate in (
        lambda: loss(*floats).backward(),
        lambda: torch.autograd.grad(loss(*floats), floats, create_graph=True),
        lambda: func.grad(loss)(*detached),
        lambda: func.jacrev(loss)(*detached),
        lambda: func.jvp(loss, detached, like(detached)),
    ):
        with pytest.raises(RuntimeError, match=f"{case.name}.*inference"):
            differentiate()

"""The activation inside the matrix products, in `linear_act` and in a patched MLP."""

import copy
import functools
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusewise
from support.epilogue_checks import each_narrow_dtype, epilogues_run, forced, needs_epilogue
from support.model_checks import assert_close, count_saved, randn, results_and_gradients

pytestmark = [pytest.mark.cuda, needs_epilogue]

TOKENS, HIDDEN, INNER = 150, 72, 200


@pytest.fixture(autouse=True)
def in_epilogue():
    with forced(True):
        yield


class Mlp(nn.Module):
    def __init__(self, dtype=torch.bfloat16, inner=INNER, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(HIDDEN, inner), nn.Linear(inner, HIDDEN)
        self.act, self.drop = nn.GELU(), nn.Dropout(dropout)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = exact(*parameter.shape, seed=seed, dtype=dtype) / 8

    def forward(self, x):
        return self.down(self.drop(self.act(self.up(x))))


def exact(*shape, seed=7, dtype=torch.bfloat16):
    """Products of these need no rounding, so that every route activates the same numbers."""
    return randn(*shape, seed=seed).round().clamp(-1, 1).to("cuda", dtype)


def patched(mlp):
    fusewise.patch(mlp := copy.deepcopy(mlp))
    return mlp


def assert_like_float64(mlp, x, dtype=torch.bfloat16):
    found = results_and_gradients(patched(mlp), x)
    wide = x.detach().double().requires_grad_(x.requires_grad)
    expected = results_and_gradients(copy.deepcopy(mlp).double(), wide)
    assert found[0].dtype == dtype
    assert_close([t.double() for t in found], expected, precision=dtype)


def activated(x, weight, bias, act):
    y = fusewise.linear_act(x, weight, bias, act=act)
    return [y, *torch.autograd.grad(y, [x, weight, bias], exact(*y.shape, dtype=y.dtype))]


@each_narrow_dtype
@pytest.mark.parametrize("act", get_args(fusewise.Act))
def test_linear_act_gives_the_same_on_each_route(act, dtype):
    inputs = exact(3, 50, HIDDEN, dtype=dtype).requires_grad_(), *Mlp(dtype).up.parameters()
    assert epilogues_run(lambda: activated(*inputs, act)) == 1
    found = activated(*inputs, act)
    with forced(False):
        expected = activated(*inputs, act)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with torch.no_grad():
        assert_close(fusewise.linear_act(*inputs, act=act), expected[0])


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize(
    "layout",
    [
        lambda t: F.pad(t, (1, 7))[..., 1:-7],
        lambda t: torch.stack((t, t), -1)[..., 1],
        lambda t: F.pad(t.flatten(), (1, 0))[1:].view_as(t),
        lambda t: torch._neg_view(t),
    ],
    ids=["shifted rows", "every other", "shifted", "negated"],
)
def test_layouts(layout, which):
    inputs = [exact(TOKENS, HIDDEN).requires_grad_(), *Mlp().up.parameters()]
    inputs[which] = layout(inputs[which].detach()).requires_grad_()
    wide = [t.detach().double().requires_grad_() for t in inputs]
    found = [t.double() for t in activated(*inputs, "gelu")]
    assert_close(found, activated(*wide, "gelu"), precision=torch.bfloat16)


@each_narrow_dtype
@pytest.mark.parametrize("inner", [8, INNER, 204, 584])
@pytest.mark.parametrize("rows", [(), (0,), (257,), (3, 5, 47)], ids=str)
def test_a_patched_mlp(rows, inner, dtype):
    x = exact(*rows, HIDDEN, dtype=dtype).requires_grad_()
    assert_like_float64(Mlp(dtype, inner), x, dtype=dtype)


def test_it_runs_both_ways_and_keeps_one_tensor():
    mlp, x = patched(Mlp()), exact(TOKENS, HIDDEN).requires_grad_()
    assert epilogues_run(lambda: results_and_gradients(mlp, x)) == 2
    assert count_saved(mlp, x, size=TOKENS * INNER) == 1
    assert epilogues_run(torch.no_grad()(lambda: mlp(x))) == 1


@pytest.mark.parametrize("wanted", range(1, 32))
def test_any_input_may_be_frozen(wanted):
    mlp, x = Mlp(), exact(TOKENS, HIDDEN)
    found = []
    for module in (patched(mlp), copy.deepcopy(mlp).double()):
        inputs = x.to(module.up.weight, copy=True), *module.parameters()
        leaves = [
            t for i, t in enumerate(inputs) if t.requires_grad_(wanted >> i & 1 == 1).requires_grad
        ]
        y = module(inputs[0])
        gradients = torch.autograd.grad(y, leaves, exact(*y.shape, dtype=y.dtype))
        found.append([t.double() for t in (y, *gradients)])
    assert_close(*found, precision=torch.bfloat16)


def test_autocast():
    mlp, x = (
        patched(Mlp(torch.float32)),
        exact(TOKENS, HIDDEN, dtype=torch.float32).requires_grad_(),
    )
    plain = Mlp(torch.float32)
    for module in (mlp, plain):
        with torch.autocast("cuda", torch.bfloat16):
            y = module(x)
        assert epilogues_run(y.square().sum().backward) == (module is mlp)
    found, expected = ([p.grad for p in module.parameters()] for module in (mlp, plain))
    assert_close(found, expected, precision=torch.bfloat16)


def test_a_dropout_or_a_hook_gets_the_activations_result():
    mlp, x = Mlp(dropout=1.0), exact(TOKENS, HIDDEN).requires_grad_()
    assert_like_float64(mlp, x)
    mlp, seen = patched(Mlp()), []
    mlp.down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert_close(mlp(x), Mlp()(x))
    assert_close(seen, [F.gelu(mlp.up(x))])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    found = []
    for run in (nn.Module.__call__, functools.partial(checkpoint, use_reentrant=reentrant)):
        mlp, x = patched(Mlp()), exact(TOKENS, HIDDEN).requires_grad_()
        run(mlp, x).square().sum().backward()
        found.append([t.grad for t in (x, *mlp.parameters())])
    assert all(map(torch.equal, *found))


def test_checkpointing_with_a_mode_in_forward_only():
    """A square weight, since with it a checkpoint would not notice its transpose."""
    inputs = exact(TOKENS, HIDDEN).requires_grad_(), *Mlp(inner=HIDDEN).up.parameters()
    with FlopCounterMode(display=False):
        y = checkpoint(fusewise.linear_act, *inputs, use_reentrant=False)
    found = torch.autograd.grad(y, inputs, exact(*y.shape))
    assert_close([y, *found], activated(*inputs, "gelu"))


def test_a_gradient_penalty():
    found = []
    for mlp in (patched(Mlp()), Mlp(torch.float64)):
        x = exact(TOKENS, HIDDEN, dtype=mlp.up.weight.dtype).requires_grad_()
        (grad,) = torch.autograd.grad(mlp(x).sum(), x, create_graph=True)
        leaves = x, *mlp.up.parameters(), mlp.down.weight
        found.append([t.double() for t in torch.autograd.grad(grad.square().sum(), leaves)])
    assert_close(*found, precision=torch.bfloat16)

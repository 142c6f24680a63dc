"""The modules of fusewise.nn."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import fusewise
from fusewise import nn
from support.model_checks import FusedCalls, assert_close, count_saved, randn, results_and_gradients
from support.tiny_models import HIDDEN, INNER, TOKENS, randomize, tiny

LIKE_TORCH = {
    "ELU": (0.5,),
    "GELU": ("tanh",),
    "Hardsigmoid": (),
    "Hardswish": (),
    "LeakyReLU": (0.2,),
    "Mish": (),
    "ReLU": (),
    "ReLU6": (),
    "SiLU": (),
    "Sigmoid": (),
    "Softplus": (),
    "Tanh": (),
}
ACTIVATIONS = [
    *[
        (getattr(nn, name)(*args), getattr(torch.nn, name)(*args))
        for name, args in LIKE_TORCH.items()
    ],
    (nn.QuickGELU(), lambda x: x * torch.sigmoid(1.702 * x)),
    (nn.ReLU2(), lambda x: x.relu() ** 2),
    (nn.Step(), lambda x: (x > 0).float()),
    (nn.Swish(beta=2.0), lambda x: x * torch.sigmoid(2 * x)),
]
GATES = [
    (nn.SwiGLU(), lambda a, b: F.silu(a) * b),
    (nn.ReGLU(), lambda a, b: a.relu() * b),
    (nn.GeGLU("tanh"), lambda a, b: F.gelu(a, approximate="tanh") * b),
    (
        nn.SwiGLUOAI(alpha=1.0, limit=2.0, interleaved=False),
        lambda a, b: F.silu(a.clamp(max=2)) * (b.clamp(-2, 2) + 1),
    ),
    (nn.GatedAct("sigmoid", swap=True, offset=0.5), lambda a, b: b.sigmoid() * (a + 0.5)),
]


def each(pairs):
    return pytest.mark.parametrize(
        ("module", "formula"), pairs, ids=[type(module).__name__ for module, _ in pairs]
    )


def test_every_module_is_tested():
    tested = {type(module).__name__ for module, _ in ACTIVATIONS + GATES}
    assert tested | {"LayerNorm", "RMSNorm", "GatedMLP"} == set(nn.__all__)


@each(ACTIVATIONS)
def test_activations(device, module, formula):
    x = 3 * randn(5, 14, device=device)
    with FusedCalls() as calls:
        assert_close(pickle.loads(pickle.dumps(module))(x), formula(x))
    assert calls.total() == 1


@each(GATES)
def test_gated_units(device, module, formula):
    x = 3 * randn(5, 14, device=device)
    a, b = x.chunk(2, -1)
    assert_close([module(x), module(a, b)], [formula(a, b)] * 2)


def test_options_are_attributes():
    module, x = nn.Swish(2.0), randn(4)
    module.beta = 3.0
    assert repr(module) == "Swish(beta=3.0)"
    assert torch.equal(module(x), fusewise.swish(x, 3.0))


@pytest.mark.parametrize("affine", [False, True])
def test_rms_norm_is_torchs(device, affine):
    ours, theirs = (
        randomize(cls(HIDDEN, 0.1, affine)).to(device) for cls in (nn.RMSNorm, torch.nn.RMSNorm)
    )
    x, residual = (randn(3, HIDDEN, seed=seed, device=device, grad=True) for seed in (0, 1))
    assert_close(results_and_gradients(ours, x), results_and_gradients(theirs, x))
    assert_close(ours(x, residual), [theirs(x + residual), x + residual])


def test_a_new_rms_norm_only_normalises():
    x = randn(3, HIDDEN)
    norm = nn.RMSNorm(HIDDEN, weight_offset=1.0)
    assert (norm.weight == 0).all()
    assert_close(norm(x), F.rms_norm(x, [HIDDEN], eps=1e-6))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_gated_mlp_loads_the_weights_of_transformers(device, family):
    theirs = tiny(family, device).model.layers[0].mlp
    ours = nn.GatedMLP(HIDDEN, INNER, packed=family == "phi3", device=device)
    ours.load_state_dict(theirs.state_dict())
    x = randn(TOKENS, HIDDEN, device=device, grad=True)
    assert_close(results_and_gradients(ours, x), results_and_gradients(theirs, x))
    assert count_saved(theirs, x, size=TOKENS * INNER) == 4
    assert count_saved(ours, x, size=TOKENS * INNER) == 2
    assert (
        count_saved(torch.autocast(device, torch.bfloat16)(ours.forward), x, size=TOKENS * INNER)
        == 2
    )
    assert count_saved(ours.requires_grad_(False), x, size=TOKENS * INNER) == 2


def test_gated_mlp_takes_gate_options():
    mlp, x = (
        randomize(nn.GatedMLP(HIDDEN, INNER, bias=True, act="gelu", limit=0.5)),
        randn(3, HIDDEN),
    )
    product = F.gelu(mlp.gate_proj(x).clamp(max=0.5)) * mlp.up_proj(x).clamp(-0.5, 0.5)
    assert_close(mlp(x), mlp.down_proj(product))


def test_gated_mlp_refuses_a_wrong_option_at_once():
    with pytest.raises(TypeError, match="activation is no gate option"):
        nn.GatedMLP(4, 4, activation="gelu")
    with pytest.raises((RuntimeError, ValueError), match="swiglu"):
        nn.GatedMLP(4, 4, act="swiglu")
    with pytest.raises((RuntimeError, ValueError), match="interleaved"):
        nn.GatedMLP(4, 4, interleaved=True)
    with pytest.raises(ValueError, match="dim is 0, but must be -1"):
        nn.GatedMLP(4, 4, packed=True, dim=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("eps", [None, 1e-3])
@pytest.mark.parametrize("size", [4, [4], (2, 4), torch.Size([3, 2, 4])])
def test_rms_norm_over_several_dimensions(size, eps, affine, dtype, device):
    ours, torchs = (
        cls(size, eps, affine, device=device, dtype=dtype)
        for cls in (fusewise.nn.RMSNorm, torch.nn.RMSNorm)
    )
    if affine:
        torch.nn.init.uniform_(torchs.weight, 0.5, 2)
        ours.load_state_dict(torchs.state_dict())
    # Small enough for eps to show.
    x = (randn(3, 2, 4, device=device, dtype=dtype) / 1000).requires_grad_()
    assert_close(results_and_gradients(ours, x), results_and_gradients(torchs, x))
    assert_close(ours(x, x[0]), [torchs(x + x[0]), x + x[0]])


def test_rms_norm_refuses_other_last_dimensions():
    with pytest.raises(RuntimeError, match=r"x has shape \[4, 2\], but must end in \[2, 4\]"):
        fusewise.nn.RMSNorm((2, 4), elementwise_affine=False)(randn(4, 2))


@pytest.mark.parametrize("as_root", [False, True])
@pytest.mark.parametrize(
    "module",
    [
        fusewise.nn.RMSNorm(8),
        fusewise.nn.RMSNorm((3, 8), eps=None),
        fusewise.nn.GatedMLP(8, 4),
        fusewise.nn.GatedMLP(8, 4, bias=True, packed=True, act="gelu"),
        fusewise.nn.SwiGLU(),
    ],
)
def test_symbolic_trace(module, as_root):
    x = randn(3, 8)
    traced = torch.fx.symbolic_trace(module if as_root else torch.nn.Sequential(module))
    assert torch.equal(traced(x), module(x))
    if as_root and isinstance(module, fusewise.nn.RMSNorm):
        assert_close(traced(x, x), module(x, x))

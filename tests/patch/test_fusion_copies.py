"""Copies and casts that are left out: joined heads, transposed streams, and autocast's."""

import pytest
import torch
from patched_runs import patched
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from written import WIDTH, block, filled, load, written

from support.model_checks import assert_close, randn, results_and_gradients


class AllOps(TorchDispatchMode):
    def __enter__(self):
        self.names = []
        super().__enter__()
        return self.names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op._opname)
        return op(*args, **kwargs or {})


def same(module, *inputs, precision=None):
    """In training and in inference. Gives the names of the ops in inference."""
    twin, leaves = patched(module), [x.detach().requires_grad_() for x in inputs]
    expected = results_and_gradients(module, *leaves)
    found = results_and_gradients(twin, *leaves)
    assert_close(found, expected, precision)
    assert found[0].stride() == expected[0].stride()
    with torch.no_grad():
        for shift in (0, 1):  # The second call goes by what the first has found.
            shifted = [x + shift for x in inputs]
            assert_close(y := twin(*shifted), module(*shifted), precision)
            assert y.stride() == expected[0].stride()
        with AllOps() as names:
            twin(*inputs)
    return names


def streams(device, samples=2):
    return randn(samples, 6, WIDTH, device=device), randn(samples, 3, WIDTH, seed=1, device=device)


JOINT = """
samples = x.shape[0]
q = self.a(x)
width = q.shape[-1] // 2
q = q.view(samples, -1, 2, width).transpose(1, 2)
k = self.b(y).view(samples, -1, 2, width).transpose(1, 2)
{norms}
joined = torch.cat([q, k], dim=2)
h = F.scaled_dot_product_attention(joined, joined, joined)
h = h.transpose(1, 2).reshape(samples, -1, 2 * width).to(joined.dtype)
return {result}
"""


@pytest.mark.parametrize("samples", [1, 2, 5])
@pytest.mark.parametrize("norms", ["", "q, k = self.head(q), self.head(k)", "k = self.head(k)"])
def test_parts_are_written_into_the_joined_tensor(device, samples, norms):
    module = block(JOINT.format(norms=norms, result="self.c(h[:, :6])"), head=nn.RMSNorm(8, 1e-3))
    names = same(module.to(device), *streams(device, samples))
    assert ("cat" in names) == (samples == 5 and "q," not in norms)


@pytest.mark.parametrize("result", ["joined", "joined * h.sum()", "self.c(h) * q.sum()"])
def test_a_joined_tensor_or_a_part_that_others_see(device, result):
    module = block(JOINT.format(norms="", result=result)).to(device)
    assert "cat" in same(module, *streams(device))


@pytest.mark.parametrize("kind", ["flux", "sd3"])
def test_diffusers_joint_attention(device, kind):
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    usual = pytest.importorskip("diffusers.models.attention_processor")
    sizes = {"heads": 2, "dim_head": 8, "added_kv_proj_dim": WIDTH, "context_pre_only": False}
    angles = randn(9, 8, device=device)
    if kind == "flux":
        attention = flux.FluxAttention(WIDTH, **sizes)
        options = {"image_rotary_emb": (angles.cos(), angles.sin())}
    else:
        attention = usual.Attention(WIDTH, **sizes, processor=usual.JointAttnProcessor2_0())
        options = {}
    body = "image, text = self.attention(x, y, **self.options)\nreturn image * text.mean()"
    module = written(body, "x, y", attention=attention, options=options).to(device)
    twin, inputs = patched(module), streams(device)
    with torch.no_grad():
        with AllOps() as names:
            twin(*inputs)
        assert_close(twin(*inputs), module(*inputs))
    assert "cat" not in names
    assert names.count("rms_norm_rope") == (4 if kind == "flux" else 0)


@pytest.mark.parametrize(
    ("body", "copy"),
    [
        ("return self.wide(torch.cat([x, y], dim=2))", "cat"),
        ("return self.narrow(x[:, 8:])", "clone"),
        ("return self.narrow(x[:, :, :])", "clone"),
    ],
)
def test_a_linear_layer_reads_its_input_where_it_lies(device, body, copy):
    module = written(body, "x, y", wide=nn.Linear(512, 8), narrow=nn.Linear(256, 8)).to(device)
    x, y = (randn(2, 2100, 256, seed=seed, device=device) for seed in range(2))
    assert copy not in same(module, x, y)


_ENCODER = """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(256), nn.LayerNorm(256)
        self.mix, self.mlp = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        x = x + self.mix(self.first(x))
        return x + self.mlp(self.second(x))
"""


@pytest.mark.parametrize("loop", ["for layer in self.layers:\n x = layer(x)", "x = self.layers(x)"])
@pytest.mark.parametrize("tokens", [30, 8200])
def test_a_transposed_residual_stream_stays_so(device, loop, tokens):
    layers = nn.Sequential(*(load(_ENCODER).Layer() for _ in range(2)))
    module = filled(written(f"{loop}\nreturn x", layers=layers)).to(device)
    for parameter in module.parameters():
        parameter.data /= 4
    assert "add_layer_norm" in same(module, randn(2, 256, tokens, device=device).mT)


@pytest.mark.parametrize(
    "body",
    [
        "h = self.norm(x)\nreturn x + self.down(F.silu(self.a(h)) * self.b(h))",
        "return self.down(F.gelu(self.a(self.layer_norm(x + y))))",
        "return self.c(x) + self.a(y)",
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
def test_autocast_with_float32_weights(device, body, dtype, bias):
    layers = {name: nn.Linear(WIDTH, WIDTH, bias) for name in ("a", "b", "c", "down")}
    module, inputs = (
        block(body, **layers).to(device),
        [randn(2, 6, WIDTH, seed=s, device=device, grad=True) for s in range(2)],
    )

    def gradients(module, penalised):
        with torch.autocast(device, dtype):
            y = module(*inputs)
        if penalised:
            (y,) = torch.autograd.grad(y.float().square().mean(), inputs[0], create_graph=True)
        return results_and_gradients(module, *inputs, call=lambda *_: y)

    for penalised in (False, True):
        assert_close(
            gradients(patched(module), penalised), gradients(module, penalised), torch.bfloat16
        )


def test_a_norm_before_linear_layers_has_autocasts_dtype_at_once(device):
    module = block("return self.a(self.norm(x))", a=nn.Linear(WIDTH, WIDTH, False))
    twin, inputs = patched(module).to(device), streams(device)
    with torch.autocast(device, torch.bfloat16), AllOps() as names:
        twin(*inputs)
    assert names.count("_to_copy") == 1  # The weight's.


@pytest.mark.cuda
@pytest.mark.skipif(
    not torch.cuda.is_available() or not torch.cuda.is_bf16_supported(False), reason="needs sm_80"
)
def test_under_autocast_a_weights_gradient_is_not_rounded():
    twin = patched(block("return self.a(self.norm(x))", a=nn.Linear(WIDTH, WIDTH, False)).cuda())
    with torch.autocast("cuda", torch.bfloat16):
        twin(*streams("cuda")).sum().backward()
    assert not torch.equal(twin.a.weight.grad, twin.a.weight.grad.bfloat16().float())

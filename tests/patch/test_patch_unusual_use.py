"""A patched model does what the unpatched one does, also when it is used in ways few do."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from patched_runs import patched
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fusewise
from support.model_checks import FusedCalls, assert_close, randn
from support.tiny_models import HIDDEN, logits, patched_copy, tiny, token_ids

activations = pytest.importorskip("transformers.activations")


@contextlib.contextmanager
def hooks_on_every_module(model):
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(lambda *_: None))
        yield


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked_pass", ["forward", "backward"])
@pytest.mark.parametrize("hooks", [lambda _: FlopCounterMode(display=False), hooks_on_every_module])
def test_a_checkpoint_with_hooks_during_one_pass(hooks, hooked_pass, reentrant):
    def gradients(model, hooked_pass):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        with hooks(model) if hooked_pass == "forward" else contextlib.nullcontext():
            loss = model(token_ids(), labels=token_ids()).loss
        with hooks(model) if hooked_pass == "backward" else contextlib.nullcontext():
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model = tiny("llama")
    assert_close(gradients(patched_copy(model), hooked_pass), gradients(model, None))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["relu2", "gelu_new", "gelu_accurate", "gelu_fast", "gelu", "quick_gelu", "silu"]
)
def test_an_activation_keeps_its_dtype_under_autocast(name, dtype):
    module = nn.Sequential(activations.ACT2FN[name])
    x = torch.tensor([300.0, 2.0, 0.0], device="cuda", dtype=dtype)
    with torch.autocast("cuda", dtype), FusedCalls() as calls:
        found, expected = patched_copy(module)(x), module(x)
    assert calls and found.dtype == expected.dtype
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=0)


def test_the_router_under_autocast_ranks_unrounded_scores(device):
    """The original rounds its sigmoid to bfloat16, and so may choose other experts."""
    router = next(m for m in tiny("deepseek-v3", device).modules() if "Router" in type(m).__name__)
    fusewise.patch(router)
    with torch.autocast(device, torch.bfloat16):
        scores, weights, chosen = router(randn(500, HIDDEN, device=device))
    bias = router.e_score_correction_bias.double()
    exact = fusewise.reference.sigmoid_topk(scores.double(), bias, k=3, groups=4, top_groups=2)
    assert torch.equal(chosen, exact[1]) and weights.dtype == torch.bfloat16


def test_experts_with_quantised_weights():
    quantization = pytest.importorskip("torchao.quantization")
    model = tiny("mixtral", experts_implementation="eager")
    twin = patched_copy(model)
    for experts in (layer.mlp.experts for m in (model, twin) for layer in m.model.layers):
        for name in ("gate_up_proj", "down_proj"):
            config = quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
            quantization.quantize_(
                experts, quantization.FqnToConfig({name: config}), filter_fn=None
            )
            assert type(getattr(experts, name)) is not nn.Parameter
    with torch.no_grad():
        assert_close(logits(twin), logits(model))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("family", ["llama", "llama-bias-gelu"])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (lambda weight: weight.to(torch.float8_e4m3fn), torch.bfloat16),
        (torch.Tensor.to_sparse_csr, torch.float32),
    ],
    ids=["float8 under autocast", "sparse"],
)
def test_frozen_weights_that_only_torch_multiplies(stored, dtype, family):
    def outcome(model):
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.weight = nn.Parameter(stored(layer.weight.data), requires_grad=False)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
            loss = model.train()(token_ids(), labels=token_ids()).loss
        return loss, *torch.autograd.grad(loss, model.get_input_embeddings().weight)

    model = tiny(family)
    assert_close(outcome(patched(model, keep_logits=False)), outcome(model), dtype)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_onnx_export(family, tmp_path):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")

    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = patched_copy(tiny(family, use_cache=False))

        def forward(self, ids):
            return self.model(ids).logits

    model, path = Logits().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (token_ids(),), path, input_names=["ids"], dynamo=True, verbose=False)
    ids = token_ids(seed=1)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"ids": ids.numpy()})
    assert_close(torch.from_numpy(found), model(ids).detach())


def test_onnx_export_keeps_the_nodes_for_norms_and_activations():
    pytest.importorskip("onnxscript")
    model = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.GELU()).eval()
    found, expected = (
        [
            node.op_type
            for node in torch.onnx.export(m, (randn(2, HIDDEN),), verbose=False).model.graph
        ]
        for m in (patched_copy(model), model)
    )
    assert found == expected and "LayerNormalization" in found


def test_an_input_that_the_op_refuses_goes_to_the_original():
    x = torch.complex(randn(4), randn(4, seed=1))
    assert torch.equal(patched_copy(nn.Sequential(nn.SiLU()))(x), F.silu(x))


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj", "act_fn"])
def test_a_part_that_is_a_mere_function(name):
    mlp = patched_copy(tiny("llama")).model.layers[0].mlp
    x = randn(3, HIDDEN, grad=True)
    expected, part = mlp(x), getattr(mlp, name)
    delattr(mlp, name)
    setattr(mlp, name, lambda x: part(x))
    assert_close(mlp(x), expected)


@pytest.mark.parametrize(
    ("family", "path", "method"),
    [
        ("llama", "model.layers.0.mlp", "forward"),
        ("llama", "model.layers.0.mlp.act_fn", "forward"),
        ("llama", "model.norm", "forward"),
        ("gemma", "model.norm", "_norm"),
    ],
)
def test_a_method_of_a_class_that_is_replaced_after_patch(family, path, method, monkeypatch):
    model = tiny(family)
    twin, before = patched_copy(model), logits(model)
    monkeypatch.setattr(type(model.get_submodule(path)), method, lambda self, x: x.tanh())
    assert not torch.allclose(logits(model), before)
    assert_close(logits(twin), logits(model))

"""The report names the ops that run, and all that was left."""

import re

import pytest
import torch
from both_ways import fresh, tokens
from encoder_and_diffusion_models import DIFFUSION, ENCODERS, inputs_of, output, tiny_model
from torch import nn
from written import WIDTH, block, data

import fusewise
from support.model_checks import FusedCalls, randn
from support.tiny_models import HIDDEN, INNER, logits, tiny

# An op that the report may name, and the dispatched ops of which one shows that it ran.
EVIDENCE = {
    **{name: [name] for name in ("add_rms_norm", "add_layer_norm", "addcmul", "rms_norm_rope")},
    **{name: [name] for name in ("rms_norm", "layer_norm", "gated_rms_norm", "rope", "bias_act")},
    **{name: [name] for name in ("softmax_topk", "sigmoid_topk")},
    **{name: ["gated_act"] for name in ("gated_act", "gated_linear", "gated_mlp")},
    "linear_act": ["bias_act"],
    "gated_experts": ["_sort_by_expert"],
}


def assert_named_ops_run(model, run):
    report = fusewise.patch(model)
    with FusedCalls() as calls:
        for grad in (False, True):
            with torch.set_grad_enabled(grad):
                run(model)
    assert calls
    # After a semicolon comes what does not run.
    named = {
        (word, name)
        for name, entry in report.replaced.items()
        for word in re.findall(r"\w+", entry.detail.partition(";")[0])
        if word in EVIDENCE
    }
    assert named
    assert not sorted(pair for pair in named if not any(calls[op] for op in EVIDENCE[pair[0]]))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "phi3", "mixtral", "deepseek-v3"])
def test_the_ops_of_a_decoder_run(family):
    assert_named_ops_run(tiny(family), logits)


# ViT's embeddings have an op that runs only when they are given a mask.
@pytest.mark.parametrize("family", [name for name in ENCODERS + DIFFUSION if name != "vit"])
def test_the_ops_of_an_encoder_or_a_diffusion_transformer_run(family):
    assert_named_ops_run(tiny_model(family), lambda model: output(model, inputs_of(family)))


def test_the_ops_of_a_unets_block_run():
    attention = pytest.importorskip("diffusers.models.attention")
    model = attention.BasicTransformerBlock(WIDTH, 2, 8, cross_attention_dim=WIDTH).eval()
    assert_named_ops_run(model, lambda model: model(tokens(), encoder_hidden_states=tokens()))


def test_the_ops_of_whispers_encoder_run():
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": INNER}
    config = transformers.WhisperConfig(
        d_model=HIDDEN,
        num_mel_bins=8,
        max_source_positions=6,
        **{f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()},
    )
    model = transformers.WhisperModel(config).encoder.eval()
    assert_named_ops_run(model, lambda model: model(randn(2, 8, 12)))


@pytest.mark.parametrize(
    "body",
    [
        "if self.is_scaled:\n    x = x + self.a(x) * self.b(y)\nreturn self.norm(x)",
        "if self.extra is not None:\n    x = self.layer_norm(x + y)\nreturn self.layer_norm(x)",
    ],
    ids=["a flag", "a missing part"],
)
def test_a_branch_that_the_configuration_rules_out(body):
    module = block(body, is_scaled=False, extra=None)
    # A part that is never called would still be listed.
    for name, _ in list(module.named_children()):
        if f"self.{name}(" not in body:
            delattr(module, name)
    assert_named_ops_run(module, lambda module: module(*data()))


def test_the_group_norms_of_a_vae_are_listed():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    report = fusewise.patch(model)
    norms = {name for name, part in model.named_modules() if isinstance(part, nn.GroupNorm)}
    assert norms and norms <= report.replaced.keys()
    assert "GroupNorm" in str(report)


@pytest.mark.parametrize(
    "part",
    [nn.BatchNorm1d(6), nn.InstanceNorm1d(6), nn.PReLU(), nn.Softsign()],
    ids=lambda part: type(part).__name__,
)
def test_a_norm_or_activation_that_has_no_op_is_listed(part):
    report = fusewise.patch(nn.Sequential(fresh("Mlp"), part))
    assert report.left["1"].detail
    assert type(part).__name__ in str(report)


@pytest.mark.parametrize("name", ["Gate", "Mystery"])
def test_a_class_without_source_is_listed(name):
    scope = {"nn": nn, "__name__": "typed_in"}
    exec(f"class {name}(nn.Module):\n    def forward(self, x): return x.sigmoid() * x", scope)
    report = fusewise.patch(nn.Sequential(fresh("Mlp"), scope[name]()))
    assert "source" in report.left["1"].detail
    assert name in str(report)


def test_keep_logits_is_named_where_it_has_no_effect():
    assert "keep_logits" in str(fusewise.patch(tiny("clip"), keep_logits=False))
    assert "keep_logits" not in str(fusewise.patch(tiny("clip")))

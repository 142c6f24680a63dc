"""Patched modules and models of timm and diffusers compute what the unpatched ones do."""

import functools

import pytest
import torch
from torch import nn

from support.model_checks import FusedCalls, assert_close, count_saved, randn, results_and_gradients
from support.tiny_models import HIDDEN, INNER, TOKENS, patched_copy, randomize


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.fixture
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.fixture(autouse=True)
def float32_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


def assert_same_function(module, x, call=lambda module, x: module(x)):
    def run(module):
        torch.manual_seed(0)
        y, *gradients = results_and_gradients(module, x, call=functools.partial(call, module))
        return y, torch.cat([g.flatten() for g in gradients if g is not None])

    twin = patched_copy(module)
    assert_close(run(twin), run(module))
    with FusedCalls() as calls:
        call(twin, x)
    return calls


def test_a_timm_mlp_of_convolutions_with_dropout(timm):
    mlp = timm.layers.Mlp(HIDDEN, INNER, act_layer=nn.SiLU, use_conv=True, drop=0.3)
    ops = assert_same_function(randomize(mlp).train(), randn(2, HIDDEN, 3, 4, grad=True))
    assert ops == {"_draw_dropout": 1, "_dropout": 1}


@pytest.mark.parametrize(
    ("name", "options", "op"),
    [
        ("Mlp", {}, "bias_act"),
        ("Mlp", {"act_layer": nn.SiLU, "use_conv": True}, "silu"),
        ("GluMlp", {}, "gated_act"),
        ("GluMlp", {"act_layer": nn.GELU, "use_conv": True}, "gated_act"),
        ("SwiGLUPacked", {}, "gated_act"),
        ("SwiGLUPacked", {"drop": 0.3}, "gated_act"),
        ("SwiGLU", {}, "gated_act"),
        ("SwiGLU", {"norm_layer": nn.LayerNorm}, "gated_act"),
        (
            "SwiGLU",
            {"act_layer": functools.partial(nn.SiLU, inplace=True), "drop": (0, 0.3)},
            "gated_act",
        ),
    ],
)
def test_timm_mlps(device, timm, name, options, op):
    mlp = randomize(getattr(timm.layers, name)(HIDDEN, INNER, **options)).to(device).train()
    shape = (2, HIDDEN, 3, 4) if options.get("use_conv") else (TOKENS, HIDDEN)
    norms = {"layer_norm": 1} if "norm_layer" in options else {}
    assert assert_same_function(mlp, randn(*shape, device=device, grad=True)) == {op: 1, **norms}


@pytest.mark.parametrize("name", ["GELU", "GELUTanh", "QuickGELU", "Sigmoid", "Swish"])
def test_timm_activations_in_a_gate(timm, name):
    mlp = randomize(
        timm.layers.GluMlp(HIDDEN, INNER, act_layer=getattr(timm.layers.activations, name))
    )
    assert assert_same_function(mlp, randn(TOKENS, HIDDEN, grad=True)) == {"gated_act": 1}


def test_timm_swiglu_keeps_two_wide_tensors(device, timm):
    mlp = patched_copy(timm.layers.SwiGLU(HIDDEN, INNER).to(device))
    assert count_saved(mlp, randn(TOKENS, HIDDEN, device=device), size=TOKENS * INNER) == 2


@pytest.mark.parametrize(
    ("mlp", "op"), [("Mlp", "bias_act"), ("GluMlp", "gated_act"), ("SwiGLU", "gated_act")]
)
def test_a_vision_transformer(device, timm, mlp, op):
    sizes = {
        "img_size": 16,
        "patch_size": 4,
        "num_classes": 10,
        "embed_dim": HIDDEN,
        "depth": 2,
        "num_heads": 4,
    }
    model = randomize(
        timm.models.VisionTransformer(**sizes, mlp_layer=getattr(timm.layers, mlp))
    ).to(device)
    calls = assert_same_function(model, randn(2, 3, 16, 16, device=device))
    assert calls == {op: 2, "layer_norm": 1, "add_layer_norm": 4}


@pytest.mark.parametrize(
    ("act", "op"),
    [
        ("geglu", "gated_act"),
        ("swiglu", "gated_act"),
        ("gelu", "bias_act"),
        ("gelu-approximate", "bias_act"),
    ],
)
def test_a_diffusion_transformer(device, diffusers, act, op):
    from diffusers.models.attention import BasicTransformerBlock

    block = randomize(BasicTransformerBlock(HIDDEN, 4, 8, activation_fn=act)).to(device)
    calls = assert_same_function(block, randn(2, 5, HIDDEN, device=device, grad=True))
    assert calls[op] == 1 and calls["layer_norm"] + calls["add_layer_norm"] == 2


def test_a_unet(diffusers):
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(HIDDEN,),
        layers_per_block=1,
        cross_attention_dim=8,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
    )
    calls = assert_same_function(
        randomize(unet), randn(1, 4, 4, 4), lambda m, x: m(x, 3, randn(1, 2, 8)).sample
    )
    assert calls["gated_act"] == 4 and calls["silu"] > 0

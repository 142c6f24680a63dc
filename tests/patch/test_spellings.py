"""Layer scales, rotary embeddings and residual adds, as vision and diffusion models spell them."""

import copy

import pytest
import torch
from both_ways import backward, both_ways
from patched_runs import patched
from torch import nn
from written import WIDTH, Ops, assert_same, block, data, filled, ours, row, written

import fusewise
from support.model_checks import randn

IMAGE = (2, WIDTH, 3, 5)


def assert_same_with_strides(module, inputs, **options):
    """`inputs` may have any layout. Gives the ops of the patched module, in training or not."""
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            assert patched(module)(*inputs).stride() == module(*inputs).stride()
        ops = assert_same(module, inputs, grad=grad, **options)
    return ops


def image(channels_last=True, shape=IMAGE):
    x = randn(*shape)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


# Layer scale.


def convnext_block(library):
    if library == "transformers":
        from transformers.models.convnext import modeling_convnext

        return modeling_convnext.ConvNextLayer(modeling_convnext.ConvNextConfig(), WIDTH)
    models = pytest.importorskip(library).models
    if library == "timm":
        return models.convnext.ConvNeXtBlock(WIDTH)
    return models.convnext.CNBlock(WIDTH, 1e-6, 0.0)


@pytest.mark.parametrize("library", ["timm", "transformers", "torchvision"])
@pytest.mark.parametrize("shape", [IMAGE, (1, WIDTH, 3, 5)])
def test_convnexts_layer_scale(library, shape):
    module = filled(convnext_block(library))
    ops = assert_same_with_strides(module, [image(shape=shape)])
    assert (ops["addcmul"], ops["aten.mul"], ops["aten.add"]) == (1, 0, 0)
    assert_same_with_strides(module, [image(False, shape)])


@pytest.mark.parametrize("library", ["timm", "transformers", "torchvision"])
def test_convnext_under_autocast(library):
    def use(module):
        x = image().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            y = module(x)
        return y.stride(), backward(module, y, x)[:2]

    assert both_ways(filled(convnext_block(library)), use, torch.bfloat16)["addcmul"] == 1


@pytest.mark.parametrize("training", [False, True])
def test_stochastic_depth_that_starts_to_drop(training):
    def change(module):
        module.train(training).stochastic_depth.p = 0.5

    module = filled(convnext_block("torchvision"))
    assert assert_same(module, [image()], then=change)["addcmul"] == 1


def test_stochastic_depth_still_checks_its_rate():
    module = patched(convnext_block("torchvision").eval())
    module.stochastic_depth.p = 2.0
    with pytest.raises(ValueError, match="between 0 and 1"):
        module(image())


@pytest.mark.parametrize("view", ["transpose(1, 2)", "permute(0, 2, 1)", "movedim(-1, 1)"])
@pytest.mark.parametrize("total", ["y.transpose(1, 2) + h", "h + y.transpose(1, 2)"])
def test_a_scale_before_any_change_of_order(view, total):
    module = block(f"h = (self.scale * self.a(x)).{view}\nreturn {total}", scale=row())
    ops = assert_same_with_strides(module, data())
    assert (ops["addcmul"], ops["aten.mul"]) == (1, 0)


@pytest.mark.parametrize(
    "body",
    [
        "h = self.scale * self.a(x)\nreturn y.transpose(1, 2) + h.transpose(1, 2) + h.sum()",
        "return (self.scale * self.a(x)).transpose(1, 2) + y.transpose(1, 2).contiguous()",
        "return y.view(2, 16, 6) + (self.scale * self.a(x)).view(2, 16, 6)",
    ],
    ids=["product used again", "other layout", "no change of order"],
)
def test_near_misses_of_a_layer_scale(body):
    assert assert_same_with_strides(block(body, scale=row()), data())["addcmul"] == 0


# Rotary embedding.


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("fused_qkv", [False, True])
def test_evas_rotary_embedding(half, fused_qkv):
    eva = pytest.importorskip("timm.models.eva")
    options = {"qkv_fused": fused_qkv, "rotate_half": half, "scale_norm": False}
    attention = filled(eva.EvaAttention(WIDTH, 2, **options))
    module = written("return self.attention(x, rope=self.angles)", attention=attention)
    module.angles = randn(5, WIDTH, seed=3)
    ops = assert_same_with_strides(module, data(1))
    assert (ops["rope"], ops["aten.neg"]) == (2, 0)


@pytest.mark.parametrize(
    ("turned", "count"),
    [
        ("torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)", 1),
        ("torch.stack([-x[..., 1::2], x[..., ::2]], -1).view(*x.shape)", 1),
        ("torch.stack([-x[..., 1::2], x[..., ::2]], -2).reshape(x.shape)", 0),
        ("torch.stack([x[..., 1::2], -x[..., ::2]], -1).reshape(x.shape)", 0),
    ],
)
def test_pairs_that_are_reshaped_like_x(turned, count):
    module = block(f"return x * y.cos() + {turned} * y.sin()")
    assert assert_same_with_strides(module, data())["rope"] == count


# diffusers' transformer block.


def diffusers_block(call, **options):
    attention = pytest.importorskip("diffusers.models.attention")
    inner = attention.BasicTransformerBlock(WIDTH, 2, 8, cross_attention_dim=WIDTH, **options)
    return written(f"return self.inner(x, encoder_hidden_states=y, {call})", "x, y", inner=inner)


def test_a_unet_blocks_adds_and_norms():
    ops = assert_same_with_strides(diffusers_block(""), data())
    assert (ops["layer_norm"], ops["add_layer_norm"], ops["aten.add"]) == (1, 2, 1)


def test_pixarts_gates_and_modulation():
    options = {"norm_type": "ada_norm_single", "norm_elementwise_affine": False}
    module = diffusers_block("timestep=y.flatten(1)", activation_fn="gelu-approximate", **options)
    ops = assert_same_with_strides(module, data())
    assert ours(ops) == {"layer_norm": 1, "addcmul": 2, "add_layer_norm": 1, "bias_act": 1}
    assert ops["aten.mul"] == 0


# Branches on sizes and on options.


@pytest.mark.parametrize("shapes", [[(2, 6), (2, 6)], [(2, 1, 6), (2, 1, 6)], [(6,), (2, 1, 6)]])
def test_a_branch_on_the_dimensions_of_a_sum(shapes):
    module = block("h = self.a(x) + y\nif h.ndim == 4:\n    h = h.squeeze(1)\nreturn self.norm(h)")
    inputs = [randn(*shape, WIDTH, seed=seed) for seed, shape in enumerate(shapes)]
    assert assert_same_with_strides(module, inputs)["add_rms_norm"] == (len(shapes[1]) == 2)


@pytest.mark.parametrize("size", ["shape[0]", "shape[1]", "shape[2]", "shape[-1]", "numel()"])
@pytest.mark.parametrize("limit", [2, 6, 16, 192])
def test_a_branch_on_a_size_after_padding(size, limit):
    body = f"h = F.pad(F.silu(x), (1, 1, 0, 1))\nreturn F.gelu(h) if h.{size} > {limit} else -h"
    assert assert_same(block(body))["silu"] == 1


CROSSING = """
    h = x + self.a(y)
    if self.has_more:
        g = self.unknown(self.norm(h))
        h = h + g
    return self.layer_norm(h)
"""


def test_a_stretch_crosses_into_a_branch_and_out_of_it():
    ops = assert_same(block(CROSSING, has_more=True, unknown=nn.Softplus()))
    assert ours(ops) == {"add_rms_norm": 1, "add_layer_norm": 1}


@pytest.mark.parametrize("has_more", [False, True])
def test_unknown_code_changes_the_option_on_the_way(has_more):
    body = "\n    setattr(self, 'has_more', not self.has_more)" + CROSSING
    module = block(body, has_more=has_more, unknown=nn.Softplus())
    both_ways(module, lambda module: [module(*data()) for _ in range(3)])


# torch's own layers.


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("cls", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_torchs_layers_in_training(cls, norm_first, activation):
    layer = filled(cls(WIDTH, 2, 24, 0.1, activation, batch_first=True, norm_first=norm_first))
    count = 1 + (cls is nn.TransformerDecoderLayer)
    ops = assert_same_with_strides(layer, data(count))
    assert ops["add_layer_norm"] + ops["_dropout_add_layer_norm"] == count + 1 - norm_first
    assert ops["_dropout"] and (norm_first or ops["_dropout_add_layer_norm"])
    assert ops["aten.native_layer_norm"] == ops[f"aten.{activation}"] == 0


@pytest.mark.parametrize("masked", [False, True])
def test_torchs_fast_path_stays(masked):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True), 2)
    twin, (x,) = copy.deepcopy(filled(model).eval()), data(1)
    fusewise.patch(twin)
    mask = torch.arange(6) >= torch.tensor([[6], [4]]) if masked else None
    with torch.no_grad(), torch.profiler.profile() as profile:
        y = twin(x, src_key_padding_mask=mask)
    names = [event.name for event in profile.events()]
    assert names.count("aten::_transformer_encoder_layer_fwd") == 2
    with torch.no_grad():
        assert torch.equal(y, model(x, src_key_padding_mask=mask))


def test_a_relu_whose_result_the_next_layer_keeps_is_left():
    layer = patched(nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0))
    with Ops() as ops:
        layer(*data(1))
    assert (ops["aten.relu"], ops["bias_act"]) == (1, 0)

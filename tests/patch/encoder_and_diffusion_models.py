"""Tiny encoders, vision and diffusion transformers, and how to compare them with patched ones."""

import contextlib
from collections import Counter

import pytest
import torch
from patched_runs import assert_same_gradients, gradients

from support.model_checks import FusedCalls, assert_close, randn
from support.tiny_models import HIDDEN, INNER, VOCABULARY, build, randomize, token_ids

_LAYERS = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 4}
_IMAGE = {"image_size": 8, "patch_size": 4}
_HEADS = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
_TEXT = 12
_STACKS = (
    "layer",
    "layers",
    "h",
    "block",
    "blocks",
    "transformer_blocks",
    "single_transformer_blocks",
)

ENCODERS = ("bert", "modernbert", "gpt2", "t5", "vit", "clip", "dinov2", "timm", "timm-scaled")
DIFFUSION = ("flux", "wan", "sd3", "qwen-image")


def _transformers(name, **options):
    cls = getattr(pytest.importorskip("transformers"), name)
    return cls(cls.config_class(**options))


def _build(family):
    wide = _LAYERS | {"intermediate_size": INNER}
    text = wide | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    match family:
        case "bert" | "gpt2" | "t5":
            return build(family)
        case "modernbert":
            ids = {"pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2}
            return _transformers("ModernBertForMaskedLM", **text, **ids, mlp_dropout=0.1)
        case "vit":
            return _transformers("ViTModel", **wide, **_IMAGE)
        case "clip":
            return _transformers("CLIPModel", text_config=text, vision_config=wide | _IMAGE)
        case "dinov2":
            return _transformers("Dinov2Model", **_LAYERS, **_IMAGE)
        case "timm" | "timm-scaled":
            return pytest.importorskip("timm").models.VisionTransformer(
                img_size=8,
                patch_size=4,
                num_classes=10,
                global_pool="",
                embed_dim=HIDDEN,
                depth=2,
                num_heads=4,
                init_values=0.1 if family == "timm-scaled" else None,
            )
    diffusers = pytest.importorskip("diffusers")
    joint = _HEADS | {"joint_attention_dim": _TEXT}
    match family:
        case "flux":
            return diffusers.FluxTransformer2DModel(
                **joint,
                in_channels=16,
                num_single_layers=2,
                pooled_projection_dim=_TEXT,
                axes_dims_rope=(4, 6, 6),
            )
        case "wan":
            return diffusers.WanTransformer3DModel(
                **_HEADS, in_channels=4, out_channels=4, text_dim=_TEXT, ffn_dim=INNER
            )
        case "sd3":
            return diffusers.SD3Transformer2DModel(
                **joint,
                sample_size=4,
                in_channels=4,
                out_channels=4,
                caption_projection_dim=HIDDEN,
                pooled_projection_dim=_TEXT,
                pos_embed_max_size=4,
                dual_attention_layers=(0,),
                qk_norm="rms_norm",
            )
        case "qwen-image":
            return diffusers.QwenImageTransformer2DModel(
                **joint, in_channels=16, out_channels=4, axes_dims_rope=(4, 6, 6)
            )


def tiny_model(family, device="cpu"):
    torch.manual_seed(0)
    return randomize(_build(family)).to(device)


def inputs_of(family, device="cpu", dtype=torch.float32):
    def values(*shape):
        return randn(*shape, device=device, dtype=dtype)

    ids, pixels = token_ids(device), values(2, 3, 8, 8)
    prompt = {"encoder_hidden_states": values(2, 5, _TEXT), "timestep": torch.ones(2).to(pixels)}
    pooled = prompt | {"pooled_projections": values(2, _TEXT)}
    places = torch.arange(33, device=device).view(11, 3).to(dtype) % 4
    return {
        "t5": {"input_ids": ids, "decoder_input_ids": ids},
        "clip": {"input_ids": ids, "pixel_values": pixels},
        **{name: {"input_ids": ids} for name in ("bert", "modernbert", "gpt2")},
        **{name: {"pixel_values": pixels} for name in ("vit", "dinov2")},
        **{name: {"x": pixels} for name in ("timm", "timm-scaled")},
        "flux": pooled
        | {"hidden_states": values(2, 6, 16), "img_ids": places[:6], "txt_ids": places[6:]},
        "wan": prompt | {"hidden_states": values(2, 4, 2, 4, 4)},
        "sd3": pooled | {"hidden_states": values(2, 4, 4, 4)},
        "qwen-image": prompt | {"hidden_states": values(2, 6, 16), "img_shapes": [(1, 2, 3)] * 2},
    }[family]


def output(model, inputs):
    y = model(**inputs)
    if hasattr(y, "image_embeds"):
        return torch.cat((y.image_embeds, y.text_embeds))
    return y if torch.is_tensor(y) else y[0]


def training_step(model, inputs, context=contextlib.nullcontext):
    """The output and the gradients. Each call has the same dropout."""
    model.train().zero_grad()
    torch.manual_seed(0)
    with context():
        y = output(model, inputs)
    y.backward(randn(*y.shape, seed=7).to(y))
    return y.detach(), gradients(model)


def assert_same_model(twin, model, inputs):
    """In float32 training and inference. It gives the fused ops of the latter."""
    found, expected = training_step(twin, inputs), training_step(model, inputs)
    assert_close(found[0], expected[0])
    assert_same_gradients(found[1], expected[1])
    with torch.no_grad():
        with FusedCalls() as calls:
            y = output(twin.eval(), inputs)
        assert_close(y, output(model.eval(), inputs))
    return calls


def distance(found, expected):
    return (found.double() - expected.double()).norm().item()


class AtenCalls(FusedCalls):
    """Counts PyTorch's own ops that are no views."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten" and not op.is_view:
            self.counts[op._opname] += 1
        return op(*args, **kwargs or {})


def aten_calls_in_blocks(model, inputs):
    """Those of the layers alone: the members of the outermost lists of modules."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in _STACKS and "block." not in name
    ]
    inside, hooks = Counter(), []
    with AtenCalls() as calls:
        for layer in (layer for _, stack in lists for layer in stack):
            hooks.append(layer.register_forward_pre_hook(lambda *_: calls.clear()))
            hooks.append(layer.register_forward_hook(lambda *_: inside.update(calls)))
        output(model, inputs)
    for hook in hooks:
        hook.remove()
    return inside

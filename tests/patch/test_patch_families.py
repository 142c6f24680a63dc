"""The best-known language models in 16 bits, with unusual settings, generating and padded."""

import copy
import functools

import causal_types
import pytest
import torch
from patched_runs import (
    NORMS,
    ROTATIONS,
    assert_same_gradients,
    batch,
    gradients,
    loss_op,
    patched,
    step,
    total,
)

import fusewise
from support.model_checks import FusedCalls, assert_close
from support.tiny_models import token_ids

# The sections must add up to half of the rotated part of a head.
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}

# What `causal_types.build` needs besides the type.
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {},
    "gemma3": {},
    "qwen3_moe": {},
    "gpt_oss": {},
    "llama4_text": {},
    "qwen2_5_vl": {
        "class_name": "Qwen2_5_VLForConditionalGeneration",
        "text_config": {"rope_parameters": _SECTIONS},
    },
    "qwen3_vl": {
        "class_name": "Qwen3VLForConditionalGeneration",
        "text_config": {"rope_parameters": _SECTIONS},
    },
    "qwen3_next": {},
    "qwen3_5_text": {},
    "gemma4_text": {},
    "glm4": {},
    "glm4_moe": {},
    "olmo2": {},
    "granite": {},
    "smollm3": {},
    "mistral3": {"class_name": "Mistral3ForConditionalGeneration"},
    "deepseek_v3": {},
}
FUSED_THROUGHOUT = ["llama", "qwen3", "gemma3_text", "qwen3_moe", "gpt_oss"]

_AUXILIARY = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "attention_factor": 1.3}
SETTINGS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    ("llama", {"rope_parameters": _YARN, "hidden_act": "gelu", "attention_dropout": 0.3}),
    ("llama", {"tie_word_embeddings": True}),
    ("qwen3", {"rope_parameters": _YARN, "rms_norm_eps": 0.1}),
    ("gemma3_text", {"final_logit_softcapping": 0.7, "query_pre_attn_scalar": 3}),
    ("gemma2", {"final_logit_softcapping": 0.7, "attn_logit_softcapping": 0.5}),
    ("gemma4_text", {"final_logit_softcapping": 0.7}),
    ("qwen3_moe", _AUXILIARY),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_next", _AUXILIARY),
    ("qwen3_next", {"norm_topk_prob": False}),
    ("gpt_oss", _AUXILIARY),
    ("gpt_oss", {"swiglu_limit": 0.5}),
    ("llama4_text", {"floor_scale": 2, "attn_scale": 0.7, "num_experts_per_tok": 1}),
    ("glm4_moe", {"routed_scaling_factor": 1.7, "norm_topk_prob": False, "use_qk_norm": True}),
    ("deepseek_v3", {"routed_scaling_factor": 1.7, "norm_topk_prob": False}),
    ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
    ("olmo", {"clip_qkv": 0.5}),
    ("cohere", {"logit_scale": 0.3, "use_qk_norm": True}),
    ("granite", {"residual_multiplier": 0.3, "logits_scaling": 2.5}),
    ("granite", {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}),
    ("granitemoe", {"residual_multiplier": 0.3, "logits_scaling": 2.5}),
    ("mixtral", _AUXILIARY | {"router_jitter_noise": 0.1}),
    ("falcon_h1", {"mlp_multipliers": [0.5, 1.7], "lm_head_multiplier": 0.3}),
]

every_family = pytest.mark.parametrize("family", FAMILIES)
both_losses = pytest.mark.parametrize("keep_logits", [True, False])


@functools.cache
def _built(family):
    return causal_types.build(family, **FAMILIES[family])


def tiny(family, device):
    return copy.deepcopy(_built(family)).to(device)


def assert_same_step(model, inputs, keep_logits=True):
    found, found_gradients = step(patched(model, keep_logits=keep_logits), inputs)
    expected, expected_gradients = step(model, inputs)
    assert_close(found.loss, expected.loss)
    assert_close(found.get("aux_loss"), expected.get("aux_loss"))
    if keep_logits or found.logits is not None:
        assert_close(found.logits, expected.logits)
    assert_same_gradients(found_gradients, expected_gradients)


@every_family
def test_gates_and_norms_are_fused(device, family):
    model = patched(tiny(family, device))
    with FusedCalls() as calls:
        model(token_ids(device))
    layers = model.config.get_text_config().num_hidden_layers
    assert total(calls, ("gated_act", "swiglu_oai", "_sort_by_expert")) >= layers, calls
    assert total(calls, NORMS) >= 2 * layers + 1, calls


@both_losses
@pytest.mark.parametrize("family", FUSED_THROUGHOUT)
def test_blocks_rotary_embedding_and_loss_are_fused(device, family, keep_logits):
    model = patched(tiny(family, device), keep_logits=keep_logits).train()
    with FusedCalls() as calls:
        outputs = model(**batch(device))
    layers = model.config.num_hidden_layers
    assert calls["add_rms_norm"] >= layers, calls
    assert total(calls, ROTATIONS) >= layers, calls
    assert calls[loss_op(keep_logits)], calls
    assert (outputs.logits is not None) == keep_logits
    if family in ("qwen3_moe", "gpt_oss"):
        assert calls["softmax_topk"] == calls["_sort_by_expert"] == layers, calls


def dtypes_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [dtypes_of(part) for part in value]
    return getattr(value, "dtype", None)


def in_16_bits(model, precision):
    if precision == "bfloat16":
        model.bfloat16()
    return torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "autocast")


def output_dtypes(model, precision, names):
    """Of the model, under "", and of the named submodules."""
    seen = {}

    def note(name, module, inputs, output):
        seen[name] = dtypes_of(output)

    hooks = [
        model.get_submodule(n).register_forward_hook(functools.partial(note, n)) for n in names
    ]
    with in_16_bits(model, precision):
        model(**batch(model.device))
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@every_family
def test_every_output_keeps_its_dtype(device, family, precision):
    model = tiny(family, device)
    twin = patched(model)
    names = [name for name, _ in model.named_modules()]
    # A hook on a child turns its parent's fusions off, so one depth is watched at a time.
    for depth in {name.count(".") for name in names}:
        watched = ["", *(name for name in names if name.count(".") == depth)]
        assert output_dtypes(twin, precision, watched) == output_dtypes(model, precision, watched)


def with_every_expert_chosen(family, device):
    """Rounding changes which experts win, and that error would hide all others."""
    config = _built(family).config
    changes = {}
    if getattr(config, "num_experts_per_tok", None):
        # transformers' grouped products ignore autocast, so only its loop rounds as ours do.
        changes |= {"num_experts_per_tok": 8, "experts_implementation": "eager"}
    if getattr(config, "top_k_experts", None):
        changes["top_k_experts"] = 8
    if getattr(config, "n_group", None):
        changes["topk_group"] = config.n_group
    return causal_types.build(family, **FAMILIES[family], **changes).to(device)


def results(model, precision):
    """The logits, if any, the losses, and the gradients of several batches."""
    found = {"loss": [], "logits": [], "gradients": []}
    for seed in range(3):
        model.train().zero_grad()
        with in_16_bits(model, precision):
            outputs = model(**batch(model.device, seed))
        outputs.loss.backward()
        found["loss"].append(outputs.loss)
        found["logits"] += [] if outputs.logits is None else [outputs.logits]
        found["gradients"] += gradients(model).values()
    return {k: torch.cat([t.detach().flatten() for t in v]) for k, v in found.items() if v}


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@every_family
def test_16_bits_are_as_close_to_float32_as_unpatched(device, family, precision):
    # The weights are rounded first, so that only the arithmetic differs.
    model = with_every_expert_chosen(family, device).bfloat16().float()
    exact = results(model, "float32")
    unpatched = results(copy.deepcopy(model), precision)

    def error(values, name):
        return (values[name].float() - exact[name]).square().mean().sqrt()

    for keep_logits in (True, False):
        found = results(patched(model, keep_logits=keep_logits), precision)
        assert all(found[name].dtype == unpatched[name].dtype for name in found)
        for name in found.keys() - {"loss"}:
            assert error(found, name) <= 1.5 * error(unpatched, name), (name, keep_logits)
        # Three losses are too few to compare by their own errors, which may cancel.
        assert error(found, "loss") <= error(unpatched, "logits")


@both_losses
@pytest.mark.parametrize(
    ("family", "settings"), SETTINGS, ids=[f"{f}-{'-'.join(s)}" for f, s in SETTINGS]
)
def test_unusual_settings(device, family, settings, keep_logits):
    model = causal_types.build(family, **settings).to(device)
    if family == "gpt_oss" and "swiglu_limit" in settings:
        # Some releases ignore the configuration's limit.
        for layer in model.model.layers:
            layer.mlp.experts.limit, layer.mlp.experts.alpha = settings["swiglu_limit"], 1.2
    assert_same_step(model, batch(device), keep_logits)


@both_losses
@pytest.mark.parametrize("argument", ["num_items_in_batch", "shift_labels", "ignore_index"])
def test_arguments_of_the_loss(device, argument, keep_logits):
    inputs = batch(device)
    if argument == "ignore_index":
        inputs["labels"] = inputs["labels"].clamp(min=0)
    values = {
        "num_items_in_batch": torch.tensor(50, device=device),
        "shift_labels": token_ids(device, seed=1),
        "ignore_index": 0,
    }
    assert_same_step(tiny("llama", device), inputs | {argument: values[argument]}, keep_logits)


def padded(device, side):
    inputs = batch(device)
    mask = torch.ones_like(inputs["input_ids"])
    mask[1, slice(4) if side == "left" else slice(-4, None)] = 0
    inputs["input_ids"] *= mask
    inputs["labels"][mask == 0] = -100
    return inputs | {"attention_mask": mask}


@pytest.mark.parametrize(("side", "keep_logits"), [("left", True), ("right", False)])
@every_family
def test_padding(device, family, side, keep_logits):
    inputs = padded(device, side)
    # Each row then has its own angles.
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same_step(tiny(family, device), inputs, keep_logits)


CACHES = {
    "dynamic": {"use_cache": True},
    "static": {"use_cache": True, "cache_implementation": "static", "disable_compile": True},
    "none": {"use_cache": False},
}


@pytest.mark.parametrize("cache", CACHES)
@every_family
def test_generate(device, family, cache):
    def generate(model):
        inputs = padded(device, "left")
        return model.generate(
            inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            max_new_tokens=4,
            eos_token_id=None,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **CACHES[cache],
        )

    model = tiny(family, device)
    twin = patched(model, keep_logits=False)
    try:
        expected = generate(model)
    except Exception as error:
        if cache != "static":
            raise
        pytest.skip(f"no static cache unpatched: {type(error).__name__}: {error}")
    found = generate(twin)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)


@pytest.mark.parametrize("asked_before", [False, True])
@every_family
@torch.no_grad()
def test_optional_outputs(device, family, asked_before):
    model = tiny(family, device)
    model.set_attn_implementation("eager")
    asked = {"output_hidden_states": True, "output_attentions": True}
    if hasattr(model.config, "output_router_logits"):
        asked["output_router_logits"] = True
    twin = copy.deepcopy(model)
    if asked_before:
        # The first such call installs transformers' hooks.
        twin(**batch(device), **asked)
    fusewise.patch(twin)

    expected = model(**batch(device), **asked)
    assert expected.hidden_states
    assert expected.attentions
    assert_close(dict(twin(**batch(device), **asked)), dict(expected))

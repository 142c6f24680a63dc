"""What other libraries do to a model costs it no fusions."""

import contextlib
import copy
from collections import OrderedDict

import pytest
import torch
from both_ways import ROTATE, both_ways, leaves, train
from encoder_and_diffusion_models import inputs_of, output, tiny_model
from patched_runs import (
    ROTATIONS,
    assert_layers_fused,
    assert_same_gradients,
    batch,
    patched,
    step,
    total,
)
from torch import nn
from written import Ops, block, load, ours, row

import fusewise
from support.model_checks import FusedCalls, assert_close, fused_calls
from support.tiny_models import HIDDEN, logits, randomize, tiny, tokenizer

# As in transformers 5.20 to 5.25, which call the norm itself. Later ones call a method.
EXPERTS_WITH_AN_OPTIONAL_NORM = """
def forward(self, hidden_states, top_k_index, top_k_weights):
    packed = (self.gate_up_proj[top_k_index] @ hidden_states[:, None, :, None]).squeeze(-1)
    inner = self._apply_gate(packed)
    y = (self.down_proj[top_k_index] @ inner.unsqueeze(-1)).squeeze(-1)
    if self.has_post_expert_norm:
        y = self.post_expert_norm(y)
    return (y * top_k_weights.unsqueeze(-1)).sum(1)
"""


@pytest.mark.parametrize("has_norm", [False, True])
def test_experts_whose_code_can_call_a_norm(has_norm, monkeypatch):
    functions = pytest.importorskip("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
    forward = load(EXPERTS_WITH_AN_OPTIONAL_NORM).forward
    monkeypatch.setitem(functions._local_mapping, "grouped_mm", forward)
    model = tiny("mixtral", experts_implementation="grouped_mm")
    for layer in model.model.layers:
        layer.mlp.experts.has_post_expert_norm = has_norm
        if has_norm:
            layer.mlp.experts.post_expert_norm = nn.RMSNorm(HIDDEN)
    calls = both_ways(model, logits)
    assert calls["gated_act"] == 2
    assert has_norm or calls["_sort_by_expert"] == 2


class Gathering(OrderedDict):
    """ZeRO-3's `_parameters`, which gathers one that another module reads in a forward pass."""

    def __init__(self, owner, *args):
        """The first argument is not the content, so `|` and `copy` give an empty one."""
        super().__init__(*args)
        self.owner, self.in_forward = owner, False

    def __getitem__(self, name):
        parameter = super().__getitem__(name)
        if self.in_forward and parameter is not None:
            parameter.data = parameter.ds_tensor
        return parameter


def partition(model):
    """What DeepSpeed's ZeRO-3 does, on one rank: a weight has elements only during its call."""

    def gather(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.ds_tensor

    def release(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.new_empty(0)

    def start(*_):
        for module in model.modules():
            module._parameters.in_forward = True

    def end(*_):
        for module in model.modules():
            module._parameters.in_forward = False
            release(module)

    for number, parameter in enumerate(model.parameters()):
        parameter.ds_id, parameter.ds_tensor = number, parameter.data
        parameter.ds_shape, parameter.ds_numel = parameter.shape, parameter.numel()
    for module in model.modules():
        module._parameters = Gathering(module, module._parameters)
        module.register_forward_pre_hook(gather)
        module.register_forward_hook(release)
    model.register_forward_pre_hook(start)
    model.register_forward_hook(end)
    end()


@pytest.mark.parametrize("family", ["llama", "gemma3", "mixtral", "bert"])
@torch.no_grad()
def test_patch_before_or_after_zero_3(family):
    original = tiny(family)
    early, late = patched(original), copy.deepcopy(original)
    partition(early), partition(late)
    fusewise.patch(late)
    seen = []
    for model in (early, late):
        with FusedCalls() as calls:
            assert_close(logits(model), logits(original))
        assert not any(parameter.numel() for parameter in model.parameters())
        seen.append(calls)
    assert seen[1] == seen[0]
    assert total(seen[1], ("rms_norm", "layer_norm")) >= 5


@torch.no_grad()
def test_the_rotary_embedding_of_flux():
    calls = both_ways(tiny_model("flux"), lambda model: output(model, inputs_of("flux")))
    assert total(calls, ROTATIONS) >= 8


@pytest.mark.parametrize(
    "dtype",
    [
        "torch.promote_types(x.dtype, torch.float32)",
        "torch.promote_types(x.dtype, cos.dtype)",
        "torch.result_type(x, cos)",
    ],
)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_rotary_tables_that_are_cast_to_a_computed_dtype(dtype, precision):
    helper = f"""{ROTATE}
def rotated(x, cos, sin):
    dtype = {dtype}
    cos, sin = cos.to(dtype), sin.to(dtype)
    return (x.to(dtype) * cos + half_turn(x).to(dtype) * sin).to(x.dtype)
"""
    module = block("return rotated(x, self.cos, self.sin)", helper, cos=row(), sin=row())
    module.requires_grad_(False).to(precision)
    assert both_ways(module, lambda module: train(module, *leaves(precision)))["rope"] == 1


@pytest.mark.parametrize("way", ["set_default_device", "with"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "bert"])
def test_a_default_device_changes_no_op(family, way):
    model = patched(tiny(family))
    with Ops() as expected:
        y = logits(model)
    try:
        torch.set_default_device("cpu" if way == "set_default_device" else None)
        with torch.device("cpu") if way == "with" else contextlib.nullcontext(), Ops() as found:
            assert torch.equal(logits(model), y)
    finally:
        torch.set_default_device(None)
    assert ours(found) and found == expected


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["gate_proj"], ["down_proj", "q_proj"]], ids=str)
def test_gates_are_fused_around_lora(targets, patch_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        config = peft.LoraConfig(r=4, target_modules=targets)
        return randomize(peft.inject_adapter_in_model(config, model))

    original = adapted(tiny("llama"))
    model = adapted(patched(tiny("llama"))) if patch_first else patched(original)
    with FusedCalls() as calls:
        outputs, gradients = step(model, batch())
    expected = step(original, batch())
    assert_close(outputs.logits, expected[0].logits)
    assert_same_gradients(gradients, expected[1])
    assert_layers_fused(calls)
    assert calls["add_rms_norm"] == 4


@pytest.mark.parametrize("patch_first", [False, True])
@torch.no_grad()
def test_gates_are_fused_around_quantised_projections(patch_first):
    quantization = pytest.importorskip("torchao.quantization")
    original, model = tiny("llama"), tiny("llama")
    if patch_first:
        fusewise.patch(model)
    for each in (original, model):
        quantization.quantize_(
            each, quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
        )
    if not patch_first:
        fusewise.patch(model)
    assert_close(logits(model), logits(original))
    calls = fused_calls(logits, model)
    assert_layers_fused(calls)
    assert calls["add_rms_norm"] == 4


def text_pipeline():
    pipeline = pytest.importorskip("transformers").pipeline
    return pipeline("text-generation", model=tiny("llama"), tokenizer=tokenizer(), device="cpu")


def generate(pipeline):
    return pipeline("w5 w9 w7", max_new_tokens=3, do_sample=False)


def test_a_pipeline_of_transformers():
    pipeline = text_pipeline()
    expected = generate(pipeline)
    report = fusewise.patch(pipeline)
    assert any(name.startswith("model.model.layers.0") for name in report.replaced)
    assert all(name.partition(".")[0] == "model" for name in (*report.replaced, *report.left))
    with FusedCalls() as calls:
        assert generate(pipeline) == expected
    assert_layers_fused(calls)
    fusewise.unpatch(pipeline)
    assert not fused_calls(generate, pipeline)


def test_an_exclusion_in_a_pipeline_starts_with_model():
    pipeline = text_pipeline()
    assert generate(pipeline)
    fusewise.patch(pipeline, exclude="model.model.layers.0")
    assert fused_calls(logits, pipeline.model)["gated_act"] == 1

"""Patched models with torchao's weights and under torch.compile."""

import pytest
import torch
from patched_runs import assert_layers_fused, assert_same_gradients, batch, patched, step

import fusewise
from support.model_checks import FusedCalls, assert_close
from support.tiny_models import VOCABULARY, tiny


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@torch.no_grad()
def test_torchao_weights(device, family, patch_first, keep_logits):
    quantization = pytest.importorskip("torchao.quantization")
    original, model = tiny(family, device).train(), tiny(family, device).train()
    if patch_first:
        fusewise.patch(model, keep_logits=keep_logits)
    for each in (original, model):
        # Otherwise it turns TF32 on.
        config = quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
        quantization.quantize_(each, config)
        assert type(each.lm_head.weight) is not torch.nn.Parameter
    if not patch_first:
        fusewise.patch(model, keep_logits=keep_logits)

    with FusedCalls() as calls:
        found = model(**batch(device))
    # A quantised head keeps its logits.
    assert_close(dict(found), dict(original(**batch(device))))
    assert_layers_fused(calls)


def compiled_steps(model, unit, device, compiler):
    """A step at each of several lengths, and the graphs that were compiled for them."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    torch.compiler.reset()
    for module in [model] if unit == "whole" else model.model.layers:
        module.compile(backend=backend, fullgraph=True)
    steps = []
    for length in (11, 7, 16, 33):
        generator = torch.Generator().manual_seed(length)
        ids = torch.randint(3, VOCABULARY, (2, length), generator=generator).to(device)
        steps.append(step(model, {"input_ids": ids, "labels": ids, "use_cache": False}))
    return steps, graphs


# Compiling is slow, so the models have one layer where a second would add nothing.
@pytest.mark.parametrize(
    ("family", "unit", "keep_logits"),
    [
        ("llama", "whole", True),
        ("qwen3", "whole", False),
        ("gemma3", "whole", False),
        ("qwen3-moe", "whole", True),
        ("llama", "block", False),
        ("qwen3", "block", True),
        ("gemma3", "block", True),
        ("qwen3-moe", "block", False),
    ],
)
def test_compile(device, family, unit, keep_logits):
    changes = {"num_hidden_layers": 1 if unit == "whole" else 2}
    if family == "qwen3-moe":
        # torch compiles the default, grouped_mm, only in bfloat16.
        changes |= {"mlp_only_layers": [], "experts_implementation": "batched_mm"}
    model = tiny(family, device, **changes)
    twin = patched(model, keep_logits=keep_logits)
    found, graphs = compiled_steps(twin, unit, device, "aot_eager")
    # Tracing the backward takes most of the time, and the reference does not need it.
    expected, unpatched_graphs = compiled_steps(model, unit, device, "eager")

    for (a, a_gradients), (b, b_gradients) in zip(found, expected, strict=True):
        assert_close(a.loss, b.loss)
        assert_same_gradients(a_gradients, b_gradients)
        assert_close(a.logits, b.logits if keep_logits else None)
    assert 0 < len(graphs) <= len(unpatched_graphs)

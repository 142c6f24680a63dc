"""A patched model of each family of transformers computes what the unpatched one does."""

import functools

import pytest
import torch

import fusewise
from support.model_checks import (
    FusedCalls,
    assert_close,
    count_saved,
    fused_calls,
    randn,
    results_and_gradients,
)
from support.tiny_models import (
    FAMILIES,
    HIDDEN,
    INNER,
    TOKENS,
    build,
    logits,
    patched_copy,
    tiny,
    token_ids,
)

transformers = pytest.importorskip("transformers")


def logits_and_gradients(model):
    """The gradients as one vector, since some, like a key's bias, are nothing but rounding."""
    y, *gradients = results_and_gradients(model, call=functools.partial(logits, model))
    return y, torch.cat([g.flatten() for g in gradients if g is not None])


def assert_same_function(model):
    twin = patched_copy(model)
    assert_close(logits_and_gradients(twin), logits_and_gradients(model))
    with FusedCalls() as calls, torch.no_grad():
        logits(twin)
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(device, family):
    calls = assert_same_function(tiny(family, device))
    expected = dict(FAMILIES[family][2])
    if device == "cuda" and "bias_act" in expected:
        act = "quick_gelu" if family == "clip" else "gelu"
        expected[act] = expected.pop("bias_act")  # In small inference, cuBLAS adds the bias.
    assert {op: n for op, n in calls.items() if not op.startswith("_")} == expected


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_every_implementation_of_experts(device, family, implementation):
    calls = assert_same_function(tiny(family, device, experts_implementation=implementation))
    keeps_its_products = device == "cuda" and implementation == "batched_mm"
    assert (calls["gated_act"], calls["_sort_by_expert"]) == (2, 0 if keeps_its_products else 2)


def test_the_experts_loop_skips_idle_experts_and_tokens_of_other_ranks(device):
    experts = tiny("mixtral", device, experts_implementation="eager").model.layers[0].mlp.experts
    x, weights = randn(3, HIDDEN, device=device), randn(3, 2, device=device)
    chosen = torch.tensor([[2, 4], [4, 0], [0, 2]], device=device)
    expected = experts(x, chosen.clamp(max=3), weights * (chosen < 4))
    assert_close(patched_copy(experts)(x, chosen, weights), expected)


def test_gpt_oss_limits_come_from_the_module(device):
    model = tiny("gpt-oss", device)
    usual = logits(model)
    for layer in model.model.layers:
        layer.mlp.experts.limit, layer.mlp.experts.alpha = 0.5, 1.2
    assert (logits(model) - usual).abs().max() > 0.01
    assert assert_same_function(model)["gated_act"] == 2


@pytest.mark.parametrize(
    "options",
    [{"norm_topk_prob": False}, {"n_group": 1, "topk_group": 1}, {"routed_scaling_factor": 0.7}],
    ids=str,
)
def test_router_options_come_from_the_module(device, options):
    assert assert_same_function(tiny("deepseek-v3", device, **options))["sigmoid_topk"] == 1


def test_a_router_that_the_op_refuses_is_left():
    model = build("deepseek-v3", n_routed_experts=2048, moe_intermediate_size=1)
    assert "1024 experts" in fusewise.patch(model).left["model.layers.1.mlp.gate"].detail


@pytest.mark.parametrize("name", sorted(transformers.activations.ACT2CLS))
def test_every_activation_is_fused_or_reported(name):
    mlp = tiny("llama", hidden_act=name, num_hidden_layers=1).model.layers[0].mlp
    fused = (name.startswith("gelu") and name != "gelu_10") or name in (
        "quick_gelu",
        "relu2",
        "silu",
        "swish",
    )
    x, gated = randn(TOKENS, HIDDEN, grad=True), fused or name in ("relu", "sigmoid")
    expected = [results_and_gradients(module, x) for module in (mlp, mlp.act_fn)]
    assert ("gated_mlp" in str(fusewise.patch(mlp))) == gated
    clamped = {"gelu": 1} if name == "gelu_10" else {}
    assert fused_calls(mlp, x) == ({"gated_act": 1} if gated else clamped)
    report = fusewise.patch(mlp.act_fn)
    assert "" in (report.replaced if fused or clamped else report.left), report
    assert_close([results_and_gradients(module, x) for module in (mlp, mlp.act_fn)], expected)


FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "t5"])
def test_norms_keep_their_dtypes(device, family):
    model = tiny(family, device)
    norm = model.encoder.final_layer_norm if family == "t5" else model.model.norm
    for weight_dtype in FLOATS:
        twin = patched_copy(norm.to(weight_dtype))
        for dtype in FLOATS:
            x = randn(TOKENS, HIDDEN, device=device, dtype=dtype, grad=True)
            coarsest = max(dtype, weight_dtype, torch.float32, key=lambda d: torch.finfo(d).eps)
            assert_close(results_and_gradients(twin, x), results_and_gradients(norm, x), coarsest)


@pytest.mark.parametrize(
    ("family", "expected"), [("llama", [0.5703125, 1.140625]), ("gpt-oss", [0.56640625, 1.1328125])]
)
def test_norms_round_where_the_original_does(device, family, expected):
    norm = type(build(family).model.norm)(2).to(device, torch.bfloat16)
    torch.nn.init.constant_(norm.weight, 0.8984375)
    x = torch.tensor([1, 2], device=device, dtype=torch.bfloat16)
    assert norm(x).tolist() == patched_copy(norm)(x).tolist() == expected


@pytest.mark.parametrize("how", ["cast", "autocast"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3", "phi3", "gpt2", "t5-gated"])
def test_bfloat16_is_as_accurate_as_the_original(device, family, how):
    def errors(model):
        with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
            y = logits(model)
        results = results_and_gradients(model, call=lambda: y)
        found = y, torch.cat([g.flatten() for g in results[1:] if g is not None])
        return y.dtype, torch.stack(
            [(a.float() - b).norm() for a, b in zip(found, exact, strict=True)]
        )

    model = tiny(family, device)
    exact = logits_and_gradients(model)
    if how == "cast":
        model.bfloat16()
    (dtype, ours), (usual_dtype, usual) = errors(patched_copy(model)), errors(model)
    assert dtype == usual_dtype
    assert (ours <= 1.5 * usual).all()


def test_the_router_keeps_its_dtypes_under_autocast(device):
    router = tiny("deepseek-v3", device).model.layers[1].mlp.gate
    x = randn(TOKENS, HIDDEN, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert [t.dtype for t in patched_copy(router)(x)] == [t.dtype for t in router(x)]


def test_t5_keeps_its_dropout_and_its_float32_projection(device):
    mlp = tiny("t5-gated", device).encoder.block[0].layer[1].DenseReluDense.train()
    twin, x = patched_copy(mlp), randn(TOKENS, HIDDEN, device=device, grad=True)

    def seeded(module, x):
        torch.manual_seed(0)
        return results_and_gradients(module, x)

    assert_close(seeded(twin, x), seeded(mlp, x))
    for module in (mlp, twin):
        module.eval().half().wo.float()
    assert_close(seeded(twin, x.half()), seeded(mlp, x.half()), torch.float16)


@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3"])
def test_each_layer_keeps_two_wide_tensors(device, family):
    model = tiny(family, device)
    assert count_saved(logits, model, size=TOKENS * INNER) == 2 * 4
    assert count_saved(logits, patched_copy(model), size=TOKENS * INNER) == 2 * 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5-gated"])
def test_a_patched_model_compiles_whole(family):
    torch.compiler.reset()
    model = tiny(family, use_cache=False, num_hidden_layers=1, num_layers=1)
    twin = patched_copy(model)
    twin.compile(backend="aot_eager", fullgraph=True)
    assert_close(logits_and_gradients(twin), logits_and_gradients(model))


def test_gradient_checkpointing(device):
    model = tiny("llama", device, use_cache=False).train()
    twin = patched_copy(model)
    twin.gradient_checkpointing_enable()
    assert_close(logits_and_gradients(twin), logits_and_gradients(model))


def test_generation_with_a_cache(device):
    model = tiny("llama", device)
    found = [
        m.generate(token_ids(device), max_new_tokens=8, do_sample=False)
        for m in (model, patched_copy(model))
    ]
    assert torch.equal(*found)

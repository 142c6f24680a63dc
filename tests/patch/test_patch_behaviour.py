"""What patch leaves as it was, what it refuses, and what it reports."""

import copy
import gc
import inspect
import io
import pickle
import subprocess
import sys
import weakref
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from written import load, written

import fusewise
from fusewise._ops import functions
from support.model_checks import assert_close, fused_calls, randn, results_and_gradients
from support.tiny_models import (
    FAMILIES,
    HIDDEN,
    INNER,
    TOKENS,
    build,
    logits,
    patched_copy,
    randomize,
    slices_before_the_head,
    tiny,
    token_ids,
)

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
FUSED = FAMILIES["llama"][2]
MLP = "model.layers.0.mlp"
UNKNOWN = "fusewise has no op for what it computes"


@pytest.fixture
def model():
    return tiny("llama")


@pytest.fixture
def mlp(model):
    return model.get_submodule(MLP)


@pytest.fixture
def x():
    return randn(TOKENS, HIDDEN, grad=True)


def classes(model):
    return [type(module) for module in model.modules()]


def test_the_report(model):
    model.model.layers[1].mlp.act_fn = nn.Tanh()
    report = fusewise.patch(model)
    assert report.replaced[MLP] == ("LlamaMLP", "gated_mlp(silu)")
    if slices_before_the_head():
        assert report.replaced.pop("lm_head") == ("Linear", "no copy before a linear layer")
    assert str(report).splitlines() == [
        "Replaced 14 modules",
        "    1 x the model (LlamaForCausalLM): cross_entropy",
        "    1 x model (LlamaModel): add_rms_norm",
        "    2 x model.layers.* (LlamaDecoderLayer): add_rms_norm",
        "    2 x model.layers.*.self_attn (LlamaAttention): faster backward of linear layers, rope",
        "    1 x model.layers.0.mlp (LlamaMLP): gated_mlp(silu)",
        "    1 x model.layers.0.mlp.act_fn (SiLUActivation): part of gated_mlp(silu)",
        "    2 x model.layers.*.input_layernorm (LlamaRMSNorm): part of add_rms_norm",
        "    2 x model.layers.*.post_attention_layernorm (LlamaRMSNorm): part of add_rms_norm",
        "    1 x model.layers.1.mlp (LlamaMLP): faster backward of linear layers",
        "    1 x model.norm (LlamaRMSNorm): part of add_rms_norm",
        "Left 1 module",
        f"    1 x model.layers.1.mlp.act_fn (Tanh): {UNKNOWN}",
    ]


def test_patching_twice_changes_nothing(model):
    first = fusewise.patch(model)
    before, y = classes(model), logits(model)
    assert fusewise.patch(model) == first
    assert classes(model) == before
    assert torch.equal(logits(model), y)


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "deepseek-v3", "gpt2"])
def test_unpatch_restores(family):
    model = tiny(family)
    before, attributes, y = classes(model), [dict(vars(m)) for m in model.modules()], logits(model)
    fusewise.patch(model)
    fusewise.patch(model)
    fusewise.unpatch(model)
    assert classes(model) == before
    assert [set(vars(m)) for m in model.modules()] == list(map(set, attributes))
    assert not fused_calls(logits, model)
    assert torch.equal(logits(model), y)
    fusewise.unpatch(model)
    assert classes(model) == before


def test_modules_parameters_and_keys_stay(model, mlp):
    def snapshot():
        objects = [*model.named_modules(), *model.named_parameters(), *model.named_buffers()]
        return (
            [(name, id(value)) for name, value in objects],
            list(model.state_dict()),
            repr(model),
            inspect.signature(mlp.forward),
        )

    before, values, random_state = (
        snapshot(),
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    fusewise.patch(model)
    assert snapshot() == before
    assert isinstance(mlp, llama.LlamaMLP)
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_other_instances_are_untouched(model):
    other, forward = tiny("llama"), llama.LlamaMLP.forward
    fusewise.patch(model)
    assert llama.LlamaMLP.forward is forward
    assert not fused_calls(logits, other) and not fused_calls(logits, tiny("llama"))
    assert fused_calls(logits, model) == FUSED


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_patched_and_independent(model, duplicate):
    fusewise.patch(model)
    twin, y = duplicate(model), logits(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    fusewise.unpatch(model)
    assert fused_calls(logits, twin) == FUSED
    assert torch.equal(logits(twin), y)
    fusewise.unpatch(twin)
    assert classes(twin) == classes(model)


def test_a_new_process_needs_no_library_and_loads_a_pickle(tmp_path):
    model = nn.Sequential(nn.GELU())
    fusewise.patch(model)
    script = """if True:
        import pickle, sys, torch
        sys.modules.update(transformers=None, timm=None, diffusers=None, peft=None)
        model = pickle.load(sys.stdin.buffer)
        print(model(torch.ones(1, requires_grad=True)).grad_fn.name())
        import fusewise
        print(list(fusewise.patch(torch.nn.Sequential(torch.nn.SiLU())).replaced))
    """
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(model), capture_output=True
    )
    assert done.stdout.decode().split() == ["fusewise::gelu_backward", "['0']"], (
        done.stderr.decode()
    )


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_save_pretrained_writes_the_same_files(family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path / "before")
    fusewise.patch(model)
    model.save_pretrained(tmp_path / "after")
    before, after = (
        {p.name: p.read_bytes() for p in (tmp_path / d).iterdir()} for d in ("before", "after")
    )
    assert "model.safetensors" in before and after == before


def test_deleting_a_patched_model_frees_it_at_once():
    mlp = llama.LlamaMLP(build("llama").config)
    fusewise.patch(mlp)
    weight = weakref.ref(mlp.down_proj.weight)
    gc.disable()
    try:
        del mlp
        assert weight() is None
    finally:
        gc.enable()


def test_a_data_parallel_replica_uses_its_own_weights(model, x):
    fusewise.patch(model)
    replica = model.model.norm._replicate_for_data_parallel()
    replica.weight = torch.zeros(HIDDEN)
    assert fused_calls(replica, x) == {"rms_norm": 1}
    assert (replica(x) == 0).all()


HOOKS = [
    "register_forward_pre_hook",
    "register_forward_hook",
    "register_full_backward_pre_hook",
    "register_full_backward_hook",
]


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("name", ["", "gate_proj", "act_fn", "down_proj"])
def test_hooks_see_what_they_saw(mlp, x, name, kind, patch_first):
    def watch(module):
        seen = []
        getattr(module.get_submodule(name), kind)(lambda _, *tensors: seen.append(tensors))
        return seen

    twin = patched_copy(mlp) if patch_first else copy.deepcopy(mlp)
    found, expected = watch(twin), watch(mlp)
    assert fusewise.patch(twin).replaced
    assert found == []
    assert_close(results_and_gradients(twin, x), results_and_gradients(mlp, x))
    assert len(expected) == 1
    assert_close(found, expected)


def test_a_global_hook_sees_every_submodule(mlp, x):
    fusewise.patch(mlp)
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        mlp(x)
    assert seen == set(mlp.modules())


def test_the_gate_is_fused_again_when_a_hook_goes(mlp, x):
    with mlp.act_fn.register_forward_hook(lambda *_: None):
        assert "its act_fn has hooks" in fusewise.patch(mlp).left[""].detail
        assert fused_calls(mlp, x) == {"silu": 1}
    assert fused_calls(mlp, x) == {"gated_act": 1}


def test_later_changes_to_a_module_count(model):
    twin = patched_copy(model)
    for each in (model, twin):
        each.model.norm.variance_epsilon = 0.5
        each.model.layers[0].mlp.act_fn = nn.GELU("tanh")
        each.model.layers[1].mlp.act_fn = nn.Tanh()
    assert_close(logits(twin), logits(model))


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class QuantisedTensor(torch.Tensor):
    """Like torchao's weights, it means what it does only in F.linear."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(args[0], args[1] * 0.5)


def wrap(kind, linear):
    if kind == "subclass":
        return randomize(DoubledLinear(INNER, HIDDEN))
    if kind == "wrapper":
        return nn.Sequential(linear, nn.Tanh())
    if kind == "parametrization":
        return nn.utils.parametrizations.weight_norm(linear)
    if kind == "own forward":
        linear.forward = lambda x: -nn.Linear.forward(linear, x)
    else:
        linear.weight = nn.Parameter(linear.weight.detach().as_subclass(QuantisedTensor))
    return linear


@pytest.mark.parametrize(
    "kind", ["subclass", "wrapper", "parametrization", "own forward", "quantised"]
)
def test_a_wrapped_projection_is_called_as_a_module(mlp, x, kind):
    mlp.down_proj = wrap(kind, mlp.down_proj)
    expected = results_and_gradients(mlp, x)
    assert "gated_" in fusewise.patch(mlp).replaced[""].detail
    assert_close(results_and_gradients(mlp, x), expected)
    assert fused_calls(mlp, x) == {"gated_act": 1}


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("kind", ["wrapper", "own forward", "quantised"])
@torch.no_grad()
def test_a_wrapped_projection_is_called_in_inference_too(mlp, x, kind, name):
    setattr(mlp, name, wrap(kind, getattr(mlp, name)))
    expected = mlp(x)
    assert fusewise.patch(mlp).replaced
    assert_close(mlp(x), expected)


def test_a_replaced_forward_of_every_linear_is_called(mlp, x, monkeypatch):
    twin, forward = patched_copy(mlp), nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x) + 1)
    assert_close(results_and_gradients(twin, x), results_and_gradients(mlp, x))


def test_a_subclass_that_calls_the_inherited_forward(model, x):
    class Doubled(llama.LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    mlp = Doubled(model.config)
    assert fused_calls(patched_copy(mlp), x) == {"gated_act": 1}
    assert_close(patched_copy(mlp)(x), mlp(x))


def test_a_subclass_with_its_own_helper(x):
    class Clipped(type(build("gemma3").model.norm)):
        def _norm(self, x):
            return super()._norm(x).clamp(-1, 1)

    norm = Clipped(HIDDEN)
    assert_close(patched_copy(norm)(x), norm(x))


def test_a_subclass_that_inherits_forward_is_patched(model, x):
    class Labelled(llama.LlamaMLP):
        label = "mine"

    mlp = Labelled(model.config)
    fusewise.patch(mlp)
    assert fused_calls(mlp, x) == {"gated_act": 1} and mlp.label == "mine"
    fusewise.unpatch(mlp)
    assert type(mlp) is Labelled


def test_a_class_that_only_shares_a_name_is_left():
    lookalike = type("LlamaRMSNorm", (nn.Identity,), {})()
    assert fusewise.patch(lookalike).left[""].detail == UNKNOWN


def test_a_forward_on_the_instance_is_left(mlp):
    mlp.forward = MethodType(lambda self, x: x, mlp)
    assert fusewise.patch(mlp).left[""].detail == "its forward was replaced on this instance"


def test_an_activation_in_place_is_left():
    assert fusewise.patch(nn.SiLU(inplace=True)).left[""].detail == "it works in place"


def with_forward(cls, body, monkeypatch):
    monkeypatch.setattr(cls, "forward", load(f"def forward(self, x):\n    return {body}").forward)


@pytest.mark.parametrize(
    "product",
    [
        "self.up_proj(x) * 1.001",
        "self.up_proj(x).clamp(max=0.5)",
        "self.up_proj(x).detach()",
    ],
)
def test_a_changed_library_computes_what_it_says(mlp, x, monkeypatch, product):
    body = f"self.down_proj(self.act_fn(self.gate_proj(x)) * {product})"
    with_forward(llama.LlamaMLP, body, monkeypatch)
    twin = patched_copy(mlp)
    assert fused_calls(twin, x) == {"gated_act": 1}
    assert_close(results_and_gradients(twin, x), results_and_gradients(mlp, x))


def test_a_changed_library_has_its_own_eps(x, monkeypatch):
    body = "torch.rms_norm(x, [x.shape[-1]], self.weight, 0.5)"
    with_forward(llama.LlamaRMSNorm, body, monkeypatch)
    norm = llama.LlamaRMSNorm(HIDDEN, eps=1e-6)
    assert fused_calls(patched_copy(norm), x) == {"rms_norm": 1}
    assert_close(patched_copy(norm)(x), norm(x))


def test_the_two_gelus_are_told_apart(x):
    activation = build("bert").bert.encoder.layer[0].intermediate.intermediate_act_fn
    activation.act = nn.GELU("tanh").forward
    assert_close(patched_copy(activation)(x), nn.functional.gelu(x, approximate="tanh"))


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (lambda x, **_: nn.functional.gelu(x, approximate="tanh"), "other values"),
        (lambda x, **_: nn.functional.gelu(x.detach()) + x - x.detach(), "other gradients"),
        (lambda x, **_: x.missing, "a trial run raised AttributeError"),
    ],
    ids=["values", "gradients", "error"],
)
def test_the_probe_notices_an_op_that_differs_from_the_code(monkeypatch, wrong, reason):
    monkeypatch.setattr(functions, "gelu", wrong)
    assert reason in fusewise.patch(written("return F.gelu(x)")).left[""].detail


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        fusewise.unfused,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
    ids=["no_grad", "inference_mode", "unfused", "autocast", "meta"],
)
def test_patch_works_in_any_mode(context):
    model = build("deepseek-v3").bfloat16()
    expected = fusewise.patch(copy.deepcopy(model))
    with context():
        assert fusewise.patch(model) == expected
    assert not expected.left


def test_weights_on_the_meta_device(model):
    with torch.device("meta"):
        empty = build("llama").eval()
    assert fusewise.patch(empty) == fusewise.patch(copy.deepcopy(model))
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    assert fused_calls(logits, empty) == FUSED
    assert_close(logits(empty), logits(model))


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloading_with_accelerate(model, patch_first):
    accelerate = pytest.importorskip("accelerate")
    ids = token_ids()
    expected = model(ids).logits
    if patch_first:
        fusewise.patch(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert {"model.layers.0", "model.layers.1"} <= fusewise.patch(model).left.keys()
    # Each norm is called as a module, since its hook fetches its weight.
    assert fused_calls(model, ids) == {"gated_act": 2, "rms_norm": 5, "rope": 4}
    assert_close(model(ids).logits, expected)
    fusewise.unpatch(model)
    assert not fused_calls(model, ids)


def test_a_parametrization_before_or_after(model, x):
    before, after = model.model.norm, model.model.layers[0].input_layernorm
    parametrize.register_parametrization(before, "weight", nn.Tanh())
    expected = logits(model)
    fusewise.patch(model)
    assert_close(logits(model), expected)
    parametrize.register_parametrization(after, "weight", nn.Tanh())
    y = after(x)
    assert not fused_calls(after, x)
    fusewise.unpatch(model)
    assert_close(after(x), y)
    assert type(parametrize.remove_parametrizations(after, "weight")) is llama.LlamaRMSNorm


def test_unusual_calls_give_the_same_result(mlp, x):
    expected = mlp(x)
    fusewise.patch(mlp)
    assert_close(mlp(x=x), expected)
    nested = torch.nested.as_nested_tensor([x[:3], x[3:]], layout=torch.jagged)
    assert_close(mlp(nested).values(), expected)
    assert_close(torch.fx.symbolic_trace(mlp)(x), expected)


def test_unfused_reaches_a_patched_model(model):
    expected = logits(model)
    fusewise.patch(model)
    with fusewise.unfused():
        y = logits(model)
    assert not fused_calls(y.sum().backward)
    assert_close(y, expected)


@pytest.mark.parametrize("function", [fusewise.patch, fusewise.unpatch])
def test_what_holds_no_modules_is_refused(function):
    with pytest.raises(
        TypeError, match=rf"{function.__name__}: model is a str, but must be a torch\.nn\.Module"
    ):
        function("gpt2")

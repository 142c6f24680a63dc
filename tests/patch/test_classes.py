"""A patched module keeps its class, for all the code that looks at it."""

import inspect

import pytest
import torch
from both_ways import both_ways, fresh, leaves, tokens, train
from encoder_and_diffusion_models import inputs_of, output, tiny_model
from patched_runs import batch, patched, step
from torch import nn
from written import WIDTH, block, filled, load

import fusewise
from support.model_checks import FusedCalls, assert_close, fused_calls
from support.tiny_models import FAMILIES, logits, tiny


@pytest.mark.parametrize("family", ["llama", "mixtral", "bert", "t5"])
def test_every_module_keeps_its_class(family):
    model = tiny(family)
    classes = [type(module) for module in model.modules()]
    fusewise.patch(model)
    assert fused_calls(logits, model)
    assert [type(module) for module in model.modules()] == classes
    assert [module.__class__ for module in model.modules()] == classes


def test_no_subclass_is_made():
    module = fresh("Mlp")
    cls = type(module)
    fusewise.patch(module)
    assert fused_calls(module, tokens())["gated_act"]
    assert not cls.__subclasses__()


def test_accelerate_finds_the_dense_layers_and_those_with_experts():
    transformers, accelerate = map(pytest.importorskip, ("transformers", "accelerate"))
    options = FAMILIES["deepseek-v3"][1] | {"num_hidden_layers": 4, "head_dim": 8}
    model = patched(transformers.Glm4MoeForCausalLM(transformers.Glm4MoeConfig(**options)))
    assert fused_calls(logits, model)["gated_act"]
    # It shards and checkpoints the instances of the first class that has the name.
    (name,) = model._no_split_modules
    cls = accelerate.utils.dataclasses.get_module_class_from_name(model, name)
    assert [isinstance(layer, cls) for layer in model.model.layers] == [True] * 4


@pytest.mark.parametrize("threshold", [0.0, 100.0], ids=["never skips", "skips"])
@torch.no_grad()
def test_the_first_block_cache_of_diffusers(threshold):
    diffusers = pytest.importorskip("diffusers")

    def use(model):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
        inputs = inputs_of("flux")
        with model.cache_context("cond"):
            return [output(model, inputs | {"timestep": torch.full((2,), t)}) for t in (1.0, 0.9)]

    assert both_ways(tiny_model("flux"), use)


@pytest.mark.parametrize(
    "test",
    [
        "type(self.inner) is Inner",
        "self.inner.__class__ == Inner",
        "type(self.inner) in {Inner: 1}",
        "type(self.norm) is nn.RMSNorm",
        "type(self) is Written",
    ],
)
def test_a_branch_on_the_exact_class(test):
    inner = (
        "class Inner(nn.Module):\n    def forward(self, x, y):\n        return y.cos() * F.silu(x)"
    )
    module = block(f"h = self.inner(self.norm(x), y)\nreturn h if {test} else -h", inner)
    module.inner = inspect.getmodule(type(module)).Inner()
    assert both_ways(module, lambda module: train(module, *leaves()))


@pytest.mark.parametrize("cls", ["self.__class__", "type(self)"])
def test_super_of_the_instances_class(cls):
    source = f"""
        class Child(nn.Linear):
            def forward(self, x):
                h = super({cls}, self).forward(x)
                return x.cos() * F.silu(h)
    """
    module = filled(load(source).Child(WIDTH, WIDTH))
    assert both_ways(module, lambda module: train(module, tokens()))["gated_act"]


@pytest.mark.parametrize("read", [inspect.getfullargspec, inspect.signature])
def test_forward_keeps_its_parameters(read):
    model = tiny("llama")
    twin = patched(model)
    assert fused_calls(logits, twin)
    for a, b in zip(twin.modules(), model.modules(), strict=True):
        assert read(a.forward) in (
            read(b.forward),
            read(inspect.unwrap(type(b).forward).__get__(b)),
        )


@pytest.mark.parametrize("way", ["from_pretrained", "constructor"])
def test_a_new_model_of_the_same_class_is_not_patched(way, tmp_path):
    original = tiny("llama")
    model = patched(original, keep_logits=False)
    assert step(model, batch())[0].logits is None
    if way == "constructor":
        new = type(model)(model.config)
        new.load_state_dict(model.state_dict())
    else:
        model.save_pretrained(tmp_path)
        new = type(model).from_pretrained(tmp_path)
    with FusedCalls() as calls:
        outputs, _ = step(new, batch())
    assert outputs.logits is not None
    assert_close(outputs.logits, step(original, batch())[0].logits)
    assert not calls


def test_a_new_norm_of_the_same_class_is_not_patched():
    norm = patched(nn.RMSNorm(WIDTH))
    assert fused_calls(norm, tokens())
    assert not fused_calls(type(norm)(WIDTH), tokens())

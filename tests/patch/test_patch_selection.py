"""Which modules patch reaches: those of a pipeline, and none that are excluded."""

import pytest
import torch
from torch import nn
from written import written

import fusewise
from support.model_checks import FusedCalls, assert_close, fused_calls
from support.tiny_models import FAMILIES, HIDDEN, logits, randomize, tiny

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
MLP = "model.layers.0.mlp"
EVERYTHING = FAMILIES["llama"][2]
NO_GATES = {op: count for op, count in EVERYTHING.items() if op != "gated_act"}


@pytest.fixture
def model():
    return tiny("llama")


@pytest.mark.parametrize("patched_before", [False, True])
@pytest.mark.parametrize(
    ("exclude", "calls"),
    [
        ([], EVERYTHING),
        (["model.norm"], EVERYTHING | {"add_rms_norm": 3}),
        ("model.norm", EVERYTHING | {"add_rms_norm": 3}),
        (["model.layers.0"], {"gated_act": 1, "rms_norm": 1, "add_rms_norm": 2, "rope": 2}),
        (["*.mlp"], NO_GATES),
        (["*.act_fn"], NO_GATES),
        (["*.down_proj"], EVERYTHING),
        (llama.LlamaRMSNorm, {"gated_act": 2, "rope": 4}),
        ((llama.LlamaMLP, "*.input_layernorm"), {"add_rms_norm": 3, "rope": 4}),
        ([nn.Conv2d], EVERYTHING),
        (["*"], {}),
    ],
)
def test_excluded_modules_run_their_own_code(model, exclude, calls, patched_before):
    expected = logits(model)
    if patched_before:
        fusewise.patch(model)
    fusewise.patch(model, exclude=exclude)
    assert fused_calls(logits, model) == calls
    assert_close(logits(model), expected)
    assert fusewise.patch(model) == fusewise.patch(tiny("llama"))
    assert fused_calls(logits, model) == EVERYTHING


def test_the_report_gives_the_reason(model):
    report = fusewise.patch(model, exclude=[f"{MLP}.act_fn"])
    assert {name: entry.detail for name, entry in report.left.items()} == {
        MLP: "its act_fn runs its own code",
        f"{MLP}.act_fn": "it is excluded",
    }


def test_an_excluded_projection_is_called_as_a_module(model):
    mlp = model.get_submodule(MLP)
    fusewise.patch(mlp, exclude="*_proj")
    y = mlp(torch.ones(3, HIDDEN, requires_grad=True))
    assert y.grad_fn.name() == "MmBackward0"


def test_an_excluded_module_inside_a_formula_runs_its_own_code():
    module = written("return self.act(x)", act=nn.SiLU())
    fusewise.patch(module, exclude="act")
    assert not fused_calls(module, torch.ones(3))


def test_a_shared_module_is_excluded_by_any_of_its_names():
    shared = nn.SiLU()
    model = nn.Sequential(shared, nn.GELU(), shared)
    assert list(fusewise.patch(model, exclude=["2"]).replaced) == ["1"]
    assert type(shared) is nn.SiLU


def test_a_name_that_matches_nothing_warns_the_caller(model):
    with pytest.warns(UserWarning, match="no module is named 'mlp'") as caught:
        fusewise.patch(model, exclude=["mlp"])
    assert caught[0].filename == __file__
    assert fused_calls(logits, model) == EVERYTHING


@pytest.mark.parametrize(
    ("exclude", "what"),
    [([nn.SiLU()], "a SiLU"), ([MLP, 0.5], "a float"), (None, "a NoneType"), ([float], "float")],
)
def test_a_wrong_exclusion_changes_nothing(model, exclude, what):
    with pytest.raises(TypeError, match=f"exclude holds {what}, but takes only names"):
        fusewise.patch(model, exclude=exclude)
    assert not fused_calls(logits, model)


def test_a_pipeline():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(HIDDEN,),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    pipeline = diffusers.DDPMPipeline(randomize(unet), diffusers.DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def generate():
        generator = torch.Generator().manual_seed(0)
        with FusedCalls() as calls:
            result = pipeline(generator=generator, num_inference_steps=2, output_type="np")
        return torch.from_numpy(result.images), calls

    expected, _ = generate()
    assert "unet.conv_act" in fusewise.patch(pipeline).replaced
    images, calls = generate()
    assert_close(images, expected)
    assert calls["silu"] > 0

    assert fusewise.patch(pipeline, exclude="unet.conv_act").left["unet.conv_act"].kind == "SiLU"
    fusewise.unpatch(pipeline)
    assert not generate()[1]

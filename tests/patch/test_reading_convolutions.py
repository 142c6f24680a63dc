"""Convolutional blocks are single stretches, of steps that patterns can match."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from written import assert_same, filled, written

import fusewise
from fusewise._patching import fusions
from fusewise._patching.emit import Namespace
from fusewise._patching.match import fusion
from fusewise._patching.plans import _plans_of
from fusewise._patching.read.dtypes import dtype_of
from fusewise._patching.read.terms import Term, call, is_step
from fusewise._patching.read.vocabulary import torch_call
from support.model_checks import randn

RESNET = "group_norm silu conv {}group_norm {}silu conv {}add div"
WAN = "normalize to mul mul add silu pad conv"


@pytest.fixture
def stretches(monkeypatch):
    """The steps on each way through each stretch that is read, before any is fused."""
    seen, fuse = [], fusions.fuse

    def record(graph, *others):
        ops = (step.op for step in graph.steps if step.is_data)
        seen.append(" ".join(op for op in ops if op not in ("getitem", "tuple")))
        fuse(graph, *others)

    monkeypatch.setattr(fusions, "fuse", record)
    _plans_of.cache_clear()  # A plan that is shared is not read again.
    yield seen
    _plans_of.cache_clear()


@pytest.fixture
def models():
    for name in ("resnet", "autoencoders.vae", "autoencoders.autoencoder_kl_wan"):
        pytest.importorskip(f"diffusers.models.{name}")
    return pytest.importorskip("diffusers.models")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"temb_channels": None}, ("", "", "")),
        ({}, ("silu linear add ", "", "")),
        ({"out_channels": 16}, ("silu linear add ", "", "contiguous conv ")),
        ({"time_embedding_norm": "scale_shift"}, ("silu linear chunk ", "add mul add ", "")),
    ],
)
def test_a_resnet_block(models, stretches, options, steps):
    options = {"in_channels": 8, "groups": 2, "temb_channels": 4} | options
    module = filled(models.resnet.ResnetBlock2D(**options))
    assert_same(module, [randn(2, 8, 3, 5), options["temb_channels"] and randn(2, 4)])
    assert RESNET.format(*steps) in stretches


def test_a_resnet_block_still_warns_of_its_old_argument(models):
    module = models.resnet.ResnetBlock2D(in_channels=8, groups=2, temb_channels=None)
    fusewise.patch(module)
    with pytest.warns(FutureWarning, match="scale"):
        module(randn(2, 8, 3, 5), None, scale=1.0)


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("Upsample2D", {}, "interpolate conv"),
        ("Downsample2D", {"padding": 0}, "pad conv"),
        ("Downsample2D", {}, "conv"),
    ],
)
def test_resampling(models, stretches, name, options, steps):
    inner = getattr(models.resnet, name)(8, use_conv=True, **options)
    module = written("return F.silu(self.inner(x))", inner=inner)
    assert_same(module, [randn(2, 8, 4, 6)])
    assert steps in stretches and f"{steps} silu" in stretches
    fusewise.patch(module)
    with pytest.raises(AssertionError):
        module(randn(2, 7, 4, 6))


@pytest.mark.parametrize("name", ["decoder", "unet"])
def test_the_tail_of_a_model(models, stretches, name):
    sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    if name == "decoder":
        model = models.autoencoders.vae.Decoder(**sizes)
    else:
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        model = models.UNet2DConditionModel(**sizes, **blocks, mid_block_type=None)
    fusewise.patch(model)
    assert "group_norm silu conv" in stretches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wans_residual_block(models, stretches, dtype):
    module = filled(models.autoencoders.autoencoder_kl_wan.WanResidualBlock(4, 4)).to(dtype)
    assert assert_same(module, [randn(1, 4, 2, 3, 3, dtype=dtype)])["channel_rms_norm"] == 2
    # diffusers widens 16-bit inputs first, in its later versions.
    found = {steps.replace("to normalize", "normalize") for steps in stretches}
    assert f"{WAN} {WAN} add" in found
    assert "normalize to mul mul add silu" in found  # With a cache.


@pytest.mark.parametrize("cls", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_a_pattern_names_the_parameters(stretches, monkeypatch, cls):
    seen = []

    @fusion("F.group_norm(F.conv(X, W, B, STRIDE, PADDING, DILATION, 1), GROUPS, G, H, EPS)")
    def note(found):
        seen.append([found.constant(name) for name in ("STRIDE", "PADDING", "GROUPS", "EPS")])
        found.require(False)

    monkeypatch.setattr(fusions, "FORMULAS", ([note],))
    layer = cls(4, 4, 3, stride=2, padding=1)
    fusewise.patch(nn.Sequential(layer, nn.GroupNorm(2, 4, 1e-3)))
    assert seen == [[layer.stride, layer.padding, 2, 1e-3]]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name", ["conv2d", "conv_transpose2d", "group_norm", "normalize", "pad", "interpolate"]
)
def test_the_dtype_of_a_step_is_foreseen(name, device, dtype, autocast):
    x, weight = (Term("input", (name,), name, (), True) for name in ("x", "weight"))
    others = {"group_norm": [2], "normalize": [], "pad": [(1, 1)], "interpolate": [None, 2.0]}
    args = [x, *others.get(name, [weight])]
    names = Namespace()
    values = (
        dtype_of(torch_call(name, args, {}), is_step),
        call(getattr(nn.functional, name), *args),
    )
    both = names.function(
        "both", ["x", "weight"], f"return {', '.join(map(names.expression, values))}"
    )
    # `torch.autocast` would turn itself off without a GPU.
    torch.set_autocast_enabled(device, autocast)
    try:
        with FakeTensorMode():
            foreseen, y = both(*(torch.empty(4, 4, 3, 3, dtype=dtype, device=device) for _ in "xw"))
    finally:
        torch.set_autocast_enabled(device, False)
    assert foreseen is y.dtype

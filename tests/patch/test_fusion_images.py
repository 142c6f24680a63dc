"""GroupNorm, the norm over channels, and the convolutions between them."""

import copy

import pytest
import torch
from patched_runs import patched
from torch import nn
from written import Ops, filled, ours, written

from fusewise._patching.fusions import convolutions
from support.model_checks import assert_close, randn, results_and_gradients

CHANNELS = 16
LAST = torch.channels_last
FORMATS = pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=["first", "last"])


@pytest.fixture(autouse=True)
def exact_convolutions():
    torch.backends.cudnn.allow_tf32 = False


def image(device, layout=torch.contiguous_format, shape=(2, CHANNELS, 6, 8), seed=0):
    return randn(*shape, seed=seed, device=device).contiguous(memory_format=layout)


def same(module, *inputs, precision=None):
    """Values, gradients, dtypes and strides. Gives the ops of the patched forward in inference."""
    twin = patched(module)
    leaves = [x.detach().requires_grad_() for x in inputs]
    expected = results_and_gradients(module, *leaves)
    for _ in range(2):
        found = results_and_gradients(twin, *leaves)
        # A bias before a norm has a gradient that mostly cancels, so all are compared as one.
        assert_close(found[0], expected[0], precision)
        assert_close(
            *(
                torch.cat([g.flatten() for g in each[1:] if g is not None])
                for each in (found, expected)
            ),
            precision,
        )
        assert found[0].stride() == expected[0].stride()
        with torch.no_grad():
            assert_close(y := twin(*inputs), expected[0].detach(), precision)
        assert y.stride() == expected[0].stride()
    with torch.no_grad(), Ops() as ops:
        twin(*inputs)
    return ops


def with_norm(body, device):
    parts = {
        "norm": nn.GroupNorm(4, CHANNELS),
        "act": nn.SiLU(),
        "bare": nn.GroupNorm(2, CHANNELS, affine=False),
    }
    parts |= {name: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1) for name in ("a", "b")}
    parts |= {"plain": nn.Conv2d(CHANNELS, CHANNELS, 3, padding="same", bias=False, groups=2)}
    return written(body, "x, t", **parts).to(device)


@FORMATS
@pytest.mark.parametrize(
    "body",
    [
        "return self.norm(x)",
        "return self.act(self.bare(x))",
        "return F.relu(F.group_norm(x.float(), 8, eps=0.1).to(x.dtype))",
        "return self.act(self.norm(x + t))",
        "return self.act(self.norm(x) * (1 + t) + t.exp())",
        "h = self.norm(x)\nreturn h * torch.sigmoid(h)",
    ],
)
def test_a_group_norm_takes_in_its_neighbours(device, layout, body):
    ops = same(
        with_norm(body, device), image(device, layout), image(device, shape=(2, CHANNELS, 1, 1))
    )
    assert dict(ops) == {"group_norm": 1}


@pytest.mark.parametrize(
    "body",
    [
        "return self.norm(x + x.flip(0))",
        "return self.norm(t + x)",
        "return self.norm(x) * (1 + x) + t",
        "h = x + t\nreturn self.norm(h) * h",
        "h = self.norm(x)\nreturn self.act(h) + h",
        "return self.norm(x.mT)",
        "return self.norm(x[:, :, ::2])",
        "h = self.a(self.norm(x))\nreturn self.b(self.norm(h)) + h",
        "return t + self.a(self.norm(x))",
        "return self.a(self.norm(x)) + 1",
        "h = x * 2\ny = self.a(self.norm(h))\nh += 1\nreturn h + y",
        "return self.a(self.norm(x[0][None]))[0]",
        "return self.b(self.norm(x)) + self.a(self.norm(x))",
        "return x.mT.contiguous().mT + self.a(self.norm(x))",
    ],
)
def test_what_does_not_fit_stays_right(device, body):
    module = with_norm(body, device)
    inputs = image(device), image(device, shape=(2, CHANNELS, 1, 1))
    if "+=" in body:  # PyTorch's own backward would raise.
        with torch.no_grad():
            return assert_close(patched(module)(*inputs), module(*inputs))
    same(module, *inputs)
    return None


CHAINS = [
    "return self.a(self.act(self.norm(x)))",
    "return x + self.b(self.act(self.bare(self.a(self.act(self.norm(x))) + t)))",
    "return self.plain(self.bare(self.a(self.norm(x)))) + self.b(x)",
    "return self.b(x) + self.plain(self.norm(x))",
    "return self.a(F.interpolate(x, scale_factor=2.0))",
    "return self.b(F.interpolate(self.a(self.norm(x)), (7, 9), mode='bilinear'))",
]


@FORMATS
@pytest.mark.parametrize("weights", [torch.contiguous_format, LAST], ids=["first", "last"])
@pytest.mark.parametrize("body", CHAINS)
def test_a_chain_of_convolutions_ends_in_the_layout_of_its_steps(device, layout, weights, body):
    module = with_norm(body, device).to(memory_format=weights)
    ops = same(module, image(device, layout), image(device, shape=(2, CHANNELS, 1, 1)))
    if device == "cuda" or LAST not in (layout, weights):
        assert ops["add"] + ops["add3"] == 1


def test_small_images_get_no_chain(device, monkeypatch):
    x, t = image(device), image(device, shape=(2, CHANNELS, 1, 1))
    monkeypatch.setattr(convolutions, "FEWEST_ELEMENTS", x.numel() + 1)
    ops = same(with_norm(CHAINS[1], device), x, t)
    assert ours(ops) == {"group_norm": 2}


@pytest.mark.parametrize("body", CHAINS)
def test_a_chain_under_autocast(device, body):
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        inputs = image(device), image(device, shape=(2, CHANNELS, 1, 1))
        same(with_norm(body, device), *inputs, precision=torch.bfloat16)


@pytest.mark.parametrize("channels", [CHANNELS, 32])
@pytest.mark.parametrize("kind", ["default", "scale_shift"])
def test_diffusers_resnet_block(device, channels, kind):
    resnet = pytest.importorskip("diffusers.models.resnet")
    sizes = {"in_channels": CHANNELS, "out_channels": channels, "temb_channels": 8, "groups": 4}
    module = filled(resnet.ResnetBlock2D(**sizes, time_embedding_norm=kind)).to(device)
    ops = same(module, image(device), randn(2, 8, device=device))
    assert (ops["group_norm"], ops["add3"], ops["aten.div"]) == (2, 1, 0)


@pytest.mark.cuda
def test_a_vae_in_training_with_large_images():
    diffusers = pytest.importorskip("diffusers")
    kinds = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    torch.manual_seed(0)
    decoder = diffusers.AutoencoderKL(block_out_channels=(64, 128), **kinds).decoder.cuda()
    assert same(decoder, image("cuda", shape=(2, 4, 64, 64)))["group_norm"] == 14


def test_a_hook_on_a_convolution_sees_its_own_result(device):
    module, seen = with_norm(CHAINS[1], device), []
    twin = patched(module)
    for each in (module, twin):
        each.a.register_forward_hook(lambda _, inputs, y: seen.append((inputs[0], y)))
        each(image(device), image(device, shape=(2, CHANNELS, 1, 1)))
    assert_close(seen[1], seen[0])
    assert [x.stride() for x in seen[1]] == [x.stride() for x in seen[0]]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_a_video_vaes_norm_and_its_activation(device, bias, layout):
    wan = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
    module = filled(nn.Sequential(wan.WanRMS_norm(CHANNELS, images=False, bias=bias), nn.SiLU()))
    x = image(device, layout, (2, CHANNELS, 3, 4, 6))
    assert dict(same(module.to(device), x)) == {"channel_rms_norm": 1}
    half = copy.deepcopy(module).bfloat16()
    assert dict(same(half, x.bfloat16())) == {"channel_rms_norm": 1}


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("return x * (x.pow(2).mean(1, keepdim=True) + 1e-5).rsqrt() * self.gain", 1),
        ("return F.normalize(x) * 4.0", 1),
        ("return F.normalize(x) * 3.0 * self.gain", 0),
        ("return F.normalize(x, 1.0) * 4.0", 0),
        ("return F.normalize(x, dim=2) * 4.0", 0),
        ("return F.normalize(x) * 4.0 * self.gain.view(-1)[:8]", None),
        ("return F.normalize(x) * 4.0 * self.gain + 0.5", 1),
    ],
)
def test_spellings_of_a_norm_over_channels(device, body, fused):
    module = written(body, gain=nn.Parameter(torch.empty(CHANNELS, 1, 1))).to(device)
    count = ours(same(module, image(device))).get("channel_rms_norm", 0)
    assert fused in (None, count)

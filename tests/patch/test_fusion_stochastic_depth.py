"""Stochastic depth goes into the add after it, and drops the samples that it would have."""

import pytest
import torch
from both_ways import both_ways
from patched_runs import patched
from torch import nn
from torch.utils.checkpoint import checkpoint
from written import WIDTH, assert_same, block, data, filled, row

from fusewise._patching.libraries import stochastic_depth
from support.model_checks import assert_close, count_saved, randn

timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")
convnext = pytest.importorskip("transformers.models.convnext.modeling_convnext")

SAMPLES = 12
DEPTHS = {
    "timm": timm.layers.DropPath,
    "timm, unscaled": lambda rate: timm.layers.DropPath(rate, scale_by_keep=False),
    "torchvision": lambda rate: torchvision.ops.StochasticDepth(rate, "row"),
    "torchvision, whole batch": lambda rate: torchvision.ops.StochasticDepth(rate, "batch"),
    "transformers": convnext.ConvNextDropPath,
}
SCALED = "return y + self.depth(self.a(x) * self.scale)"


def dropping(body, library="timm", rate=0.4, **parts):
    return block(body, depth=DEPTHS[library](rate), scale=row(), **parts)


def batch(device="cpu", dtype=torch.float32):
    return [x.to(device) for x in data(dtype=dtype, shape=(SAMPLES, 3, WIDTH))]


def seeded(device, inputs, run=lambda module, *inputs: module(*inputs), autocasts=False):
    """What a user sees of a step, down to the generator's state."""

    def use(module):
        torch.manual_seed(1)
        leaves = [x.clone().requires_grad_() for x in inputs]
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            y = run(module, *leaves)
        y.backward(randn(*y.shape, seed=7).to(y))
        gradients = [t.grad for t in (*leaves, *module.parameters())]
        return y, y.stride(), gradients, torch.rand(3, device=device).tolist()

    return use


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("body", [SCALED, "return self.depth(self.a(x)) + y"])
@pytest.mark.parametrize("library", DEPTHS)
def test_the_same_samples_are_dropped(device, library, body, dtype):
    module = dropping(body, library).to(device, dtype)
    assert both_ways(module, seeded(device, batch(device, dtype)))["addcmul"] == 1


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_under_autocast_and_a_checkpoint(device, library):
    def run(module, *inputs):
        return checkpoint(module, *inputs, use_reentrant=False)

    use = seeded(device, batch(device), run, autocasts=True)
    assert both_ways(dropping(SCALED, library).to(device), use, torch.bfloat16)["addcmul"] >= 1


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_convnext(device, library, is_channels_last):
    module = {
        "timm": lambda: timm.models.convnext.ConvNeXtBlock(WIDTH, drop_path=0.4),
        "torchvision": lambda: torchvision.models.convnext.CNBlock(WIDTH, 1e-6, 0.4),
        "transformers": lambda: convnext.ConvNextLayer(convnext.ConvNextConfig(), WIDTH, 0.4),
    }[library]()
    x = randn(SAMPLES, WIDTH, 3, 5, device=device, dtype=torch.float64)
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
    calls = both_ways(filled(module).to(device, x.dtype), seeded(device, [x]))
    assert calls["addcmul"] == 1 or not is_channels_last


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("h = self.a(x) * self.scale\nreturn y + self.depth(h), h", 1),
        ("h = self.depth(self.a(x))\nreturn y + h, h", 0),
        ("h = self.depth(self.a(x))\nreturn F.dropout(y, 0.5) + h", 0),
        ("h = self.depth(self.a(x))\nk = self.depth(self.b(x))\nreturn y + k + h", 1),
        ("return self.norm(y + self.depth(self.a(x))) + self.depth(x * y)", 2),
        ("return y[0] + self.depth(self.a(x))", 1),
        ("return y + self.depth(self.scale * self.a(x)[:1])", 0),
        ("return y + self.depth(x * 2)", 1),
        ("h = self.depth(self.a(x))\nh += y\nreturn h", 1),
    ],
)
def test_what_surrounds_it(body, fused):
    assert assert_same(dropping(body), batch())["addcmul"] == fused


@pytest.mark.parametrize(("body", "saved"), [(SCALED, 2), ("return y + self.depth(self.a(x))", 1)])
def test_the_branch_is_saved_only_for_its_scale(body, saved):
    inputs = batch()
    assert count_saved(patched(dropping(body)), *inputs, size=inputs[0].numel()) == saved


def test_the_dtype_that_it_draws_in():
    module = dropping("return y + self.depth(self.a(x).float())", "transformers", 0.5)
    inputs = data(dtype=torch.bfloat16, shape=(2000, 1, WIDTH))
    assert assert_same(module.bfloat16(), inputs, precision=torch.bfloat16)["addcmul"] == 1


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_blocks_that_share_a_plan_have_their_own_rates(library):
    module = dropping(SCALED, library)
    twin = patched(module)
    for rate in (0.2, 0.7, 0.0, 1.0):
        results = []
        for each in (twin, module):
            setattr(each.depth, "p" if library == "torchvision" else "drop_prob", rate)
            torch.manual_seed(0)
            results.append(each(*batch()))
        assert_close(*results)


def test_code_that_drops_tokens_is_left(monkeypatch):
    def drop_path(x, rate, training, scales):
        return x * nn.functional.dropout(torch.ones_like(x[..., :1]), rate)

    impostor = type(drop_path)(drop_path.__code__, vars(timm.layers.drop) | {"nn": nn})
    monkeypatch.setattr(timm.layers.drop, "drop_path", impostor)
    assert assert_same(dropping(SCALED), batch())["addcmul"] == 0


def test_a_scale_that_float16_barely_holds():
    module = dropping("return y + self.depth(x * self.scale)", rate=0.03).half()
    nn.init.constant_(module.scale, 1e-6)

    def use(module):
        torch.manual_seed(0)
        x, y = (t.requires_grad_() for t in batch(dtype=torch.half))
        return torch.autograd.grad(module(x, y), x, torch.full_like(y, 4096))

    assert both_ways(module, use)["addcmul"] == 1


def test_a_scale_that_is_none_still_raises():
    with pytest.raises(TypeError, match="NoneType"):
        patched(dropping("return x + self.depth(self.a(x) * y)"))(batch()[0], None)


@pytest.mark.parametrize("library", DEPTHS)
def test_planning_leaves_the_generator_alone(library, monkeypatch):
    """Even for a moment, since another thread may draw from it."""
    module, states = dropping(SCALED, library), []

    def compare(*args, compare=stochastic_depth.compare):
        compare(*args)
        states.append(torch.get_rng_state())

    stochastic_depth._require_a_factor_for_each_sample.cache_clear()
    monkeypatch.setattr(stochastic_depth, "compare", compare)
    before = torch.get_rng_state()
    patched(module)
    assert len(states) == 1 and torch.equal(states[0], before)


@pytest.mark.compiles
@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_it_compiles_whole(library):
    module, results, graphs = dropping(SCALED, library), [], []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for each in (torch.compile(patched(module), fullgraph=True, backend=backend), module):
        torch.manual_seed(0)
        results.append(each(*batch()))
    assert_close(*results)
    assert "fusewise.addcmul" in graphs[0]


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_it_is_exported_for_any_number_of_samples(library):
    module, results = dropping(SCALED, library), []
    sizes = [{0: torch.export.Dim("samples", min=2)}] * 2
    program = torch.export.export(patched(module), tuple(batch()), dynamic_shapes=sizes)
    for each in (program.module(), module):
        torch.manual_seed(0)
        results.append(each(*(x[:7] for x in batch())))
    assert_close(*results)

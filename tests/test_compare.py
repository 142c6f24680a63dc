"""`fusewise.compare`. No test here depends on a time."""

import copy
import dataclasses
import math
import random
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

import fusewise
from fusewise._compare import results, trial
from fusewise._compare.comparison import Cost
from support.model_checks import FusedCalls, fused_calls, randn
from support.tiny_models import logits, tiny, token_ids


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_ROUNDS", 3)


def training(model):
    ids = token_ids(model.device)
    return model(ids, labels=ids)


class Restless(nn.Module):
    """Its forward changes all that it can."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 16, max_norm=0.5)
        self.norm, self.batch_norm = nn.LayerNorm(16), nn.BatchNorm1d(16)
        self.teacher = nn.Parameter(torch.ones(16), requires_grad=False)
        self.register_buffer("replaced", torch.ones(1))
        self.plain, self.calls, self.seen = torch.zeros(()), 0, [[]]
        self.counts, self.config = Counter(calls=5), SimpleNamespace(parts=SimpleNamespace(size=1))

    def forward(self, ids):
        self.calls += 1
        self.seen[0].append(self.calls)
        self.counts["calls"] += 1
        self.config.parts.size += 1
        self.replaced = self.replaced * 2
        self.plain += 1
        self.teacher.data.mul_(0.5)
        x = self.batch_norm(self.embedding(ids)) * self.teacher * self.replaced + self.calls
        x = self.norm(x) * (random.random() + numpy.random.rand())
        return nn.functional.dropout(x, 0.3) + torch.rand(1).item()


def restless_step(model):
    return model(torch.arange(8, device=model.teacher.device)).sin().mean()


def state_of(model):
    """By value, and by identity."""
    members = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
    generators = [torch.get_rng_state(), torch.tensor(numpy.random.get_state()[1].tolist())]
    generators += torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    tensors = [*(t for t in members if t is not None), model.plain, *generators]
    attributes = [{name: id(v) for name, v in vars(m).items()} for m in model.modules()]
    values = [t.tolist() for t in tensors], random.getstate()
    values += copy.deepcopy((model.seen, model.counts, model.config))
    return values, attributes, [*map(id, members)], [p.requires_grad for p in model.parameters()]


def test_a_training_step(device):
    found = fusewise.compare(tiny("llama", device).train(), training)
    assert list(found.errors) == ["loss", "logits", "gradients"]
    assert 0 < found.errors["gradients"] < 1e-5 and 0 < found.errors["logits"] < 1e-5
    assert found.noise["logits"] == 0
    assert found.ops["add_rms_norm"] == found.ops["rope"] == 4
    assert found.ops["cross_entropy"] == 1 and "rope_backward" not in found.ops
    assert found.speedup == found.unpatched.seconds / found.patched.seconds
    assert (found.patched.busy is not None) == (device == "cuda")
    assert found.kernels_left and not any("fusewise" in k.name for k in found.kernels_left)
    assert "model.layers.0" in found.report.replaced
    for line in ("time (ms)", "peak memory", "limit", "gradients", "4 x rope", "Kernels left"):
        assert line in str(found)


def relative(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def test_the_errors_are_those_of_a_patched_copy():
    model = tiny("qwen3").bfloat16()
    found = fusewise.compare(model, training)
    fusewise.patch(twin := copy.deepcopy(model))
    both = []
    for each in (twin, model):
        (output := training(each)).loss.backward()
        gradients = torch.cat([p.grad.flatten() for p in each.parameters()])
        both.append({"logits": output.logits.detach().double(), "gradients": gradients.double()})
    for name, expected in both[1].items():
        assert found.errors[name] == pytest.approx(relative(both[0][name], expected))
    pairs = zip(twin.named_parameters(), model.parameters(), strict=True)
    of_each = {name: relative(ours.grad, theirs.grad) for (name, ours), theirs in pairs}
    assert found.gradient_errors == pytest.approx(of_each)


def test_the_ops_are_those_that_run(device):
    model, step = tiny("gemma3", device), torch.no_grad()(logits)
    found = fusewise.compare(model, step, exclude="model.layers.0")
    assert list(found.errors) == ["result"]
    fusewise.patch(model, exclude="model.layers.0")
    expected = fused_calls(step, model)
    assert {name: found.ops[name] for name in expected} == expected


def test_a_model_with_nothing_to_fuse():
    found = fusewise.compare(nn.Linear(4, 4), lambda model: model(torch.ones(4)))
    assert found.errors == {"result": 0} and "No fused op ran" in str(found)


def test_without_logits_the_peak_is_lower(device):
    model = tiny("llama", device, vocab_size=2048).train()
    ids = torch.randint(3, 2048, (32, 64), device=device)
    found = fusewise.compare(model, lambda model: model(ids, labels=ids), keep_logits=False)
    assert found.patched.peak_bytes < found.unpatched.peak_bytes - ids.numel() * 2048 * 4
    assert "logits" not in found.errors and "not made" in str(found)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("fails_at", [None, 1, 4, 8])
def test_all_is_left_as_it_was(device, patched, fails_at):
    model, calls = Restless().to(device), []
    restless_step(model).backward()
    if patched:
        fusewise.patch(model)

    def step(model):
        calls.append(loss := restless_step(model))
        model.eval().norm.bias.requires_grad_(False)
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return loss

    before = state_of(model)
    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            fusewise.compare(model, step)
    else:
        assert max(fusewise.compare(model, step).errors.values()) < 1e-4
    assert state_of(model) == before
    assert bool(fused_calls(restless_step, model)) == patched


def test_a_patched_model_is_compared_with_an_unpatched_one():
    fusewise.patch(model := tiny("llama"), keep_logits=False)
    found = fusewise.compare(model.train(), training)
    assert 0 < found.errors["logits"] < 1e-5
    assert training(model).logits is None


def test_a_pending_backward_pass_still_runs():
    model = tiny("llama")
    loss = training(model).loss
    fusewise.compare(model, training)
    loss.backward()
    assert all(p.grad is not None for p in model.parameters())


def test_generators_and_leaves_of_the_step(device):
    generator, x = torch.Generator(device), randn(4, 16, device=device, grad=True)
    state, x.grad = generator.get_state(), (gradient := torch.ones_like(x))

    def step(model):
        return model(x + torch.randn(4, 16, generator=generator, device=device)).sin().sum()

    found = fusewise.compare(nn.LayerNorm(16, device=device), step)
    assert found.noise["result"] == 0 and found.errors["gradients"] < 1e-5
    assert generator.get_state().equal(state)
    assert x.grad is gradient and (gradient == 1).all()


@pytest.mark.parametrize("returns", [lambda loss: loss, torch.Tensor.item, lambda loss: None])
def test_a_step_that_runs_backward(returns):
    def step(model):
        (loss := training(model).loss).backward()
        return returns(loss)

    model = tiny("llama")
    assert 0 < fusewise.compare(model, step).errors["gradients"] < 1e-5
    assert all(p.grad is None for p in model.parameters())


def _backward(loss, x):
    loss.backward()
    return loss


@pytest.mark.parametrize(
    "end",
    [
        lambda loss, x: loss,
        lambda loss, x: {"other": x.sum(), "total": loss},
        _backward,
        lambda loss, x: {"loss": loss, "gradients": torch.autograd.grad(loss, x)[0]},
        lambda loss, x: torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(),
    ],
)
def test_the_gradient_of_a_frozen_models_input(end):
    model, x = nn.LayerNorm(64).requires_grad_(False), randn(8, 64, grad=True)
    found = fusewise.compare(model, lambda model: end(model(x).sin().sum(), x))
    assert 0 < found.errors["gradients"] < 1e-5 and x.grad is None
    assert not found.gradient_errors


def test_weights_that_bitsandbytes_packs_at_the_first_call(tmp_path):
    pytest.importorskip("bitsandbytes")
    transformers = pytest.importorskip("transformers")
    tiny("llama", hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model, twin = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        for _ in range(2)
    )
    step = torch.no_grad()(logits)
    fusewise.compare(model, step)
    assert step(model).equal(step(twin))


def test_tracing_counts_no_ops():
    torch.compiler.reset()
    model = torch.compile(nn.Sequential(nn.LayerNorm(16)), backend="aot_eager")
    assert fusewise.compare(model, lambda model: model(randn(4, 16))).ops == {"layer_norm": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = tiny("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert 0 < fusewise.compare(model, training).errors["gradients"] < 1e-5


def test_a_step_that_varies_shows_as_noise():
    batches = iter(randn(100, 16))
    found = fusewise.compare(nn.LayerNorm(16), lambda model: model(next(batches)))
    assert found.noise["result"] > 0.5


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny("llama")
    assert fusewise.compare(model, torch.inference_mode()(logits)).errors["result"] < 1e-5


def test_a_pipeline():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    found = fusewise.compare(pipeline, lambda run: run(num_inference_steps=2, output_type="np"))
    assert found.errors["images"] < 1e-4 and found.ops["group_norm"]


@pytest.mark.cuda
def test_graphs():
    model, ids = tiny("llama", "cuda").train(), token_ids("cuda")
    found = fusewise.compare(model, lambda model: model(ids, labels=ids), graphs=True)
    assert "x the model: int64" in found.graphs and found.graphs in str(found)
    assert max(found.errors.values()) < 1e-5 and found.ops["rope"] == 4
    assert found.patched.gpu_seconds > 0


@pytest.mark.parametrize(
    ("gpu_seconds", "limit"), [(None, "host"), (0.3, "host"), (0.95, "device"), (1.1, "device")]
)
def test_the_limit(gpu_seconds, limit):
    assert Cost(1.0, 0, gpu_seconds).limit == limit


def test_an_optimiser_is_refused_before_it_changes_anything():
    model = tiny("llama")
    optimiser, weights = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())

    def step(model):
        training(model).loss.backward()
        optimiser.step()

    with pytest.raises(ValueError, match="optimiser"):
        fusewise.compare(model, step)
    assert not optimiser.state
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    step(model)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "message"),
    [
        (("llama", logits), {}, TypeError, "compare: model is a str"),
        ((nn.LayerNorm(4), 3), {}, TypeError, "step is a int"),
        ((nn.LayerNorm(4), lambda model: None), {}, ValueError, "no tensor"),
        ((nn.LayerNorm(4), logits), {"graph": True}, TypeError, "'graph'"),
        ((nn.LayerNorm(4), logits), {"fp8": 1}, TypeError, "fp8 is 1"),
        ((nn.LazyLinear(4), logits), {}, ValueError, "lazy"),
    ],
)
def test_bad_arguments(arguments, options, kind, message):
    with pytest.raises(kind, match=message):
        fusewise.compare(*arguments, **options)


def test_it_warns_of_nothing():
    model = tiny("llama")
    with warnings.catch_warnings(), FusedCalls():
        warnings.simplefilter("error")
        assert fusewise.compare(model, training).ops


def test_the_names_of_results():
    record = dataclasses.make_dataclass("Record", ["best", "cache"])
    value = {"a": [record(torch.ones(2).max(0), object()), 1.5], "b": "text", "c": numpy.ones(2)}
    names = [name for name, _ in results.tensors_in(value)]
    assert names == ["a.0.best.0", "a.0.best.1", "a.1", "b", "c"]


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, -math.inf, math.nan], [3.0, 4.0, -math.inf, math.nan], 0.1),
        ([3.0, math.nan], [3.0, 4.0], math.nan),
        ([3.0, 4.0], [3.0, math.inf], math.inf),
        ([0.0], [0.0], 0),
        ([1.0], [0.0], math.inf),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([1, 2, 3], [1, 2], math.inf),
        ([3 + 4.5j], [3 + 4j], 0.1),
        ([], [], 0),
    ],
)
def test_error(found, expected, error):
    tensors = ({"x": torch.tensor(values)} for values in (found, expected))
    assert results.error(*tensors) == pytest.approx(error, nan_ok=True)

"""`patch(model, fp8=True)`. Small models gain nothing, so most tests say `fp8="always"`."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from patched_runs import batch, gradients, patched, step
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from written import WIDTH, block, data, load

import fusewise
from fusewise._patching import fp8_layers
from fusewise._patching.fusions import fp8_forms
from support.fp8 import ONE_PRODUCT, error, require_fp8, same_bits
from support.model_checks import FusedCalls, assert_close, randn, results_and_gradients
from support.ranks import on_two_ranks
from support.tiny_models import tiny

BF16 = torch.bfloat16
OF_LLAMA = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.fixture
def device(device):
    require_fp8(device)
    return device


def llama(device="cpu"):
    return tiny("llama", device, intermediate_size=64)


def in_fp8(model, **options):
    return patched(model, fp8="always", **options)


def by_hand(model, names):
    """The oracle: an unpatched copy, in which these layers call `fp8_linear`."""
    twin = copy.deepcopy(model)
    for layer in map(twin.get_submodule, names):
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        layer.forward = functools.partial(fusewise.fp8_linear, weight=weight, bias=layer.bias)
    return twin


def joined(tensors):
    return torch.cat([t.flatten().float() for t in tensors if t is not None])


def assert_as_good_as_by_hand(model, outcome):
    """`outcome` gives a result and gradients. The result is the layers that use FP8."""
    twin = copy.deepcopy(model)
    names = list(fusewise.patch(twin, fp8="always").fp8)
    runs = [outcome(each) for each in (twin, by_hand(model, names), model)]
    assert len({tuple(t is not None and t.dtype for t in run) for run in runs}) == 1
    for part in (slice(1), slice(1, None))[: len(runs[0])]:
        found, expected, plain = (joined(run[part]) for run in runs)
        # Far less would mean that some layers stayed 16-bit.
        assert 0.7 < error(found, plain) / error(expected, plain) < 1.4
    return names


def training(model):
    outputs, found = step(model, batch(model.device.type))
    return [outputs.logits, *found.values()]


def last_names(names):
    return [name.removesuffix(".base_layer").rpartition(".")[2] for name in names]


BODIES = {
    "return self.a(x)": "a",
    "return self.a(x) * self.b(x) + self.c(y)": "a b c",
    "return self.down(F.silu(self.a(x)) * self.b(x))": "a b down",
    "u, v = self.packed(x).chunk(2, -1)\nreturn self.down(F.gelu(u) * v)": "down packed",
    "return F.gelu(self.a(x))": "a",
    "return self.down(F.gelu(self.a(x)))": "a down",
    "return self.down(F.relu(x).square())": "down",
    "return self.a(self.norm(x)) + x": "a",
    "h = x + y\nreturn h + self.down(F.gelu(self.a(self.layer_norm(h))))": "a down",
    "h = self.norm(x + y)\nreturn self.a(h) * h": "a",
    "return self.wide(torch.cat([x, y], -1))": "wide",
    "return self.a(x[:, 1:])": "a",
    "h = self.norm(x) + 0\nu = self.a(h)\nh.mul_(3)\nreturn u.detach() + self.b(h)": "a b",
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("mode", ["training", "inference", "autocast", "unbiased"])
def test_spellings(device, body, mode):
    model = block(body, wide=nn.Linear(2 * WIDTH, WIDTH))
    if mode == "unbiased":
        for layer in model.children():
            layer.bias = None
    dtype = torch.float32 if mode == "autocast" else BF16
    model.to(device, dtype)

    def outcome(model):
        inputs = [x.to(device).requires_grad_() for x in data(dtype=dtype, shape=(2, 60, WIDTH))]
        if mode == "inference":
            return [torch.no_grad()(model)(*inputs)]
        call = torch.autocast(device, BF16, enabled=mode == "autocast")(model)
        return results_and_gradients(model, *inputs, call=call)

    assert set(assert_as_good_as_by_hand(model, outcome)) >= set(BODIES[body].split())
    twin = in_fp8(model)
    with FusedCalls() as calls:
        outcome(twin)
    assert calls["act_quant"] >= len(BODIES[body].split())


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3", "gpt2", "qwen3-moe"])
def test_families(device, family):
    names = assert_as_good_as_by_hand(tiny(family, device, intermediate_size=64).to(BF16), training)
    assert names and all(".layers." in name or ".h." in name for name in names)
    assert "gate" not in last_names(names)


def test_each_operand_is_made_once(device):
    model = in_fp8(llama(device).to(BF16))
    with FusedCalls() as calls:
        model(**batch(device))
    # In each layer: seven weights, the input of Q, K and V, and that of the output's projection.
    assert calls["act_quant"] == 2 * 9
    assert (calls["_add_rms_norm_fp8"], calls["_fp8_gate"], calls["_fp8_transposed"]) == (2, 2, 6)


def test_a_second_call_takes_the_same_route(device):
    model = in_fp8(llama(device).to(BF16))
    first = [t.clone() for t in training(model)]
    step(model, batch(device, seed=1))
    assert_close(training(model), first)


def lora(device, **options):
    peft = pytest.importorskip("peft")
    model = llama(device).to(BF16)
    torch.manual_seed(0)
    options = {"r": 16, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize(
    "options", [{}, {"lora_dropout": 0.1}, {"target_modules": ["q_proj", "v_proj"]}], ids=str
)
@pytest.mark.parametrize("autocasts", [False, True])
def test_lora(device, options, autocasts):
    outcome = torch.autocast(device, BF16, enabled=autocasts)(training)
    assert last_names(assert_as_good_as_by_hand(lora(device, **options), outcome)) == 2 * OF_LLAMA


def test_lora_after_patch(device):
    peft = pytest.importorskip("peft")
    model = in_fp8(llama(device).to(BF16))
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    with FusedCalls() as calls, torch.autocast(device, BF16):
        model(**batch(device))
    assert calls["act_quant"] == 2 * 10


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapts", [False, True])
def test_checkpointing(device, reentrant, adapts):
    model = in_fp8(lora(device) if adapts else llama(device).to(BF16))
    outcome = torch.autocast(device, BF16)(training)
    expected = joined(outcome(model)[1:])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert error(joined(outcome(model)[1:]), expected) < ONE_PRODUCT


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("how", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)])
def test_compile(device, adapts, how):
    original = lora(device) if adapts else llama(device).to(BF16)
    model, graphs = in_fp8(original), []
    expected, plain = (joined(training(each)) for each in (model, original))

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(how)(graph, inputs)

    torch.compiler.reset()
    for layer in (m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"):
        layer.compile(backend=backend, fullgraph=True)
    found = joined(training(model))
    assert graphs[0].count("fusewise._fp8_input") == (4 if adapts else 3)
    assert 0.7 < error(found, plain) / error(expected, plain) < 1.4


def test_grad_scaler_sees_an_overflow(device):
    model = in_fp8(llama(device)).train()
    optimiser, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(device, 2.0**30)
    with torch.autocast(device, torch.float16):
        scaler.scale(model(**batch(device)).loss).backward()
    assert not model.model.layers[0].mlp.up_proj.weight.grad.isfinite().all()
    scaler.step(optimiser), scaler.update()
    assert scaler.get_scale() == 2.0**29


def check_parallel(mesh):
    original = llama()
    alone, each_rank = in_fp8(copy.deepcopy(original).to(BF16)), []
    for rank in range(2):
        each_rank.append(joined(step(alone, batch(seed=rank))[1].values()))
    expected = sum(each_rank) / 2

    replica = DistributedDataParallel(in_fp8(copy.deepcopy(original).to(BF16)))
    replica.train()(**batch(seed=mesh.get_rank())).loss.backward()
    assert error(joined(gradients(replica).values()), expected) < 2**-7

    sharded = copy.deepcopy(original)
    for unit in (*sharded.model.layers, sharded):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16))
    assert last_names(fusewise.patch(sharded, fp8="always").fp8) == 2 * OF_LLAMA
    for _ in range(2):
        step(sharded, batch(seed=mesh.get_rank()))
    found = joined(p.grad.full_tensor() for p in sharded.parameters())
    plain = sum(joined(step(original, batch(seed=rank))[1].values()) for rank in range(2)) / 2
    assert 0.7 < error(found, plain) / error(expected, plain) < 1.4


def test_ddp_and_fsdp(tmp_path):
    pytest.importorskip("transformers")
    on_two_ranks(tmp_path, check_parallel)


def test_copies_and_unpatch():
    original = llama().to(BF16)
    model, inputs = in_fp8(original), batch()
    expected = model(**inputs).logits
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same_bits(twin(**inputs).logits, expected)
    assert list(model.state_dict()) == list(original.state_dict())
    with fusewise.unfused():
        assert_close(model(**inputs).logits, original(**inputs).logits)
    assert not fusewise.patch(model).fp8
    assert same_bits(model(**inputs).logits, patched(original)(**inputs).logits)
    fusewise.patch(model, fp8="always")
    fusewise.unpatch(model)
    assert b"fusewise" not in pickle.dumps(model)


def test_excluded_and_hooked_layers():
    model = llama().to(BF16)
    report = fusewise.patch(model, fp8="always", exclude=["model.layers.0", "*.down_proj"])
    assert last_names(report.fp8) == OF_LLAMA[:-1]
    seen, layer = [], model.model.layers[1].self_attn.q_proj
    layer.register_forward_hook(lambda _, inputs, y: seen.extend([*inputs, y]))
    model(**batch())
    assert same_bits(seen[1], fusewise.fp8_linear(seen[0], layer.weight))


def test_what_cannot_use_fp8_stays_as_it_is():
    odd = tiny("llama", intermediate_size=40).to(BF16)
    report = fusewise.patch(odd, fp8="always")
    assert last_names(report.fp8) == 2 * OF_LLAMA[:4]
    assert "multiples of 16" in report.left["model.layers.0.mlp.up_proj"].detail
    assert odd(**batch()).loss.isfinite()
    wide = llama()
    assert same_bits(in_fp8(wide)(**batch()).logits, patched(wide)(**batch()).logits)


_LARGE = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2048, 4096), nn.Linear(4096, 2048)
        self.narrow, self.router = nn.Linear(256, 256), nn.Linear(2048, 2048)

    def forward(self, x):
        return self.down(F.gelu(self.up(x))) + self.narrow(x[..., :256]).mean()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.last = nn.ModuleList([Block()]), nn.Linear(2048, 2048)

    def forward(self, x):
        return self.last(self.blocks[0](x))
"""


def test_the_report_says_from_how_many_tokens(monkeypatch):
    monkeypatch.setattr(fp8_layers, "_may_run", lambda *_: True)
    with torch.device("meta"):
        report = fusewise.patch(load(_LARGE).Model().to(BF16), fp8=True)
        with_graphs = fusewise.patch(load(_LARGE).Model().to(BF16), fp8=True, graphs=True)
    # The host's limit comes first, but graphs have none.
    for found, tokens in ((report, "9,263"), (with_graphs, "2,253")):
        entry = "Linear", f"from {tokens} tokens"
        assert found.fp8 == {"blocks.0.up": entry, "blocks.0.down": entry}
    assert list(report.left) == ["blocks.0.narrow"]
    assert "too narrow" in str(report) and "FP8 in 2 modules" in str(report)


def test_the_launches_of_adapters_double_the_tokens_that_the_host_needs():
    layer = fp8_layers.Mark(outputs=8192, inputs=8192, tokens_for_host=6000)
    assert [fp8_layers.fewest_tokens([layer], True, passes) for passes in (1, 2)] == [6000, 12000]


@pytest.mark.cuda
@pytest.mark.parametrize(("tokens", "has_fp8"), [(10_000, True), (512, True), (10_000, False)])
def test_only_large_calls_on_a_new_card_use_it(tokens, has_fp8, monkeypatch):
    require_fp8("cuda")
    original = load(_LARGE).Model().to("cuda", BF16)
    model, x = patched(original, fp8=True), randn(tokens, 2048, device="cuda", dtype=BF16)
    # Another number of tokens than above, since a site remembers its answer.
    x = x if has_fp8 else x[1:]
    monkeypatch.setattr(fp8_forms.fp8, "has_fp8", lambda _: has_fp8)
    assert same_bits(model(x), patched(original)(x)) == (tokens < 1000 or not has_fp8)


def test_the_report_says_that_float32_needs_autocast():
    report = fusewise.patch(llama().float(), fp8="always")
    assert {"only under autocast" in entry.detail for entry in report.fp8.values()} == {True}


def test_the_name_of_a_whole_model_has_no_say():
    report = fusewise.patch(torch.nn.ModuleDict({"embedder": llama()}), fp8="always")
    assert len(report.fp8) == len(fusewise.patch(llama(), fp8="always").fp8) == 14


def test_without_a_new_card_it_warns(monkeypatch):
    monkeypatch.setattr(fp8_layers, "has_fp8", lambda _: False)
    original = llama().to(BF16)
    with pytest.warns(UserWarning, match="sm_89") as warned:
        report = fusewise.patch(copy.deepcopy(original), fp8=True)
    assert warned[0].filename == __file__
    assert not report.fp8 and report.replaced == fusewise.patch(original).replaced


@pytest.mark.parametrize("value", [1, None, "yes"])
def test_other_values(value):
    with pytest.raises(TypeError, match="must be True, False or 'always'"):
        fusewise.patch(nn.Linear(16, 16), fp8=value)


def test_a_bad_input_gets_the_usual_error():
    layer = in_fp8(nn.Linear(16, 16, dtype=BF16))
    x = randn(4, 16, dtype=BF16)
    assert same_bits(layer(x), fusewise.fp8_linear(x, layer.weight, layer.bias))
    for bad in (F.pad(x, (0, 16)), x.float()):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            layer(bad)

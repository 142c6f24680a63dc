"""PEFT's LoRA layer, with its scaling and its add inside the matrix products."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from patched_runs import patched
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from written import Ops, load

import fusewise
from support.model_checks import assert_close, randn, results_and_gradients, saved_storages
from support.tiny_models import tiny, token_ids

peft = pytest.importorskip("peft")
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
INPUTS, OUTPUTS, RANK = 24, 40, 4


def config(**options):
    return peft.LoraConfig(r=RANK, lora_alpha=6, target_modules=["0"], **options)


def lora(device="cpu", dtype=F32, adapter_dtype=F32, bias=False, **options):
    model = peft.inject_adapter_in_model(
        config(**options), nn.Sequential(nn.Linear(INPUTS, OUTPUTS, bias))
    )
    return randomized(model.to(device), dtype, adapter_dtype)


def randomized(model, dtype=F32, adapter_dtype=F32):
    for seed, (name, p) in enumerate(model.named_parameters(), 10):
        own = dtype if "base_layer" in name else adapter_dtype
        p.data = (randn(*p.shape, seed=seed, device=p.device) / 4).to(own)
    return model


def tokens(device="cpu", dtype=F32):
    return randn(2, 5, INPUTS, device=device, dtype=dtype, grad=True)


def outcome(model, x, call=None):
    torch.manual_seed(0)
    return results_and_gradients(model, x, call=call)


def scales_alone(model, x):
    """Whether PEFT's own code runs."""
    with Ops() as ops:
        model(x)
    return bool(ops["aten.mul"])


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("dtype", "adapter_dtype", "autocast"),
    [
        *((dtype, dtype, None) for dtype in (F32, F64, BF16, F16)),
        *((BF16, F32, None), (F16, F32, None), (F32, BF16, None), (F64, F32, None)),
        *((BF16, F32, BF16), (F32, F32, BF16), (F32, F32, F16), (BF16, BF16, F16)),
        *((F64, F32, BF16), (F64, F64, BF16)),
    ],
)
def test_values_gradients_and_dtypes(device, dtype, adapter_dtype, autocast, bias, dropout):
    model = lora(device, dtype, adapter_dtype, bias, lora_dropout=dropout).requires_grad_()
    twin, x = patched(model), tokens(device, dtype)
    context = torch.autocast(device, autocast, enabled=autocast is not None)
    found, expected = (outcome(each, x, context(each)) for each in (twin, model))
    coarsest = max(dtype, adapter_dtype, autocast or F64, key=lambda d: torch.finfo(d).eps)
    assert_close(found, expected, coarsest)


@pytest.mark.parametrize(("autocast", "ours"), [(True, {}), (False, {"add": 1})])
def test_no_pass_of_pytorch_is_left(device, autocast, ours):
    model = lora(device, BF16)
    assert fusewise.patch(model).replaced["0"].detail == "LoRA"
    x = tokens(device, BF16)
    with torch.autocast(device, BF16, enabled=autocast), Ops() as ops:
        model(x)
    assert ops == ours


def test_it_keeps_no_copy_of_the_input(device):
    model, x = patched(lora(device, BF16)), tokens(device, BF16)
    with torch.autocast(device, BF16), saved_storages() as sizes:
        model(x)
    assert [address for address, size in sizes.items() if size == x.numel()] == [x.data_ptr()]


def test_a_new_adapter_changes_nothing(device):
    model, x = lora(device, BF16, BF16), tokens(device, BF16)
    nn.init.zeros_(model[0].lora_B.default.weight)
    assert_close(patched(model)(x), model[0].base_layer(x))


def test_a_bias_that_the_product_cancels_costs_no_accuracy(device):
    model, x = lora(device, BF16, BF16, bias=True), tokens(device, BF16) + 100
    base = model[0].base_layer
    base.bias.data = -100 * base.weight.sum(1)
    model[0].lora_B.default.weight.data /= 100
    exact = copy.deepcopy(model).double()(x.double())
    ours, theirs = ((each(x) - exact).norm() for each in (patched(model), model))
    assert ours <= 1.1 * theirs


def test_an_input_from_inference_mode(device):
    model = lora(device, BF16)
    with torch.inference_mode():
        x = randn(5, INPUTS, device=device, dtype=BF16)
    found, expected = (
        torch.autograd.grad(torch.autocast(device, BF16)(m)(x).sum(), m[0].lora_A.default.weight)
        for m in (patched(model), model)
    )
    assert_close(found, expected, BF16)


def test_a_float8_base_layer_under_autocast(device):
    model, x = lora(device, torch.float8_e4m3fn), tokens(device)
    context = torch.autocast(device, BF16)
    assert_close(*(outcome(m, x, context(m)) for m in (patched(model), model)), BF16)


def test_a_large_scaling_overflows_no_sooner(device):
    model, x = lora(device, F16, F16), 1000 * tokens(device, F16)
    model[0].scaling["default"] = 256.0
    model[0].lora_B.default.weight.data /= 256
    assert model(x).isfinite().all()
    assert_close(patched(model)(x), model(x))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0],
        lambda x: x[:0],
        lambda x: x.transpose(0, 1),
        lambda x: x[:1].expand(3, 2, -1, -1),
    ],
    ids=["vector", "empty", "transposed", "expanded"],
)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_layouts(device, view, dropout):
    model, x = lora(device, lora_dropout=dropout), view(tokens(device))
    found, expected = outcome(patched(model), x), outcome(model, x)
    assert_close(found, expected)
    assert found[0].is_contiguous()


def test_the_result_is_no_view(device):
    model, x = patched(lora(device, bias=True)), tokens(device)
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        y = model(x)
    y *= x.sum()
    y.detach_()
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_every_choice_of_what_trains(device, dropout):
    model, x = lora(device, bias=True, lora_dropout=dropout), tokens(device)
    twin = patched(model)
    for trains in list(itertools.product([False, True], repeat=5))[1:]:
        for each in (model, twin):
            for tensor, wanted in zip((x, *each.parameters()), trains, strict=True):
                tensor.requires_grad_(wanted)
        assert_close(outcome(twin, x), outcome(model, x))


def test_it_keeps_no_input_for_a_frozen_first_factor(device):
    model, x = patched(lora(device)), tokens(device)
    model[0].lora_A.requires_grad_(False)
    with saved_storages() as sizes:
        model(x)
    assert x.data_ptr() not in sizes


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("of", [torch.square, torch.clone])
def test_double_backward(device, dropout, of):
    def second_gradients(model):
        torch.manual_seed(0)
        leaves = [tokens(device, F64), *model.parameters()]
        first = torch.autograd.grad(of(model(leaves[0])).sum(), leaves, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return torch.autograd.grad(penalty, leaves, materialize_grads=True)

    model = lora(device, F64, F64, bias=True, lora_dropout=dropout).requires_grad_()
    assert_close(second_gradients(patched(model)), second_gradients(model))


def test_double_backward_against_finite_differences(device):
    model, x = patched(lora(device, F64, F64, bias=True)), tokens(device, F64)
    assert torch.autograd.gradgradcheck(lambda x: model(x).square(), x[0, :2])


def test_backward_under_an_autocast_that_forward_was_not(device):
    model, x = lora(device), tokens(device)
    expected = outcome(model, x)
    twin = patched(model)
    with torch.autocast(device, BF16):
        found = outcome(twin, x, torch.autocast(device, enabled=False)(twin))
    assert_close(found, expected, BF16)


def test_a_batch_of_gradients():
    model, x, grads = lora(), tokens(), randn(3, 2, 5, OUTPUTS)
    found, expected = (
        torch.autograd.grad(m(x), (x, *m[0].lora_B.parameters()), grads, is_grads_batched=True)
        for m in (patched(model), model)
    )
    assert_close(found, expected)


def _keeping_products():
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    return create_selective_checkpoint_contexts(products)


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": _keeping_products},
    ],
    ids=["whole", "selective"],
)
@pytest.mark.parametrize("bias", [False, True])
def test_checkpointing_with_a_change_in_place(device, options, bias):
    model = lora(device, bias=bias, lora_dropout=0.5).append(nn.SiLU(inplace=True))
    twin, x = patched(model), tokens(device)
    found = outcome(twin, x, functools.partial(checkpoint, twin, **options))
    assert_close(found, outcome(model, x))


def test_a_checkpoint_does_not_repeat_the_last_large_product():
    def recomputes(model):
        y = checkpoint(model, tokens(), use_reentrant=False)
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
            y.sum().backward()
        products = (event for event in profile.events() if "mm" in event.name)
        return any([INPUTS, OUTPUTS] in event.input_shapes for event in products)

    model = lora()
    assert recomputes(model) and not recomputes(patched(model))


def test_a_mode_that_sees_only_a_checkpoints_forward():
    model, x = lora().append(nn.Tanh()), tokens()
    twin = patched(model)

    def watched(x):
        with Ops():
            return checkpoint(twin, x, use_reentrant=False)

    assert_close(outcome(twin, x, watched), outcome(model, x))


@pytest.mark.parametrize(
    "keeps",
    [lambda op: op.is_view, lambda op: not any(name in str(op) for name in ("empty", "tanh"))],
    ids=["views", "nearly all"],
)
@pytest.mark.parametrize("bias", [False, True])
def test_any_policy_of_selective_checkpointing(keeps, bias):
    model, x = lora(bias=bias).append(nn.Tanh()), tokens()
    twin = patched(model)
    contexts = functools.partial(
        create_selective_checkpoint_contexts, lambda _, op, *args, **keywords: keeps(op)
    )
    call = functools.partial(checkpoint, twin, use_reentrant=False, context_fn=contexts)
    assert_close(outcome(twin, x, call), outcome(model, x))


def test_a_hook_that_keeps_saved_tensors_makes_no_cycle():
    x = 2 * tokens()
    storage = StorageWeakRef(x.untyped_storage())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        patched(lora())(x)
    del x
    assert storage.expired()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_traced_graph_can_be_differentiated(pre_dispatch):
    model, x = lora(bias=True), tokens()
    twin = patched(model)
    graph = make_fx(twin, pre_dispatch=pre_dispatch)(x)
    assert_close(outcome(twin, x, graph), outcome(model, x))


def _second_adapter(model):
    peft.inject_adapter_in_model(config(), model, "second")
    randomized(model)[0].set_adapter(["default", "second"])


def _doubling(name):
    def hook(model):
        model[0].get_submodule(name).register_forward_hook(lambda _, inputs, y: 2 * y)

    return hook


CHANGES = {
    "disabled": (lambda model: model[0].enable_adapters(False), ""),
    "merged": (lambda model: model[0].merge(), ""),
    "two adapters": (_second_adapter, ""),
    "base hook": (_doubling("base_layer"), "base_layer"),
    "A hook": (_doubling("lora_A.default"), "hooks"),
    "B hook": (_doubling("lora_B.default"), "hooks"),
    "dropout hook": (_doubling("lora_dropout.default"), "dropout"),
    "dropout in place": (
        lambda model: model[0].lora_dropout.update({"default": nn.Dropout(0.5, inplace=True)}),
        "",
    ),
    "tensor scaling": (lambda model: model[0].scaling.update(default=torch.tensor(3.0)), ""),
}


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_counts(change):
    (apply, reason), model = CHANGES[change], lora()
    twin = patched(model)
    apply(model), apply(twin)
    found, expected = (outcome(m, tokens(), lambda x, m=m: m(x.clone())) for m in (twin, model))
    assert_close(found, expected)
    assert reason in str(fusewise.patch(twin))


def test_it_is_fused_again_once_the_adapter_is_enabled():
    model = lora()
    model[0].enable_adapters(False)
    fusewise.patch(model)
    model[0].enable_adapters(True)
    assert not scales_alone(model, tokens())


@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_variants(option):
    model = lora(bias=True, **{option: True})
    twin = patched(model)
    assert_close(outcome(twin, tokens()), outcome(model, tokens()))
    assert ("DoRA" in str(fusewise.patch(twin))) == (option == "use_dora")


def test_a_batch_with_an_adapter_for_each_sample():
    model, names = lora(), ["default", "__base__"]
    found, expected = (m[0](tokens(), adapter_names=names) for m in (patched(model), model))
    assert_close(found, expected)


def test_an_excluded_part_is_called():
    model = lora()
    report = fusewise.patch(model, exclude=["0.base_layer"])
    assert report.left["0"].detail == "its base_layer runs its own code"
    assert scales_alone(model, tokens())


def test_copies_are_fused_until_unpatch():
    model = pickle.loads(pickle.dumps(copy.deepcopy(patched(lora()))))
    assert not scales_alone(model, tokens())
    with fusewise.unfused():
        assert scales_alone(model, tokens())
    fusewise.unpatch(model)
    assert scales_alone(model, tokens())


@pytest.mark.compiles
def test_compiled():
    model = lora()
    compiled = torch.compile(patched(model), fullgraph=True, backend="aot_eager")
    assert_close(outcome(compiled, tokens()), outcome(model, tokens()))


@pytest.mark.compiles
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_compiled_autograd(dropout):
    torch.compiler.reset()
    model, x = lora(lora_dropout=dropout), tokens()
    twin = patched(model)
    torch.manual_seed(0)
    y = twin(x)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        found = outcome(twin, x, lambda _: y)
    assert_close(found, outcome(model, x))


@pytest.mark.parametrize(
    ("factor", "reason"), [("self.gain", "uses 'gain'"), ("1.5", "uses 1.5"), ("2", "other values")]
)
def test_a_release_with_other_code_is_left(factor, reason, monkeypatch):
    source = f"""
        from peft.tuners.lora import Linear as Usual
        usual, __name__ = Usual.forward, Usual.__module__
        class Linear:
            def forward(self, x):
                return usual(self, x) * {factor}
    """
    model = lora()
    monkeypatch.setattr(type(model[0]), "forward", load(source).Linear.forward)
    assert reason in fusewise.patch(model).left["0"].detail


def test_a_release_without_a_known_helper_is_left(monkeypatch):
    model = lora()
    monkeypatch.delattr(peft.tuners.tuners_utils.BaseTunerLayer, "_cast_input_dtype")
    assert not fusewise.patch(model).replaced


def test_with_biases_its_gradients_are_as_near_to_float64_as_the_unpatched_ones(device):
    def gradients(model):
        ids = token_ids(device)
        model(ids, labels=ids).loss.backward()
        return [p.grad.double() for p in model.parameters() if p.requires_grad]

    model = tiny("llama", device, attention_bias=True, mlp_bias=True).to(BF16)
    options = {"target_modules": "all-linear", "lora_bias": True, "init_lora_weights": False}
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    twins = copy.deepcopy(model).double(), patched(model), model
    exact, *rounded = map(gradients, twins)
    ours, theirs = (
        torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)])
        for found in rounded
    )
    assert ours.median() <= 1.25 * theirs.median()
    assert ours.max() <= 1.5 * theirs.max()

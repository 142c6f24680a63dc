"""Dropouts: those that do nothing, and those that run inside other kernels."""

import functools

import pytest
import torch
from patched_runs import patched
from torch import nn
from torch.utils.checkpoint import checkpoint
from written import WIDTH, assert_same, block, data, written

import fusewise
from support.model_checks import FusedCalls, assert_close, results_and_gradients
from support.op_table import each_dtype

BODY = "return self.drop(y) * F.gelu(x).exp() + self.same(y)"


def test_it_is_called_only_while_it_drops():
    def dropouts(module):
        with torch.profiler.profile() as profile:
            module(*data())
        return sum(event.name == "aten::dropout" for event in profile.events())

    module = block(BODY, drop=nn.Dropout(0.5))
    fusewise.patch(module)
    assert (dropouts(module.eval()), dropouts(module.train())) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.drop, "p", 0.5),
        lambda module: setattr(module, "same", nn.Tanh()),
        lambda module: module.drop.register_forward_hook(lambda _, inputs, y: 2 * y),
    ],
    ids=["rate", "module", "hook"],
)
def test_a_change_after_patch(change):
    assert assert_same(block(BODY), then=change)["gelu"] == 1


@pytest.mark.parametrize("cls", [nn.Dropout, nn.Identity])
def test_a_class_with_another_forward(cls, monkeypatch):
    assert_same(block(BODY), then=lambda _: monkeypatch.setattr(cls, "forward", lambda _, x: 2 * x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_keeps_it(strict):
    module = block(BODY, drop=nn.Dropout(0.5)).eval()
    fusewise.patch(module)
    program = torch.export.export(module, tuple(data()), strict=strict)
    assert torch.ops.aten.dropout.default in [node.target for node in program.graph.nodes]


# Active ones.

DROPPING = {
    "return self.drop(F.gelu(self.a(x)))": "_dropout",
    "return self.down(self.drop(F.relu(self.a(x))))": "_dropout",
    "return F.dropout(self.act(x), 0.3, self.training)": "_dropout",
    "return x + self.drop(self.a(self.norm(x)))": "_dropout",
    "return self.layer_norm(self.drop(self.a(y)) + x)": "_dropout_add_layer_norm",
    "return self.norm(x + self.drop(self.a(y)))": "_dropout_add_rms_norm",
    "x = x + self.drop(y)\nreturn x + self.a(self.layer_norm(x))": "_dropout_add_layer_norm",
}


def dropping(body):
    return block(body, drop=nn.Dropout(0.25))


def state_of(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def seeded_training(module, inputs, call=lambda module, *inputs: module(*inputs)):
    torch.manual_seed(3)
    inputs = [x.clone().requires_grad_() for x in inputs]
    found = results_and_gradients(module, *inputs, call=functools.partial(call, module))
    return found, state_of(inputs[0].device.type)


def assert_same_draws(module, inputs, precision=None, **options):
    expected, state = seeded_training(module, inputs, **options)
    twin = patched(module)
    with FusedCalls() as calls:
        seeded_training(twin, inputs, **options)
    for _ in range(2):
        found, twins_state = seeded_training(twin, inputs, **options)
        assert_close(found, expected, precision)
        assert torch.equal(twins_state, state)
    return calls


def on(device, dtype, shape=(2, 6, WIDTH)):
    return [x.to(device) for x in data(dtype=dtype, shape=shape)]


@pytest.mark.parametrize(("body", "op"), DROPPING.items())
@each_dtype()
def test_it_has_torchs_mask_and_leaves_the_generator_there(device, dtype, body, op):
    module = dropping(body).to(device, dtype)
    assert assert_same_draws(module, on(device, dtype))[op] == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape", [(1, 8), (33, 520), (8200, 768), (1500, 4096), (3, 8200), (5, 12)]
)
@each_dtype()
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_sizes_at_which_torchs_threads_take_several_turns(shape, dtype, norm):
    body = "return self.norm(x + self.drop(y)) + self.drop(F.silu(x))"
    module = written(body, "x, y", drop=nn.Dropout(0.1), norm=norm(shape[-1])).to("cuda", dtype)
    calls = assert_same_draws(module, on("cuda", dtype, shape))
    assert calls["_draw_dropout"] == (0 if shape[-1] % 8 else 1 if shape[-1] > 8192 else 2)


@pytest.mark.parametrize("body", DROPPING)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_mask(device, body, reentrant):
    def gradients(module):
        torch.manual_seed(3)
        inputs = [x.requires_grad_() for x in on(device, torch.float32)]
        checkpoint(module, *inputs, use_reentrant=reentrant).square().sum().backward()
        return [x.grad for x in (*inputs, *module.parameters())]

    module = dropping(body).to(device)
    assert_close(gradients(patched(module)), gradients(module))


@pytest.mark.parametrize("body", DROPPING)
def test_double_backward_and_autocast(device, body):
    def penalty(module, x, y):
        (grad,) = torch.autograd.grad(module(x, y).pow(3).sum(), x, create_graph=True)
        return grad

    def narrowed(module, x, y):
        with torch.autocast(device, torch.bfloat16):
            return module(x, y)

    module, inputs = dropping(body).to(device), on(device, torch.float32)
    assert_same_draws(module, inputs, call=penalty)
    if "relu" not in body:  # Another rounding would move its kink.
        assert_same_draws(module, inputs, torch.bfloat16, call=narrowed)


@pytest.mark.parametrize(
    "body",
    [
        "a, b = self.drop(x), self.drop(y)\nreturn self.layer_norm(a + y) * (b + x)",
        "a = self.drop(x)\nreturn self.layer_norm(a + y) * a",
        "return self.drop(x) + self.drop(y)",
        "return self.norm(self.drop(x.mT.contiguous().mT) + y)",
        "return self.norm(self.drop(x) + y[0])",
        "return self.drop(F.gelu(x.flatten()[1:-7].view(-1, 8)))",
        "self.drop(F.gelu(y))\nreturn self.drop(F.gelu(x))",
        "return F.dropout(F.gelu(x), 1.0) + F.dropout(x, 1.0) + y",
    ],
)
def test_the_order_of_draws_and_other_layouts(device, body):
    assert_same_draws(dropping(body).to(device), on(device, torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_draws_the_mask_of_its_float32_copy_without_making_one(device, dtype):
    peft = pytest.importorskip("peft")
    module = block("return self.down(self.a(x) * self.b(x)) + y").to(device, dtype)
    config = peft.LoraConfig(
        target_modules=["a", "b", "down"], lora_dropout=0.2, init_lora_weights=False
    )
    peft.get_peft_model(module, config)

    def narrowed(module, x, y):
        with torch.autocast(device, torch.bfloat16):
            return module(x, y)

    calls = assert_same_draws(module, on(device, dtype), torch.bfloat16, call=narrowed)
    assert calls["_draw_dropout"] == 3


@pytest.mark.cuda
@pytest.mark.parametrize("body", DROPPING)
def test_each_replay_of_a_graph_draws_anew(body):
    module, inputs = dropping(body).cuda(), on("cuda", torch.float32)
    twin = patched(module)
    with torch.no_grad():
        twin(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = twin(*inputs)
        torch.manual_seed(1)
        expected = [module(*inputs) for _ in range(2)]
    torch.manual_seed(1)
    for each in expected:
        graph.replay()
        assert_close(found, each)

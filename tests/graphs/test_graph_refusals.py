"""What cannot be recorded runs as before, the report says why, and its blocks get their turn."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from twins import CALLS, Net, Twins, around, rows, train

import fusewise
from support.model_checks import FusedCalls


def _counts(self, forward, x):
    self.calls = getattr(self, "calls", 0) + 1
    return forward(x) * self.calls


def _keeps(self, forward, x):
    self.last = forward(x).detach() + getattr(self, "last", 0)
    return forward(x) + self.last


def _swallows(self, forward, x):
    try:
        factor = x.sum().item()
    except RuntimeError:
        factor = 0
    return forward(x) * factor


def _counts_then_asks(self, forward, x):
    y = forward(x)  # It updates the statistics.
    return y if y.sum() > 0 else -y


READS = "the host reads one of its tensors"
BODIES = {
    "item": (lambda self, forward, x: forward(x) * x.sum().item(), READS),
    "mask": (lambda self, forward, x: forward(x) * x[x > 0].sum(), READS),
    "swallowed": (_swallows, READS),
    "condition after a write": (_counts_then_asks, READS),
    "counter": (_counts, "its call changes attributes of the model"),
    "kept tensor": (_keeps, "its call changes attributes of the model"),
    "in place": (lambda self, forward, x: forward(x.mul_(2).clone()), "changes its arguments"),
    "random": (lambda self, forward, x: forward(x) * random.random(), "numbers on the host"),
    "numpy": (lambda self, forward, x: forward(x) * np.random.rand(), "numbers on the host"),
    "view": (lambda self, forward, x: (forward(x), x[1:]), "shares memory with an argument"),
    "weight": (lambda self, forward, x: (forward(x), self.head.bias), "or with the model"),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("body", "reason"), BODIES.values(), ids=BODIES)
def test_code_that_cannot_be_recorded(device, body, reason, mode):
    @mode()
    def step(model, x):
        random.seed(torch.initial_seed())
        np.random.seed(torch.initial_seed())
        x = x.clone()
        return model(x), x

    twins = Twins(around(body, statistics=True), device)
    twins.repeat(step, 2 * CALLS)
    assert reason in twins.reasons()
    assert set(twins.report.recorded) == {"blocks.0", "blocks.1"}


def test_blocks_that_are_recorded_one_by_one_train(device):
    twins = Twins(around(BODIES["item"][0], dropout=0.5), device)
    twins.repeat(train, 2 * CALLS)
    assert twins.repeat(train) == 2 * CALLS


def test_a_hook_runs_at_every_call(device):
    twins, seen = Twins(Net(), device), []
    twins.graphed.register_forward_hook(lambda *_: seen.append("model"))
    assert twins.infer() == CALLS - 2
    handle = twins.graphed.blocks[1].up.register_forward_pre_hook(lambda *_: seen.append("up"))
    twins.infer()
    assert seen == ["model"] * CALLS + ["up", "model"] * CALLS
    assert "a Linear in it has a hook" in twins.reasons("blocks.1")
    assert "blocks.0" in twins.report.recorded
    handle.remove()
    assert twins.infer() == CALLS


def test_a_hook_on_a_parameter(device):
    twins = Twins(Net(), device)
    twins.repeat(train)
    twins.both(lambda model: model.head.weight.register_hook(lambda grad: 2 * grad))
    twins.repeat(train)
    assert "a parameter has a hook" in twins.reasons()


def test_an_excluded_module_runs_its_own_code(device):
    twins = Twins(Net(), device, exclude="blocks.1.after")
    twins.infer()
    assert "a RMSNorm in it is excluded" in twins.reasons()
    assert set(twins.report.recorded) == {"blocks.0"}


def test_an_argument_that_cannot_be_compared(device):
    class Options:
        scale = 1.0

    twins, options = Twins(around(lambda _, f, x, o: f(x, o.scale)), device), Options()
    for options.scale in range(CALLS):
        twins.repeat(lambda model, x: model(x, options), calls=1)
    assert twins.reasons() == "an argument holds a Options, which cannot be compared"


def test_an_argument_that_is_filled(device):
    def step(model, x):
        model(features := {"x": x})
        return features

    twins = Twins(around(lambda _, forward, d: d.update(y=forward(d["x"]))), device)
    twins.repeat(step)
    assert twins.reasons() == "its call changes its arguments"


def test_an_attribute_that_cannot_be_compared(device):
    twins = Twins(around(lambda self, forward, x: forward(x, next(self.steps))), device)
    twins.both(lambda model: setattr(model, "steps", itertools.count()))
    twins.infer()
    assert "its attribute steps holds a itertools.count" in twins.reasons()


class _Watches(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is nn.functional.linear else result


CONTEXTS = {
    "a mode watches its ops": _Watches,
    "a mode watches": FusedCalls,
    "unfused": fusewise.unfused,
    "hooks on saved tensors": torch.autograd.graph.save_on_cpu,
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "global module hook": lambda: nn.modules.module.register_module_forward_hook(
        lambda module, args, y: y * 1.5
    ),
}


@pytest.mark.parametrize(("reason", "context"), CONTEXTS.items(), ids=CONTEXTS)
def test_a_context_that_must_see_the_ops(device, reason, context):
    def step(model, x):
        with context():
            return train(model, x)

    twins = Twins(Net(), device)
    twins.repeat(train)
    assert twins.repeat(step) == 0
    assert reason in twins.reasons()


def test_a_transform(device):
    twins = Twins(Net(), device)
    assert twins.repeat(lambda model, x: torch.func.grad(lambda x: model(x).sum())(x)) == 0


def test_an_error_of_the_model_is_its_own(device):
    twins = Twins(Net(), device)
    for _ in range(CALLS):
        with pytest.raises(RuntimeError, match="16"):
            twins.graphed(rows(device)[:, :5])
    assert twins.infer() == CALLS - 2


def test_running_out_of_memory_while_recording(device):
    def greedy(self, forward, x):
        y = forward(x)
        if type(self.head.weight) is nn.Parameter and id(self.head.weight) not in _weights:
            raise torch.OutOfMemoryError  # A capture sees aliases of the parameters.
        return y

    twins = Twins(around(greedy, dropout=0.5, statistics=True), device)
    _weights.update(twins.both(lambda model: id(model.head.weight)))
    twins.repeat(train)
    assert "there is too little memory to record it" in twins.reasons()


_weights = set()


def test_a_tensor_in_the_closure_of_an_argument(device):
    twins = Twins(around(lambda _, forward, x, edit: forward(edit(x))), device)
    twins.repeat(lambda model, x: model(torch.ones_like(x), lambda h: h + x))
    assert "an argument holds a Tensor" in twins.reasons()


def test_a_generator_of_the_models_own(device):
    model = around(lambda self, forward, x: forward(x, self.dice.random()))
    model.dice = random.Random(0)
    twins = Twins(model, device)
    twins.infer()
    assert "its attribute dice holds a Random" in twins.reasons()


def test_a_result_that_cannot_be_rebuilt(device):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    twins = Twins(around(lambda _, forward, x: Wrapper(forward(x))), device)
    twins.repeat(lambda model, x: model(x).inner)
    assert "RecursionError" in twins.reasons()

"""A replay gives the plain result, and only while all that it depends on is the same."""

import contextlib
import copy
import dataclasses
import gc
import pickle
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from twins import CALLS, WIDTH, Block, Net, Twins, around, rows

import fusewise
from support.backends import HAS_CUDA
from support.model_checks import assert_close, randn

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    torch.set_grad_enabled(False)


def test_the_third_call_is_recorded_and_no_python_runs_from_then_on(device):
    _runs.clear()
    twins = Twins(around(lambda self, forward, x: _runs.append(self) or forward(x)), device)
    assert twins.infer() == CALLS - 2
    assert _runs.count(twins.graphed) == 3
    assert twins.report.recorded == {"": [(f"float32[8, {WIDTH}]", CALLS - 2)]}
    assert f"4 x the model: float32[8, {WIDTH}]" in repr(twins.report)
    assert "1 x the model: it is the first call of its kind" in repr(twins.report)


_runs = []


def test_a_model_with_nothing_to_fuse(device):
    assert Twins(nn.Sequential(nn.Linear(WIDTH, 4), nn.ReLU()), device).infer() == CALLS - 2


def test_results_are_the_callers_own(device):
    twins = Twins(Net(), device)
    twins.check(lambda m: [m(rows(device, 8 + seed % 2, seed)) for seed in range(3 * CALLS)])
    assert twins.report.replays == 3 * CALLS - 4


Pair = namedtuple("Pair", "first second")


def test_results_keep_their_containers_strides_and_shared_memory(device):
    @dataclasses.dataclass
    class Result:
        pair: Pair
        others: dict

    def structured(self, forward, x):
        y = forward(x)
        others = {
            "again": y,
            "column": y[:, 1],
            "x": x,
            "wide": y[0].expand(3, 4),
            "list": [1, "a"],
        }
        return Result(Pair(y, y.T.argmax(0)), others | {"none": y[:0] + 1})

    twins = Twins(around(structured), device)
    for seed in range(CALLS):
        x = rows(device, seed=seed)
        found, expected = twins.graphed(x), twins.plain(x)
        assert (type(found), type(found.pair), found.others.pop("list")) == (Result, Pair, [1, "a"])
        assert found.others["again"] is found.pair.first
        assert found.others["x"] is x
        assert [t.stride() for t in found.others.values()] == [
            (4, 1),
            (4,),
            (16, 1),
            (0, 1),
            (4, 1),
        ]
        for result in (found, expected):
            result.pair.first.add_(1)
        del expected.others["list"]
        assert_close([*found.pair, found.others], [*expected.pair, expected.others])
    assert twins.report.replays == CALLS - 2


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "expanded": lambda x: x[:1].expand(8, -1),
    "every other row": lambda x: x.repeat(2, 1)[1::2],
    "empty": lambda x: x[:0],
    "more rows": lambda x: x.repeat(2, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_has_its_own_recording(device, layout):
    twins = Twins(around(lambda self, forward, x: forward(x) + x.stride(0)), device)
    twins.infer()
    assert twins.repeat(lambda model, x: model(layout(x))) == CALLS - 2
    assert twins.infer() == CALLS


@pytest.mark.parametrize("scale", [2.0, 1, -1, -2, True, np.float32(3)])
def test_other_arguments_count_by_value(device, scale):
    twins = Twins(Net(), device)
    twins.repeat(lambda model, x: model(x, scale=-1.0))
    assert twins.repeat(lambda model, x: model(x, scale=copy.copy(scale))) == CALLS - 2
    assert twins.repeat(lambda model, x: model(x, scale=scale * 5), calls=1) == 0


def test_numbers_with_the_same_hash(device):
    twins = Twins(Net(), device)
    for scale in (np.int64(-1), np.int64(-2)):
        assert twins.repeat(lambda model, x, scale=scale: model(x, scale)) == CALLS - 2


def test_one_tensor_given_twice(device):
    twins = Twins(around(lambda self, forward, a, b: forward(a - 2 * b)), device)
    assert twins.repeat(lambda model, x: model(x, x)) == CALLS - 2
    assert twins.repeat(lambda model, x: model(x, x.flip(0))) == CALLS - 2


def _assign(tensor, value):
    tensor.data = value


def _scaled(module, args, y):
    return 2 * y


CHANGES = {
    "eval": lambda m: m.eval(),
    "eps": lambda m: setattr(m.blocks[1].norm, "eps", 0.5),
    "rate": lambda m: setattr(m.blocks[0].dropout, "p", 0.9),
    "data": lambda m: _assign(m.head.weight, m.head.weight * 2),
    "parameter": lambda m: setattr(m.head, "bias", nn.Parameter(m.head.bias + 1)),
    "no bias": lambda m: setattr(m.head, "bias", None),
    "buffer": lambda m: setattr(m.first, "running_var", m.first.running_var + 1),
    "submodule": lambda m: setattr(m.blocks[0], "after", nn.Tanh()),
    "one block less": lambda m: m.blocks.pop(0),
    "tied": lambda m: setattr(m.blocks[0].up, "weight", m.blocks[0].gate.weight),
    "there and back": lambda m: m.double().float().head.weight.mul_(2),
    "hook": lambda m: m.blocks[1].up.register_forward_hook(_scaled),
    "forward": lambda m: setattr(m.blocks[0].after, "forward", torch.sin),
    "parametrization": lambda m: nn.utils.parametrize.register_parametrization(
        m.head, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_the_model_is_seen(device, change):
    twins = Twins(Net(dropout=0.5, statistics=True), device)
    twins.infer()
    twins.both(change)
    assert twins.infer() > 0


def test_a_change_deep_in_an_attribute_or_in_a_class_is_seen(device):
    class Config:
        factor = 1.0

        def __init__(self):
            self.terms = {"a": [1.0]}

    def configured(self, forward, x):
        return self.function(forward(x)) * self.config.factor + self.config.terms["a"][0]

    model = around(configured)
    model.config, model.function = Config(), lambda y: y
    twins = Twins(model, device)
    for change in (
        lambda m: m.config.terms["a"].insert(0, 5.0),
        lambda m: setattr(Config, "factor", 3.0),
        *(lambda m, n=n: setattr(m, "function", lambda y: y * n) for n in range(3)),
    ):
        assert twins.infer() > 0
        twins.both(change)
    assert twins.infer() > 0


def test_code_that_is_swapped_is_seen(device):
    class Scale(nn.Module):
        def forward(self, x):
            return x * 2

    twins = Twins(nn.Sequential(Block(0), Scale()), device)
    twins.infer()
    Scale.forward.__code__ = (lambda self, x: x * 3).__code__
    assert twins.infer() == CALLS - 2


def test_weights_that_change_in_place_need_no_new_recording(device):
    twins = Twins(Net(), device)
    step = torch.autocast(device, torch.bfloat16)(lambda model, x: model(x))
    twins.repeat(step)
    twins.both(lambda model: [p.data.mul_(-2) for p in model.parameters()])
    assert twins.repeat(step) == CALLS


def test_a_state_that_returns_has_its_recording(device):
    twins = Twins(Net(dropout=0.5), device)
    for mode, replays in ((True, CALLS - 2), (False, CALLS - 2), (True, CALLS)):
        twins.both(lambda model, mode=mode: model.train(mode))
        assert twins.infer() == replays


@contextlib.contextmanager
def _tf32(device):
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


MODES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "float16": lambda device: torch.autocast(device, torch.float16),
    "inference": lambda device: torch.inference_mode(),
    "default device": torch.device,
    "tf32": _tf32,
    "attention": lambda device: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_each_mode_has_its_own_recording(device, mode):
    def step(model, x):
        with mode(device):
            return model(x)

    twins = Twins(Net(dropout=0.5), device)
    assert twins.repeat(step) == CALLS - 2
    assert twins.infer() == CALLS - 2
    assert twins.repeat(step) == CALLS


def test_each_way_through_a_condition_has_its_own_recording(device):
    def branching(self, forward, x):
        x = nn.functional.dropout(x, 0.2) + x[0, 0]
        return forward(x) if x.mean() > 0 else -forward(x.flip(0))

    twins = Twins(around(branching, statistics=True), device)
    twins.infer(4 * CALLS)
    assert len(twins.report.recorded[""]) == 2
    assert twins.infer() == CALLS


def test_a_constant_of_the_host_and_a_cached_table(device):
    tables = _tables

    def with_constants(self, forward, x):
        table = _tables.setdefault(x.device, torch.arange(4.0).to(x.device))
        return forward(x)[:, [0, 2, 1, 3]] * torch.tensor([1.0, 2, 3, 4], device=x.device) + table

    twins = Twins(around(with_constants), device)
    assert twins.infer() == CALLS - 2
    tables.clear()
    _filler = [torch.full((4,), 9.0, device=device) for _ in range(64)]
    assert twins.infer() == CALLS


_tables = {}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_the_option_and_no_recording(device, duplicate):
    twins = Twins(Net(), device)
    twins.infer()
    twins.graphed = duplicate(twins.graphed)
    twins.report = fusewise.graph_report(twins.graphed)
    assert not twins.report.recorded
    assert twins.infer() == CALLS - 2
    twins.both(CHANGES["hook"])
    twins.infer()
    assert "a Linear in it has a hook" in twins.reasons()


@pytest.mark.parametrize("end", [fusewise.unpatch, fusewise.patch, None])
def test_recordings_go_with_the_option_or_the_model(device, end):
    twins = Twins(Net(), device)
    twins.infer()
    (history,) = twins.graphed._fusewise.region.policy.histories.values()
    pool, weight = weakref.ref(history.recordings[0].pool), weakref.ref(twins.graphed.head.weight)
    gc.collect()
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        del history
        twins.graphed = end(twins.graphed) if end else None
        assert pool() is None
        assert weight() is None


def test_threads(device):
    twins, failures = Twins(Net(), device), []

    @torch.no_grad()
    def work(number):
        try:
            with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
                for seed in range(30):
                    x = randn(4 + seed % 3, WIDTH, seed=100 * number + seed, device=device)
                    torch.rand(3, device=device)  # While another thread captures.
                    assert_close(twins.graphed(x), twins.plain(x))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert twins.report.replays > 0 or device == "cpu"  # There those draws are the host's.


@pytest.mark.compiles
def test_a_compiler_sees_the_patched_model(device):
    twins = Twins(Net(), device)
    twins.graphed = torch.compile(twins.graphed, backend="aot_eager", fullgraph=True)
    assert twins.infer() == 0


@pytest.mark.skipif(HAS_CUDA, reason="there is a GPU")
def test_without_a_gpu_nothing_changes_and_the_report_says_so():
    twins = Twins(Net(), "cpu")
    assert twins.infer() == 0
    report = fusewise.patch(twins.graphed, graphs=True)
    assert report == fusewise.patch(twins.plain)
    assert repr(report).endswith("Graphs are off, since there is no GPU")


def test_the_option_is_a_flag():
    with pytest.raises(TypeError, match="graphs is 1, but must be True or False"):
        fusewise.patch(Net(), graphs=1)

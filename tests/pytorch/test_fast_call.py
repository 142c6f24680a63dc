"""Calls with exactly the schema's types skip torch's parser; only their cost may show it."""

import threading

import pytest
import torch
from harness import assert_same
from torch.overrides import TorchFunctionMode

import fusewise
from fusewise._schemas.overloads import with_fast_call
from support.op_table import CASES, Draw, each

both_routes = pytest.mark.parametrize(
    "module", [fusewise, torch.ops.fusewise], ids=["function", "torch.ops"]
)
X = Draw("cpu")((2, 8))


def declined(*args, **keywords):
    return "declined"


class Transparent(TorchFunctionMode):
    """Under any mode, torch's parser takes every call."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


@each(CASES)
def test_it_takes_every_usual_call_and_parses_it_as_torch_does(case):
    inputs = case.make()
    with Transparent():
        expected = case.op(*inputs)
    assert_same(with_fast_call(case.name, declined)(*inputs, **case.options), expected)


def test_it_takes_parameters_outs_and_an_int_for_a_float():
    out = torch.empty_like(X)
    assert with_fast_call("swish", declined)(torch.nn.Parameter(X, False), 2, out=out) is None
    assert_same(out, torch.ops.fusewise.swish.default(X, 2.0))


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("gelu", [], {}),
        ("gelu", [None], {}),
        ("gelu", [1.0], {}),
        ("gelu", [X, "tanh", torch.float16], {}),
        ("gelu", [X], {"aproximate": "tanh"}),
        ("gelu", [X], {"approximate": b"tanh"}),
        ("gelu", [X], {"approximate": "tänh"}),
        ("gelu", [X], {"out_dtype": 6}),
        ("gated_act", [X], {"swap": 1}),
        ("gated_act", [X], {"dim": -1.0}),
        ("gated_act", [X], {"dim": 2**63}),
        ("gated_act", [X], {"limit": torch.tensor(7.0)}),
        ("mul", [X, True], {}),
        ("mul", [X, 1j], {}),
        ("mul", [2.0, 3.0], {}),
    ],
)
def test_it_leaves_conversions_and_mistakes_to_torch(name, args, keywords):
    assert with_fast_call(name, declined)(*args, **keywords) == "declined"


@both_routes
def test_a_keyword_may_be_made_at_run_time(module):
    keyword = "".join(["appro", "ximate"])
    assert_same(module.gelu(X, **{keyword: "tanh"}), module.gelu(X, "tanh"))


@both_routes
def test_a_mode_sees_the_op(module):
    with Transparent() as mode:
        module.silu(X)
    (call,) = (name for name in mode.seen if "__get__" not in name)
    assert call.startswith("fusewise.silu")


@both_routes
def test_a_subclass_is_kept(module):
    class Tagged(torch.Tensor):
        pass

    assert type(module.swiglu(X, up=X.as_subclass(Tagged))) is Tagged


def test_other_threads_run_during_a_call():
    x, out = torch.ones(2**22, dtype=torch.float64), torch.zeros(2**22, dtype=torch.float64)
    written = out.numpy()
    seen = set()
    worker = threading.Thread(
        target=lambda: [fusewise.mul(x, float(n), out=out) for n in range(1, 50)]
    )
    worker.start()
    while worker.is_alive():
        # Holding the GIL, a call would let nobody see its result half written.
        seen.add(len(set(written[:: 2**18].tolist())))
    assert max(seen) > 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_knows_the_op():
    def gate(x: torch.Tensor) -> torch.Tensor:
        return torch.ops.fusewise.geglu(x, approximate="tanh")

    assert_same(torch.jit.script(gate)(X), gate(X))

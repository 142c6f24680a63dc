"""Rewritten code keeps Python's rules for errors, closures, scopes and the order of evaluation."""

import contextlib
import weakref

import pytest
import torch
from patched_runs import patched
from torch import nn
from written import WIDTH, assert_same, block, data, ours

_CATCHERS = """
import contextlib

class Lenient(torch.no_grad):
    def __exit__(self, *error):
        super().__exit__(*error)
        return True

@contextlib.contextmanager
def forgiving():
    try:
        yield
    except RuntimeError:
        pass

catcher = contextlib.suppress(RuntimeError)
"""


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("try:", "except RuntimeError:\n    pass"),
        ("with contextlib.suppress(RuntimeError):", ""),
        ("with torch.enable_grad(), forgiving():", ""),
        ("with Lenient():", ""),
        ("with catcher:", ""),
    ],
)
@pytest.mark.parametrize("source", ["x", "h"])
def test_a_variable_keeps_what_it_got_before_an_error_was_caught(start, end, source):
    inside = f"h = self.norm({source} + y)\n    z = self.b(h)\n    z = self.c(z[..., :3])"
    body = f"h = self.a(x)\nid(h)\n{start}\n    {inside}\n{end}\nreturn x + h"
    assert_same(block(body, _CATCHERS))


@pytest.mark.parametrize(
    "body",
    [
        "with torch.enable_grad():\n    h = self.norm(x + y)\nreturn h",
        "with torch.profiler.record_function('norm'):\n    h = self.norm(x + y)\nreturn h",
        "with contextlib.nullcontext():\n    h = self.norm(x + y)\nreturn h",
        "try:\n    h = self.norm(x + y)\n    return h\nfinally:\n    id(x)",
    ],
)
def test_a_body_is_fused_if_nothing_catches_its_errors(body):
    assert "add_rms_norm" in ours(assert_same(block(body, _CATCHERS)))


@pytest.mark.parametrize(
    "failing",
    [
        "b, n = x.shape\n    return self.norm(x + y)",
        "x.view(-1, 7)\n    return self.norm(x + y)",
        "return self.norm(self.drop(x) + self.c(y[..., :3]))",
    ],
    ids=["unpacking", "an unused view", "after a dropout"],
)
def test_a_handler_runs_at_the_same_step(failing):
    handler = "except (RuntimeError, ValueError):\n    return self.drop(y)"
    assert_same(block(f"y = self.norm(x + y)\ntry:\n    {failing}\n{handler}", drop=nn.Dropout()))


def test_a_manager_that_the_call_itself_replaces():
    body = """
        self.manager = contextlib.suppress
        h = self.norm(x + y)
        with self.manager(RuntimeError):
            h = self.norm(h + y)
            id(self.c(h[..., :3]))
        return h
    """
    module = block(body, _CATCHERS)
    module.manager = contextlib.nullcontext
    assert_same(module)


def test_an_operand_is_freed_once_its_error_is_caught():
    body = """
        x = self.norm(x + y)
        try:
            self.fail(self.a(x))
        except RuntimeError:
            pass
        return self.operand()
    """

    def fail(operand):
        module.operand = weakref.ref(operand)
        raise RuntimeError

    module = patched(block(body))
    module.fail = fail
    with torch.no_grad():
        assert module(*data()) is None


@pytest.mark.parametrize(
    "body",
    [
        """
        x = x + checkpoint(lambda t: self.a(t).view(x.shape).sin(), y, use_reentrant=False)
        x = x + self.b(self.norm(x))
        return x
        """,
        """
        h = self.a(y)
        z = checkpoint(lambda t: self.b(t).to(h.dtype).sin(), x, use_reentrant=False)
        h = self.c(z)
        return self.norm(h + y)
        """,
        """
        scale = 1.0
        x.register_hook(lambda grad: grad * scale)
        scale = 0.5
        return self.norm(x + y)
        """,
    ],
    ids=["read", "set again", "a hook"],
)
def test_a_closure_that_runs_in_backward_sees_the_last_values(body):
    assert ours(assert_same(block(body, "from torch.utils.checkpoint import checkpoint")))


_CHANGERS = """
count = 1

def counted(x):
    global count
    count = x.new_ones(()) * 2
    return x

def reset():
    global count
    count = 1

def advanced(module, x):
    module.turn += 1
    return x
"""


@pytest.mark.parametrize(
    "statements",
    [
        "z = torch.cat([*map(self.drop, (x, y)), self.drop(x)])",
        "s = [x, y]\nz = torch.cat([*s, self.a(s.pop())])",
        "s = dict(alpha=2)\nz = torch.add(x, **s, other=s.pop('alpha') * y)",
        "s = [x, y]\nz = s[-1].mul(s.pop())",
        "s = [self.a, self.b]\nz = s[-1](s.pop()(x))",
        "self.turn = 0\nz = self.layers[self.turn](advanced(self, x))",
        "reset()\nz = count * counted(y)",
    ],
)
def test_operands_are_evaluated_from_left_to_right(statements):
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
    body = f"x = self.norm(x + y)\n{statements}\nreturn self.norm(z)"
    assert ours(assert_same(block(body, _CHANGERS, drop=nn.Dropout(), layers=layers)))


@pytest.mark.parametrize(
    "start",
    [
        "def f(t):\n    scale = 2\n    return t * scale\nx = f(x)",
        "x = x * any(scale > 1 for scale in (1, 2))",
    ],
)
def test_a_variable_of_an_inner_scope_hides_no_global(start):
    body = f"{start}\nh = self.norm(x + y)\nid(h)\nh *= id(scale) > 0\nreturn h"
    assert ours(assert_same(block(body, "scale = 3")))


def test_a_generator_that_ends_before_its_first_item():
    helper = "def extras(m, x):\n    if not hasattr(m, 'extra'):\n        return\n    yield x"
    body = "more = extras(self, x)\nh = self.norm(x + y)\nreturn sum(more, h)"
    assert ours(assert_same(block(body, helper)))

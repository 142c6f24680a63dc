"""Results that a forward does not need any more are freed before it returns."""

import weakref

import pytest
import torch
from written import assert_same, block, data

import fusewise

# Something to fuse, since a forward is not rewritten for its variables alone.
FUSED = "x = self.norm(x + y)\n"


def is_alive_at_the_end(module):
    results, alive = [], []
    module.a.register_forward_hook(lambda _, x, y: results.append(weakref.ref(y.untyped_storage())))
    module.down.register_forward_hook(lambda *_: alive.append(results[0]() is not None))
    with torch.no_grad():
        module(*data())
    return alive[0]


@pytest.mark.parametrize(
    ("body", "is_needed"),
    [
        ("h = self.a(x)\nx = self.b(h)\nreturn self.down(x)", False),
        ("h = self.a(x).view(x.shape)\nx = self.b(h)\nreturn self.down(x)", False),
        ("h = self.a(x)\nfor _ in range(2):\n    x = x * h\nreturn self.down(x)", False),
        ("h = self.a(x)\nx = self.b(h)\nreturn self.down(x) * h", True),
        (
            "h = self.a(x)\nwith torch.cpu.stream(None):\n    x = self.b(h)\nreturn self.down(x)",
            True,
        ),
        ("h = self.a(x)\naddress = h.data_ptr()\nreturn self.down(x)", True),
        ("h = self.a(x)\nlater = lambda: h\nx = self.b(h)\nreturn self.down(x) * later()", True),
        ("h = self.a(x)\nx = self.b(h)\nx = self.down(x)\nreturn [h for _ in 'a'][0]", True),
    ],
)
def test_a_result_lives_as_long_as_it_is_needed(body, is_needed):
    module = block(FUSED + body)
    assert_same(module)
    assert is_alive_at_the_end(module)
    module = block(FUSED + body)
    fusewise.patch(module)
    assert is_alive_at_the_end(module) == is_needed


def test_other_objects_live_until_the_return():
    guard = "class Guard:\n    open = 1\n    def __del__(self):\n        Guard.open = 0"
    body = "Guard.open = 1\nguard = Guard()\nx = x * guard.open\nreturn x * Guard.open"
    assert_same(block(FUSED + body, guard))

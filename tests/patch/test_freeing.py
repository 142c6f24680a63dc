"""A value that only known code has seen is freed after its last use."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from written import assert_same, block, data

import fusewise

# Something to fuse, since a forward is not rewritten for its variables alone.
FUSED = "x = self.norm(x + y)\n"


class FirstProduct(TorchDispatchMode):
    """Notes whether the first product's result is still there when the last one runs."""

    first = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.addmm.default:
            self.first = self.first or weakref.ref(result.untyped_storage())
            self.is_alive = self.first() is not None
        return result


def is_alive_at_the_end(module):
    with torch.no_grad(), FirstProduct() as product:
        module(*data())
    return product.is_alive


@pytest.mark.parametrize(
    ("body", "is_needed"),
    [
        ("h = self.a(x)\nx = self.b(h)\nreturn self.down(x)", False),
        ("h = self.a(x).view(x.shape)\nx = self.b(h)\nreturn self.down(x)", False),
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
    fusewise.patch(module)
    assert is_alive_at_the_end(module) == is_needed


@pytest.mark.parametrize(
    ("body", "is_alive"),
    [
        ("h = self.b(x)\nreturn self.down(h)", False),
        ("h = self.b(x)\nx = self.down(h)\nid(x)\nreturn x", False),
        ("x = self.b(x)\nh = self.down(x)\nreturn h", True),
        ("if x.ndim > 9:\n    h = self.b(x)\nreturn self.down(x)", True),
    ],
)
def test_what_other_code_has_seen_lives_until_its_variable_is_set_again(body, is_alive):
    module = block(f"{FUSED}h = self.a(x)\nid(h)\n{body}")
    assert_same(module)
    assert is_alive_at_the_end(module) == is_alive
    fusewise.patch(module)
    assert is_alive_at_the_end(module) == is_alive


def test_other_objects_live_until_the_return():
    guard = "class Guard:\n    open = 1\n    def __del__(self):\n        Guard.open = 0"
    body = "Guard.open = 1\nguard = Guard()\nx = x * guard.open\nreturn x * Guard.open"
    assert_same(block(FUSED + body, guard))

"""Modules whose source a test gives as text, and how to compare one with its patched copy."""

import copy
import itertools
import linecache
import sys
import textwrap
from types import ModuleType

import torch
from torch import Tensor, nn

import fusewise
from support.model_checks import FusedCalls, assert_close, randn

WIDTH = 16
SHAPE = (2, 6, WIDTH)
_IMPORTS = "import math, torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
_numbers = itertools.count()

# What our ops stand in for. Views, casts and matrix products are not among them.
ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "mean", "sum", "clamp", "topk"),
    *("silu", "gelu", "relu", "sigmoid", "tanh", "erf", "_softmax", "_log_softmax"),
    *("native_layer_norm", "_fused_rms_norm"),
}


def load(source):
    """A Python module whose source is registered as a notebook's is. pytest does not rewrite it."""
    module = ModuleType(f"written_{next(_numbers)}")
    text, filename = _IMPORTS + textwrap.dedent(source), f"{module.__name__}.py"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    sys.modules[module.__name__] = module
    exec(compile(text, filename, "exec"), vars(module))
    return module


def written(body, parameters="x", before="", **attributes):
    """A module with this forward. `before` is code at the top level of its file."""
    body = textwrap.indent(textwrap.dedent(body), " " * 8)
    header = f"class Written(nn.Module):\n    def forward(self, {parameters}):"
    return filled(load(f"{textwrap.dedent(before)}\n{header}\n{body}").Written(), **attributes)


def filled(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    with torch.no_grad():
        for seed, parameter in enumerate(module.parameters(), 100):
            noise = randn(*parameter.shape, 1, seed=seed).squeeze(-1)
            parameter.copy_(noise * WIDTH**-0.5 + (parameter.ndim < 2))
    return module


def row(width=WIDTH):
    return nn.Parameter(torch.empty(width))


def block(body, before="", **changes):
    """A forward of x and y, in a module that has the usual parts of a transformer's block."""
    parts = {name: nn.Linear(WIDTH, WIDTH) for name in ("a", "b", "c", "down")}
    parts |= {"packed": nn.Linear(WIDTH, 2 * WIDTH), "act": nn.SiLU(), "drop": nn.Dropout(0.0)}
    parts |= {"norm": nn.RMSNorm(WIDTH, 1e-3), "layer_norm": nn.LayerNorm(WIDTH)}
    return written(body, "x, y", before, **parts | {"same": nn.Identity()} | changes)


def data(count=2, dtype=torch.float32, shape=SHAPE):
    return [randn(*shape, seed=seed, dtype=dtype) for seed in range(count)]


class Ops(FusedCalls):
    """Counts our ops, and PyTorch's arithmetic under names such as `aten.mul`."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "fusewise" and (name := op._opname.removesuffix("_")) in ARITHMETIC:
            self.counts[f"aten.{name}"] += 1
        return super().__torch_dispatch__(op, types, args, kwargs)


def _is_differentiable(value):
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def observe(module, inputs, grad=True):
    """The results, the inputs afterwards and the gradients; and the ops of the forward pass."""
    inputs = copy.deepcopy(list(inputs))
    leaves = [x.requires_grad_(grad) for x in inputs if _is_differentiable(x)]
    # Autograd lets no one change a leaf in place.
    inputs = [x.clone() if _is_differentiable(x) else x for x in inputs]
    torch.manual_seed(0)
    with torch.set_grad_enabled(grad), Ops() as ops:
        result = module(*inputs)
    results = list(result) if type(result) is tuple else [result]
    assert all(isinstance(y, Tensor) for y in results), list(map(type, results))
    seen = [*results, *(x for x in inputs if isinstance(x, Tensor))]
    seen.append(torch.tensor([y.requires_grad for y in results], dtype=torch.int64))
    if ends := [y for y in results if y.requires_grad]:
        grads = [
            randn(*y.shape, 1, seed=7 + i, dtype=y.dtype).squeeze(-1) for i, y in enumerate(ends)
        ]
        leaves += [p for p in module.parameters() if p.requires_grad]
        seen += torch.autograd.grad(ends, leaves, grads, allow_unused=True)
    return seen, ops


def assert_alike(found, expected, precision=None):
    for a, b in zip(found, expected, strict=True):
        if b is None or _is_differentiable(b):
            is_complex = b is not None and b.is_complex()
            assert_close(a, b, torch.float32 if is_complex else precision)
        else:
            assert torch.equal(a, b)


def assert_same(module, inputs=None, *, grad=True, precision=None, then=lambda module: None):
    """Values, gradients and dtypes, patched and not. Gives the patched forward pass's ops.

    `then` changes both modules after the patch.
    """
    inputs = data() if inputs is None else inputs
    original, twin = copy.deepcopy(module), copy.deepcopy(module)
    fusewise.patch(twin)
    then(original), then(twin)
    expected, _ = observe(original, inputs, grad)
    found, ops = observe(twin, inputs, grad)
    assert_alike(found, expected, precision)
    return ops


def ours(ops):
    return {name: count for name, count in ops.items() if not name.startswith("aten.")}

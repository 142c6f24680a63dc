"""Checks a rule against the module that it is about to replace.

The probe runs on a miniature: the module's class, options and activation, with small random float64
weights on the CPU. The real weights may be sharded, quantised, offloaded, on the meta device or
still zero, and the real submodules have hooks that must not see the probe.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import COMPILED_CALL
from .classes import WRAPPED_FORWARD
from .rule import Rule, Samples

# Relative to the largest value in a row. It allows for originals that compute in float32, and
# tells exact gelu from its tanh form.
_TOLERANCE = 2e-5


def probe(rule: Rule, module: nn.Module) -> str | None:
    """What went wrong, unless the fused methods give the original's values and gradients."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=()),
    ):
        try:
            miniature = _bare_copy(module)
            if rule.activation:
                setattr(miniature, rule.activation, _bare_copy(getattr(module, rule.activation)))
            x = rule.init_probe(miniature, Samples())
            expected = _run(rule, lambda name, *args: getattr(miniature, name)(*args), x)
            found = _run(rule, lambda name, *args: getattr(rule, name)(miniature, *args), x)
            for what, a, b in zip(("values", "gradients"), found, expected, strict=True):
                if not _agree(a, b):
                    return f"the fused op gave other {what} on a probe"
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            return f"the probe raised {type(error).__name__}: {first_line}"
    return None


def _bare_copy(module: nn.Module) -> nn.Module:
    """The module without its parameters, buffers, submodules and hooks."""
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    for name, value in vars(module).items():
        if name not in ("forward", WRAPPED_FORWARD, COMPILED_CALL):
            vars(copy).setdefault(name, value)
    # In place, an activation would overwrite the views that it gets from chunk.
    if "inplace" in vars(copy):
        vars(copy)["inplace"] = False
    return copy


def _run(rule: Rule, call: Callable[..., Any], x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.clone().requires_grad_()
    y = rule.exercise(call, x)
    (gradient,) = torch.autograd.grad(y, x, Samples().normal(*y.shape).flip(0))
    return y.detach(), gradient


def _agree(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    allowed = _TOLERANCE * expected.abs().amax(-1, keepdim=True)
    return bool(((found - expected).abs() <= allowed).all())

"""A second check of what the code seems to compute: the same numbers, on a miniature.

The miniature has the module's class and options, and random weights on the CPU. The real weights
may be sharded, quantised, offloaded, on the meta device or still zero. Only code that has been read
is run, and that has no side effect.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.modules import COMPILED_CALL, buffers_of, parameters_of, submodules_of
from .._isolation import in_plain_eager
from .read.facts import STATE, Obstacle
from .read.source import Unsupported

TOKENS, WIDTH = 12, 16
# Relative to the largest value in a row. The first tells exact gelu from its tanh form.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-5}
_CANCELLATION = 1e-6  # In PyTorch's derivative of a sigmoid near 1.


class Samples:
    """Repeatable random values that leave the global generator alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._generator, self._dtype = torch.Generator().manual_seed(0), dtype

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self._dtype)

    def tokens(self, width: int) -> Tensor:
        """Rows from small enough to show an eps to large enough to reach a clamp."""
        sizes = torch.logspace(-3.5, 2, TOKENS, dtype=torch.float32).to(self._dtype)
        return self.normal(TOKENS, width) * sizes[:, None]


def isolated(function: Callable[..., None], *args: Any) -> None:
    """Runs a probe, in which any error becomes a reason to leave the module."""
    try:
        in_plain_eager(function, *args)
    except Unsupported:
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise Obstacle(f"a trial run raised {type(error).__name__}: {first_line}") from error


def bare_copy(module: nn.Module) -> Any:
    """The module and its submodules, unpatched, and without parameters, buffers and hooks."""
    copy, state = object.__new__(type(module)), vars(module).get(STATE)
    nn.Module.__init__(copy)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, copy)
        is_ours = isinstance(value, MethodType) and value.__self__ is state
        if not is_ours and name not in ("forward", STATE, COMPILED_CALL):
            vars(copy).setdefault(name, value)
    submodules_of(copy).update({name: bare_copy(child) for name, child in module.named_children()})
    return copy


def compare(fused: Callable[..., Any], original: Callable[..., Any], *inputs: Tensor) -> None:
    """Raises unless they give the same values, and the same gradient for the first input."""
    results = []
    for function in (fused, original):
        x = inputs[0].clone().requires_grad_()
        y = function(x.clone(), *inputs[1:])
        grad = Samples(y.dtype).normal(*y.shape, 1).squeeze(-1).flip(-1)
        results.append((y.detach(), *torch.autograd.grad(y, x, grad)))
    for what, found, expected in zip(("values", "gradients"), *results, strict=True):
        allowed = TOLERANCES[inputs[0].dtype] * expected.abs().amax(-1, keepdim=True)
        allowed += _CANCELLATION * (what == "gradients")
        is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        # In 16 bits the original's gradient is mostly its own rounding.
        is_noise = what == "gradients" and found.itemsize == 2
        if not (is_alike and (is_noise or ((found - expected).abs() <= allowed).all())):
            raise Obstacle(f"the fused op gave other {what} in a trial run")


def shapes_of(module: nn.Module) -> dict[str, tuple[int, ...] | None]:
    tensors = {
        f"{prefix}.{name}": tensor
        for prefix, each in module.named_modules()
        for table in (parameters_of(each), buffers_of(each))
        for name, tensor in dict.items(table)
    }
    # DeepSpeed's ZeRO-3 empties a parameter, and keeps its shape aside.
    return {
        n: t if t is None else tuple(getattr(t, "ds_shape", t.shape)) for n, t in tensors.items()
    }


def probe(module: nn.Module, fused: Callable[..., Any], op: str) -> None:
    """For a module that is this one op, and the function that is to replace its forward."""
    is_router = op.endswith("_topk")
    # A router's choice among level scores is its own affair.
    for dtype in [torch.float32] if is_router else TOLERANCES:
        miniature, samples, shapes = bare_copy(module), Samples(dtype), shapes_of(module)
        for name, shape in shapes.items():
            scale = 1 if shape is None or len(shape) < 2 else shape[-1] ** -0.5
            owner, _, own_name = name.rpartition(".")
            value = None if shape is None else samples.normal(*shape) * scale
            is_buffer = own_name in buffers_of(module.get_submodule(owner))
            table = buffers_of if is_buffer else parameters_of
            table(miniature.get_submodule(owner))[own_name] = value
        sizes = [*shapes.values(), vars(module).get("normalized_shape")]
        width = next((s[-1] for s in sizes if s), vars(module).get("group_size") or WIDTH)
        if is_router:
            # Some are handed the experts' bias.
            biases = [samples.normal(s[0]) / 4 for s in sizes if s and len(s) == 2]
            inputs = [samples.normal(TOKENS, width), *biases][: fused.__code__.co_argcount - 1]
        else:
            inputs = [samples.tokens(width), samples.normal(TOKENS, width)][: 1 + ("gated" in op)]
        original = _comparable(type(module).forward, miniature)
        try:
            original(*inputs)
        except Exception:  # It takes other inputs, which cannot be guessed.
            return
        compare(_comparable(fused, miniature), original, *inputs)


def _comparable(forward: Callable[..., Any], module: nn.Module) -> Callable[..., Tensor]:
    """A router may list the chosen experts in any order."""

    def run(*inputs: Tensor) -> Tensor:
        if isinstance(result := forward(module, *inputs), Tensor):
            return result
        (indices,) = (t for t in result if not t.is_floating_point())
        order = indices.argsort()
        return torch.cat([t.gather(1, order) if t.shape == order.shape else t for t in result], 1)

    return run

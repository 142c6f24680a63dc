"""A second check of what the code seems to compute: the same numbers, on a miniature.

The miniature has the module's class and options, and random weights on the CPU. The real weights
may be sharded, quantised, offloaded, on the meta device or still zero, and the real submodules have
hooks that must not see the probe.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import COMPILED_CALL, buffers_of, parameters_of, submodules_of
from .formulas import Formula
from .source import Unsupported
from .subclass import WRAPPED_FORWARD, original_class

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


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Plain eager mode on the CPU, in which any error becomes a reason to leave the module."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=()),
    ):
        try:
            yield
        except Unsupported:
            raise
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            raise Unsupported(f"the probe raised {type(error).__name__}: {first_line}") from error


def bare_copy(module: nn.Module) -> Any:
    """The module and its submodules, without parameters, buffers and hooks."""
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, copy)
        if name not in ("forward", WRAPPED_FORWARD, COMPILED_CALL):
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
            raise Unsupported(f"the fused op gave other {what} on a probe")


_passed: dict[tuple[Any, ...], tuple[str, bool]] = {}


def probe(module: nn.Module, formula: Formula) -> tuple[str, bool]:
    """The op that this module is with its present options, and whether it works in place."""
    options = [v for each in module.modules() for v in vars(each).values() if _is_plain(v)]
    key = (formula, *options, *_shapes(module).items())
    if key not in _passed:
        with probing():
            # A router's choice among level scores is its own affair.
            dtypes = [torch.float32] if formula.kind == "router" else TOLERANCES
            _passed[key] = [_probe(module, formula, dtype) for dtype in dtypes][0]  # noqa: RUF015
    return _passed[key]


def _is_plain(value: Any) -> bool:
    is_sizes = isinstance(value, tuple) and all(map(_is_plain, value))
    return is_sizes or isinstance(value, int | float | str | None)


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...] | None]:
    tensors = {
        f"{prefix}.{name}": tensor
        for prefix, each in module.named_modules()
        for name, tensor in (parameters_of(each) | buffers_of(each)).items()
    }
    # DeepSpeed's ZeRO-3 empties a parameter, and keeps its shape aside.
    return {
        n: t if t is None else tuple(getattr(t, "ds_shape", t.shape)) for n, t in tensors.items()
    }


def _probe(module: nn.Module, formula: Formula, dtype: torch.dtype) -> tuple[str, bool]:
    miniature, samples, shapes = bare_copy(module), Samples(dtype), _shapes(module)
    for name, shape in shapes.items():
        scale = 1 if shape is None or len(shape) < 2 else shape[-1] ** -0.5
        owner, _, own_name = name.rpartition(".")
        value = None if shape is None else samples.normal(*shape) * scale
        parameters_of(miniature.get_submodule(owner))[own_name] = value
    widths = [*shapes.values(), getattr(module, "normalized_shape", None)]
    if formula.kind == "projection":
        widths = [shape[:1] for shape in widths if shape]
    width = next(
        (shape[-1] for shape in widths if shape), getattr(module, "group_size", 0) or WIDTH
    )
    if formula.kind == "router":
        # Some are handed the experts' bias.
        biases = [samples.normal(shape[0]) / 4 for shape in widths if shape and len(shape) == 2]
        inputs = [samples.normal(TOKENS, width), *biases][: len(formula.parameters)]
    else:
        inputs = [samples.tokens(width), samples.normal(TOKENS, width)][: len(formula.data)]

    call = formula.prepare(miniature, *inputs)
    if call is None:
        raise Unsupported(f"{formula.name} does not cover its options")
    forward = original_class(type(module)).forward
    compare(
        lambda *args: _comparable(formula.prepare(miniature, *args).run()),
        lambda *args: _comparable(forward(miniature, *args)),
        *inputs,
    )
    return call.name, getattr(call, "in_place", False)


def _comparable(result: Any) -> Tensor:
    """A router may list the chosen experts in any order."""
    if isinstance(result, Tensor):
        return result
    (indices,) = (t for t in result if not t.is_floating_point())
    order = indices.argsort()
    return torch.cat([t.gather(1, order) if t.shape == order.shape else t for t in result], 1)

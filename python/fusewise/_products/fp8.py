"""Linear layers whose matrix products run in FP8, and the gates between them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.tracing import as_constant
from .._extension import build_info
from .._ops import functions as ops
from .autocast import autocast, autocast_dtype
from .checks import Checks
from .plain_autograd import runs_separately

MULTIPLE = 16
"""Of both sizes of a weight."""
RESULT_DTYPES = (torch.bfloat16, torch.float16)
_LEAST_AMAX = 1e-30

Fp8Input = tuple[Tensor, ...]
"""What the layers of one input share: its rows in FP8 and their scales, and in training their
transpose."""

_private = torch.ops.fusewise
_input, _linears, _mlp = (
    _private._fp8_input.default,
    _private._fp8_linears.default,
    _private._fp8_mlp.default,
)


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with its products in FP8 in forward and in backward.

    x gets a scale for each token and the weight one for each output, at every call. The tensors are
    bfloat16 or float16, or are cast by autocast. Both sizes of the weight are multiples of 16. A
    GPU needs sm_89 or newer, and a CPU emulates the same arithmetic.
    """
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", fp8_linear, (x, weight, bias), {})
    checks = Checks("fp8_linear")
    checks.tensors({"x": x, "weight": weight}, {"bias": bias})
    if x.ndim == 0:
        checks.fail("x", "0-d", "at least 1-d")
    checks.shape("weight", weight, "outputs", x.shape[-1])
    checks.shape("bias", bias, weight.shape[0])
    check_operands(checks, x, {"weight": weight}, {"bias": bias})
    if runs_separately(x, weight, bias):
        return _emulated(x, weight, bias)
    return linear(input_of(x, [weight]), x, weight, bias)


def check_operands(
    checks: Checks, x: Tensor, weights: dict[str, Any], others: dict[str, Any]
) -> None:
    """What FP8 asks beyond `F.linear`. Those that are None do not count."""
    if x.is_cuda and not has_fp8(x.device):
        checks.fail(
            "x", f"on a {torch.cuda.get_device_name(x.device)}", "on sm_89 or newer for FP8"
        )
    dtype = autocast_dtype(x)
    if dtype not in RESULT_DTYPES:
        checks.fail("x", x.dtype, "bfloat16 or float16 for FP8, or be cast by autocast")
    for name, t in {"x": x, **weights, **others}.items():
        if t is not None and (t.layout is not torch.strided or t.is_nested):
            checks.fail(name, "sparse or nested", "dense for FP8")
        if t is not None and autocast_dtype(t) is not dtype:
            checks.fail(name, t.dtype, f"{dtype} like x")
    for name, weight in weights.items():
        if weight is not None and not fits(weight.shape):
            checks.fail(name, list(weight.shape), f"of positive multiples of {MULTIPLE} for FP8")


def fits(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and all([size > 0 and size % MULTIPLE == 0 for size in shape])  # noqa: C419


@as_constant
def has_fp8(gpu: torch.device) -> bool:
    return _has_fp8(gpu)


@functools.cache
def _has_fp8(gpu: torch.device) -> bool:
    return build_info()["cuda"] is not None and torch.cuda.get_device_capability(gpu) >= (8, 9)


def _emulated(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """From ops that every transform knows. Gradients pass straight through the rounding."""

    def rounded(t: Tensor) -> Tensor:
        values, scales = ops.act_quant(t.detach(), min_amax=_LEAST_AMAX)
        return values.float() * scales + (t - t.detach())

    dtype = autocast_dtype(x)
    with torch.autocast(x.device.type, enabled=False):
        wide_bias = None if bias is None else bias.to(dtype).float()
        return F.linear(rounded(x), rounded(weight), wide_bias).to(dtype)


# The rest are for operands that fit, and that need not run separately.


def input_of(x: Tensor, weights: Sequence[Any], rows: Sequence[Tensor] | None = None) -> Fp8Input:
    """`rows` are the values and the scales, if the kernel that made x has written them."""
    trains = any([weight is not None and weight.requires_grad for weight in weights])  # noqa: C419
    return tuple(_input(x, list(rows or ()), trains and torch.is_grad_enabled()))


def linear(shared: Fp8Input, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linears(shared, x, [weight], [bias])[0]


def linears(
    shared: Fp8Input, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Tensor]:
    return _linears(x, list(shared), list(weights), [_cast(b) for b in biases], autocast_dtype(x))


def mlp(
    shared: Fp8Input,
    x: Tensor,
    first: Tensor,
    second: Tensor | None,
    bias: Tensor | None,
    down: Tensor | None,
    down_bias: Tensor | None,
    options: Any,
) -> Tensor:
    """Between the layers comes `gated_act`, or with a bias `bias_act`."""
    operands = x, None, first, second, _cast(bias), down, _cast(down_bias)
    return _mlp(*operands, list(shared), autocast_dtype(x), **options)


def mlp_end(
    x: Tensor, up: Any, bias: Any, down: Tensor, down_bias: Tensor | None, options: Any
) -> Tensor:
    """The same from the gate on. Its arguments have the result's dtype, and one shape."""
    return _mlp(x, up, None, None, bias, down, _cast(down_bias), [], x.dtype, **options)


def _cast(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else autocast(bias)[0]

"""The helpers of `fp8.py`. Each has the operands of the 16-bit helper whose name it shares."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._ops import functions as ops
from ..._options import Act
from ..._products import fp8
from ..._products.autocast import autocast_dtype
from ..._products.fp8 import Fp8Input
from ..._products.gated_linear import fp8_gated_linear
from ..._products.plain_autograd import runs_separately
from ..._schemas.overloads import with_fast_call
from ..match import Layout
from ..operands import are_floats
from ..sites import later
from . import gates
from .add_norm import add_gated_norm, add_norm
from .norms import norm
from .residual_backward import forked_norm

NORMS = (norm, forked_norm, add_norm, add_gated_norm)
_WITH_ROWS = {
    getattr(ops, name): with_fast_call(
        private := f"_{name}_fp8", getattr(torch.ops.fusewise, private)
    )
    for name in ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm")
}


class Size(NamedTuple):
    """The calls that are to use FP8."""

    fewest_tokens: int
    on_cpu: bool


def _gains(size: Size, x: Any, weights: tuple[Any, ...]) -> bool:
    if not isinstance(x, Tensor) or x.is_nested or x.ndim == 0:
        return False
    if x.shape[:-1].numel() < size.fewest_tokens or not are_floats(x, *weights):
        return False
    can_run = fp8.has_fp8(x.device) if x.is_cuda else x.is_cpu and size.on_cpu
    return can_run and autocast_dtype(weights[0]) in fp8.RESULT_DTYPES


def takes(x: Tensor, weights: tuple[Any, ...], *others: Any) -> bool:
    """Whether FP8 has these weights and biases. Any that is None does not count."""
    if not are_floats(x, *weights, *others) or runs_separately(x, *weights, *others):
        return False
    if not all([fp8.fits(weight.shape) for weight in weights if weight is not None]):  # noqa: C419
        return False
    dtypes = [autocast_dtype(t) for t in (*weights, *others) if t is not None]
    return all([dtype is autocast_dtype(x) for dtype in dtypes])  # noqa: C419


def is_layer(width: int, weight: Tensor, bias: Tensor | None) -> bool:
    return weight.shape[1] == width and (bias is None or bias.shape == weight.shape[:1])


# The input that layers share.


def fp8_input(x: Any, rows: Any, size: Size, weights: tuple[Any, ...]) -> Any:
    if not (_gains(size, x, weights) and takes(x, weights)):
        return None
    return later(fp8.input_of, x, weights, rows)


def norm_with_rows(size: Size, weights: tuple[Any, ...], helper: Any, *operands: Any) -> Any:
    """What the helper of a norm gives, and that norm's result in FP8."""
    is_forked = helper is forked_norm
    if is_compiling() or (is_forked and torch.is_grad_enabled()):
        return None
    if not _gains(size, operands[0], weights):
        return None
    found = (norm if is_forked else helper)(*operands)
    if type(found) is not partial or found.func not in _WITH_ROWS or runs_separately(*found.args):
        return None
    return later(_with_rows, _WITH_ROWS[found.func], is_forked, *found.args, **found.keywords)


def _with_rows(op: Any, is_forked: bool, x: Tensor, *others: Any, **options: Any) -> Any:
    *results, values, scales = op(x, *others, **options)
    results += [x] * is_forked
    return results[0] if len(results) == 1 else tuple(results), (values, scales)


# The layers of such an input.


def linears(shared: Fp8Input, x: Tensor, *parameters: Any) -> Any:
    weights, biases = parameters[::2], parameters[1::2]
    if not takes(x, weights, *biases):
        return None
    fit = [is_layer(x.shape[-1], *layer) for layer in zip(weights, biases, strict=True)]
    return later(_each_linear, shared, x, *parameters) if all(fit) else None


def _each_linear(shared: Fp8Input, x: Tensor, *parameters: Any) -> Any:
    results = fp8.linears(shared, x, parameters[::2], parameters[1::2])
    return results if len(results) > 1 else results[0]


def gated_mlp(shared: Fp8Input, x: Tensor, gate: Any, up: Any, down: Any, options: Any) -> Any:
    if not takes(x, (gate, up, down)) or not (up is None or up.shape == gate.shape):
        return None
    fits = gate.shape == (down.shape[1] * (2 if up is None else 1), x.shape[-1])
    return later(fp8.mlp, shared, x, gate, up, None, down, None, options) if fits else None


def linear_act(
    shared: Fp8Input, x: Tensor, weight: Any, bias: Any, act: Act, beta: float, dtype: Any
) -> Any:
    is_usual = dtype is None or dtype is autocast_dtype(x)
    return mlp(shared, x, weight, bias, act, beta, None, None) if is_usual else None


def mlp(shared: Fp8Input, x: Tensor, weight: Any, bias: Any, *others: Any) -> Any:
    act, beta, down, down_bias = others
    if not (takes(x, (weight, down), bias, down_bias) and is_layer(x.shape[-1], weight, bias)):
        return None
    if down is not None and not is_layer(len(weight), down, down_bias):
        return None
    options = {"act": act, "beta": beta}
    return later(fp8.mlp, shared, x, weight, None, bias, down, down_bias, options)


# Layers whose input is never made.


def _takes_last(size: Size, x: Any, weight: Any, bias: Any) -> bool:
    is_taken = _gains(size, x, (weight,)) and takes(x, (weight,), bias)
    return is_taken and is_layer(weight.shape[1], weight, bias)


def gated_linear(
    size: Size, x: Any, up: Any, weight: Any, bias: Any, options: Any, dtype: Any
) -> Any:
    if not (_takes_last(size, x, weight, bias) and gates.takes(x, up, options, dtype)):
        return None
    if not takes(x, (), up) or autocast_dtype(x, dtype) is not autocast_dtype(x):
        return None
    return later(fp8_gated_linear, x, up, weight, bias, {**options, "out_dtype": dtype})


def activated_linear(
    size: Size, x: Any, act: Act, beta: float, _: Layout, dtype: Any, weight: Any, bias: Any
) -> Any:
    if not (_takes_last(size, x, weight, bias) and x.shape[-1] == weight.shape[1]):
        return None
    # Autocast widens some activations, and narrows them again for the product.
    fits = autocast_dtype(x, dtype) is autocast_dtype(x)
    return later(_activated, x, weight, bias, {"act": act, "beta": beta}) if fits else None


def _activated(x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
    zeros = x.new_zeros(x.shape[-1])
    if x.dtype is autocast_dtype(x):
        return fp8.mlp_end(x, None, zeros, weight, bias, options)
    return _alone(ops.bias_act(x, zeros, **options), weight, bias)


def linear_of_both(size: Size, a: Any, b: Any, dim: Any, weight: Any, bias: Any) -> Any:
    if b is None or not (_takes_last(size, a, weight, bias) and takes(a, (), b)):
        return None
    if dim not in (-1, a.ndim - 1) or a.shape[:-1] != b.shape[:-1]:
        return None
    if a.shape[-1] + b.shape[-1] != weight.shape[1]:
        return None
    # A part of the sum might overflow float16.
    is_apart = autocast_dtype(a) is torch.bfloat16 and fp8.fits((a.shape[-1], b.shape[-1]))
    route = _of_each if is_apart and not torch.is_grad_enabled() else _of_joined
    return later(route, a, b, weight, bias)


def _alone(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return fp8.linear(fp8.input_of(x, [weight]), x, weight, bias)


def _of_each(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    width = a.shape[-1]
    return ops.add(_alone(a, weight[:, :width], bias), _alone(b, weight[:, width:], None))


def _of_joined(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _alone(torch.cat([a, b], -1), weight, bias)

"""A linear layer and its activation."""

from collections.abc import Callable
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.ops import addmm_tanh_gelu
from .._extension import linear_act_node
from .._ops import functions as ops
from .._options import Act
from .._schemas.arguments import check_constant
from . import fp8 as in_fp8
from .autocast import autocast, autocast_dtype
from .checks import Checks
from .gate import may_have_epilogue
from .plain_autograd import runs_separately

_ACTS = get_args(Act)


def linear_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    act: Act = "gelu",
    beta: float = 1.0,
    fp8: bool = False,
) -> Tensor:
    """`act(F.linear(x, weight, bias))`. Autocast acts as on `F.linear`.

    The bias's gradient comes out of the activation's backward pass. At 16 bits, the activation runs
    inside a large matrix product on sm_90, and in inference `"gelu_tanh"` does on any GPU. With
    `fp8`, the layer is `fp8_linear`.
    """
    is_traced = isinstance(x, torch.fx.Proxy)
    if not is_traced:
        _check(x, weight, bias, act, beta, fp8)
    if bias is None:
        bias = weight.new_zeros(weight.shape[0])
    if fp8:
        return _in_fp8(x, weight, bias, act, beta)
    if is_traced:
        return _in_steps(x, weight, bias, act, beta)
    x, weight, bias = autocast(x, weight, bias)
    return route_of(x, weight, bias, act=act)(x, weight, bias, act, beta)


def _in_fp8(x: Tensor, weight: Tensor, bias: Tensor, act: Act, beta: float) -> Tensor:
    if isinstance(x, torch.fx.Proxy) or runs_separately(x, weight, bias):
        product = in_fp8.fp8_linear(x, weight)
        return ops.bias_act(product, bias.to(product.dtype), act=act, beta=beta)
    options = {"act": act, "beta": beta}
    return in_fp8.mlp(in_fp8.input_of(x, [weight]), x, weight, None, bias, None, None, options)


def route_of(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    act: Act,
    for_inference: Callable[..., Tensor] | None = None,
) -> Callable[..., Tensor]:
    """The function for arguments that are known to fit, and are cast as autocast would.

    `for_inference` replaces the usual steps there.
    """
    infers = _is_inference(x, weight, bias)
    is_narrow = x.is_cuda and x.itemsize == 2
    if infers and act == "gelu_tanh" and is_narrow and x.numel():
        return _in_cublas
    steps = (for_inference or _in_place) if infers else _in_steps
    if not may_run_in_epilogue(x, weight, bias):
        return steps
    is_refused = False

    def route(*arguments: Any) -> Tensor:
        nonlocal is_refused
        y = None if is_refused else in_epilogue(*arguments)
        is_refused = y is None and infers  # As it will be for any others of these sizes.
        return steps(*arguments) if y is None else y

    return route


def _in_steps(x: Tensor, weight: Tensor, bias: Tensor, act: Act, beta: float) -> Tensor:
    return ops.bias_act(F.linear(x, weight), bias, act=act, beta=beta)


def _in_place(x: Tensor, weight: Tensor, bias: Tensor, act: Act, beta: float) -> Tensor:
    product = F.linear(x, weight)
    return ops.bias_act(product, bias, act=act, beta=beta, out=product)


def _in_cublas(x: Tensor, weight: Tensor, bias: Tensor, *_: object) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return addmm_tanh_gelu(bias, rows, weight.T).view(*x.shape[:-1], len(weight))


def may_run_in_epilogue(x: Tensor, *others: Tensor | None) -> bool:
    is_eager = not torch.compiler.is_compiling()
    return may_have_epilogue(x) and is_eager and not runs_separately(x, *others)


def in_epilogue(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    act: Act,
    beta: float,
    down: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor | None:
    """`linear_act`, and then the linear layer `down`, or None if this kernel is not the one to use.

    With `down`, backward runs the activation inside that layer's product, and so need not keep its
    result. Ask `may_run_in_epilogue` first.
    """
    return linear_act_node(x, weight, bias, down, down_bias, {"act": act, "beta": beta})


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, act: Act, beta: float, fp8: bool
) -> None:
    check = Checks("linear_act")
    check_constant("linear_act", "beta", beta)
    if act not in _ACTS:
        check.fail("act", repr(act), f"one of {', '.join(map(repr, _ACTS))}")
    if not (0 < beta < float("inf") if act == "swish" else beta == 1):
        check.fail("beta", beta, "positive and finite for 'swish', and 1 for any other act")
    check.tensors({"x": x, "weight": weight}, {"bias": bias})
    check.floats(autocast_dtype, x=x, weight=weight, bias=bias)
    if x.ndim == 0:
        check.fail("x", "0-d", "at least 1-d")
    check.shape("weight", weight, "outputs", x.shape[-1])
    check.shape("bias", bias, weight.shape[0])
    if check.flag("fp8", fp8):
        in_fp8.check_operands(check, x, {"weight": weight}, {"bias": bias})


def _is_inference(*tensors: Tensor) -> bool:
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not (trains or torch.compiler.is_compiling() or runs_separately(*tensors))

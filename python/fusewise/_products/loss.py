"""A linear layer and its cross-entropy, in chunks of rows, so that the whole logits never exist."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.autograd import may_hook_saved_tensors
from .._ops import functions as ops
from .._ops.registry import define_private
from .._options import Reduction
from .._schemas.arguments import as_number, check_constant
from .autocast import autocast
from .checks import Checks
from .plain_autograd import differentiable_gradients, distinct, needs_formula, runs_separately

_row_losses = torch.ops.fusewise.cross_entropy.rows
_write_gradient = torch.ops.fusewise._cross_entropy_backward.out

# Fewer rows would slow the products.
CHUNK_ROWS = {"cuda": 2048, "cpu": 512}
# With fewer classes a chunk has more rows, or launching its kernels would take most of the time.
USUAL_CLASSES = {"cuda": 32768, "cpu": 4096}
# The weight's gradient is rounded once for each chunk. Beyond so many, it is added up in float32.
_MOST_ROUNDINGS = 4
_ROW_ALIGNMENT = 64  # Of the logits, in elements. An odd pitch would slow the products too.


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), target)`, without ever holding the whole logits.

    Where it can, the forward pass already makes the gradients, so use `torch.no_grad()` if no
    backward pass follows. Autocast acts as on `F.linear`.
    """
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "softcap": softcap}
    for name, option in options.items():
        check_constant("linear_cross_entropy", name, option)
    options = {name: as_number(option) for name, option in options.items()}
    check = Checks("linear_cross_entropy")
    check.tensors({"x": x, "weight": weight, "target": target}, {"bias": bias})
    x, weight, bias = autocast(x, weight, bias)
    check.floats(x=x, weight=weight, bias=bias)
    check.indices("target", target)
    if x.ndim == 0:
        check.fail("x", "0-d", "at least 1-d")
    check.shape("weight", weight, "classes", x.shape[-1])
    check.shape("bias", bias, weight.shape[0])
    check.shape("target", target, *x.shape[:-1])
    if reduction not in ("none", "sum", "mean"):
        check.fail("reduction", repr(reduction), "'none', 'sum' or 'mean'")

    if runs_separately(x, weight, target, bias):
        return _separately(x, weight, bias, target, reduction=reduction, **options)
    inputs = (x.reshape(target.numel(), x.shape[-1]), weight, bias, target.flatten())
    # A loss scale must be known before float16 rounds, and a gradient for each row before the
    # rows are added up. Backward then computes the logits again.
    early = torch.is_grad_enabled() and reduction != "none" and x.dtype != torch.float16
    # A checkpoint would hold early gradients from its forward pass on.
    early = early and (torch.compiler.is_compiling() or not may_hook_saved_tensors())
    loss = LinearCrossEntropy.apply(*distinct(*inputs), reduction, options, early)
    return loss.view(target.shape) if reduction == "none" else loss


def _separately(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, **options: Any
) -> Tensor:
    return ops.cross_entropy(F.linear(x, weight, bias), target, **options)


def _results(x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Uninitialised. A gradient that is not wanted is empty."""
    wanted = arguments[-1]
    shapes = (x.shape, weight.shape, weight.shape[:1])
    of_x, of_weight, of_bias = (
        x.new_empty(s if wanted >> i & 1 else 0) for i, s in enumerate(shapes)
    )
    return x.new_empty(x.shape[0], dtype=_wide(x.dtype)), of_x, of_weight, of_bias


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _widens_results(a: Tensor) -> bool:
    """Whether cuBLAS gives a float32 product of such factors."""
    if a.dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(a.device) >= (8, 0)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total` may be float32 beside 16-bit factors. With `first` it is not read."""
    beta = int(not first)
    if total.dtype != a.dtype and total.is_cuda and _widens_results(a):
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


def _in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    grad: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    wanted: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients that have a bit in `wanted`. `grad` is the losses'."""
    losses, of_x, of_weight, of_bias = _results(x, weight, wanted & 1)
    rows, classes = x.shape[0], weight.shape[0]
    pitch = classes + -classes % _ROW_ALIGNMENT if classes > _ROW_ALIGNMENT else classes
    most = CHUNK_ROWS[x.device.type] * max(USUAL_CLASSES[x.device.type] // max(pitch, 1), 1)
    chunks = max(-(-rows // most), 1)
    size = -(-rows // chunks)
    if wanted & 2:
        dtype = x.dtype if chunks <= _MOST_ROUNDINGS else losses.dtype
        of_weight = x.new_empty(weight.shape, dtype=dtype)
    if wanted & 4:
        of_bias = losses.new_zeros(classes)
    buffer = x.new_empty(size, pitch)[:, :classes]

    for chunk in range(chunks):
        part = slice(chunk * size, (chunk + 1) * size)
        inputs, targets = x[part], target[part]
        logits = buffer[: inputs.shape[0]]
        if bias is None:
            torch.mm(inputs, weight.T, out=logits)
        else:
            torch.addmm(bias, inputs, weight.T, out=logits)
        losses[part], statistics = _row_losses(
            logits,
            targets,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            softcap=softcap,
        )
        if grad is None:
            continue
        arguments = (logits, targets, statistics, ignore_index, label_smoothing, softcap, 1)
        _write_gradient(grad.expand(rows)[part], *arguments, out=logits)
        if wanted & 1:
            torch.mm(logits, weight, out=of_x[part])
        if wanted & 2:
            _add_product(of_weight, logits.T, inputs, first=chunk == 0)
        if wanted & 4:
            of_bias += logits.sum(0, dtype=of_bias.dtype)
    del buffer, logits
    return losses, of_x, of_weight.to(x.dtype), of_bias.to(x.dtype)


_chunked = define_private(
    "_linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? grad, "
    "int ignore_index, float label_smoothing, float? softcap, int wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _in_chunks,
    _results,
)


def _mask(wanted: tuple[bool, ...]) -> int:
    return int(wanted[0]) | int(wanted[1]) << 1 | int(wanted[2]) << 2


def _unless_idle(grad: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    """With no label the gradients are 0, also if the caller has divided by the number of labels."""
    return torch.where((target != options["ignore_index"]).any(), grad, 0)


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        reduction: Reduction,
        options: dict[str, Any],
        early: bool,
    ) -> Tensor:
        """With `early`, it also makes the gradients for an incoming gradient of 1."""
        count = x.new_ones((), dtype=_wide(x.dtype))
        if reduction == "mean":
            count = (target != options["ignore_index"]).sum().to(count.dtype)
        wanted = _mask(ctx.needs_input_grad) if early else 0
        unit = count.reciprocal() if wanted else None
        losses, *gradients = _chunked(x, weight, bias, target, unit, *options.values(), wanted)
        ctx.save_for_backward(x, weight, bias, target, count)
        ctx.reduction, ctx.options, ctx.gradients = (
            reduction,
            options,
            gradients if wanted else None,
        )
        return losses if reduction == "none" else losses.sum() / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, count = ctx.saved_tensors
        wanted, compiling = ctx.needs_input_grad, torch.compiler.is_compiling()
        if needs_formula(grad):
            formula = functools.partial(_separately, reduction=ctx.reduction, **ctx.options)
            return tuple(differentiable_gradients(formula, inputs, wanted, grad))
        if ctx.gradients is None:
            gradients = _chunked(*inputs, grad / count, *ctx.options.values(), _mask(wanted))[1:]
        elif compiling:
            gradients = [
                gradient * _unless_idle(grad, inputs[3], ctx.options) for gradient in ctx.gradients
            ]
        else:
            # In place, since the weight's is most of the memory. A second backward starts afresh.
            gradients, ctx.gradients = ctx.gradients, None
            scale = _unless_idle(grad, inputs[3], ctx.options)
            for gradient in gradients:
                ops.mul(gradient, scale, out=gradient)
        found = [
            gradient if wants else None for gradient, wants in zip(gradients, wanted, strict=False)
        ]
        return (*found, None, None, None, None)

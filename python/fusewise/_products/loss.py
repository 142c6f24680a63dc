"""A linear layer and its cross-entropy, in chunks of rows, so that the whole logits never exist."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.autograd import may_hook_saved_tensors
from .._ops import functions as ops
from .._ops.registry import define_private
from .._options import Reduction
from .._schemas.arguments import as_number, check_constant
from ..reference._loss import weight_for_mean
from .autocast import autocast, has_wide_products
from .checks import Checks
from .plain_autograd import differentiable_gradients, distinct, needs_formula, runs_separately

_row_losses = torch.ops.fusewise.cross_entropy.weighted_rows
_row_losses_and_argmax = torch.ops.fusewise.cross_entropy_argmax.weighted_rows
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
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), target)`, without ever holding the whole logits.

    Where it can, the forward pass already makes the gradients, so use `torch.no_grad()` if no
    backward pass follows. Autocast acts as on `F.linear`.
    """
    options = _options(ignore_index, label_smoothing, softcap, z_loss)
    return _loss(x, weight, bias, target, class_weight, reduction, options, ranks=False)[0]


def linear_cross_entropy_argmax(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`linear_cross_entropy`, and the argmax of each row of the logits."""
    options = _options(ignore_index, label_smoothing, softcap, z_loss)
    return _loss(x, weight, bias, target, class_weight, reduction, options, ranks=True)


def _options(*values: Any) -> dict[str, Any]:
    """In the order of the private ops' parameters."""
    return dict(zip(("ignore_index", "label_smoothing", "softcap", "z_loss"), values, strict=True))


def _loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    reduction: Reduction,
    options: dict[str, Any],
    ranks: bool,
) -> tuple[Tensor, Any]:
    """The loss, and with `ranks` the argmax."""
    check = Checks("linear_cross_entropy_argmax" if ranks else "linear_cross_entropy")
    for name, option in (*options.items(), ("class_weight", class_weight)):
        check_constant(check.function, name, option)
    options = {name: as_number(option) for name, option in options.items()}
    check.tensors(
        {"x": x, "weight": weight, "target": target}, {"bias": bias, "class_weight": class_weight}
    )
    x, weight, bias = autocast(x, weight, bias)
    check.floats(x=x, weight=weight, bias=bias)
    check.indices("target", target)
    if x.ndim == 0:
        check.fail("x", "0-d", "at least 1-d")
    check.shape("weight", weight, "classes", x.shape[-1])
    check.shape("bias", bias, weight.shape[0])
    check.shape("target", target, *x.shape[:-1])
    if class_weight is not None:
        check.floats(class_weight=class_weight)
        check.shape("class_weight", class_weight, weight.shape[0])
    if reduction not in ("none", "sum", "mean"):
        check.fail("reduction", repr(reduction), "'none', 'sum' or 'mean'")

    if runs_separately(x, weight, target, bias, class_weight):
        op = ops.cross_entropy_argmax if ranks else ops.cross_entropy
        found = _separately(
            op, x, weight, bias, target, class_weight, reduction=reduction, **options
        )
        return found if ranks else (found, None)
    if class_weight is not None:
        class_weight = class_weight.to(_wide(x.dtype))
        if reduction == "mean":
            class_weight = weight_for_mean(class_weight, target, options["ignore_index"])
    inputs = (x.reshape(target.numel(), x.shape[-1]), weight, bias, target.flatten(), class_weight)
    # A loss scale must be known before float16 rounds, and a gradient for each row before the
    # rows are added up. Backward then computes the logits again.
    early = torch.is_grad_enabled() and reduction != "none" and x.dtype != torch.float16
    # A checkpoint would hold early gradients from its forward pass on.
    early = early and (torch.compiler.is_compiling() or not may_hook_saved_tensors())
    loss, argmax = LinearCrossEntropy.apply(*distinct(*inputs), reduction, options, ranks, early)
    return (
        loss.view(target.shape) if reduction == "none" else loss,
        argmax.view(target.shape) if ranks else None,
    )


def _separately(
    op: Callable[..., Any],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    **options: Any,
) -> Any:
    return op(F.linear(x, weight, bias), target, class_weight=class_weight, **options)


def _results(x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Uninitialised. An argmax or a gradient that is not wanted is empty."""
    ranks, wanted = arguments[-2:]
    shapes = (x.shape, weight.shape, weight.shape[:1])
    return (
        x.new_empty(x.shape[0], dtype=_wide(x.dtype)),
        x.new_empty(x.shape[0] if ranks else 0, dtype=torch.int64),
        *(x.new_empty(shape if wanted >> i & 1 else 0) for i, shape in enumerate(shapes)),
    )


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total` may be float32 beside 16-bit factors. With `first` it is not read."""
    beta = int(not first)
    if total.dtype != a.dtype and total.is_cuda and has_wide_products(a.dtype, a.device):
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


def _in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    grad: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    ranks: bool,
    wanted: int,
) -> tuple[Tensor, ...]:
    """The rows' losses and argmax, and the gradients in `wanted`. `grad` is the losses'."""
    options = _options(ignore_index, label_smoothing, softcap, z_loss)
    losses, argmax, of_x, of_weight, of_bias = _results(x, weight, ranks, wanted & 1)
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
        given = logits, targets, class_weight
        if ranks:
            losses[part], statistics, argmax[part] = _row_losses_and_argmax(*given, **options)
        else:
            losses[part], statistics = _row_losses(*given, **options)
        if grad is None:
            continue
        _write_gradient(
            grad.expand(rows)[part], *given, statistics, *options.values(), 1, out=logits
        )
        if wanted & 1:
            torch.mm(logits, weight, out=of_x[part])
        if wanted & 2:
            _add_product(of_weight, logits.T, inputs, first=chunk == 0)
        if wanted & 4:
            of_bias += logits.sum(0, dtype=of_bias.dtype)
    del buffer, logits
    return losses, argmax, of_x, of_weight.to(x.dtype), of_bias.to(x.dtype)


_chunked = define_private(
    "_linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, "
    "Tensor? class_weight, Tensor? grad, int ignore_index, float label_smoothing, float? softcap, "
    "float z_loss, bool ranks, int wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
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
        class_weight: Tensor | None,
        reduction: Reduction,
        options: dict[str, Any],
        ranks: bool,
        early: bool,
    ) -> tuple[Tensor, Tensor]:
        """With `early`, it also makes the gradients for an incoming gradient of 1."""
        count = x.new_ones((), dtype=_wide(x.dtype))
        if reduction == "mean":
            count = (target != options["ignore_index"]).sum().to(count.dtype)
        wanted = _mask(ctx.needs_input_grad) if early else 0
        unit = count.reciprocal() if wanted else None
        inputs = x, weight, bias, target, class_weight
        losses, argmax, *gradients = _chunked(*inputs, unit, *options.values(), ranks, wanted)
        ctx.save_for_backward(*inputs, count)
        ctx.mark_non_differentiable(argmax)
        ctx.reduction, ctx.options, ctx.gradients = (
            reduction,
            options,
            gradients if wanted else None,
        )
        return losses if reduction == "none" else losses.sum() / count, argmax

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, count = ctx.saved_tensors
        wanted, compiling = ctx.needs_input_grad, torch.compiler.is_compiling()
        if needs_formula(grad):
            formula = functools.partial(
                _separately, ops.cross_entropy, reduction=ctx.reduction, **ctx.options
            )
            return tuple(differentiable_gradients(formula, inputs, wanted, grad))
        if ctx.gradients is None:
            gradients = _chunked(
                *inputs, grad / count, *ctx.options.values(), False, _mask(wanted)
            )[2:]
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
        return (*found, *[None] * 6)

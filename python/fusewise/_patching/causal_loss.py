"""Stands in for transformers' causal loss, and for the logits that go into it."""

import functools
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusewise

from .._compat import parameters_of, without_compile
from .._products.common import autocasts
from .._submodules import is_stock_linear
from .operands import is_dense_float, is_number
from .pins import pin
from .probe import TOKENS, WIDTH, Samples, compare, probing

_KNOWN = {
    *("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"),
    *("source", "target", "kwargs", "sum", "mean"),
}


def stock_loss(model: Any) -> Any:
    """The model's loss function if it is transformers' causal one, and None if it is another."""
    library = sys.modules.get("transformers.loss.loss_utils")
    function = getattr(library, "ForCausalLMLoss", None)
    if function is None or without_compile(model.loss_function) is not function:
        return None
    _check(function, function.__globals__.get("fixed_cross_entropy"))
    return function


@functools.cache
def _check(function: Any, helper: Any) -> None:
    pin(function, _KNOWN, parameters=True)
    pin(helper, _KNOWN, parameters=True)
    with probing():
        logits = Samples(torch.float32).normal(2, TOKENS // 2, WIDTH)
        labels = torch.arange(TOKENS).view(2, -1)
        for options in ({}, {"ignore_index": 3}, {"num_items_in_batch": 5, "shift_labels": labels}):
            fused, original = (
                functools.partial(f, vocab_size=WIDTH, **options) for f in (_loss, function)
            )
            compare(fused, original, logits, labels)


class Logits(NamedTuple):
    """outer · tanh(inner · z) if `is_capped`, and else outer · z, where z is not computed yet."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    inner: Any = 1.0
    outer: Any = 1.0
    is_capped: bool = False

    @property
    def device(self) -> torch.device:
        return self.x.device

    def run(self) -> Tensor:
        z = F.linear(self.x, self.weight, self.bias).to(self.dtype)
        z = (z * self.inner).tanh() if self.is_capped else z
        return z if self.outer == 1 else z * self.outer

    def __mul__(self, factor: Any) -> Any:
        if is_number(factor) and factor > 0:
            return Logits(*self[:5], self.outer * factor, self.is_capped)
        return self.run() * factor

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if is_number(divisor) and divisor > 0 else self.run() / divisor

    def tanh(self) -> Any:
        return self.run().tanh() if self.is_capped else Logits(*self[:4], self.outer, 1.0, True)

    def float(self) -> "Logits":
        return Logits(*self[:3], torch.float32, *self[4:])

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        scale, x, bias = self.inner * self.outer, self.x, self.bias
        if abs(scale - 1) > 1e-12:
            x, bias = x * scale, None if bias is None else bias * scale
        softcap = self.outer if self.is_capped else None
        return fusewise.linear_cross_entropy(
            x, self.weight, target, bias, softcap=softcap, **options
        )


class Head:
    def __init__(self, stock: Any) -> None:
        self._stock, self._has_used_logits = stock, False

    def _is_stock(self, function: Any) -> bool:
        return function is self._stock or without_compile(function) is self._stock

    def project(self, head: Any, x: Any, model: nn.Module, labels: Any) -> Any:
        trains = model.training and labels is not None and self._is_stock(model.loss_function)
        if not (trains and is_dense_float(x) and is_stock_linear(head)):
            return head(x)
        weight, bias = parameters_of(head)["weight"], parameters_of(head)["bias"]
        casts = autocasts(x) and x.dtype is not torch.float64
        return Logits(
            x, weight, bias, torch.get_autocast_dtype(x.device.type) if casts else x.dtype
        )

    def loss(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        logits = args[0] if args else keywords.get("logits")
        if self._is_stock(function) and (loss := _loss(*args, **keywords)) is not None:
            self._has_used_logits = True
            return loss
        if isinstance(logits, Logits):
            keywords.pop("logits", None)
            if not args:
                return function(logits=logits.run(), **keywords)
            return function(logits.run(), *args[1:], **keywords)
        return function(*args, **keywords)

    def returned(self, logits: Any) -> Any:
        if isinstance(logits, Logits):
            return None if self._has_used_logits else logits.run()
        return logits


def _loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **_: Any,
) -> Tensor | None:
    is_pending = isinstance(logits, Logits)
    if not (is_pending or is_dense_float(logits)):
        return None
    shape = (*logits.x.shape[:-1], logits.weight.shape[0]) if is_pending else logits.shape
    target = labels if shift_labels is None else shift_labels
    is_index = isinstance(target, Tensor) and target.dtype is torch.int64
    if not (is_index and shape[-1] == vocab_size and type(logits).__name__ != "DTensor"):
        return None
    if target.numel() != torch.Size(shape[:-1]).numel():
        return None
    if shift_labels is None:
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = target.to(logits.device).reshape(shape[:-1])
    options: Any = {"ignore_index": ignore_index}
    options["reduction"] = "mean" if num_items_in_batch is None else "sum"
    if is_pending:
        loss = logits.cross_entropy(target, **options).float()
    else:
        loss = fusewise.cross_entropy(logits, target, **options).float()
    if isinstance(num_items_in_batch, Tensor):
        return loss / num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch

"""Convolutions with GroupNorms or upsampling between them, as in the blocks of UNets and VAEs.

No other code sees the tensors inside such a chain. So on a GPU they have their channels last, which
spares cuDNN its own copies, and a convolution's bias is added by the kernel that comes next.
"""

from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..._ops import functions as ops
from ..._products.autocast import autocast_dtype
from ..._products.plain_autograd import STOCK_TENSORS, runs_separately
from ..._products.relaid import contiguous
from ..match import Graph
from ..operands import FLOATS, are_floats, is_channels_last
from ..read.terms import Term, call, has_op, is_step, may_be_tensor, term
from ..sites import later
from . import group_norm as groups

LABEL = "convolutions"
_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
# Of x. With fewer, the host is the limit, and a chain costs it more than the separate steps do.
FEWEST_ELEMENTS = 2**23


class Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    groups: int

    def takes(self, like: Tensor, channels: int) -> bool:
        for t in (self.weight,) if self.bias is None else (self.weight, self.bias):
            if type(t) not in STOCK_TENSORS or t.dtype not in FLOATS or t.device != like.device:
                return False
        fits = self.weight.ndim == like.ndim and self.weight.shape[1] * self.groups == channels
        return fits and len(self.weight) > 1 and autocast_dtype(self.weight) is autocast_dtype(like)

    def has_channels_last(self) -> bool:
        return self.weight.stride(1) == 1 and self.weight.stride(-1) != 1

    def without_bias(self, x: Tensor) -> Tensor:
        return _CONVOLUTIONS[x.ndim](x, self.weight, None, *self[2:])


class Layer(NamedTuple):
    """A convolution, and one of the other two before it."""

    norm: tuple[Any, ...] | None
    """The arguments of `group_norm` after x."""
    upsampling: tuple[Any, ...] | None
    """Those of `F.interpolate`."""
    conv: Conv


class Chain(NamedTuple):
    x: Tensor
    layers: tuple[Layer, ...]
    residual: Tensor | None
    shortcut: Conv | None
    """What the residual goes through."""
    residual_leads: bool

    def fits(self) -> bool:
        x, channels = self.x, self.x.shape[1]
        for norm, _, conv in self.layers:
            if not conv.takes(x, channels) or (norm and not groups.takes(x, channels, *norm[:-1])):
                return False
            channels = len(conv.weight)
        if self.residual is None or self.shortcut is None:
            return self.residual is None or self.residual.ndim == x.ndim
        fits = self.residual.ndim == x.ndim and len(self.shortcut.weight) == channels
        return fits and self.shortcut.takes(self.residual, self.residual.shape[1])

    def ends_in_channels_last(self) -> bool:
        """As the steps would."""
        is_last = not self.x.is_contiguous()
        for norm, _, conv in self.layers:
            is_last = is_last and (norm is None or groups.keeps_channels_last(self.x.device))
            is_last = is_last or conv.has_channels_last()
        if self.residual is None or not self.residual_leads:
            return is_last
        is_last = not self.residual.is_contiguous()
        return is_last or (self.shortcut is not None and self.shortcut.has_channels_last())

    def run(self, inside: torch.memory_format, at_end: torch.memory_format) -> Tensor:
        h, bias, residual = self.x, None, self.residual
        for norm, upsampling, conv in self.layers:
            if norm is not None:
                count, weight, norm_bias, addend, scale, shift, kind = norm
                operands = count, weight, norm_bias, _both(bias, addend), scale, shift
                options = {"channels_last": inside is torch.channels_last, **kind._asdict()}
                h = ops.group_norm(h, *operands, **options, out_dtype=autocast_dtype(conv.weight))
            elif upsampling is not None:
                h = _upsampled(contiguous(h if bias is None else h + bias, inside), *upsampling)
            h, bias = conv.without_bias(h), _by_channel(conv.bias, h)
        if residual is not None and self.shortcut is not None:
            residual = self.shortcut.without_bias(contiguous(residual, inside))
            bias = _both(bias, _by_channel(self.shortcut.bias, h))
        return _sum(residual, h, bias, at_end)


def _by_channel(bias: Tensor | None, like: Tensor) -> Tensor | None:
    return None if bias is None else bias.view(-1, *[1] * (like.ndim - 2))


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a + b


def _trains(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any([t.requires_grad for t in tensors])  # noqa: C419


def _upsampled(x: Tensor, size: Any, factor: Any, mode: str, *others: Any) -> Tensor:
    is_doubled = (
        size is None and factor == 2 and mode == "nearest" and others == (None, None, False)
    )
    if not (is_doubled and x.ndim == 4 and is_channels_last(x)) or _trains(x):
        return F.interpolate(x, size, factor, mode, *others)
    # A copy that broadcasts is four times as fast.
    samples, channels, height, width = x.shape
    doubled = x.new_empty(samples, height, 2, width, 2, channels)
    ops.mul(x.permute(0, 2, 3, 1)[:, :, None, :, None].expand_as(doubled), 1, out=doubled)
    return doubled.view(samples, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def _sum(
    residual: Tensor | None, h: Tensor, bias: Tensor | None, layout: torch.memory_format
) -> Tensor:
    if residual is not None and residual.shape != h.shape:
        total = residual + (h if bias is None else ops.add(h, bias, out_dtype=h.dtype))
        return contiguous(total, layout)
    terms = [t for t in (residual, h, bias) if t is not None]
    if len(terms) == 1:
        return contiguous(h, layout)
    add, dtype = ops.add3 if len(terms) == 3 else ops.add, torch.result_type(terms[0], h)
    if _trains(*terms):
        return contiguous(add(*terms, out_dtype=dtype), layout)
    return add(*terms, out_dtype=dtype, out=torch.empty_like(h, dtype=dtype, memory_format=layout))


def convolutions(x: Any, layers: Any, residual: Any, shortcut: Any, residual_leads: bool) -> Any:
    if is_compiling() or not (are_floats(x, residual) and x.ndim in _CONVOLUTIONS):
        return None
    if x.numel() < FEWEST_ELEMENTS:
        return None
    layers = tuple(Layer(norm, upsampling, Conv(*conv)) for norm, upsampling, conv in layers)
    chain = Chain(x, layers, residual, shortcut and Conv(*shortcut), residual_leads)
    images = [x] if residual is None else [x, residual]
    if runs_separately(*images) or not chain.fits():
        return None
    convs = [layer.conv for layer in layers] + [chain.shortcut] * (shortcut is not None)
    if x.is_cuda and x.ndim == 4 and x.dtype is not torch.float64 and torch.backends.cudnn.enabled:
        if not all(image.is_contiguous() or is_channels_last(image) for image in images):
            return None
        at_end = torch.channels_last if chain.ends_in_channels_last() else torch.contiguous_format
        return later(Chain.run, chain, torch.channels_last, at_end)
    # Elsewhere the layout of a convolution's result depends on which kernel it gets.
    if any(conv.has_channels_last() for conv in convs):
        return None
    if not all(image.is_contiguous() for image in images):
        return None
    return later(Chain.run, chain, torch.contiguous_format, torch.contiguous_format)


def _is_private(graph: Graph, step: Any, user: Term) -> bool:
    return is_step(step) and not graph.is_used_outside(step, {user})


def _is_conv(step: Any) -> TypeGuard[Term]:
    return has_op(step, "conv") and not any(is_step(x) and x.is_data for x in step.args[1:])


def _layers_before(graph: Graph, conv: Term) -> list[tuple[Term, Term]]:
    """The chain that ends in it: each norm or upsampling, and the convolution after it."""
    before = conv.args[0]
    if not (has_op(before, groups.group_norm, "interpolate") and _is_private(graph, before, conv)):
        return []
    earlier = before.args[0]
    goes_on = _is_conv(earlier) and _is_private(graph, earlier, before)
    return [*(_layers_before(graph, earlier) if goes_on else ()), (before, conv)]


def _spelt(before: Term, conv: Term) -> Term:
    is_norm = before.op is groups.group_norm
    arguments = term("tuple", *before.args[1 : -1 if is_norm else None])
    either = (arguments, None) if is_norm else (None, arguments)
    return term("tuple", *either, term("tuple", *conv.args[1:]))


def fuse(graph: Graph) -> None:
    taken: set[Term] = set()
    for conv in reversed(graph.steps):
        if conv in taken or not _is_conv(conv) or not (layers := _layers_before(graph, conv)):
            continue
        inner, last = [step for layer in layers for step in layer], conv
        residual, shortcut, leads = None, None, False
        for add in graph.users[conv][:1]:
            if add.op == "add" and _is_private(graph, conv, add) and add not in taken:
                leads = add.args[1] is conv
                if may_be_tensor(other := add.args[not leads]) and other is not conv:
                    last, residual = add, other
        if _is_conv(residual) and _is_private(graph, residual, last):
            inner.append(residual)
            residual, shortcut = residual.args[0], term("tuple", *residual.args[1:])
        x, spelt = layers[0][0].args[0], term("tuple", *(_spelt(*layer) for layer in layers))
        new = call(convolutions, x, spelt, residual, shortcut, leads)
        if graph.fuse_steps(_label(layers), new, last, {*inner, last}):
            taken.update(inner, [last])
    if taken:
        graph.survey()


def _label(layers: list[tuple[Term, Term]]) -> str:
    norms = [step.fusion.label for step, _ in layers if step.fusion]
    return f"{norms[0] if norms else 'upsampling'} and {LABEL}"

"""The ops as plain formulas that share no code with fusewise. In float64 they are the oracle.

They compute in the dtype they are given, and hold for finite inputs. Neither they nor their
autograd derivatives cancel in the tails.
"""

import math

import torch
import torch.nn.functional as F

import fusewise


def sigmoid(x):
    """Autograd gives torch.sigmoid the derivative y(1 - y), which cancels for large x."""
    e = torch.exp(torch.where(x < 0, x, -x))
    return torch.where(x < 0, e, 1) / (1 + e)


def tanh(x):
    return torch.where(x.abs() < 1, torch.tanh(x), 2 * sigmoid(2 * x) - 1)


def swish(x, beta=1.0):
    return x * sigmoid(beta * x)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return swish(x, 2 * math.sqrt(2 / math.pi) * (1 + 0.044715 * x * x))
    return x * torch.special.erfc(-x / math.sqrt(2)) / 2


def clamp(x, low, high):
    """Passes no gradient at a bound, whatever the version of torch."""
    return torch.where(x <= low, low, torch.where(x >= high, high, x))


def hardsigmoid(x):
    return torch.where(x <= -3, 0, torch.where(x >= 3, 1, (x + 3) / 6))


def hardswish(x):
    return torch.where(x <= -3, 0, torch.where(x >= 3, x, x * (x + 3) / 6))


_ACTIVATIONS = {
    "abs": torch.abs,
    "sign": torch.sign,
    "neg": torch.neg,
    "step": lambda x: torch.sign(torch.relu(x)),
    "square": torch.square,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "identity": torch.clone,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
    "relu6": lambda x: clamp(x, 0, 6),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "hardsigmoid": hardsigmoid,
    "hardswish": hardswish,
    "softplus": F.softplus,
    "mish": lambda x: x * tanh(F.softplus(x)),
    "silu": swish,
    "swish": swish,
    "quick_gelu": lambda x: swish(x, 1.702),
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, "tanh"),
}


def activation(name, **options):
    """An op or an `act` by name. One that is not listed above is held to its reference formula."""
    formula = _ACTIVATIONS.get(name) or getattr(fusewise.reference, name, None)
    formula = formula or fusewise.reference._activations.ACTS[name]
    return lambda x: formula(x, **options)


def act_of(act=None, beta=1.0, **_):
    return activation(act or "identity", **({"beta": beta} if act == "swish" else {}))


def add_bias(x, bias=None, dim=-1, **_):
    return x if bias is None else (x.movedim(dim, -1) + bias).movedim(-1, dim)


def bias_act(x, bias, **options):
    return act_of(**options)(add_bias(x, bias, **options))


def gate_operands(x, up=None, bias=None, *, interleaved=False, swap=False, dim=-1, **_):
    if up is None:
        x = add_bias(x, bias, dim).movedim(dim, -1)
        half = x.shape[-1] // 2
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
        x, up = a.movedim(-1, dim), b.movedim(-1, dim)
    return (up, x) if swap else (x, up)


def gate_factors(a, b, *, limit=None, limit_after=False, offset=0.0, **options):
    act = act_of(**options)
    if limit is None:
        return act(a), b + offset
    activated = clamp(act(a), -math.inf, limit) if limit_after else act(clamp(a, -math.inf, limit))
    return activated, clamp(b, -limit, limit) + offset


def gated_act(*inputs, **options):
    activated, linear = gate_factors(*gate_operands(*inputs, **options), **options)
    return activated * linear


def add3(a, b, c):
    return a + (b + c)


def addcmul(x, a, b, value=1.0):
    return x + value * a * b


def biased_sigmoid(x, bias):
    p = sigmoid(x)
    return p, p + bias


def inverse_rms(x, eps=1e-6, **_):
    return torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def _rounded(x, stored=None, **_):
    """To the dtype `stored`, if one is given. The gradient is not rounded."""
    return x if stored is None else x + (x.to(stored) - x).detach()


def rms_norm(x, weight=None, *, weight_offset=0.0, round_before_weight=False, **options):
    normalised = x * inverse_rms(x, **options)
    if round_before_weight:
        normalised = _rounded(normalised, **options)
    return normalised if weight is None else normalised * (weight + weight_offset)


def add_rms_norm(x, residual, weight=None, residual2=None, **options):
    h = _rounded(x + residual if residual2 is None else x + residual + residual2, **options)
    return rms_norm(h, weight, **options), h


def gated_rms_norm(x, gate, weight=None, *, gate_first=False, **options):
    factor = act_of(**options)(gate)
    if gate_first:
        return rms_norm(x * factor, weight, **options)
    return rms_norm(x, weight, **options) * factor


def layer_norm(x, weight=None, bias=None, scale=None, shift=None, *, eps=1e-5, **_):
    y = add_bias(rms_norm(x - x.mean(-1, keepdim=True), weight, eps=eps), bias)
    y = y if scale is None else y + y * scale
    return y if shift is None else y + shift


def add_layer_norm(x, residual, weight=None, bias=None, gate=None, *modulation, **options):
    h = _rounded(residual + (x if gate is None else gate * x), **options)
    return layer_norm(h, weight, bias, *modulation, **options), h


def as_groups(x, groups):
    """[samples, groups, their elements]"""
    return x.reshape(x.shape[0], groups, x.shape[1:].numel() // groups)


def by_channel(vector, x):
    return vector if vector is None else vector.view(-1, *[1] * (x.ndim - 2))


def _then(y, x, weight, bias, scale=None, shift=None, **options):
    y = y if weight is None else y * by_channel(weight, x)
    y = y if bias is None else y + by_channel(bias, x)
    y = y if scale is None else y + y * scale
    return act_of(**options)(y if shift is None else y + shift)


def group_norm(x, groups, weight=None, bias=None, addend=None, *modulation, eps=1e-5, **options):
    n = layer_norm(as_groups(x if addend is None else x + addend, groups), eps=eps)
    return _then(n.reshape(x.shape), x, weight, bias, *modulation, **options)


def channel_rms_norm(x, weight=None, bias=None, *, eps=1e-6, **options):
    return _then(rms_norm(x.movedim(1, -1), eps=eps).movedim(-1, 1), x, weight, bias, **options)


def pairs(columns, interleaved=False, **_):
    """For each column: its partner, and -1 if it is the first of its pair, else 1."""
    firsts = range(0, columns, 2) if interleaved else range(columns // 2)
    partners, signs = [0] * columns, [1] * columns
    for first in firsts:
        second = first + (1 if interleaved else columns // 2)
        partners[first], partners[second], signs[first] = second, first, -1
    return torch.tensor(partners, dtype=torch.int64), torch.tensor(signs)


def rope(x, cos, sin, **options):
    columns = cos.shape[-1]
    partners, signs = (t.to(x.device) for t in pairs(columns, **options))
    rotated = x[..., :columns] * cos + signs * x.index_select(-1, partners) * sin
    return torch.cat([rotated, x[..., columns:]], -1)


def rms_norm_rope(x, cos, sin, weight=None, **options):
    return rope(rms_norm(x, weight, **options), cos, sin, **options)


def multi_add(x, weights=None):
    return (x if weights is None else x * weights[..., None]).sum(-2)


def normalize_sum(x, eps=1e-20, scale=1.0, **options):
    p = sigmoid(x) if options.get("sigmoid") else x
    return scale * p / (p.sum(-1, keepdim=True) + eps)


def _ranks(scores):
    """For each score, how many come before it: larger ones, and equal ones to its left."""
    order = torch.argsort(-scores, dim=-1, stable=True)
    return torch.argsort(order, dim=-1)


def choose_experts(scores, k, groups=1, top_groups=1, **_):
    """The indices, and the scores of the groups."""
    size = scores.shape[-1] // groups
    grouped = scores.unflatten(-1, (groups, size))
    of_group = torch.where(_ranks(grouped) < 2, grouped, 0).sum(-1)
    dropped = (_ranks(of_group) >= top_groups).repeat_interleave(size, dim=-1)
    return torch.argsort(_ranks(scores) + dropped * scores.shape[-1], dim=-1)[..., :k], of_group


def expert_weights(logits, indices, normalize=True, scale=1.0, **_):
    p = sigmoid(logits).gather(-1, indices)
    return normalize_sum(p, scale=scale) if normalize else p * scale


def sigmoid_topk(logits, bias=None, **options):
    indices, _ = choose_experts(add_bias(sigmoid(logits), bias).detach(), **options)
    return expert_weights(logits, indices, **options), indices


def softmax_topk(logits, *, k, normalize=True, scale=1.0):
    indices, _ = choose_experts(logits.detach(), k)
    p = torch.exp(logits - logits.detach().amax(-1, keepdim=True))
    chosen = p.gather(-1, indices)
    return scale * chosen / (chosen if normalize else p).sum(-1, keepdim=True), indices


def capped(logits, softcap=None, **_):
    return logits if softcap is None else softcap * tanh(logits / softcap)


def cross_entropy(logits, target, *, softcap=None, class_weight=None, z_loss=0, **options):
    z = capped(logits, softcap).reshape(target.numel(), logits.shape[-1])
    if logits.shape[-1] == 0:  # torch would divide the smoothing by the number of classes.
        options.pop("label_smoothing", None)
    weight = None if class_weight is None else class_weight.to(z.dtype)
    loss = F.cross_entropy(z, target.flatten(), weight, **options)
    reduction = options.get("reduction", "mean")
    if z_loss:
        counts = target.flatten() != options.get("ignore_index", -100)
        terms = z_loss * torch.where(counts, z.logsumexp(-1), 0).square()
        divisor = counts.sum() if reduction == "mean" else 1
        loss = loss + (terms if reduction == "none" else terms.sum() / divisor)
    return loss.view(target.shape) if reduction == "none" else loss


def cross_entropy_argmax(logits, target, **options):
    return cross_entropy(logits, target, **options), logits.argmax(-1)


LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344}


def quantise(z, out_dtype, rounding="even", qmin=None, qmax=None, **_):
    """The nearest value that `out_dtype` holds, in z's own dtype."""
    largest = LARGEST[out_dtype]
    z = z.clamp(-largest if qmin is None else qmin, largest if qmax is None else qmax)
    if out_dtype == torch.int8:
        tie = (z - z.trunc()).abs() == 0.5
        return torch.where(tie & (rounding == "away"), z + z.sign() / 2, z.round()).nan_to_num(0)
    info = torch.finfo(out_dtype)
    spacing = info.eps * torch.exp2(torch.log2(z.abs().clamp(min=info.tiny)).floor())
    return (z / spacing).round() * spacing


def dequantise(x, dequant_scale=None, row_scale=None):
    x = x if dequant_scale is None else x.to(dequant_scale.dtype) * dequant_scale
    return x if row_scale is None else x * row_scale


def before_quantising(x, up=None, bias=None, dequant_scale=None, row_scale=None, **options):
    x = dequantise(x, dequant_scale, row_scale)
    if up is not None or options.get("gated"):
        return gated_act(x, up, bias, **options)
    return bias_act(x, bias, **options)


def scaled_act(*inputs, **options):
    shift, smooth, scale = (*inputs, *[None] * 8)[5:8]
    z = add_bias(before_quantising(*inputs[:5], **options), shift)
    z = z if smooth is None else z * smooth
    return z if scale is None else quantise(z / scale.reshape(()), **options)


def group_maxima(magnitudes, group_size=None, **_):
    runs = magnitudes.split(group_size or max(magnitudes.shape[-1], 1), dim=-1)
    maxima = torch.stack([F.pad(run, (0, 1)).amax(-1) for run in runs], dim=-1)
    return maxima[..., : magnitudes.shape[-1]] if group_size else maxima


def scale_for(amax, out_dtype, min_amax=1e-10, pow2_scale=False, **_):
    scale = amax.clamp(min=min_amax) / LARGEST[out_dtype]
    return torch.exp2(torch.log2(scale.double()).ceil()).to(scale.dtype) if pow2_scale else scale


def by_column(scales, width, group_size=None, **_):
    return scales.repeat_interleave(group_size, dim=-1)[..., :width] if group_size else scales


def act_quant(*inputs, **options):
    z = before_quantising(*inputs, **options)
    scales = scale_for(group_maxima(z.abs(), **options), **options)
    return quantise(z / by_column(scales, z.shape[-1], **options), **options), scales

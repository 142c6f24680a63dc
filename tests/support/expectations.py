"""What a case's results and gradients must be, for any finite inputs.

A composite op may be off by its activation's error as it propagates, by a few float32 roundings of
its terms, and by one ulp of its result. Each family of ops has a function below that works out the
first two from a `Call`.
"""

import dataclasses
import functools
import math

import torch

from support import oracle
from support.bounds import (
    FLUSHED_BELOW,
    Bounded,
    activation_bounds,
    assert_none,
    assert_within,
    rounding,
    ulp,
)
from support.op_table import Case, Draw, as_tuple, class_weights, float_tensors, is_float


@dataclasses.dataclass
class Call:
    case: Case
    inputs: list  # Float tensors as float64 leaves on the CPU.
    results: list  # What the op gave, on the CPU.
    grads: list  # For each float result, in float64. Empty to check the values only.
    precision: torch.dtype  # Whose bounds an activation is held to.
    step_dtype: torch.dtype  # Of the first input.

    @property
    def settings(self):
        return self.case.settings

    def padded(self, count):
        return [*self.inputs, *[None] * count][:count]

    def back(self, outputs, grads):
        """The gradient of each float input. Through a sum or a view, it also carries errors."""
        leaves = float_tensors(self.inputs)
        pairs = [(o, g.expand(o.shape)) for o, g in zip(outputs, grads, strict=True)]
        outputs, grads = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
        return torch.autograd.grad(
            outputs, leaves, grads, retain_graph=True, materialize_grads=True
        )

    def gradients(self, operands, bounded):
        """From the gradients of full-size operands, which are sums and views of the inputs."""
        exact = self.back(operands, [b.exact for b in bounded])
        errors = self.back(operands, [b.error for b in bounded])
        terms = self.back(operands, [b.exact.abs() for b in bounded])
        size = max(operand.numel() for operand in operands)
        return [
            Bounded(g, error + rounding(self.precision, size / max(g.numel(), 1)) * term)
            for g, error, term in zip(exact, errors, terms, strict=True)
        ]


def _magnitudes(inputs):
    return [x.detach().abs() if is_float(x) else x for x in inputs]


def _exactly(x):
    return Bounded(x.detach(), torch.zeros_like(x))


def _product(a, b):
    error = a.error * b.exact.abs() + b.error * a.exact.abs() + a.error * b.error
    return Bounded(a.exact * b.exact, error)


def _rounded(call, bounded, terms=1):
    return Bounded(
        bounded.exact, bounded.error + rounding(call.precision, terms) * bounded.exact.abs()
    )


def _rounds_steps(call):
    return bool(call.settings.get("round_steps")) and call.step_dtype.itemsize == 2


def _stepped_sum(call, total):
    """x + bias. With `round_steps` it is known exactly, since an addition rounds correctly."""
    if not _rounds_steps(call):
        return total
    return _exactly(total.exact.float().to(call.step_dtype).double())


def _stepped(call, bounded):
    """With `round_steps`, after its rounding to 16 bits."""
    if not _rounds_steps(call):
        return bounded
    exact, error = bounded
    return Bounded(exact, error + ulp(exact.abs() + error, call.step_dtype) / 2)


def _act(call, x, x_error):
    name = call.settings.get("act") or "identity"
    function = oracle.act_of(**call.settings)
    return activation_bounds(name, function, x, call.precision, x_error, call.case.conditioned)


def _sigmoid(call, x):
    return activation_bounds("sigmoid", oracle.sigmoid, x.detach(), call.precision)


def _chain(call, operand, value, slope):
    gradients = [_product(_exactly(grad), slope) for grad in call.grads]
    return [value], gradients and call.gradients([operand], gradients)


def unary(call):
    (x,) = call.inputs
    case = call.case
    bounds = activation_bounds(
        case.activation, case.formula, x.detach(), call.precision, conditioned=case.conditioned
    )
    return _chain(call, x, *bounds)


def biased(call, inputs=None):
    x, bias = inputs or call.inputs
    total = oracle.add_bias(x, bias, **call.settings)
    error = rounding(call.precision) * oracle.add_bias(*_magnitudes([x, bias]), **call.settings)
    return _chain(call, total, *_act(call, *_stepped_sum(call, Bounded(total.detach(), error))))


def _passed(slope, x, x_error, limit):
    """`slope` where x is below the limit, 0 from there on, and either where x is too close."""
    unsure = (x - limit).abs() < x_error
    error = torch.where(unsure, slope.exact.abs() + slope.error, slope.error * (x < limit))
    return Bounded(slope.exact * (x < limit), error)


def gated(call, inputs=None, rounded_inputs=False):
    inputs = inputs or call.padded(3)
    settings, unit = call.settings, rounding(call.precision)
    operands = torch.broadcast_tensors(*oracle.gate_operands(*inputs, **settings))
    a, b = (x.detach() for x in operands)
    inexact = unit if inputs[2] is not None or rounded_inputs else 0
    a_error, b_error = (inexact * x for x in oracle.gate_operands(*_magnitudes(inputs), **settings))
    if inputs[2] is not None:
        a, a_error = _stepped_sum(call, Bounded(a, a_error))
        b, b_error = _stepped_sum(call, Bounded(b, b_error))
    limit, offset = settings.get("limit") or math.inf, settings.get("offset", 0)

    after = settings.get("limit_after")
    value, slope = _act(call, a if after else a.clamp(max=limit), a_error)
    slope = _passed(slope, *(value if after else (a, a_error)), limit)
    activated, linear = oracle.gate_factors(a, b, **settings)
    # With `round_steps`, the GELUs' 1 + erf and 1 + tanh cancel as eager's do.
    cancelled = unit * a.abs() * _rounds_steps(call)
    activated = _stepped(call, Bounded(activated, value.error + cancelled))
    linear = Bounded(linear, b_error + unit * ((linear - offset).abs() + abs(offset)))
    linear = _stepped(call, linear) if offset else linear
    if not call.grads:
        return [_product(activated, linear)], []
    grad = _exactly(call.grads[0])
    da = _product(_stepped(call, _product(grad, linear)), slope)
    db = _passed(_product(grad, activated), b.abs(), b_error, limit)
    return [_product(activated, linear)], call.gradients(operands, [da, db])


def arithmetic(call):
    shape = call.results[0].shape
    operands = [x.expand(shape) if is_float(x) else x for x in call.inputs]
    exact = call.case.formula(*operands)
    terms = exact.abs()
    if call.case.name == "add3":
        terms = sum(map(abs, operands))
    if call.case.name in ("add", "sub", "addcmul"):
        first = abs(operands[0])
        terms = first + (exact - operands[0]).abs()
    value = Bounded(exact.detach(), rounding(call.precision) * terms.detach())
    if not call.grads:
        return [value], []
    operands = float_tensors(operands)
    gradients = torch.autograd.grad(exact, operands, call.grads)
    return [value], call.gradients(operands, [_exactly(g) for g in gradients])


def biased_sigmoid(call):
    x, bias = call.inputs
    p, slope = _sigmoid(call, x)
    unit = rounding(call.precision)
    score = Bounded(p.exact + bias.detach(), p.error + unit * (p.exact + bias.detach().abs()))
    if not call.grads:
        return [p, score], []
    grad = Bounded(sum(call.grads), unit * sum(_magnitudes(call.grads)))
    gradients = [_product(grad, slope), _exactly(call.grads[1])]
    return [p, score], call.gradients([x, bias.expand(x.shape)], gradients)


def _sum(call, *terms):
    """Of bounded values, which may cancel."""
    error = sum(t.error + rounding(call.precision) * t.exact.abs() for t in terms)
    return Bounded(sum(t.exact for t in terms), error)


def _mean(bounded):
    return Bounded(*[t.mean(-1, keepdim=True) for t in bounded])


def _norm(call, x, weight, x_dtype, grad=None):
    """y, and if a gradient is given, those of x and of the weight at each element.

    x and `grad`, which stands in for the call's own, may be bounded.
    """
    x, x_error = x if isinstance(x, Bounded) else (x, 0)
    offset = call.settings.get("weight_offset", 0)
    inverse = oracle.inverse_rms(x, **call.settings)
    drift = inverse**2 * (x.abs() * x_error).mean(-1, keepdim=True)  # Of the inverse, relative.
    unit = rounding(call.precision, x.shape[-1]) + drift
    n = Bounded(x * inverse, (unit * x.abs() + x_error) * inverse)
    stored = n
    if call.settings.get("round_before_weight"):
        stored = Bounded(n.exact, n.error + ulp(n.exact, x_dtype) / 2)
    weight = torch.ones_like(x) if weight is None else weight.detach()
    factor = Bounded(weight + offset, rounding(call.precision) * (weight.abs() + abs(offset)))
    y = _product(stored, factor)
    if not call.grads:
        return y, None, None
    grad = grad or _exactly(call.grads[0])
    dn = _rounded(call, _product(grad, factor), x.shape[-1])
    along = _product(n, _mean(_product(dn, n)))
    exact = inverse * (dn.exact - along.exact)
    dx = Bounded(exact, inverse * (dn.error + along.error) + drift * exact.abs())
    return y, dx, _product(grad, stored)


def _of_given(call, shape, *pairs):
    """The gradients, from (input or None, its gradient at each element of `shape`)."""
    given = [(x.expand(*shape[:-1], g.exact.shape[-1]), g) for x, g in pairs if x is not None]
    return call.gradients(*zip(*given, strict=True))


def _with_weight(call, operand, gradient, weight, weight_gradient):
    if weight is None:
        return call.gradients([operand], [gradient])
    return call.gradients([operand, weight.expand(operand.shape)], [gradient, weight_gradient])


def rms_norm(call, dtype):
    x, weight = call.padded(2)
    y, dx, dweight = _norm(call, x.detach(), weight, dtype)
    return [y], call.grads and _with_weight(call, x, dx, weight, dweight)


def add_rms_norm(call):
    """y is held to the norm of the h that came with it."""
    x, residual, weight, residual2 = call.padded(4)
    addends = float_tensors([x, residual, residual2])
    total, h = sum(addends), call.results[1]
    y, dx, dweight = _norm(call, h.double(), weight, h.dtype)
    values = [y, Bounded(total.detach(), rounding(call.precision) * sum(_magnitudes(addends)))]
    if not call.grads:
        return values, []
    exact = dx.exact + call.grads[1]
    # Addends of other shapes or dtypes get their gradients from h's, which has been rounded.
    alike = all(addend.shape == h.shape for addend in addends) and call.precision == h.dtype
    error = dx.error + rounding(call.precision) * call.grads[1].abs()
    dh = Bounded(exact, error if alike else error + ulp(exact, h.dtype))
    return values, _with_weight(call, total, dh, weight, dweight)


def gated_rms_norm(call, dtype):
    x, gate, weight = call.padded(3)
    factor, slope = _act(call, gate.detach(), 0.0)
    grad = call.grads and _exactly(call.grads[0])
    if call.settings.get("gate_first"):
        y, dz, dweight = _norm(call, _rounded(call, _product(_exactly(x), factor)), weight, dtype)
        dx, dfactor = grad and _product(dz, factor), grad and _product(dz, _exactly(x))
    else:
        normed, dx, dweight = _norm(
            call, x.detach(), weight, dtype, grad and _product(grad, factor)
        )
        y, dfactor = _product(normed, factor), grad and _product(grad, normed)
    if not call.grads:
        return [y], []
    return [y], _of_given(
        call, x.shape, (x, dx), (gate, _product(dfactor, slope)), (weight, dweight)
    )


def _layer_norm(call, x, weight, bias, scale, shift, grad=None):
    """y, the gradient of x, and the other inputs with their gradients at each element."""
    unit = rounding(call.precision, x.shape[-1])
    centred = x - x.mean(-1, keepdim=True)
    # The mean is corrected by that of the deviations, so x's own size counts only in second order.
    error = unit * (centred.abs() + unit * x.abs()).mean(-1, keepdim=True)
    error = error + ulp(x.abs().mean(-1, keepdim=True), torch.float64)  # The oracle's own mean.
    call = dataclasses.replace(call, case=dataclasses.replace(call.case, implied={"eps": 1e-5}))
    zero = torch.zeros_like(x)
    b, s, t = (_exactly(zero if v is None else zero + v) for v in (bias, scale, shift))
    factor = _sum(call, _exactly(zero + 1), s)
    grad = grad or (call.grads and _exactly(call.grads[0]))
    daffine = grad and _product(grad, factor)
    weighted, dcentred, dweight = _norm(call, Bounded(centred, error), weight, None, daffine)
    affine = _sum(call, weighted, b)
    y = _sum(call, _product(affine, factor), t)
    if not call.grads:
        return y, None, None
    mean = _mean(_rounded(call, dcentred, x.shape[-1]))
    dx = Bounded(dcentred.exact - mean.exact, dcentred.error + mean.error)
    return (
        y,
        dx,
        [(weight, dweight), (bias, daffine), (scale, _product(grad, affine)), (shift, grad)],
    )


def layer_norm(call):
    x, *others = call.padded(5)
    y, dx, pairs = _layer_norm(call, x.detach(), *others)
    return [y], call.grads and _of_given(call, x.shape, (x, dx), *pairs)


def add_layer_norm(call):
    """y is held to the norm of the h that came with it."""
    x, residual, weight, bias, gate, scale, shift = call.padded(7)
    h = call.results[1]
    factor = _exactly(torch.ones_like(x) if gate is None else gate)
    y, dx, pairs = _layer_norm(call, h.double(), weight, bias, scale, shift)
    values = [y, _sum(call, _product(factor, _exactly(x)), _exactly(residual))]
    if not call.grads:
        return values, []
    exact, error = _sum(call, dx, _exactly(call.grads[1]))
    # The other gradients come from h's, which has been rounded.
    dh = Bounded(exact, error + ulp(exact, h.dtype))
    pairs += [(x, _product(dh, factor)), (residual, dh), (gate, _product(dh, _exactly(x)))]
    return values, _of_given(call, h.shape, *pairs)


def _activated_rows(call, as_rows, norm):
    """`norm(call, gradient)` gives its bounded result, and pairs of an operand and its gradient."""
    forward = dataclasses.replace(call, grads=[])
    value, slope = _act(call, *norm(forward, None)[0])
    shape = call.inputs[0].shape
    places = as_rows(torch.arange(shape.numel()).view(shape)).flatten().argsort()
    y = Bounded(*[t.flatten()[places].view(shape) for t in value])
    if not call.grads:
        return [y], []
    pairs = norm(call, _product(_exactly(as_rows(call.grads[0])), slope))[1]
    return [y], call.gradients(*zip(*[pair for pair in pairs if pair[0] is not None], strict=True))


def group_norm(call):
    x, groups, weight, bias, addend, scale, shift = call.padded(7)

    def as_rows(t):
        return t if t is None else oracle.as_groups(t.expand(x.shape), groups)

    total = as_rows(x if addend is None else x + addend)
    others = [
        *map(as_rows, (oracle.by_channel(weight, x), oracle.by_channel(bias, x), scale, shift))
    ]

    def norm(call, grad):
        z, dx, pairs = _layer_norm(call, total.detach(), *others, grad)
        return z, grad and [(total, dx), *pairs]

    return _activated_rows(call, as_rows, norm)


def channel_rms_norm(call):
    def as_rows(t):
        return t if t is None else t.expand(call.inputs[0].shape).movedim(1, -1)

    x, *vectors = call.padded(3)
    x, weight, bias = map(as_rows, (x, *(oracle.by_channel(v, x) for v in vectors)))

    def norm(call, grad):
        z, dx, dweight = _norm(call, x.detach(), weight, None, grad)
        z = z if bias is None else _sum(call, z, _exactly(bias))
        return z, [(x, dx), (weight, dweight), (bias, grad)]

    return _activated_rows(call, as_rows, norm)


def _turned(call, x, columns):
    """A bounded (-b, a) for each pair (a, b)."""
    partners, signs = oracle.pairs(columns, **call.settings)
    return Bounded(x.exact[..., partners] * signs, x.error[..., partners])


def _leading(x, columns):
    return Bounded(*[t[..., :columns] for t in x])


def _with_rest(leading, x):
    """`leading`, followed by the later columns of x."""
    columns = leading.exact.shape[-1]
    return Bounded(*[torch.cat([a, b[..., columns:]], -1) for a, b in zip(leading, x, strict=True)])


def _rotary(call, before):
    """`before(gradient)` gives what is rotated, and the inputs behind it with their gradients."""
    x, cos, sin = call.inputs[:3]
    columns, c, s = cos.shape[-1], _exactly(cos), _exactly(sin)
    grad = dz = None
    if call.grads:
        grad = _leading(_exactly(call.grads[0]), columns)
        back = _turned(call, _product(grad, _exactly(-sin)), columns)
        dz = _with_rest(_sum(call, _product(grad, c), back), _exactly(call.grads[0]))
    z, pairs = before(dz)
    own, turned = _leading(z, columns), _turned(call, z, columns)
    y = _with_rest(_sum(call, _product(own, c), _product(turned, s)), z)
    if not call.grads:
        return [y], []
    return [y], _of_given(
        call, x.shape, *pairs, (cos, _product(grad, own)), (sin, _product(grad, turned))
    )


def rope(call):
    return _rotary(call, lambda grad: (_exactly(call.inputs[0]), [(call.inputs[0], grad)]))


def rms_norm_rope(call, dtype):
    x, _, _, weight = call.padded(4)

    def before(grad):
        z, dx, dweight = _norm(call, x.detach(), weight, dtype, grad)
        return z, [(x, dx), (weight, dweight)]

    return _rotary(call, before)


def multi_add(call):
    x, weights = call.padded(2)
    terms = oracle.multi_add(*_magnitudes([x, weights]))
    exact = oracle.multi_add(x, weights).detach()
    value = Bounded(exact, rounding(call.precision, x.shape[-2]) * terms)
    if not call.grads:
        return [value], []
    grad = call.grads[0].unsqueeze(-2)
    weights = None if weights is None else weights.unsqueeze(-1)
    dx = _exactly(grad.expand(x.shape) if weights is None else grad * weights)
    return [value], _with_weight(call, x, dx, weights, _exactly(grad * x))


def _row_sums(call, bounded):
    terms = _rounded(call, bounded, bounded.exact.shape[-1])
    return Bounded(*[t.sum(-1, keepdim=True) for t in terms])


def _shares(call, x, p, slope):
    total = _row_sums(call, p)
    inverse = 1 / (total.exact + call.settings.get("eps", 1e-20))
    inverse = Bounded(inverse, total.error * inverse**2)
    scaled = _product(
        inverse, _exactly(torch.tensor(call.settings.get("scale", 1.0), dtype=x.dtype))
    )
    value = _rounded(call, _product(p, scaled))
    if not call.grads:
        return [value], []
    grad = _rounded(call, _exactly(call.grads[0]))
    mean = _product(_row_sums(call, _product(grad, p)), inverse)
    dp = _product(Bounded(grad.exact - mean.exact, grad.error + mean.error), scaled)
    return [value], call.gradients([x], [_product(dp, slope)])


def normalize_sum(call):
    (x,) = call.inputs
    plain = _exactly(x), _exactly(torch.ones_like(x))
    return _shares(call, x, *(_sigmoid(call, x) if call.settings.get("sigmoid") else plain))


def _check_experts(call, logits, bias):
    """Scores closer than their errors may come in either order."""
    indices = call.results[1]
    scores = oracle.add_bias(oracle.sigmoid(logits), bias)
    best, of_group = oracle.choose_experts(scores, **call.settings)
    assert indices.dtype == torch.int64 and indices.shape == best.shape
    assert (indices.sort().values.diff() > 0).all(), "an expert is chosen twice"
    error = 4 * rounding(call.precision) * (1 + scores.abs().amax(-1, keepdim=True))
    kept = call.settings.get("top_groups", 1)
    last_kept_and_next = of_group.sort(descending=True).values[..., kept - 1 : kept + 1]
    groups_tie = (last_kept_and_next.diff().abs() <= error).any(-1, keepdim=True)
    wrong = ((scores.gather(-1, indices) - scores.gather(-1, best)).abs() > error) & ~groups_tie
    assert_none(wrong, "indices", got=indices, not_=best)


def sigmoid_topk(call):
    logits, bias = call.padded(2)
    _check_experts(call, logits.detach(), None if bias is None else bias.detach())
    chosen = logits.gather(-1, call.results[1])
    p, slope = _sigmoid(call, chosen)
    if call.settings.get("normalize", True):
        return _shares(call, chosen, p, slope)
    scale = _exactly(torch.tensor(call.settings.get("scale", 1.0), dtype=torch.float64))
    return _chain(call, chosen, _rounded(call, _product(p, scale)), _product(slope, scale))


def _exponential(call, x):
    """Of a bounded x of at most 0. Its own rounding counts as an error of x."""
    p = x.exact.exp()
    relative = x.error + rounding(call.precision) * (1 + x.exact.abs())
    return Bounded(p, p * relative + FLUSHED_BELOW)


def softmax_topk(call):
    (logits,) = call.inputs
    indices, (best, _) = call.results[1], oracle.choose_experts(logits.detach(), call.settings["k"])
    assert_none(indices != best, "indices", got=indices, not_=best)
    call = dataclasses.replace(call, case=dataclasses.replace(call.case, implied={"eps": 0}))
    normalize = call.settings.get("normalize", True)
    x = logits.gather(-1, indices) if normalize else logits
    p = _exponential(call, _exactly(x - logits.gather(-1, indices[..., :1])))
    if normalize:
        return _shares(call, x, p, p)
    call.grads = [torch.zeros_like(x).scatter(-1, indices, grad) for grad in call.grads]
    (value,), gradients = _shares(call, x, p, p)
    return [Bounded(*[t.gather(-1, indices) for t in value])], gradients


def cross_entropy(call):
    logits, target = call.inputs
    settings, classes = call.settings, logits.shape[-1]
    counts = target != settings.get("ignore_index", -100)
    divisor = counts.sum() if settings.get("reduction", "mean") == "mean" else 1
    exact = as_tuple(call.case.formula(logits, target))[0]
    if classes == 0:
        return [_exactly(exact)], call.grads and [_exactly(logits)]
    unit, smoothing = rounding(call.precision, classes), settings.get("label_smoothing", 0)
    z = oracle.capped(logits.detach(), **settings)
    z_error = (
        2 * rounding(call.precision) * z.abs().amax(-1, keepdim=True) * ("softcap" in settings)
    )
    log_p = z.log_softmax(-1)
    wanted = (1 - smoothing) * (torch.arange(classes) == target[..., None]).double()
    wanted += smoothing / classes
    weight, mass = 1, torch.ones_like(z_error)  # The second multiplies p in the gradient.
    if call.case.variant == "weighted":
        weight = class_weights(classes).double()
        if settings.get("reduction", "mean") == "mean":
            weight = weight / weight[target[counts]].mean()
        wanted = wanted * weight
        mass = wanted.sum(-1, keepdim=True)
    terms = (wanted * log_p.abs()).sum(-1) + mass[..., 0] + smoothing * (weight * z).abs().mean(-1)
    z_loss, log_total = settings.get("z_loss", 0), z.logsumexp(-1, keepdim=True).abs()
    terms = terms + z_loss * (log_total * (log_total + 2))[..., 0]
    mass = mass + 2 * z_loss * (log_total + 1)
    error = (unit * terms + 2 * (mass * z_error)[..., 0]) * counts
    if settings.get("reduction") != "none":
        error = (error + rounding(call.precision, target.numel()) * terms * counts).sum() / divisor
    values = [Bounded(exact.detach(), error)]
    if not call.grads:
        return values, []
    (gradient,) = torch.autograd.grad(exact, logits, call.grads[0])
    p = _exponential(call, Bounded(log_p, unit + 2 * z_error))
    size = torch.where(counts, call.grads[0].abs() / divisor, 0)[..., None]
    error = size * (mass * p.error + rounding(call.precision) * (mass * p.exact + wanted))
    if "softcap" in settings:  # The derivative of tanh is conditioned by its argument.
        error += (
            rounding(call.precision)
            * gradient.abs()
            * (2 + 2 * logits.detach().abs() / settings["softcap"])
        )
    return values, [Bounded(gradient, error)]


def cross_entropy_argmax(call):
    found, expected = call.results[1], call.inputs[0].argmax(-1)
    assert_none(found != expected, "argmax", got=found, not_=expected)
    return cross_entropy(call)


def _before_quantising(call):
    x, up, bias, dequant_scale, row_scale = call.padded(5)
    x = oracle.dequantise(x, dequant_scale, row_scale)
    if up is not None or call.settings.get("gated"):
        return gated(call, [x, up, bias], rounded_inputs=dequant_scale is not None)[0][0]
    return biased(call, [x, bias])[0][0]


def _assert_between(actual, bounded, step, what):
    """For a result that is a rising step function of an inexact value."""
    low, high = step(bounded.exact - bounded.error), step(bounded.exact + bounded.error)
    assert actual.shape == low.shape, f"{what} has shape {actual.shape}"
    got = actual.double()
    assert_none(~((low <= got) & (got <= high)), what, got=got, low=low, high=high)


def _check_quantised(call, z, scale):
    quotient = _rounded(call, _product(z, _exactly(1 / scale)))
    quantise = functools.partial(oracle.quantise, **call.settings)
    _assert_between(call.results[0], quotient, quantise, "q")


def scaled_act(call):
    shift, smooth, scale = (x if x is None else x.detach() for x in call.padded(8)[5:])
    z = _before_quantising(call)
    if shift is not None:
        z = Bounded(
            z.exact + shift, z.error + rounding(call.precision) * (z.exact.abs() + shift.abs())
        )
    if smooth is not None:
        z = _rounded(call, _product(z, _exactly(smooth)))
    if scale is None:
        return [z], []
    _check_quantised(call, z, scale.reshape(()))
    return [], []


def act_quant(call):
    """q is held to the scales that came with it."""
    z, scales = _before_quantising(call), call.results[1]
    _check_quantised(call, z, oracle.by_column(scales.double(), z.exact.shape[-1], **call.settings))
    # A maximum moves no further than the element that moves most.
    errors = z.error + rounding(torch.float32) * (
        z.exact.abs() + call.settings.get("min_amax", 1e-10)
    )
    floor = call.settings.get("min_amax", 1e-10)
    amax, error = (oracle.group_maxima(t, **call.settings) for t in (z.exact.abs(), errors))
    amax = Bounded(amax.clamp(min=floor), error + rounding(torch.float32) * floor)
    scale_for = functools.partial(oracle.scale_for, **call.settings | {"min_amax": 0})
    _assert_between(scales, amax, scale_for, "scale")
    return [], []


def _on_cpu(x):
    if not isinstance(x, torch.Tensor):
        return x
    x = x.detach().cpu()
    return x.to(torch.float64, copy=True).requires_grad_() if is_float(x) else x


def _bounds(case, inputs, results, grads, dtypes):
    precision = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    grads = [grad.cpu().double() for grad in grads]
    call = Call(
        case,
        [_on_cpu(x) for x in inputs],
        results,
        grads,
        precision,
        inputs[0].dtype if is_float(inputs[0]) else torch.float32,
    )
    if case.name in ("rms_norm", "rms_norm_rope"):
        return globals()[case.name](call, inputs[0].dtype)
    if case.name == "gated_rms_norm":
        return gated_rms_norm(call, torch.result_type(*inputs[:2]))
    by_family = {"unary": unary, "bias": biased, "gated": gated, "arithmetic": arithmetic}
    return (by_family.get(case.family) or globals()[case.name])(call)


def _assert_rounded(actual, bounded, what):
    exact, error = bounded
    assert_within(actual, Bounded(exact, error + ulp(exact, actual.dtype)), what)


def check_results(case, inputs, results):
    results = [r.detach().cpu() for r in as_tuple(results)]
    given = inputs[0].dtype if is_float(inputs[0]) else torch.float32
    if results[0].dtype in oracle.LARGEST:
        dtypes = [given, torch.float32]
    else:
        all_double = all(x.dtype == torch.float64 for x in float_tensors(inputs))
        dtypes = [results[0].dtype, torch.float64 if all_double else torch.float32]
    values, _ = _bounds(case, inputs, results, [], dtypes)
    for i, (actual, bounded) in enumerate(zip(results, values, strict=False)):
        _assert_rounded(actual, bounded, f"{case.id}: result {i}")


def check_gradients(case, inputs, results, grads, gradients):
    """`grads` has one for each float result, and `gradients` one or None for each float input."""
    results = [r.detach().cpu() for r in as_tuple(results)]
    leaves = float_tensors(inputs)
    dtypes = [x.dtype for x in leaves + float_tensors(results)]
    _, expected = _bounds(case, inputs, results, grads, dtypes)
    for i, (x, actual, bounded) in enumerate(zip(leaves, gradients, expected, strict=True)):
        if actual is None:
            assert not x.requires_grad or not bounded.exact.any(), f"gradient {i} is missing"
            continue
        assert actual.dtype == x.dtype, f"{case.id}: gradient {i} is {actual.dtype}"
        _assert_rounded(actual, bounded, f"{case.id}: gradient {i}")


def draw_grads(results, seed=1):
    return [
        Draw(r.device, r.dtype, seed + i)(r.shape)
        for i, r in enumerate(float_tensors(as_tuple(results)))
    ]


def gradients_of(inputs, results, grads):
    """One for each float input: None if it needs or gets none."""
    wanted = [x for x in float_tensors(inputs) if x.requires_grad]
    outputs = float_tensors(as_tuple(results))
    pairs = [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]
    found = [None] * len(wanted)
    if pairs:
        outputs, grads = zip(*pairs, strict=True)
        found = list(torch.autograd.grad(outputs, wanted, grads, allow_unused=True))
    return [found.pop(0) if x.requires_grad else None for x in float_tensors(inputs)]


def check(case, inputs, function=None, **keywords):
    """Runs a case forward, and backward if an input needs a gradient. Returns its results."""
    results = (function or case.fused)(*inputs, **keywords)
    check_results(case, inputs, results)
    if case.differentiable and any(x.requires_grad for x in float_tensors(inputs)):
        grads = draw_grads(results)
        check_gradients(case, inputs, results, grads, gradients_of(inputs, results, grads))
    return results

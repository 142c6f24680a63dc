"""The functions that hold matrix products, and what their results and gradients must be.

Each is an op of the table between two steps that only multiply and add. Their inputs are -1, 0 or 1
times a power of two. So in every dtype and on every route the op gets exact operands and an exact
gradient, and its own bounds can be carried through the two steps.
"""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F

import fusewise
from support import op_table as table
from support.bounds import Bounded, rounding, ulp
from support.expectations import _assert_rounded, _bounds, _magnitudes, _on_cpu, gradients_of
from support.op_table import Case, float_tensors, is_float


@dataclasses.dataclass(frozen=True)
class Product:
    name: str
    op: Case
    inputs: list  # The positional arguments, on the CPU.
    before: Callable  # (*inputs) -> the op's inputs.
    after: Callable = lambda h, *inputs: h  # (the op's result, *inputs) -> the result.

    @property
    def id(self):
        return f"{self.name} around {self.op.id}"

    def fused(self, *inputs):
        return table.as_tuple(getattr(fusewise, self.name)(*inputs, **self.op.options))[0]


def ternary(draw, shape, scale=1.0):
    return (draw(shape) / 2).round().clamp(-1, 1) * scale


def _layer(draw, shape, biased=False):
    """A weight, and a bias or None."""
    return ternary(draw, shape, 1 / 4), ternary(draw, shape[:-1], 1 / 4) if biased else None


def linear_act(draw, rows, hidden, inner, biased, **options):
    def before(x, weight, bias):
        return F.linear(x, weight, bias), x.new_zeros(inner)

    inputs = [ternary(draw, (*rows, hidden)), *_layer(draw, (inner, hidden), biased)]
    return Product("linear_act", table.biased("bias_act", **options), inputs, before)


def gated_linear(draw, rows, inner, outputs, form, biased, **options):
    def before(x, up, *_):
        return x, up

    def after(h, x, up, weight, bias):
        return F.linear(h, weight, bias)

    op = table.gated("gated_act", form, **options)
    x, up = [*op.inputs(draw, (*rows, inner)), None][:2]  # They need not be ternary.
    inputs = [x, up, *_layer(draw, (outputs, inner), biased)]
    return Product("gated_linear", op, inputs, before, after)


def gated_mlp(draw, rows, hidden, inner, outputs, form, **options):
    def before(x, gate, up, _):
        return F.linear(x, gate), None if up is None else F.linear(x, up)

    def after(h, x, gate, up, down):
        return F.linear(h, down)

    packed = form == "packed"
    shapes = [(inner * (1 + packed), hidden), None if packed else (inner, hidden), (outputs, inner)]
    inputs = [ternary(draw, (*rows, hidden)), *(s and _layer(draw, s)[0] for s in shapes)]
    return Product("gated_mlp", table.gated("gated_act", form, **options), inputs, before, after)


def linear_cross_entropy(draw, rows, hidden, classes, biased, **options):
    def before(x, weight, target, bias):
        return F.linear(x, weight, bias), target

    weight, bias = _layer(draw, (classes, hidden), biased)
    target = draw.targets(rows, classes, options.get("ignore_index", -100))
    inputs = [ternary(draw, (*rows, hidden)), weight, target, bias]
    return Product("linear_cross_entropy", table.loss(**options), inputs, before)


def gated_experts(draw, tokens, hidden, inner, experts, k, biases, weights_dtype, **options):
    """Some indices repeat within a token, and some name no expert."""
    indices = draw.targets((tokens, k), experts + 1, -1)
    chosen = (indices[..., None] == torch.arange(experts)).double()

    def before(x, indices, weights, gate_up, down, gate_up_bias, down_bias):
        every = torch.einsum("th,eih->tei", x, gate_up)
        return (chosen @ (every if gate_up_bias is None else every + gate_up_bias),)

    def after(h, x, indices, weights, gate_up, down, gate_up_bias, down_bias):
        shares = chosen * weights[..., None]
        y = torch.einsum("tei,ehi->th", shares.mT @ h, down)
        return y if down_bias is None else y + shares.sum(1) @ down_bias

    gate_up, gate_up_bias = _layer(draw, (experts, 2 * inner, hidden), biases[0])
    down, down_bias = _layer(draw, (experts, hidden, inner), biases[1])
    weights = ternary(draw, (tokens, k), 1 / 2).to(weights_dtype)
    x = ternary(draw, (tokens, hidden))
    inputs = [x, indices, weights, gate_up, down, gate_up_bias, down_bias]
    return Product("gated_experts", table.gated("gated_act", **options), inputs, before, after)


def _around(product, inputs, grad, h, *operand_gradients):
    """The result and each float input's gradient, from the op's result and its gradients."""
    inputs = [_on_cpu(x) for x in inputs]
    y = product.after(h, *inputs)
    pairs = zip(
        [y, *float_tensors(product.before(*inputs))], [grad, *operand_gradients], strict=True
    )
    total = sum((output * gradient).sum() for output, gradient in pairs)
    return [y.detach(), *torch.autograd.grad(total, float_tensors(inputs), materialize_grads=True)]


def expectations(product, draw, value_error=0.0):
    """A gradient to pass back, and the bounds of the result and of each float input's gradient.

    The op's result may be off by a further `value_error` times its first operand.
    """
    dtype = product.inputs[0].dtype
    inputs = [_on_cpu(x) for x in product.inputs]
    operands = [x.detach() if is_float(x) else x for x in product.before(*inputs)]
    h = product.op.formula(*operands).requires_grad_()
    y = product.after(h, *inputs)
    grad = ternary(draw, y.shape).double()

    narrow = [x.to(dtype) if is_float(x) else x for x in operands]
    (value,), gradients = _bounds(product.op, narrow, [], torch.autograd.grad(y, h, grad), [dtype])
    if value_error:
        value = Bounded(value.exact, value.error + value_error * operands[0].abs())
    (h_dtype,) = product.op.result_dtypes(dtype)
    exact = [b.exact for b in (value, *gradients)]
    # One rounding where they are stored, and one of a partial sum that they are in.
    errors = [value.error + ulp(value.exact, h_dtype)]
    errors += [b.error + ulp(b.exact, dtype) for b in gradients]

    sizes = _magnitudes(exact)
    terms, widened = (
        _around(product, _magnitudes(inputs), grad.abs(), *each)
        for each in (sizes, map(torch.add, sizes, errors))
    )
    unit = rounding(dtype, max(x.numel() for x in float_tensors(inputs)))
    found = zip(_around(product, inputs, grad, *exact), terms, widened, strict=True)
    return grad.to(h_dtype), [Bounded(e, wide - term + unit * term) for e, term, wide in found]


def check_product(product, inputs, grad, expected, what):
    """Runs it forward, and backward if an input needs a gradient."""
    result = product.fused(*inputs)
    assert result.dtype == grad.dtype, f"{what}: the result is {result.dtype}"
    _assert_rounded(result, expected[0], f"{what}: result")
    gradients = gradients_of(inputs, result, [grad])
    for i, (x, gradient) in enumerate(zip(float_tensors(inputs), gradients, strict=True)):
        if x.requires_grad:
            assert gradient is not None, f"{what}: gradient {i} is missing"
            _assert_rounded(gradient, expected[1 + i], f"{what}: gradient {i}")

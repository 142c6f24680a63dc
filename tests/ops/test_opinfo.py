"""PyTorch's own sample and reference inputs, through each op that has a namesake in torch."""

import functools
import math

import pytest
import torch

import fusewise
from support.expectations import check
from support.op_table import FLOATS, Draw, arithmetic, each_dtype, float_tensors, is_float, unary

pytest.importorskip("expecttest")

IN_TORCH = ["abs", "sign", "neg", "square", "sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid"]
IN_FUNCTIONAL = [
    "relu",
    "relu6",
    "hardsigmoid",
    "hardswish",
    "silu",
    "mish",
    "softplus",
    "leaky_relu",
    "elu",
    "gelu",
]
ARITHMETIC = ["add", "sub", "mul", "div", "maximum", "minimum", "addcmul"]
OUR_KEYWORDS = {
    "leaky_relu": "negative_slope",
    "elu": "alpha",
    "gelu": "approximate",
    "addcmul": "value",
}
# Here torch gives NaN at an infinity, and fusewise the limit.
WITH_LIMITS = {"silu", "mish", "gelu", "hardswish"}


@pytest.fixture(scope="module")
def op_infos():
    # Importing torch's test tools freezes the flags of torch.backends for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.variant_test_name in ("", "no_rounding_mode")]
    return {info.name: info for info in infos}


def samples(info, name, device, dtype):
    """The inputs and the keywords, less those keywords that fusewise lacks, such as add's alpha."""
    # Reference inputs begin with the sample inputs, and each is seeded by torch.
    for sample in info.reference_inputs(device, dtype):
        inputs = [sample.input, *sample.args] if name in ARITHMETIC else [sample.input]
        keywords = {key: v for key, v in sample.kwargs.items() if key == OUR_KEYWORDS.get(name)}
        real = all(is_float(x) or isinstance(x, float | int) for x in inputs)
        if real and float_tensors(inputs):
            yield inputs, keywords


def tame(x):
    """Far from where a float32 step of a composite op could overflow or lose its precision."""
    magnitude = torch.as_tensor(x).double().abs()
    return bool(((magnitude == 0) | ((magnitude > 1e-9) & (magnitude < 1e9))).all())


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", IN_TORCH + IN_FUNCTIONAL + ARITHMETIC)
def test_namesake(name, dtype, device, op_infos):
    info = op_infos[f"nn.functional.{name}" if name in IN_FUNCTIONAL else name]
    count = 0
    for inputs, keywords in samples(info, name, device, dtype):
        count += 1
        ours = getattr(fusewise, name)(*inputs, **keywords)
        assert ours.dtype == info.op(*inputs, **keywords).dtype
        wide = torch.promote_types(ours.dtype, torch.float32)
        theirs = info.op(*[x.to(wide) if is_float(x) else x for x in inputs], **keywords)
        if name in WITH_LIMITS:
            x = inputs[0].to(wide)
            # torch's gelu also overflows on its way to a result near the largest float.
            theirs = torch.where(x > 1e30, x, torch.where(x == -math.inf, 0, theirs))
        torch.testing.assert_close(ours, theirs.to(ours.dtype), equal_nan=True)

        if ours.numel() < 10**4 and all(map(tame, [*inputs, ours])):
            case = (arithmetic if name in ARITHMETIC else unary)(name, **keywords)
            check(case, [x.detach().requires_grad_() if is_float(x) else x for x in inputs])
    assert count > 0


def assert_same_with_gradients(ours, theirs, tensors):
    """Both take `tensors`. torch computes in float64."""
    found = []
    for function, dtype in ((ours, tensors[0].dtype), (theirs, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
        y = function(*leaves)
        grad = Draw(y.device, tensors[0].dtype)(y.shape).to(y.dtype)
        found.append([y, *torch.autograd.grad(y, leaves, grad)])
    for value, exact in zip(*found, strict=True):
        # A gradient is a difference of terms as large as the incoming one.
        scale = max([1, *exact.abs().nan_to_num(0, 0).flatten().tolist()])
        atol = 32 * torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps * scale
        rtol = torch.finfo(value.dtype).eps
        torch.testing.assert_close(value.double(), exact, rtol=rtol, atol=atol, equal_nan=True)


@each_dtype(FLOATS)
def test_layer_norm(dtype, device, op_infos):
    """Less the samples with a negative eps, which is an error here."""
    info = op_infos["nn.functional.layer_norm"]
    inputs = [s for s in info.reference_inputs(device, dtype) if s.kwargs.get("eps", 0) >= 0]
    assert inputs
    for sample in inputs:
        shape, weight, bias = (*sample.args, None, None)[:3]
        given = {name: x for name, x in (("weight", weight), ("bias", bias)) if x is not None}

        def ours(x, *affine, shape=shape, given=given, options=sample.kwargs):
            flat = {name: value.flatten() for name, value in zip(given, affine, strict=True)}
            return fusewise.layer_norm(x.flatten(-len(shape)), **flat, **options).view(x.shape)

        def theirs(x, *affine, shape=shape, given=given, options=sample.kwargs):
            # The shift changes nothing, but without it torch's gradients cancel badly.
            x = x - x.mean(tuple(range(-len(shape), 0)), keepdim=True)
            return info.op(x, shape, **dict(zip(given, affine, strict=True)), **options)

        assert_same_with_gradients(ours, theirs, [sample.input, *given.values()])


@each_dtype(FLOATS)
def test_cross_entropy(dtype, device, op_infos):
    """Less the samples with class weights, or with probabilities for targets."""
    info = op_infos["nn.functional.cross_entropy"]
    inputs = [
        sample
        for sample in info.reference_inputs(device, dtype)
        if "weight" not in sample.kwargs and not is_float(sample.args[0])
    ]
    assert inputs
    for sample in inputs:
        options = {"target": sample.args[0], **sample.kwargs}
        assert_same_with_gradients(
            lambda x, options=options: fusewise.cross_entropy(x.movedim(1, -1), **options),
            functools.partial(info.op, **options),
            [sample.input],
        )

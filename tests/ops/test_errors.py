"""Every error names the op, the argument, what came and what is accepted."""

import inspect
import math
import re

import pytest
import torch

import fusewise
from support.backends import using
from support.op_table import (
    CASES,
    E4M3,
    ONE_PER_OP,
    both_implementations,
    dtype_name,
    each,
    is_float,
)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def refused(name, *inputs, says, error=RuntimeError, **keywords):
    return pytest.param(name, inputs, keywords, says, error, id=f"{name}-{says[:40]}")


X, ROW = ones(4, 8), ones(8)
POSITIVE = "but must be positive"

ELEMENTWISE = [
    refused(
        "gelu", X, approximate="erf", says="approximate is 'erf', but must be 'none' or 'tanh'"
    ),
    refused("geglu", X, approximate="", says="approximate is '', but must be 'none' or 'tanh'"),
    refused("bias_gelu", X, ROW, approximate="Tanh", says="approximate is 'Tanh', but must be"),
    refused(
        "gated_act", X, act="tanh", says="act is 'tanh', but must be one of 'identity', 'relu'"
    ),
    refused("bias_act", X, ROW, act="glu", says="act is 'glu', but must be one of 'identity'"),
    refused("swish", X, beta=0.0, says=f"beta is 0, {POSITIVE}"),
    refused("swish", X, beta=math.nan, says=f"beta is nan, {POSITIVE}"),
    refused("swish", X, beta=math.inf, says=f"beta is inf, {POSITIVE} and finite"),
    refused("swish", X, beta=1e39, says=f"beta is 1e+39, {POSITIVE} and finite in float32"),
    refused("swish", X, beta=1e-50, says=f"beta is 1e-50, {POSITIVE} and finite in float32"),
    refused("bias_swish", X, ROW, beta=-1.0, says=f"beta is -1, {POSITIVE}"),
    refused("gated_act", X, act="swish", beta=-2.0, says=f"beta is -2, {POSITIVE}"),
    refused("swiglu_oai", X, alpha=0.0, says=f"alpha is 0, {POSITIVE}"),
    refused("gated_act", X, beta=2.0, says="beta is 2, but has no effect with act='silu'"),
    refused("bias_act", X, ROW, beta=2.0, says="beta is 2, but has no effect with act='gelu'"),
    refused("gated_act", X, limit=0.0, says=f"limit is 0, {POSITIVE} or None"),
    refused("gated_act", X, limit=math.nan, says=f"limit is nan, {POSITIVE}"),
    refused("swiglu_oai", X, limit=-7.0, says=f"limit is -7, {POSITIVE}"),
    refused(
        "gated_act",
        X,
        limit_after=True,
        says="limit_after is True, but has no effect without a limit",
    ),
    refused(
        "gated_act", X, X, interleaved=True, says="interleaved is True, but has no effect with up"
    ),
    refused(
        "swiglu_oai", X, X, interleaved=True, says="interleaved is True, but has no effect with up"
    ),
    refused("gated_act", X, X, ROW, says="bias is given with up, but is only for a packed x"),
    refused("swiglu_oai", X, X, ROW, says="bias is given with up, but is only for a packed x"),
    refused("gated_act", X, X, dim=0, says="dim is 0, but has no effect with up"),
    refused(
        "swiglu", ones(4, 7), says="x has size 7 along dimension 1, but a packed size must be even"
    ),
    refused(
        "gated_act",
        ones(3, 8),
        dim=0,
        says="x has size 3 along dimension 0, but a packed size must be even",
    ),
    refused("swiglu", ones(), says="x has shape [], but must have at least 1 dimension"),
    refused(
        "bias_gelu", ones(), ones(1), says="x has shape [], but must have at least 1 dimension"
    ),
    refused(
        "gated_act",
        X,
        dim=2,
        says="dim is 2, but must be in [-2, 1] for x of shape [4, 8]",
        error=IndexError,
    ),
    refused("bias_act", X, ROW, dim=-3, says="dim is -3, but must be in [-2, 1]", error=IndexError),
    refused(
        "bias_gelu",
        X,
        ones(4),
        says="bias has shape [4], but must have shape [8], one value for each column",
    ),
    refused("bias_gelu", X, ones(1), says="bias has shape [1], but must have shape [8]"),
    refused("bias_swish", X, ones(1, 8), says="bias has shape [1, 8], but must have shape [8]"),
    refused("bias_act", X, ROW, dim=0, says="bias has shape [8], but must have shape [4]"),
    refused("gated_act", X, None, ones(4), says="bias has shape [4], but must have shape [8]"),
    refused(
        "swiglu",
        X,
        ones(4, 4),
        says="up has shape [4, 4], but must broadcast with [4, 8], the shape of x",
    ),
    refused(
        "add", X, ones(4), says="b has shape [4], but must broadcast with [4, 8], the shape of a"
    ),
    refused(
        "addcmul",
        ROW,
        ones(4, 1),
        ones(3, 8),
        says="tensor2 has shape [3, 8], but must broadcast with [4, 8]",
    ),
    refused("mul", X, 1j, says="b is 0.+1.j, but must be a real number"),
    refused(
        "relu",
        X,
        out_dtype=torch.int8,
        says="out_dtype is int8, but must be float32, float16, bfloat16 or float64",
    ),
    refused("relu", X, out=ones(8, 4), says="out has shape [8, 4], but must have shape [4, 8]"),
    refused(
        "relu",
        X.half(),
        out=ones(4, 8),
        says="out is float32, but must be float16 like the result; out_dtype= changes that",
    ),
    refused(
        "relu",
        ones(2).requires_grad_(),
        out=ones(2),
        says="x needs a gradient, but a call with out= has none",
    ),
    refused("biased_sigmoid", X, ones(4), says="bias has shape [4], but must have shape [8]"),
    refused(
        "biased_sigmoid", ones(), ones(1), says="x has shape [], but must have at least 1 dimension"
    ),
]

NORMS = [
    refused("rms_norm", ones(), says="x has shape [], but must have at least 1 dimension"),
    refused("rms_norm", X, ones(4), says="weight has shape [4], but must have shape [8]"),
    refused("rms_norm", X, X, says="weight has shape [4, 8], but must have shape [8]"),
    refused("rms_norm", X, eps=-1.0, says="eps is -1, but must be zero or positive"),
    refused("rms_norm", X, eps=math.nan, says="eps is nan, but must be zero or positive"),
    refused(
        "rms_norm",
        X,
        weight_offset=1.0,
        says="weight_offset is 1, but has no effect without a weight",
    ),
    refused("rms_norm", X, out_dtype=E4M3, says="out_dtype is float8_e4m3fn, but must be float32"),
    refused(
        "add_rms_norm", X, ones(4), says="residual has shape [4], but must broadcast with [4, 8]"
    ),
    refused(
        "add_rms_norm", X, X, ROW, ones(3, 8), says="residual2 has shape [3, 8], but must broadcast"
    ),
    refused("add_rms_norm", X, X, ones(1), says="weight has shape [1], but must have shape [8]"),
    refused(
        "add_rms_norm",
        X,
        X,
        residual_out=ones(4, 8),
        says="residual_out is given, but needs out as well",
    ),
    refused(
        "add_rms_norm",
        X,
        X,
        out=ones(4, 8),
        residual_out=ones(8),
        says="residual_out has shape [8], but must have shape [4, 8]",
    ),
    refused(
        "add_rms_norm",
        X,
        X,
        out=ones(4, 8),
        residual_out=X.half(),
        says="residual_out is float16, but must be float32",
    ),
    refused("layer_norm", ones(), says="x has shape [], but must have at least 1 dimension"),
    refused("layer_norm", X, X, says="weight has shape [4, 8], but must have shape [8]"),
    refused("layer_norm", X, bias=ones(4), says="bias has shape [4], but must have shape [8]"),
    refused("layer_norm", X, scale=ones(2, 4, 8), says="scale has shape [2, 4, 8], but must"),
    refused("layer_norm", X, shift=ones(3, 8), says="shift has shape [3, 8], but must broadcast"),
    refused("layer_norm", X, eps=-1.0, says="eps is -1, but must be zero or positive"),
    refused("add_layer_norm", X, ones(4), says="residual has shape [4], but must broadcast"),
    refused("add_layer_norm", X, X, gate=ones(2, 4, 8), says="gate has shape [2, 4, 8], but must"),
    refused("gated_rms_norm", X, ones(4, 4), says="gate has shape [4, 4], but must"),
    refused("gated_rms_norm", X, X, act="gelu", says="act is 'gelu', but must be"),
]

ROTARY = [
    refused("rope", X, ones(3), ones(3), says="cos has 3 columns, but must have an even number"),
    refused("rope", X, ones(10), ones(10), says="cos has 10 columns, but must have an even"),
    refused("rope", X, ROW, ones(4), says="sin has shape [4], but must"),
    refused("rope", X, ones(3, 8), ROW, says="cos has shape [3, 8], but must"),
    refused("rope", X, ROW, ones(2, 4, 8), says="sin has shape [2, 4, 8], but must"),
    refused(
        "rms_norm_rope", X, ROW, ROW, ones(4), says="weight has shape [4], but must have shape"
    ),
]

TARGET = ones(4, dtype=torch.int64)
LOSSES = [
    refused("cross_entropy", ones(), TARGET, says="logits has shape [], but must have at least 1"),
    refused("cross_entropy", X, TARGET[:3], says="target has shape [3], but must have shape [4]"),
    refused("cross_entropy", X, TARGET.int(), says="target is int32, but must be int64"),
    refused("cross_entropy", X, ones(4), says="target is float32, but must be int64"),
    refused("cross_entropy", X, TARGET, reduction="avg", says="reduction is 'avg', but must be"),
    refused(
        "cross_entropy",
        X,
        TARGET,
        label_smoothing=1.5,
        says="label_smoothing is 1.5, but must be from 0 to 1",
    ),
    refused("cross_entropy", X, TARGET, softcap=0.0, says="softcap is 0, but must be from 1e-30"),
    refused("cross_entropy", X, TARGET, z_loss=-1.0, says="z_loss is -1, but must be from 0"),
    refused(
        "cross_entropy", X, TARGET, class_weight=ones(3), says="class_weight has shape [3], but"
    ),
    refused("cross_entropy", X, TARGET, class_weight=TARGET, says="class_weight is int64, but"),
    refused("cross_entropy_argmax", ones(4, 0), TARGET, says="logits has shape [4, 0], but must"),
]

EXPERTS = [
    refused("multi_add", ROW, says="x has shape [8], but must have at least 2 dimensions"),
    refused("multi_add", X, ROW, says="weights has shape [8], but must have shape [4]"),
    refused("multi_add", X, ones(4, 1), says="weights has shape [4, 1], but must have shape [4]"),
    refused("normalize_sum", ones(), says="x has shape [], but must have at least 1 dimension"),
    refused("normalize_sum", X, eps=-1.0, says="eps is -1, but must be zero or positive"),
    refused("sigmoid_topk", ones(), k=1, says="logits has shape [], but must have at least 1"),
    refused(
        "sigmoid_topk",
        ones(1025),
        k=1,
        says="logits has 1025 experts, but must have from 1 to 1024",
    ),
    refused("sigmoid_topk", ones(4, 0), k=1, says="logits has 0 experts, but must have from 1"),
    refused(
        "sigmoid_topk",
        X,
        ones(4),
        k=1,
        says="bias has shape [4], but must have shape [8], one value for each expert",
    ),
    refused("sigmoid_topk", X, k=0, says="k is 0, but must be from 1 to 8"),
    refused("sigmoid_topk", X, k=2**32 + 1, says="k is 4294967297, but must be from 1 to 8"),
    refused(
        "sigmoid_topk",
        X,
        k=5,
        groups=4,
        top_groups=2,
        says="k is 5, but must be from 1 to 4, the experts in the groups that stay",
    ),
    refused(
        "sigmoid_topk",
        X,
        k=1,
        groups=3,
        says="groups is 3, but must be positive and divide the 8 experts",
    ),
    refused("sigmoid_topk", X, k=1, groups=0, says="groups is 0, but must be positive"),
    refused(
        "sigmoid_topk",
        X,
        k=1,
        top_groups=2,
        says="top_groups is 2, but must be from 1 to groups, which is 1",
    ),
    refused("sigmoid_topk", X, k=1, top_groups=0, says="top_groups is 0, but must be from 1"),
    refused("softmax_topk", X, k=9, says="k is 9, but must be from 1 to 8"),
    refused("softmax_topk", ones(1025), k=1, says="logits has 1025 experts, but must have from 1"),
]

INT32, ONE = X.int(), ones(1)
INT8 = {"scale": ONE, "out_dtype": torch.int8}
WITHOUT_GATE = "but has no effect without gated=True or up"


def by_both(*inputs, says, **keywords):
    return [
        refused("scaled_act", *inputs, says=says, **keywords, **INT8),
        refused("act_quant", *inputs, says=says, **keywords),
    ]


QUANTISED = [
    *by_both(ones(), says="x has shape [], but must have at least 1 dimension"),
    *by_both(INT32, says="dequant_scale is None, but an int32 x needs one"),
    *by_both(INT32, X, act="silu", says="up is given, but an int32 x must be packed"),
    *by_both(
        INT32, dequant_scale=ones(4), says="dequant_scale has shape [4], but must have shape [8]"
    ),
    *by_both(INT32, dequant_scale=ROW.half(), says="dequant_scale is float16, but must be float32"),
    *by_both(
        INT32, None, None, ROW, ones(4), says="row_scale has shape [4], but must have shape [4, 1]"
    ),
    *by_both(
        X,
        dequant_scale=ROW,
        says="dequant_scale is given, but is only for an int32 x, and x is float32",
    ),
    *by_both(X, row_scale=ones(4, 1), says="row_scale is given, but is only for an int32 x"),
    *by_both(X, gated=True, says="act is None, but a gated unit needs one"),
    *by_both(X, X, says="act is None, but a gated unit needs one"),
    *by_both(X, X, ROW, act="silu", says="bias is given with up"),
    *by_both(X, bias=ones(4), says="bias has shape [4], but must have shape [8]"),
    *by_both(
        ones(7),
        act="silu",
        gated=True,
        says="x has size 7 along dimension 0, but a packed size must be even",
    ),
    *by_both(X, beta=2.0, says="beta is 2, but has no effect"),
    *by_both(X, swap=True, says=f"swap is True, {WITHOUT_GATE}"),
    *by_both(X, interleaved=True, says=f"interleaved is True, {WITHOUT_GATE}"),
    *by_both(X, limit=1.5, says=f"limit is 1.5, {WITHOUT_GATE}"),
    *by_both(X, limit_after=True, says=f"limit_after is True, {WITHOUT_GATE}"),
    *by_both(X, offset=0.5, says=f"offset is 0.5, {WITHOUT_GATE}"),
    refused(
        "scaled_act",
        INT32,
        dequant_scale=ROW,
        says="out_dtype is None, but an int32 x needs one named",
    ),
    refused(
        "scaled_act",
        X,
        out_dtype=torch.uint8,
        says="out_dtype is uint8, but must be float32, float16, bfloat16, int8",
    ),
    refused("scaled_act", X, out_dtype=torch.float64, says="out_dtype is float64, but must be"),
    refused(
        "scaled_act", X, out_dtype=E4M3, says="scale is None, but out_dtype float8_e4m3fn needs one"
    ),
    refused(
        "scaled_act", X, scale=ONE, says="scale is given, but has no effect with out_dtype float32"
    ),
    refused(
        "scaled_act",
        X,
        scale=ROW,
        out_dtype=E4M3,
        says="scale has shape [8], but must have one element",
    ),
    refused(
        "scaled_act",
        X,
        scale=ONE.double(),
        out_dtype=E4M3,
        says="scale is float64, but must be float32",
    ),
    refused("scaled_act", X, shift=ones(4), says="shift has shape [4], but must have shape [8]"),
    refused(
        "scaled_act",
        X,
        smooth=ROW,
        act="relu",
        gated=True,
        says="smooth has shape [8], but must have shape [4], one value for each column",
    ),
    refused(
        "scaled_act",
        X,
        **INT8,
        rounding="up",
        says="rounding is 'up', but must be 'even' or 'away'",
    ),
    refused(
        "scaled_act",
        X,
        **INT8,
        qmin=5,
        qmax=4,
        says="qmin is 5, but must not be above qmax, which is 4",
    ),
    refused("scaled_act", X, **INT8, qmin=-129, says="qmin is -129, but must be from -128 to 127"),
    refused("scaled_act", X, **INT8, qmax=128, says="qmax is 128, but must be from -128 to 127"),
    refused("scaled_act", X, qmax=7, says="qmax is 7, but has no effect with out_dtype float32"),
    refused(
        "scaled_act",
        X,
        scale=ONE,
        out_dtype=E4M3,
        rounding="away",
        says="rounding is 'away', but has no effect with out_dtype float8_e4m3fn",
    ),
    refused(
        "act_quant",
        X,
        out_dtype=torch.float16,
        says="out_dtype is float16, but must be float8_e4m3fn, float8_e5m2 or int8",
    ),
    refused(
        "act_quant", X, group_size=16, says="group_size is 16, but must be 32, 64, 128 or None"
    ),
    refused("act_quant", X, min_amax=0.0, says=f"min_amax is 0, {POSITIVE}"),
    refused(
        "act_quant",
        X,
        min_amax=1e-38,
        says=f"min_amax is 1e-38, {POSITIVE} and finite in float32, and at least 1e-30",
    ),
    refused(
        "act_quant",
        X,
        scale_layout="col",
        says="scale_layout is 'col', but must be 'row', 'column' or 'column_aligned'",
    ),
    refused(
        "act_quant",
        ROW,
        scale_layout="column",
        says="scale_layout is 'column', but that needs a 2-D x, and x has shape [8]",
    ),
]


def moved(value, device):
    return value.to(device) if isinstance(value, torch.Tensor) else value


@both_implementations
@pytest.mark.parametrize(
    ("name", "inputs", "keywords", "says", "error"),
    ELEMENTWISE + NORMS + ROTARY + EXPERTS + LOSSES + QUANTISED,
)
def test_message(module, name, inputs, keywords, says, error, device):
    inputs = [moved(x, device) for x in inputs]
    keywords = {key: moved(value, device) for key, value in keywords.items()}
    with pytest.raises(error, match=re.escape(f"fusewise.{name}: {says}")):
        getattr(module, name)(*inputs, **keywords)


def with_each_input_changed(case, inputs, change):
    names = inspect.signature(getattr(fusewise, case.name)).parameters
    for position, (name, x) in enumerate(zip(names, inputs, strict=False)):
        if is_float(x):
            yield name, [*inputs[:position], change(x), *inputs[position + 1 :]]


@each(CASES)
def test_integer_and_complex_tensors(case):
    for dtype in (torch.int64, torch.bool, torch.complex64, torch.float8_e5m2):
        for name, inputs in with_each_input_changed(
            case, case.make(), lambda x, to=dtype: x.to(to)
        ):
            says = f"fusewise.{case.name}: {name} is {dtype_name(dtype)}, but must be .*float32"
            for function in (case.fused, case.reference):
                with pytest.raises(RuntimeError, match=says):
                    function(*inputs)


def on_several_devices(case):
    return sum(getattr(x, "ndim", 0) > 0 for x in case.make()) > 1


@each(list(filter(on_several_devices, CASES)))
def test_inputs_on_different_devices(case, device):
    other = "meta" if device == "cpu" else "cpu"
    for name, inputs in with_each_input_changed(case, case.make(device), lambda x: x.to(other)):
        if device == "cuda" and any(is_float(x) and x.is_cpu and x.ndim == 0 for x in inputs):
            continue
        for function in (case.fused, case.reference):
            with pytest.raises(RuntimeError, match=f"fusewise.{case.name}: .* is on ") as raised:
                function(*inputs)
            assert all(word in str(raised.value) for word in (name, device, other))


@both_implementations
def test_out_on_another_device(module, device):
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(RuntimeError, match=f"relu: out is on {other}, but must be on {device}"):
        module.relu(X.to(device), out=X.to(other))


@each(ONE_PER_OP)
def test_sparse_tensor(case):
    first, *rest = case.make()
    for function in (case.fused, case.reference):
        with pytest.raises(RuntimeError, match=f"fusewise.{case.name}: .*[Ss]parse"):
            function(first.to_sparse(), *rest)


def test_out_of_an_op_that_has_none():
    with pytest.raises(TypeError, match=r"fusewise\.biased_sigmoid has no argument out"):
        fusewise.biased_sigmoid(X, ROW, out=ones(4, 8))


def test_backward_op_without_a_gradient():
    with pytest.raises(RuntimeError, match="every gradient is None, but one must be given"):
        torch.ops.fusewise._relu_backward(None, X, None, 1)


def test_out_and_residual_out_must_be_apart():
    out = ones(4, 8)
    with pytest.raises(RuntimeError, match="residual_out overlaps out, but must be apart"):
        fusewise.add_rms_norm(X, X, out=out, residual_out=out)
    assert torch.equal(out, X)


def test_backward_ops_refuse_a_gradient_of_another_shape():
    ops, grad = torch.ops.fusewise, ones(4, 3)
    for call in (
        lambda: ops._relu_backward(grad, X, None, 1),
        lambda: ops._rms_norm_backward(grad, None, X, ROW, 1e-6, 0.0, False, 3),
        lambda: ops._normalize_sum_backward(grad, X, False, 0.0, 1.0, 1),
        lambda: ops._sigmoid_topk_backward(grad, X, ones(4, 2).long(), True, 1.0, 1),
    ):
        with pytest.raises(RuntimeError, match=r"has shape \[4, 3\], but must have shape \[4, "):
            call()


def test_unknown_instruction_set():
    with (
        pytest.raises(ValueError, match=r"'sse9', but this processor runs only: .*baseline"),
        using("sse9"),
    ):
        pass


@both_implementations
@pytest.mark.parametrize("grad", [False, True])
@each(ONE_PER_OP)
def test_none_for_a_required_tensor(case, grad, module):
    inputs = case.make(grad=grad)
    arguments = getattr(torch.ops.fusewise, case.name).default._schema.arguments
    required = [i for i, argument in enumerate(arguments) if str(argument.type) == "Tensor"]
    for missing in [*([i] for i in required), required]:
        given = [None if i in missing else x for i, x in enumerate(inputs)]
        # Where a number would do as well, torch says so itself.
        says = f"{arguments[missing[0]].name} is None, but must be a tensor|type 'NoneType'"
        with pytest.raises(RuntimeError, match=says):
            getattr(module, case.name)(*given, **case.options)


def test_none_for_the_out_of_an_overload():
    with pytest.raises(RuntimeError, match="out is None, but must be a tensor"):
        torch.ops.fusewise.silu(X, out=None)


@pytest.mark.parametrize("module", [fusewise, torch.ops.fusewise], ids=["function", "op"])
@each(ONE_PER_OP)
def test_argument_given_twice(case, module):
    arguments = getattr(torch.ops.fusewise, case.name).default._schema.arguments
    names = [argument.name for argument in arguments if not argument.kwarg_only]
    for name in names:
        with pytest.raises(RuntimeError, match=f"{name} is given both by position and by keyword"):
            getattr(module, case.name)(*[X] * len(names), **{name: X})


def test_a_named_overload_refuses_an_option_that_needs_a_gradient():
    x, beta = torch.ones(3), torch.tensor(2.0, requires_grad=True)
    for call in (lambda op: op(x, beta), lambda op: op(x, beta=beta)):
        with pytest.raises(RuntimeError, match="swish: beta is a tensor that needs a gradient"):
            call(torch.ops.fusewise.swish.default)

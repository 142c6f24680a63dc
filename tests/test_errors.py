"""Every error names the op, the argument, what came and what is accepted."""

import inspect
import math
import re

import pytest
import torch

import fusewise
from backends import using
from op_table import CASES, ONE_PER_OP, both_implementations, dtype_name, each, is_float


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


def moved(value, device):
    return value.to(device) if isinstance(value, torch.Tensor) else value


@both_implementations
@pytest.mark.parametrize(("name", "inputs", "keywords", "says", "error"), ELEMENTWISE)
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


def test_unknown_instruction_set():
    with (
        pytest.raises(ValueError, match=r"'sse9', but this processor runs only: .*baseline"),
        using("sse9"),
    ):
        pass

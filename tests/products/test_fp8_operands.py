"""The kernels that write FP8 operands give the bits of their steps."""

import pytest
import torch
import torch.nn.functional as F

import fusewise
from support.epilogue_checks import kernels_run
from support.fp8 import E4M3, same_bits
from support.model_checks import randn

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
private = torch.ops.fusewise


def quantised(x):
    return fusewise.act_quant(x.detach().flatten(0, -2), min_amax=1e-30)


def uneven(device, rows, columns, dtype, seed=0):
    """The rows differ in size."""
    sizes = randn(rows, 1, seed=seed + 50, device=device).exp()
    return (randn(rows, columns, seed=seed, device=device) * sizes).to(dtype)


@pytest.mark.parametrize("dtype", [E4M3, BF16, F16, F32], ids=str)
@pytest.mark.parametrize("rows", [[1], [16], [129], [5000], [48, 272], [40, 24]], ids=str)
@pytest.mark.parametrize("columns", [16, 208, 1040])
def test_transposed(device, dtype, rows, columns):
    wide = BF16 if dtype is E4M3 else dtype
    matrices = [uneven(device, count, columns, wide, seed) for seed, count in enumerate(rows)]
    values, scales = zip(*map(quantised, matrices), strict=True)
    found, largest = private._fp8_transposed(values if dtype is E4M3 else matrices, scales)

    assert torch.equal(largest, torch.cat(scales).max().expand(1, columns))
    inverse = largest[0, 0].reciprocal()
    if dtype is E4M3:
        parts = [v.float() * (s * inverse) for v, s in zip(values, scales, strict=True)]
    else:
        parts = [matrix.float() * inverse for matrix in matrices]
    assert found.is_contiguous()
    assert same_bits(found, F.pad(torch.cat(parts).T, (0, -sum(rows) % 16)).to(E4M3))


GATES = [
    *(("apart", {"act": act}) for act in ("silu", "gelu", "gelu_tanh", "relu2", "sigmoid")),
    ("apart", {"limit": 1.5, "offset": 1.0, "act": "swish", "beta": 1.702}),
    ("apart", {"round_steps": True}),
    ("packed", {}),
    ("packed", {"swap": True, "limit": 2.0, "limit_after": True}),
    ("packed", {"interleaved": True}),
    *(("biased", {"act": act}) for act in ("gelu", "gelu_tanh", "quick_gelu", "relu2", "relu")),
]


@each_dtype
@pytest.mark.parametrize(("form", "options"), GATES, ids=str)
@pytest.mark.parametrize("width", [16, 2064, 14336, 120_000])
def test_gate(device, dtype, form, options, width):
    x = randn(5, width * (1 + (form == "packed")), device=device, dtype=dtype, grad=True)
    up = randn(5, width, seed=1, device=device, dtype=dtype, grad=True) if form == "apart" else None
    bias = randn(width, seed=2, device=device, dtype=dtype) if form == "biased" else None
    grad = uneven(device, 5, width, dtype, seed=3)
    y = (fusewise.gated_act if bias is None else fusewise.bias_act)(
        x, up if bias is None else bias, **options
    )
    gradients = torch.cat(torch.autograd.grad(y, [x] if up is None else [x, up], grad), 1)

    with torch.no_grad():
        values, scales = private._fp8_gate(x, up, bias, **options)
        backward = private._fp8_gate_backward(x, up, bias, grad, scales, **options)
        alone = private._fp8_gate_backward(x, up, bias, grad, None, **options)
    expected = [*quantised(y), *quantised(gradients), values, *quantised(gradients)]
    for a, b in zip([values, scales, *backward, *alone], expected, strict=True):
        # Zeros may differ in sign.
        assert torch.equal(a.float(), b.float())


NORMS = {
    "rms_norm": lambda x, other, row, sample: (x, row),
    "add_rms_norm": lambda x, other, row, sample: (x, other, row),
    "layer_norm": lambda x, other, row, sample: (x, row, row),
    "layer_norm, modulated": lambda x, other, row, sample: (x, None, None, sample, sample),
    "layer_norm, both pairs": lambda x, other, row, sample: (x, row, row, sample, sample),
    "add_layer_norm": lambda x, other, row, sample: (x, other, None, None, sample, sample, sample),
}


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F16, F16), (F32, BF16)], ids=str)
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("width", [64, 528, 1030, 3072, 8192, 8208])
def test_norm(device, dtypes, name, width):
    dtype, out_dtype = dtypes
    shapes = [(2, 5, width), (2, 5, width), (width,), (2, 1, width)]
    leaves = [
        randn(*shape, seed=seed, device=device, dtype=dtype, grad=True)
        for seed, shape in enumerate(shapes)
    ]
    norm, operands = name.partition(",")[0], NORMS[name](*leaves)
    *found, values, scales = getattr(private, f"_{norm}_fp8")(*operands, out_dtype=out_dtype)
    expected = getattr(fusewise, norm)(*operands, out_dtype=out_dtype)
    expected = list(expected) if isinstance(expected, tuple) else [expected]

    def with_gradients(results):
        grads = [y.detach() for y in expected]
        return [*results, *torch.autograd.grad(results, leaves, grads, materialize_grads=True)]

    assert all(map(same_bits, with_gradients(found), with_gradients(expected)))
    assert all(map(same_bits, (values, scales), quantised(expected[0])))


@pytest.mark.cuda
def test_each_is_one_kernel():
    x = randn(64, 2048, device="cuda", dtype=BF16)
    for call in (
        lambda: private._add_rms_norm_fp8(x, x, x[0]),
        lambda: private._layer_norm_fp8(x, None, None, x[:1], x[:1]),
        lambda: private._fp8_gate(x, x, None),
        lambda: private._fp8_gate_backward(x, None, x[0], x, None),
    ):
        assert len(kernels_run(call)) == 1


@pytest.mark.parametrize("rows", [[0], [40], [48, 24]], ids=str)
def test_a_compiler_gets_the_shapes_of_a_transpose(device, rows):
    sources = [torch.ones(count, 32, dtype=BF16, device=device) for count in rows]
    operands = sources, [torch.ones(count, 1, device=device) for count in rows]
    checks = "test_faketensor"
    found = torch.library.opcheck(torch.ops.fusewise._fp8_transposed, operands, test_utils=checks)
    assert found == {checks: "SUCCESS"}

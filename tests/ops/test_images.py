"""group_norm and channel_rms_norm against PyTorch in float64, in every layout."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusewise
from support.layouts import laid_out
from support.model_checks import assert_close, randn
from support.op_table import ACTS, FLOATS, HALVES, both_implementations, each_dtype
from support.oracle import activation

# With the number of groups. Sizes that are no multiples of 8 or 64, and sums of several slices.
SHAPES = [
    ((2, 32, 8, 8), 8),
    ((3, 6, 5, 7), 3),
    ((1, 136, 24, 24), 17),
    ((2, 16, 3, 4, 6), 1),
    ((2, 24, 50), 24),
    ((5, 12), 2),
    ((1, 8, 72, 72), 2),
    ((2, 1096, 2, 4), 4),
    ((2, 256, 8, 33), 32),
    ((3, 16), 2),
]


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def is_last(x):
    return x.movedim(1, -1).is_contiguous()


LAYOUTS = {
    "first": lambda x: x,
    "last": last,
    "spaced": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": partial(laid_out, offset=1),
}


def group_inputs(shape, device, dtype):
    samples, channels, ones = shape[0], shape[1], [1] * (len(shape) - 2)
    sizes = [shape, [channels], [channels], [channels, *ones], *[[samples, channels, *ones]] * 2]
    return [randn(*size, seed=i, device=device, dtype=dtype) for i, size in enumerate(sizes)]


def group_formula(x, weight, bias, addend, scale, shift, *, groups, act="silu"):
    return activation(act)(F.group_norm(x + addend, groups, weight, bias) * (1 + scale) + shift)


def channel_formula(x, weight, bias, *, act="silu"):
    return activation(act)(F.rms_norm(x.movedim(1, -1), weight.shape, weight, 1e-6) + bias).movedim(
        -1, 1
    )


def check(fused, formula, inputs, grad_layout="first"):
    """Values and gradients. Gives the result."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = fused(*inputs), formula(*wide)
    grad = LAYOUTS[grad_layout](randn(*found.shape, seed=9, device=found.device, dtype=found.dtype))
    ours = [found, *torch.autograd.grad(found, inputs, grad)]
    theirs = [expected, *torch.autograd.grad(expected, wide, grad.double())]
    for a, b in zip(ours, theirs, strict=True):
        # One rounding. The gradient of an addend may cancel to nothing.
        noise = 2e-13 if found.dtype is torch.float64 else 2e-5
        allowed = (torch.finfo(a.dtype).eps + noise) * max(
            b.abs().max().item(), 8 * (b.numel() < found.numel()), 1
        )
        torch.testing.assert_close(a.double(), b, rtol=0, atol=allowed)
    return found


@each_dtype(FLOATS)
@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
@pytest.mark.parametrize(
    ("layout", "channels_last"),
    [*itertools.product(["first", "last"], [False, True]), ("spaced", None), ("offset", None)],
)
def test_values_gradients_and_layouts(backend, dtype, shape, groups, layout, channels_last):
    x, *others = group_inputs(shape, backend, dtype)
    x, options = LAYOUTS[layout](x), {"act": "silu", "channels_last": channels_last}
    grad_layout = "last" if channels_last else "first"
    grouped = check(
        lambda x, *rest: fusewise.group_norm(x, groups, *rest, **options),
        lambda *operands: group_formula(*operands, groups=groups),
        [x, *others],
        grad_layout,
    )
    across = check(
        lambda *operands: fusewise.channel_rms_norm(*operands, **options),
        channel_formula,
        [x, *others[:2]],
        grad_layout,
    )
    for y in (grouped, across):
        assert is_last(y) if channels_last else y.is_contiguous()


@pytest.mark.parametrize("act", ACTS)
@each_dtype([torch.float32, torch.bfloat16])
def test_every_activation(device, dtype, act):
    inputs = group_inputs((2, 16, 4, 6), device, dtype)
    check(
        lambda x, *rest: fusewise.group_norm(x, 4, *rest, act=act),
        lambda *operands: group_formula(*operands, groups=4, act=act),
        inputs,
    )


@both_implementations
@pytest.mark.parametrize("layout", ["first", "last"])
def test_the_layout_and_the_defaults_are_those_of_x_and_torch(device, module, layout):
    x = LAYOUTS[layout](randn(2, 8, 3, 5, device=device))
    assert_close(module.group_norm(x, 2), F.group_norm(x, 2))
    for y in (module.group_norm(x, 2), module.channel_rms_norm(x)):
        assert y.stride() == x.stride()


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("mean", [1e3, -1e6])
def test_a_mean_far_from_zero(backend, layout, mean):
    x = LAYOUTS[layout](randn(2, 16, 48, 48, device=backend) + mean)
    assert_close(fusewise.group_norm(x, 4), F.group_norm(x.double().contiguous(), 4).float())
    addend = torch.full((16, 1, 1), mean, device=backend)
    assert_close(fusewise.group_norm(x - mean, 4, addend=addend), fusewise.group_norm(x, 4))


@pytest.mark.parametrize("layout", ["first", "last"])
def test_an_outlier_where_the_sums_start(backend, layout):
    x = randn(1, 8, 64, 64, device=backend)
    x[:, :, 0, 0] = 1e4
    assert_close(fusewise.group_norm(LAYOUTS[layout](x), 2), F.group_norm(x.double(), 2).float())


@each_dtype(HALVES)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_far_mean_and_an_outlier_in_16_bits(device, dtype, layout):
    x = randn(2, 8, 64, 64, device=device, dtype=dtype)
    x[0] += 100
    x[1, :, 0, 0] = 1e4
    expected = F.group_norm(x.double(), 2).to(dtype)
    found = fusewise.group_norm(LAYOUTS[layout](x), 2)
    torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_the_other_samples_change_no_bit(device, layout):
    x = LAYOUTS[layout](randn(3, 128, 24, 24, device=device, dtype=torch.bfloat16))
    for norm in (partial(fusewise.group_norm, num_groups=8), fusewise.channel_rms_norm):
        assert torch.equal(norm(x, act="silu")[2:], norm(x[2:], act="silu"))


def test_a_constant_group_gives_its_bias_and_a_nan_stays_in_its_group(backend):
    x, bias = torch.full((2, 4, 9, 9), 1234.567, device=backend), randn(4, device=backend)
    x[1, 3, 5, 5] = torch.nan
    expected = bias[:, None, None].expand_as(x).clone()
    expected[1, 2:] = torch.nan
    torch.testing.assert_close(fusewise.group_norm(x, 2, None, bias), expected, equal_nan=True)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_large_image_repeats_its_bits(device, layout):
    side = 512 if device == "cuda" else 96
    x, *others = group_inputs((1, 128, side, side), device, torch.bfloat16)
    runs = [
        check(
            lambda x, *rest: fusewise.group_norm(x, 32, *rest, act="silu"),
            lambda *operands: group_formula(*operands, groups=32),
            [LAYOUTS[layout](x), *others],
        )
        for _ in range(2)
    ]
    assert torch.equal(*runs)


def test_float32_parameters_and_another_result_dtype(device):
    x, *others = group_inputs((2, 16, 8, 8), device, torch.float32)
    x = x.bfloat16()
    assert fusewise.group_norm(x, 4, *others).dtype is torch.bfloat16
    check(
        lambda x, *rest: fusewise.group_norm(x, 4, *rest, act="silu", out_dtype=torch.float32),
        lambda *operands: group_formula(*operands, groups=4),
        [x, *others],
    )


@pytest.mark.parametrize("size", [1.0, 3e-13, 1e-20, 0.0])
def test_min_norm_is_the_eps_of_normalize(backend, size):
    def formula(x):
        return F.normalize(x, dim=1) * x.shape[1] ** 0.5

    x = randn(2, 16, 5, 8, device=backend) * size
    check(lambda x: fusewise.channel_rms_norm(x, eps=0.0, min_norm=1e-12), formula, [x])


@both_implementations
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0, 3)])
def test_no_elements(device, module, shape):
    x, weight = (torch.ones(size, device=device, requires_grad=True) for size in (shape, 4))
    for y in (module.group_norm(x, 2, weight), module.channel_rms_norm(x, weight)):
        assert y.shape == shape
        assert torch.autograd.grad(y.sum(), weight)[0].tolist() == [0] * 4


def both_ops(x, weight, bias, *others):
    options = {"act": "gelu", "channels_last": True}
    grouped = fusewise.group_norm(x, 2, weight, bias, *others, **options)
    return grouped, fusewise.channel_rms_norm(x, weight, bias, **options)


def test_higher_orders_and_forward_mode(device):
    inputs = [x.requires_grad_() for x in group_inputs((2, 4, 3), device, torch.float64)]
    assert torch.autograd.gradcheck(
        both_ops, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(both_ops, inputs, fast_mode=True)


@both_implementations
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_groups": 3}, "num_groups is 3, but must be positive and divide x's 4 channels"),
        ({"num_groups": 0}, "num_groups is 0"),
        ({"x": torch.ones(4)}, r"x has shape \[4\], but must have at least 2 dimensions"),
        ({"weight": torch.ones(5)}, r"weight has shape \[5\], .* one value for each channel of x"),
        ({"addend": torch.ones(5)}, r"addend has shape \[5\], but must end in \[4, 1\]"),
        ({"scale": torch.ones(4, 5)}, r"scale has shape \[4, 5\], but must end in \[4, 1\]"),
        ({"shift": torch.ones(3, 4, 1)}, r"shift has shape \[3, 4, 1\], but must broadcast to"),
        ({"act": "mish"}, "act is 'mish'"),
        ({"beta": 2.0}, "beta is 2, but has no effect"),
        ({"eps": -1.0}, "eps is -1"),
    ],
)
def test_errors(module, change, message):
    with pytest.raises(RuntimeError, match=f"fusewise.group_norm: {message}"):
        module.group_norm(**{"x": torch.ones(2, 4, 5), "num_groups": 2} | change)

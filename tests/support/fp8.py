"""The FP8 recipe in float64, and how far from 16 bits its results may be."""

import pytest
import torch

E4M3 = torch.float8_e4m3fn
# e4m3 has three bits of mantissa, so one product is off by about 3.7% of its size.
ONE_PRODUCT = 0.05


def require_fp8(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")


def error(found, expected):
    """As a share of the expected tensor's size."""
    assert found.shape == expected.shape
    found, expected = (t.detach().cpu().double() for t in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return torch.equal(*(t.contiguous().view(torch.uint8) for t in (found, expected)))


def _scales(matrix):
    return matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / 448


def _rounded(matrix, scales):
    return (matrix.float() * scales.reciprocal()).to(E4M3).double() * scales.double()


def recipe(x, weight, bias, grad):
    """The result of a linear layer of rows, and the gradients of its three operands."""
    x, weight, bias, grad = (t.detach().cpu() for t in (x, weight, bias, grad))
    rows, outputs, of_rows = (_rounded(t, _scales(t)) for t in (x, weight, grad))

    def under_one_scale(original):
        """It rounds the FP8 copy again."""
        scales = _scales(original)
        values = (original.float() * scales.reciprocal()).to(E4M3).float()
        largest = scales.max()
        return (values * (scales * largest.reciprocal())).to(E4M3).double() * largest.double()

    return (
        rows @ outputs.T + bias.double(),
        of_rows @ _rounded(weight, _scales(weight).max()),
        under_one_scale(grad).T @ under_one_scale(x),
        grad.double().sum(0),
    )

"""The inputs on which an activation's accuracy is judged."""

import functools
import math

import torch


def every_value(dtype):
    """All 65,536 values of a 16-bit type."""
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def _neighbours(points, reach):
    patterns = torch.tensor(points, dtype=torch.float32).view(torch.int32)
    return (patterns[:, None] + torch.arange(-reach, reach + 1)).int().view(torch.float32).flatten()


@functools.cache
def float32_sweep(density=1):
    """About 200,000 times `density` values, over every binade and most where the curves bend."""
    generator = torch.Generator().manual_seed(0)
    count = 2**15 * density
    patterns = torch.randint(0, 0x7F800000, (count,), generator=generator, dtype=torch.int32)
    uniform = [reach * torch.rand(count // 2, generator=generator) for reach in (2, 8, 24, 110)]
    kinks_and_limits = [0.5, 1, 1.5, 2, 3, 6, 20, 40, 87.33654, 88.72284, 103.97208, 2**15, 2**-126]
    roots_of_derivatives = [0.7517915, 0.7524614, 1.2784645, 1.1924312, math.sqrt(2)]
    quarter_turns = [n * math.pi / 2 for n in (*range(1, 200), *range(20000, 21000, 7))]
    magnitudes = torch.cat(
        [
            patterns.view(torch.float32),
            *uniform,
            _neighbours(kinks_and_limits + roots_of_derivatives, 64),
            _neighbours(quarter_turns, 2),
            torch.tensor([0, 2**-149, torch.finfo(torch.float32).max]),
        ]
    )
    return torch.cat([magnitudes, -magnitudes])


def finite_inputs(dtype, density=1):
    if dtype.itemsize > 2:
        return float32_sweep(density).to(dtype)
    values = every_value(dtype)
    return values[values.isfinite()]

"""Fit the polynomials of csrc/math/common/approximate.h and write csrc/math/common/polynomials.h.

Run `python tools/fit_polynomials.py` (needs numpy, scipy and clang-format).
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[np.float64]
Curve = Callable[[Array], Array]

HEADER = Path(__file__).resolve().parent.parent / "csrc" / "math" / "common" / "polynomials.h"
MILLS_SCALE = 0.375


@dataclass(frozen=True)
class Fit:
    """P minimises max |weight * (P - target)|, which is the caller's relative error."""

    name: str
    meaning: str
    interval: tuple[float, float]
    target: Curve
    weight: Curve
    degrees: dict[str, int]


def odd_series(name: str, function: Curve, end: float, degrees: dict[str, int]) -> Fit:
    def ratio(s: Array) -> Array:
        return function(np.sqrt(s)) / np.sqrt(s)

    meaning = f"{name}(x) = x (1 + s P(s)), s = x^2"
    return Fit(
        name, meaning, (0, end**2), lambda s: (ratio(s) - 1) / s, lambda s: s / ratio(s), degrees
    )


def after_linear_term(
    name: str, function: Curve, interval: tuple[float, float], degrees: dict[str, int]
) -> Fit:
    return Fit(
        name,
        f"{function.__name__}(x) = x + x^2 P(x)",
        interval,
        lambda x: (function(x) - x) / x**2,
        lambda x: x**2 / function(x),
        degrees,
    )


def mills_argument(t: Array) -> Array:
    return (1 / t - 1) / MILLS_SCALE


def mills(t: Array) -> Array:
    scaled_tail: Array = special.erfcx(mills_argument(t) / np.sqrt(2)) / 2
    return scaled_tail / t


def mills_fit(allowed: Curve, degrees: dict[str, int]) -> Fit:
    meaning = "Phi(-a) = exp(-a^2 / 2) t P(t), t = 1 / (1 + kMillsScale a)"
    interval = (1 / (1 + 12 * MILLS_SCALE), 1)
    return Fit("mills", meaning, interval, mills, lambda t: 1 / mills(t) / allowed(t), degrees)


FITS = [
    Fit(
        "exp2",
        "2^x = 1 + x P(x)",
        (0, 1),
        lambda x: np.expm1(x * np.log(2)) / x,
        lambda x: x / np.exp2(x),
        {"Short": 2, "Full": 4},
    ),
    after_linear_term("expm1", np.expm1, (-0.35, 0.35), {"Short": 2, "Full": 4}),
    after_linear_term("log", np.log1p, (-1 / 3, 1 / 3), {"Short": 3, "Full": 7}),
    after_linear_term("log1p", np.log1p, (0, 1), {"Short": 3, "Full": 7}),
    odd_series("tanh", np.tanh, 0.75, {"Short": 2, "Full": 5}),
    odd_series("sin", np.sin, 0.79, {"Short": 1, "Full": 2}),
    Fit(
        "cos",
        "cos(x) = 1 + s P(s), s = x^2",
        (0, 0.79**2),
        lambda s: -2 * np.sin(np.sqrt(s) / 2) ** 2 / s,
        lambda s: s / np.cos(np.sqrt(s)),
        {"Short": 1, "Full": 3},
    ),
    # Medium's accuracy bound widens with the condition number, about a^2.
    mills_fit(lambda t: 1 + mills_argument(t) ** 2 / 4, {"Medium": 7}),
    mills_fit(np.ones_like, {"Full": 9}),
    Fit(
        "normal_tail",
        "log2 Phi(-a) = -1 + a P(a)",
        (0, 12),
        lambda a: (special.log_ndtr(-a) / np.log(2) + 1) / a,
        # Past 4.3 a float16 gelu is subnormal, and bfloat16 needs far fewer bits.
        lambda a: a * np.log(2) / np.clip(np.exp(4 * (a - 4.3)), 1, 12),
        {"Short": 6},
    ),
]


def minimax(fit: Fit, degree: int) -> tuple[NDArray[np.float32], float]:
    """Lawson's iteration: least squares, reweighted towards the points of largest error."""
    low, high = fit.interval
    points = low + (high - low) * (1 - np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)) / 2
    weight = np.abs(fit.weight(points))
    basis = np.vander(points, degree + 1, increasing=True) * weight[:, None]
    target = fit.target(points) * weight
    emphasis = np.ones_like(points)
    for _ in range(500):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - target)
        emphasis /= emphasis.max()
    rounded = solution.astype(np.float32)
    return rounded, float(np.abs(basis @ rounded - target).max())


def definition(fit: Fit, precision: str, degree: int) -> str:
    coefficients, error = minimax(fit, degree)
    literals = ", ".join(f"{c:.9g}F" for c in coefficients)
    low, high = fit.interval
    return (
        f"// {fit.meaning}, on [{low:.3g}, {high:.3g}]; error {error:.1e}.\n"
        f"template <class V> FUSEWISE_INLINE V {fit.name}_polynomial(V x, {precision}) {{\n"
        f"return horner(x, {literals});\n}}\n"
    )


def main() -> None:
    parts = [
        "// Written by tools/fit_polynomials.py. Coefficients run from the constant term up.\n"
        '#pragma once\n\n#include "math/common/common.h"\n\nnamespace fusewise::math {\n',
        f"constexpr double kMillsScale = {MILLS_SCALE};\n",
        *(definition(fit, *tier) for fit in FITS for tier in fit.degrees.items()),
        "}  // namespace fusewise::math\n",
    ]
    HEADER.write_text("\n".join(parts))
    subprocess.run(["clang-format", "-i", str(HEADER)], check=True)


if __name__ == "__main__":
    main()

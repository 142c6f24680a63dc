"""Prints the worst error of each activation, in ulp, beside eager PyTorch's, as Markdown tables.

    python tools/measure_accuracy.py [--device cuda]

The inputs and the oracle are those of tests/ops/test_accuracy.py, with a denser float32 sweep.
"""

import argparse
import importlib
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import fusewise

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
backends, bounds, op_table, sweeps = map(
    importlib.import_module,
    ["support.backends", "support.bounds", "support.op_table", "support.sweeps"],
)

Function = Callable[[Tensor], Tensor]

NEAR = 4  # The float32 inputs up to this size get a column of their own.

# How a model writes those that torch lacks.
EAGER: dict[str, Function] = {
    "relu2": lambda x: F.relu(x).square(),
    "swish": lambda x: x * torch.sigmoid(x),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def eager(name: str, options: dict[str, str]) -> Function | None:
    function = EAGER.get(name) or getattr(torch, name, None) or getattr(F, name, None)
    return partial(function, **options) if function else None


def value_and_derivative(function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def worst(found: Tensor, exact: Tensor, unit: Tensor | None = None) -> float:
    """In ulp or in `unit`, over the results that the dtype holds and that may not be flushed."""
    size = exact.abs()
    counted = (size <= torch.finfo(found.dtype).max) & (size >= bounds.FLUSHED_BELOW)
    unit = bounds.ulp(exact, found.dtype) if unit is None else unit
    error = (found.cpu().double() - exact).abs() / unit
    return torch.where(counted, error.nan_to_num(math.inf, math.inf), 0).max().item()


def shown(ulps: float) -> str:
    if ulps == math.inf:
        return "∞"
    return f"{ulps:.2f}" if ulps < 10 else f"{ulps:,.0f}" if ulps < 1e5 else f"{ulps:.0e}"


def measure(name: str, options: dict[str, str], device: str, density: int) -> list[list[str]]:
    """The cells of a row of values, and of a row of derivatives."""
    case = op_table.unary(name, **options)
    on_device = [b for b in backends.BACKENDS if (b == "cuda") == (device == "cuda")]
    label = f"`{name}`" + "".join(f", {value}" for value in options.values())
    rows, shares = [[label], [label]], [0.0, 0.0]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = sweeps.finite_inputs(dtype, density)
        expected = bounds.activation_bounds(case.activation, case.formula, x.double(), dtype)
        ours = []
        for backend in on_device:
            with backends.using(backend):
                ours.append(value_and_derivative(case.fused, x.to(device)))
        peer = eager(name, options)
        theirs = peer and value_and_derivative(peer, x.to(device))
        for order, (exact, allowed) in enumerate(expected):
            for reach in (NEAR, math.inf) if dtype == torch.float32 else (math.inf,):
                inside = torch.where(x.abs() <= reach, exact, math.nan)
                cell = shown(max(worst(found[order], inside) for found in ours))
                rows[order].append(
                    f"{cell} ({shown(worst(theirs[order], inside))})" if theirs else cell
                )
            used = (worst(found[order], exact, allowed) for found in ours)
            shares[order] = max(shares[order], *used)
    return [[*row, f"{share:.0%}"] for row, share in zip(rows, shares, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=backends.DEVICES, help="default: each one present")
    parser.add_argument("--density", type=int, default=8, help="of the float32 sweep")
    args = parser.parse_args()

    cases: list[tuple[str, dict[str, str]]] = [
        (name, {}) for name in op_table.UNARY_OPS if name not in bounds.EXACT
    ]
    cases.append(("gelu", {"approximate": "tanh"}))
    for device in [args.device] if args.device else backends.DEVICES:
        isas = ", ".join(fusewise.build_info()["cpu_isas"])
        hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU (worst of {isas})"
        count = len(sweeps.float32_sweep(args.density))
        print(f"## {hardware}\n\ntorch {torch.__version__}, {count:,} float32 inputs.\n")
        measured = [measure(name, options, device, args.density) for name, options in cases]
        for order, title in enumerate(["value of", "derivative of"]):
            print(f"| {title} | bfloat16 | float16 | float32, ±{NEAR} | float32 | of the bound |")
            print("|---|--:|--:|--:|--:|--:|")
            print(*[f"| {' | '.join(rows[order])} |" for rows in measured], "", sep="\n")


if __name__ == "__main__":
    main()

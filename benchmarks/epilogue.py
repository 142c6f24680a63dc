"""Times one matrix product of gated_mlp with its SwiGLU work, on an sm_90 GPU, in bfloat16.

  alone     cuBLAS's product, with no gate
  separate  that, and fusewise's gate kernels
  epilogue  the gate inside the product
  fusewise  whichever of these two csrc/cuda/tuning.h chooses

A forward pass has a second product, whose time (alone) is taken off.
"""

import argparse
import functools
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fusewise import _C

from .log import figure
from .targets import Check
from .timing import Step, graph_times, use_capture_stream

WIDTHS = ((1024, 3072), (1152, 6912), (2048, 8192), (3584, 18944), (4096, 14336))
TOKENS = (1, 64, 512, 1024, 2048, 4096, 8192, 32768)
PASSES = ("inference", "forward", "backward")
ROUTES = {"separate": False, "epilogue": True, "fusewise": None}
# At 8,192 tokens, what a kernel for SwiGLU alone with CUTLASS's own epilogue takes of `separate`.
SPECIALISED = {
    (1024, 3072, "forward"): 100 / 131,
    (1024, 3072, "backward"): 130 / 216,
    (2048, 8192, "forward"): 464 / 565,
    (2048, 8192, "backward"): 543 / 776,
    (4096, 14336, "forward"): 1559 / 1581,
    (4096, 14336, "backward"): 1658 / 1963,
}
NOISE = 1.03
# Long enough for the card to reach its power limit, as it does in a model.
SAMPLE_FLOPS = 1e13


def steps(tokens: int, hidden: int, inner: int, name: str) -> tuple[Step, Step]:
    """The product alone, and the pass."""
    randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x, weights = randn(tokens, hidden), [randn(inner, hidden) * hidden**-0.5 for _ in range(2)]
    ops = torch.ops.fusewise
    if name != "backward":
        return lambda: x @ weights[0].T, lambda: ops._gated_projections(
            x, weights, name == "forward"
        )
    down, (gate, up) = weights[0].T.contiguous(), randn(2, tokens, inner)
    return lambda: x @ down, lambda: ops._gated_linear_backward(x, down, gate, up, True)


def _through(route: bool | None, step: Step) -> None:
    _C.force_epilogue(route)
    step()


def measure(tokens: int, hidden: int, inner: int, name: str, rounds: int) -> dict[str, float]:
    alone, whole = steps(tokens, hidden, inner, name)
    contenders = {"alone": alone}
    contenders |= {key: functools.partial(_through, route, whole) for key, route in ROUTES.items()}
    for step in contenders.values():
        step()
    products = 1 if name == "backward" else 2
    calls = min(max(round(SAMPLE_FLOPS / (2 * products * tokens * hidden * inner)), 2), 40)
    us = graph_times(contenders, calls, rounds)
    second = (products - 1) * us["alone"]
    return {key: round(time - second * (key != "alone"), 2) for key, time in us.items()}


def checks(
    tokens: int, hidden: int, inner: int, name: str, us: dict[str, float]
) -> Iterator[Check]:
    ratio = us["fusewise"] / us["separate"]
    specialised = SPECIALISED.get((hidden, inner, name), 1) if tokens == 8192 else 1
    yield Check("x separate", round(ratio, 3), NOISE * specialised)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.epilogue",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()
    is_sm90 = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    if not (is_sm90 and _C.build_info()["cutlass"]):
        sys.exit("This benchmark needs an sm_90 GPU, and a build with CUTLASS.")

    use_capture_stream()
    rows: list[dict[str, Any]] = []
    for (hidden, inner), tokens, name in itertools.product(WIDTHS, args.tokens, PASSES):
        us = measure(tokens, hidden, inner, name, args.rounds)
        found = list(checks(tokens, hidden, inner, name, us))
        row = {"hidden": hidden, "inner": inner, "tokens": tokens, "pass": name, "us": us}
        rows.append(row | {"checks": list(map(asdict, found))})
        times = " ".join(f"{key} {figure(time)}" for key, time in us.items())
        verdict = "met" if all(check.met for check in found) else "MISS"
        print(f"{hidden}x{inner}, {tokens} tokens, {name} | {times} | {verdict}", flush=True)
    if args.json:
        machine = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
        args.json.write_text(json.dumps({"machine": machine, "epilogue": rows}))


if __name__ == "__main__":
    main()

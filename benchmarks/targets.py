"""The speed targets, and how a measured row stands against them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .suites import LARGE_SUITES, LAYOUT_SUITES, Row

PEERS = ("eager", "compile", "liger")
# A target of parity allows this much for noise, but not on large tensors.
NOISE = 1.05
# The least speed-up on the CPU, in float32 and in bfloat16.
CPU_SPEEDUPS = {
    "swiglu, packed": (2, 3),
    "swiglu, two tensors": (2, 3),
    "silu": (1.5, 2.5),
    "gelu tanh": (5, 5),
    "geglu tanh, packed": (5, 5),
    "geglu tanh, two tensors": (5, 5),
}
CPU_PARITY = (0.9, 1 / NOISE)


@dataclass
class Check:
    what: str
    value: float
    bound: float
    at_least: bool = False
    met: bool = field(init=False)

    def __post_init__(self) -> None:
        self.met = self.value >= self.bound if self.at_least else self.value <= self.bound


def _fastest(times: Mapping[str, float], peers: tuple[str, ...]) -> str | None:
    return min((peer for peer in peers if peer in times), key=times.__getitem__, default=None)


def checks(row: Row, result: Mapping[str, Any]) -> Iterator[Check]:
    """Those that the contenders measured allow."""
    times = result["us"]
    if "fusewise" not in times:
        return
    ours = times["fusewise"]

    def time_over(peer: str | None, bound: float) -> list[Check]:
        return [Check(f"x {peer}", ours / times[peer], bound)] if peer in times else []

    def speedup_on(peer: str | None, bound: float) -> list[Check]:
        if peer not in times:
            return []
        return [Check(f"x {peer}'s speed", times[peer] / ours, bound, at_least=True)]

    if row.workload.op == "linear_cross_entropy":
        yield from time_over("compile", 1.03)
        if "compile" in (memory := result.get("gib", {})):
            yield Check("x compile's memory", memory["fusewise"] / memory["compile"], 0.4)
    elif row.suite == "products":
        yield from time_over(_fastest(times, PEERS) if row.backward else "eager", 1.0)
    elif row.suite in LARGE_SUITES:
        yield from time_over("floor", 1.10 if row.backward else 1.05)
        yield from time_over(_fastest(times, PEERS), 1.02)
    elif row.suite == "awkward":
        yield from time_over(_fastest(times, ("eager", "compile")), NOISE)
    elif row.suite in LAYOUT_SUITES:
        yield from time_over("eager", NOISE if row.workload.options.get("round_steps") else 2)
    elif row.suite == "token" and row.name.endswith("_topk"):
        yield from speedup_on("compile", 3)
    elif row.suite == "token":
        yield from time_over("compile", NOISE)
    elif row.suite == "call" and "one op" in times:
        slower = max(ours, times.get("torch.ops", 0))
        yield Check("x one op", slower / times["one op"], 1.1 if row.workload.shorthand else 1.5)
    elif row.suite == "scaling":
        yield Check("x the time", times["10x rows"] / ours, 10 * NOISE)
        if "scratch_percent" in result:
            # Only the reductions of backward may use scratch memory.
            yield Check("% scratch", result["scratch_percent"], 5 if row.backward else 0)
    elif row.suite in ("cpu", "avx2"):
        special = row.suite == "cpu" and not row.backward and row.name in CPU_SPEEDUPS
        bounds = CPU_SPEEDUPS[row.name] if special else CPU_PARITY
        yield from speedup_on(_fastest(times, PEERS), bounds[row.dtype_of_x == "bfloat16"])

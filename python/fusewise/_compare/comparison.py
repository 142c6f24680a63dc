"""What `compare` found."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._patching import PatchReport

# With less of a step's time in kernels, the GPU waits for the host.
_BUSY_SHARE = 0.85
_LISTED = 8


class Kernel(NamedTuple):
    name: str
    calls: int
    seconds: float


class Cost(NamedTuple):
    """Of one step."""

    seconds: float
    peak_bytes: int
    """With the model's own."""
    gpu_seconds: float | None
    """In kernels. None if the step uses no GPU."""

    @property
    def busy(self) -> float | None:
        """The share of the step in which the GPU works."""
        return self.gpu_seconds and min(self.gpu_seconds / self.seconds, 1)

    @property
    def limit(self) -> Literal["host", "device"]:
        return "device" if (self.busy or 0) >= _BUSY_SHARE else "host"


@dataclass(kw_only=True, repr=False, eq=False)
class Comparison:
    """It prints a summary."""

    unpatched: Cost
    patched: Cost
    errors: dict[str, float]
    """By the names of the step's tensors, and for all "gradients" as one."""
    noise: dict[str, float]
    """The same between two runs of the unpatched model."""
    gradient_errors: dict[str, float]
    """By the names of the parameters that get a gradient."""
    ops: dict[str, int]
    """The calls of each fused op in one step."""
    kernels_left: list[Kernel]
    """All that are not fused, products or attention. The largest comes first."""
    report: PatchReport
    graphs: str | None
    """With `graphs=True`, the text of the graph report."""

    @property
    def speedup(self) -> float:
        return self.unpatched.seconds / self.patched.seconds

    def __repr__(self) -> str:
        parts = self._costs(), self._errors(), self._ops(), self._kernels(), self._advice()
        return "\n\n".join(filter(None, map("\n".join, parts)))

    def _costs(self) -> Iterator[str]:
        both = self.unpatched, self.patched
        yield _row("", "unpatched", "patched")
        times = (f"{1e3 * cost.seconds:.2f}" for cost in both)
        yield _row("time (ms)", *times) + f"   {self.speedup:.2f}x as fast"
        yield _row("peak memory (MiB)", *(f"{cost.peak_bytes / 2**20:,.1f}" for cost in both))
        if all(cost.busy for cost in both):
            yield _row("GPU busy", *(f"{cost.busy:.0%}" for cost in both))
        yield _row("limit", *(cost.limit for cost in both))

    def _errors(self) -> Iterator[str]:
        yield _row("Relative error", "run again", "patched")
        for name, noise in self.noise.items():
            found = f"{self.errors[name]:.1e}" if name in self.errors else "not made"
            yield _row(f"  {name}", f"{noise:.1e}", found)

    def _ops(self) -> Iterator[str]:
        yield "Fused ops that ran" if self.ops else "No fused op ran. The report says why."
        yield from (f"{calls:5} x {name}" for name, calls in self.ops.items())

    def _kernels(self) -> Iterator[str]:
        total = sum(kernel.seconds for kernel in self.kernels_left)
        yield f"Kernels left, beside matrix products and attention: {1e3 * total:.2f} ms"
        for name, calls, seconds in self.kernels_left[:_LISTED]:
            yield f"{calls:5} x {1e3 * seconds:7.2f} ms  {name[:78]}"

    def _advice(self) -> Iterator[str]:
        if self.graphs is not None:
            yield self.graphs
        elif self.patched.busy and self.patched.limit == "host":
            yield "The GPU waits for the host, so try graphs=True."


def _row(label: str, *cells: str) -> str:
    return f"{label:24}" + "".join(f"{cell:>12}" for cell in cells)

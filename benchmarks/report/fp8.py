"""The report's figures of FP8."""

import statistics
from typing import Any

from matplotlib.figure import Figure

from ..log import figure
from ..models.targets import FP8, ratio
from ..models.workloads import FOR_FP8, WORKLOADS
from .results import Result, Results, hardware, sources
from .style import COLOURS
from .tables import NOT_MEASURED, paragraphs, table

CHART = "fp8-training.svg"
_SMOOTHED_STEPS = 25


def speed(results: Results) -> str:
    rows = [row for row in results.models if row["label"] in FOR_FP8 and FP8 in row["contenders"]]
    if not rows:
        return NOT_MEASURED
    names = ["fusewise", FP8, f"{FP8}+graphs", "torchao", "torchao-rows"]

    def cell(measured: dict[str, Any], name: str) -> str:
        share = ratio(measured, name, "compile")
        return f"{share:.2f}× ({measured[name]['gib']:.1f})" if share else ""

    lines = (
        [WORKLOADS[row["label"]].title, *(cell(row["contenders"], name) for name in names)]
        for row in rows
    )
    card = hardware(rows[0]["contenders"][FP8]["run"]["machine"] | {"liger": None})
    return paragraphs([f"{card}.", table(["workload", *(f"`{n}`" for n in names)], lines)])


def kernels(results: Results) -> str:
    if (run := results.fp8_kernels) is None:
        return NOT_MEASURED
    lines = (
        [row["name"], figure(row["us"]), f"{row['us'] / row['floor']:.2f}×"]
        for row in run["fp8_kernels"]
    )
    source = sources([(run["machine"], "python -m benchmarks.fp8.kernels")])
    return paragraphs([source, table(["kernel", "µs", "of the floor"], lines)])


def loss(results: Results) -> str:
    if (run := results.fp8_loss) is None:
        return NOT_MEASURED

    def line(name: str, losses: list[float]) -> list[str]:
        rises = [a - b for a, b in zip(losses, run["fp8_loss"]["bfloat16"], strict=True)]
        error = statistics.stdev(rises) / len(rises) ** 0.5
        rise = f"{statistics.mean(rises):.4f} ± {error:.4f}" if error else ""
        return [name, f"{statistics.mean(losses):.4f}", rise]

    lines = (line(*each) for each in run["fp8_loss"].items())
    source = sources([(run["machine"], "python -m benchmarks.fp8.loss TEXT")])
    return paragraphs([source, table(["", "loss", "rise, with its standard error"], lines)])


def training(results: Results) -> str:
    if (run := results.fp8_training) is None:
        return NOT_MEASURED
    final = {name: each["held_out"] for name, each in run["fp8_training"].items()}
    lines = (
        [name, f"{value:.4f}", f"{value / final['bfloat16'] - 1:+.2%}" * (name != "bfloat16")]
        for name, value in final.items()
    )
    return paragraphs(
        [
            sources([(run["machine"], "python -m benchmarks.fp8.training TEXT")]),
            table(["", "held-out loss", "against bfloat16"], lines),
            f"![The training loss in bfloat16 and in FP8]({CHART})",
        ]
    )


def charted(results: Results) -> Result | None:
    return results.fp8_training and results.fp8_training["fp8_training"]


def draw(runs: Result) -> Figure:
    chart = Figure(figsize=(10, 3.2), layout="constrained")
    whole, end = chart.subplots(1, 2)
    colours = (COLOURS[name] for name in ("compile", "eager", "fusewise"))
    for (name, run), colour in zip(runs.items(), colours, strict=True):
        losses = run["losses"]
        steps = range(_SMOOTHED_STEPS, len(losses) + 1, 5)
        means = [statistics.mean(losses[step - _SMOOTHED_STEPS : step]) for step in steps]
        for axes, first in ((whole, 0), (end, len(steps) // 2)):
            axes.plot(steps[first:], means[first:], color=colour, label=name, linewidth=1.2)
    for axes in (whole, end):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("step")
    whole.set_ylabel(f"training loss, mean of {_SMOOTHED_STEPS} steps")
    whole.legend(frameon=False)
    return chart

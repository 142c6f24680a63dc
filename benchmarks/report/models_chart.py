"""The chart of whole models: a step's time and peak memory, with torch.compile's as 1."""

import statistics
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ..models.contenders import CONTENDERS
from ..models.targets import ratio
from ..models.workloads import WORKLOADS
from .models import failure
from .results import Result, Results, hardware
from .style import COLOURS, MUTED, NAMES, add_legend, two_panels
from .tables import table

BASELINE = "compile"
BARS = ("fusewise", "liger", "eager")
PANELS = {"ms": "time of a step", "gib": "peak memory"}
_GAP = 0.9  # Between rows, in bars.


def charted(results: Results) -> list[Result]:
    """The rows of the kinds that the baseline runs, in the benchmark's order."""
    rows = {row["label"]: row for row in results.models}
    runs = CONTENDERS[BASELINE].runs
    return [rows[name] for name in WORKLOADS if name in rows and runs(WORKLOADS[name])]


def _bars(row: Result) -> list[str]:
    return [name for name in BARS if name in row["contenders"]]


def _places(rows: Sequence[Result]) -> Iterator[tuple[float, float]]:
    """Of each row's first and last bar. A contender that a row lacks takes no room."""
    first = 0.0
    for row in rows:
        last = first + max(len(_bars(row)) - 1, 0)
        yield first, last
        first = last + 1 + _GAP


def _absence(row: Result, contender: str) -> str:
    return f"{NAMES[contender]} {failure(row['contenders'].get(contender, {})) or 'not measured'}"


def _panel(axes: Axes, rows: Sequence[Result], key: str) -> None:
    right = max(
        1, *(ratio(row["contenders"], name, BASELINE, key) or 0 for row in rows for name in BARS)
    )

    def write(x: float, y: float, text: str, colour: str = MUTED, weight: str = "normal") -> None:
        # Beyond the baseline, which would cross the text.
        x = max(x, 1) + 0.015 * right
        axes.text(x, y, text, va="center_baseline", fontsize=9.5, color=colour, weight=weight)

    for row, (first, last) in zip(rows, _places(rows), strict=True):
        if key not in row["contenders"].get(BASELINE, {}):
            write(0, (first + last) / 2, _absence(row, BASELINE))
            continue
        for i, name in enumerate(_bars(row)):
            share = ratio(row["contenders"], name, BASELINE, key)
            if share is None:
                write(0, first + i, _absence(row, name))
                continue
            axes.barh(first + i, share, 0.88, color=COLOURS[name])
            emphasis = (COLOURS[name], "bold") if name == "fusewise" else ("#444444", "normal")
            write(share, first + i, f"{share:.2f}×", *emphasis)
    axes.axvline(1, color=COLOURS[BASELINE], linewidth=2)
    axes.set_xlim(0, 1.15 * right)
    axes.set_title(PANELS[key], fontsize=12, weight="bold")
    axes.set_xlabel(f"relative to {NAMES[BASELINE]} (lower is better)")
    axes.locator_params("x", nbins=8, steps=[1, 5, 10])
    axes.tick_params(axis="y", length=0)


def draw(rows: Sequence[Result]) -> Figure:
    places = list(_places(rows))
    bottom = places[-1][1] + _GAP
    runs = [measured["run"] for row in rows for measured in row["contenders"].values()]
    machines = dict.fromkeys(hardware(run["machine"]) for run in runs)
    title = "Whole models in bfloat16 on " + "\nand on ".join(machines)
    figure, panels = two_panels(title, 1.5 + 0.16 * bottom)
    for axes, key in zip(panels, PANELS, strict=True):
        _panel(axes, rows, key)
    titles = [WORKLOADS[row["label"]].title for row in rows]
    panels[0].set_yticks([statistics.mean(place) for place in places], titles, fontsize=11)
    panels[0].set_ylim(bottom, -_GAP)
    shown = [name for name in BARS if any(name in row["contenders"] for row in rows)]
    bars = [Patch(color=COLOURS[name], label=NAMES[name]) for name in shown]
    line = Line2D([], [], color=COLOURS[BASELINE], linewidth=2, label=NAMES[BASELINE])
    add_legend(figure, [*bars, line])
    return figure


def means(rows: Sequence[Result]) -> str:
    """The chart in a table. Each mean is over the rows that have both contenders."""
    lines = []
    for peer in ("eager", "liger", BASELINE):
        shares = [
            [s for row in rows if (s := ratio(row["contenders"], "fusewise", peer, key))]
            for key in PANELS
        ]
        if all(shares):
            cells = [f"{statistics.geometric_mean(each):.2f}×" for each in shares]
            lines.append([NAMES[peer], *cells, str(len(shares[0]))])
    return table(["fusewise against (geometric mean)", *PANELS.values(), "rows"], lines)

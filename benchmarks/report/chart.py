"""The chart of ops: the main workloads' speed, with eager's as 1."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Result, Results, hardware, ran
from .style import COLOURS, MUTED, NAMES, add_legend, two_panels

SHIFTS = {"fusewise": -0.19, "compile": 0.19}


def charted(results: Results) -> list[Result]:
    rows = results.of("headline", dtype="bfloat16")
    return [row for row in rows if ran(row) and "eager" in row["us"]]


def _panel(axes: Axes, rows: Sequence[Result], names: Sequence[str]) -> None:
    def speeds(contender: str) -> tuple[list[float], list[float]]:
        timed = [row for row in rows if contender in row["us"]]
        places = [float(names.index(row["name"])) for row in timed]
        return places, [row["us"]["eager"] / row["us"][contender] for row in timed]

    places, limits = speeds("floor")
    low, high = [y - 0.42 for y in places], [y + 0.42 for y in places]
    axes.vlines(
        limits, low, high, color="black", linewidth=1.2, label="at copy bandwidth", zorder=3
    )
    axes.axvline(1, color=MUTED, linewidth=0.8, linestyle="--", label="eager")
    right = max(limits, default=1)
    for contender, shift in SHIFTS.items():
        label, colour = NAMES[contender], COLOURS[contender]
        for i, (y, gain) in enumerate(zip(*speeds(contender), strict=True)):
            axes.barh(y + shift, gain, 0.36, color=colour, label=None if i else label)
            beyond = max(gain, limits[places.index(y)]) + 0.015 * right
            axes.text(beyond, y + shift, f"{gain:.2f}×", va="center", fontsize=8)
    for y in set(range(len(names))) - set(places):
        axes.text(1 + 0.015 * right, y, "forward only", va="center", fontsize=8, color=MUTED)
    axes.set_xlim(0, 1.17 * right)
    axes.set_xlabel("speed relative to eager (higher is faster)")


def draw(rows: Sequence[Result]) -> Figure:
    names = list(dict.fromkeys(row["name"] for row in rows))
    title = f"Large bfloat16 tensors on {hardware(rows[0]['machine'])}"
    figure, (left, right) = two_panels(title, 1.5 + 0.38 * len(names))
    for axes, backward in ((left, False), (right, True)):
        _panel(axes, [row for row in rows if row["backward"] == backward], names)
        axes.set_title("forward + backward" if backward else "forward", fontsize=10)
    left.set_yticks(range(len(names)), names)
    left.set_ylim(len(names) - 0.4, -0.6)
    add_legend(figure, left.get_legend_handles_labels()[0])
    return figure

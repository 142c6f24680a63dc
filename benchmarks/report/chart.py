"""The README's chart: the main workloads' speed, with eager's as 1."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Result, hardware

BARS = {"fusewise": ("fusewise", "#0b62a8", -0.19), "compile": ("torch.compile", "#e3a04b", 0.19)}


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
    axes.axvline(1, color="#777777", linewidth=0.8, linestyle="--", label="eager")
    right = max(limits, default=1)
    for contender, (label, colour, shift) in BARS.items():
        for i, (y, gain) in enumerate(zip(*speeds(contender), strict=True)):
            axes.barh(y + shift, gain, 0.36, color=colour, label=None if i else label)
            beyond = max(gain, limits[places.index(y)]) + 0.015 * right
            axes.text(beyond, y + shift, f"{gain:.2f}×", va="center", fontsize=8)
    for y in set(range(len(names))) - set(places):
        axes.text(1 + 0.015 * right, y, "forward only", va="center", fontsize=8, color="#777777")
    axes.set_xlim(0, 1.17 * right)
    axes.set_xlabel("speed relative to eager (higher is faster)")
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows: Sequence[Result], path: Path) -> None:
    names = list(dict.fromkeys(row["name"] for row in rows))
    figure = Figure(figsize=(10, 1.5 + 0.38 * len(names)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, backward in ((left, False), (right, True)):
        _panel(axes, [row for row in rows if row["backward"] == backward], names)
        axes.set_title("forward + backward" if backward else "forward", fontsize=10)
    left.set_yticks(range(len(names)), names)
    left.set_ylim(len(names) - 0.4, -0.6)
    figure.legend(
        *left.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.suptitle(f"Large bfloat16 tensors on {hardware(rows[0]['machine'])}", fontsize=10)
    # The same results give the same file.
    with mpl.rc_context({"svg.hashsalt": "fusewise"}):
        figure.savefig(path, metadata={"Date": None})

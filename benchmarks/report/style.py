"""What the charts share."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

NAMES = {"fusewise": "fusewise", "compile": "torch.compile", "liger": "Liger", "eager": "eager"}
COLOURS = {"fusewise": "#0b62a8", "compile": "#e3a04b", "liger": "#6fb7a0", "eager": "#b9b9b9"}
MUTED = "#777777"


def two_panels(title: str, height: float) -> tuple[Figure, Sequence[Axes]]:
    """Side by side, with the same rows."""
    figure = Figure(figsize=(10, height), layout="constrained")
    figure.suptitle(title, fontsize=10)
    panels = figure.subplots(1, 2, sharey=True)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def add_legend(figure: Figure, handles: Sequence[Artist]) -> None:
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)


def save(figure: Figure, path: Path) -> None:
    # The same results give the same file.
    with mpl.rc_context({"svg.hashsalt": "fusewise"}):
        figure.savefig(path, metadata={"Date": None})

"""The chart of whole models shows the rows and contenders that the results hold."""

from . import models_chart
from .results import Results

RUN = {"run": {"machine": {"gpu": "H100"}}}
TIMED_OUT = {"error": "TimeoutError: over the limit"}


def row(label, **contenders):
    def measured(figures):
        return figures if figures is TIMED_OUT else dict(zip(("ms", "gib"), figures, strict=True))

    return {"label": label, "contenders": {k: measured(v) | RUN for k, v in contenders.items()}}


ROWS = [
    row("lora_train", fusewise=(1, 1), eager=(2, 2)),
    row("llama_decode", fusewise=(1, 1), eager=(9, 9)),
    row("flux", fusewise=(5, 2), compile=(10, 2)),
    row("moe_train", fusewise=(20, 1), compile=(10, 4), liger=TIMED_OUT, eager=(40, 8)),
]


def test_bars_and_notes():
    time, memory = models_chart.draw(models_chart.charted(Results(models=ROWS))).axes
    assert [bar.get_width() for bar in time.patches] == [2, 4, 0.5]
    assert [bar.get_width() for bar in memory.patches] == [0.25, 2, 1]
    notes = [text.get_text() for text in time.texts if "×" not in text.get_text()]
    assert notes == ["Liger timed out", "torch.compile not measured"]


def test_means_are_over_the_rows_that_have_both():
    lines = models_chart.means(models_chart.charted(Results(models=ROWS))).splitlines()
    assert lines[2:] == ["| eager | 0.50× | 0.25× | 2 |", "| torch.compile | 1.00× | 0.50× | 2 |"]

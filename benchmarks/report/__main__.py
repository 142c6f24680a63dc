"""Rewrites every speed figure in the Markdown pages from benchmarks/results/*.json."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from . import chart, decoding, epilogue, fp8, models, models_chart, style, tables
from .results import Results, load

RESULTS = "benchmarks/results"
CHART, MODELS_CHART = "speed.svg", "models.svg"
PAGES = ["README.md", "docs/fp8.md"]
PAGES += [f"{RESULTS}/{name}.md" for name in ("models", "ops", "every-op", "kernels")]
_BLOCK = re.compile(r"(<!-- report: (\w+) -->\n).*?(<!-- end of report -->)", re.DOTALL)


def _chart_link(results: Results) -> str:
    link = f"![The speed of fusewise and torch.compile relative to eager]({CHART})"
    return link if chart.charted(results) else ""


def _models_chart_link(results: Results) -> str:
    text = "Time and peak memory of whole models with fusewise, Liger, eager and torch.compile"
    rows = models_chart.charted(results)
    return f"![{text}]({MODELS_CHART})\n\n{models_chart.means(rows)}" if rows else ""


BLOCKS: dict[str, Callable[[Results], str]] = {
    "chart": _chart_link,
    "models_chart": _models_chart_link,
    "readme": models.for_readme,
    "summary": tables.summary,
    "headline": tables.headline,
    "products": tables.products,
    "epilogue": epilogue.tables,
    "decoding": decoding.tables,
    "models": models.tables,
    "fp8_speed": fp8.speed,
    "fp8_kernels": fp8.kernels,
    "fp8_loss": fp8.loss,
    "fp8_training": fp8.training,
    "footprint": tables.footprint,
    "misses": tables.misses,
    "other_cards": tables.other_cards,
    "every_row": tables.every_row,
}


def filled(page: str, results: Results) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{BLOCKS[block[2]](results)}\n\n{block[3]}", page)


def write(root: Path) -> None:
    results = load(root / RESULTS)
    for name in PAGES:
        page = root / name
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    charts = {f"{RESULTS}/{CHART}": chart, f"{RESULTS}/{MODELS_CHART}": models_chart}
    for name, module in (charts | {f"docs/{fp8.CHART}": fp8}).items():
        if rows := module.charted(results):
            style.save(module.draw(rows), root / name)
    print(f"Wrote {len(results.ops) + len(results.models)} rows into {', '.join(PAGES)}")


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.report", description=__doc__).parse_args()
    write(Path(__file__).resolve().parents[2])

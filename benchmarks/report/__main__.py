"""Rewrites every speed figure in the README and the docs from benchmarks/results/*.json."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from . import chart, epilogue, models, tables
from .results import Result, Results, load, ran

CHART = "docs/speed.svg"
PAGES = ("README.md", "docs/benchmarks.md", "docs/benchmark-results.md")
_BLOCK = re.compile(r"(<!-- report: (\w+) -->\n).*?(<!-- end of report -->)", re.DOTALL)


def _charted(results: Results) -> list[Result]:
    rows = results.of("headline", dtype="bfloat16")
    return [row for row in rows if ran(row) and "eager" in row["us"]]


def _chart_link(results: Results) -> str:
    link = f"![The speed of fusewise and torch.compile relative to eager]({CHART})"
    return link if _charted(results) else ""


BLOCKS: dict[str, Callable[[Results], str]] = {
    "chart": _chart_link,
    "highlights": tables.highlights,
    "summary": tables.summary,
    "headline": tables.headline,
    "products": tables.products,
    "epilogue": epilogue.tables,
    "models": models.tables,
    "footprint": tables.footprint,
    "misses": tables.misses,
    "every_row": tables.every_row,
}


def filled(page: str, results: Results) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{BLOCKS[block[2]](results)}\n\n{block[3]}", page)


def write(root: Path) -> None:
    results = load(root / "benchmarks" / "results")
    for name in PAGES:
        page = root / name
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    if _charted(results):
        chart.draw(_charted(results), root / CHART)
    print(f"Wrote {len(results.ops) + len(results.models)} rows into {', '.join(PAGES)}")


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.report", description=__doc__).parse_args()
    write(Path(__file__).resolve().parents[2])

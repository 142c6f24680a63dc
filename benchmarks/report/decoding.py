"""The report's table of the kernels of decoding."""

from ..log import figure
from .results import Result, Results, sources
from .tables import NOT_MEASURED, grouped, paragraphs, table


def _times(row: Result | None) -> str:
    return f"{figure(row['fusewise'])} / {figure(row['torch'])}" if row else ""


def tables(results: Results) -> str:
    if results.decoding is None:
        return NOT_MEASURED
    rows = results.decoding["decoding"]
    counts = sorted({row["rows"] for row in rows})

    def line(name: str, group: list[Result]) -> list[str]:
        by_count = {row["rows"]: row for row in group}
        return [name, figure(group[0]["floor"]), *(_times(by_count.get(n)) for n in counts)]

    groups = grouped(rows, lambda row: row["name"])
    header = ["kernel", "floor", *map(str, counts)]
    source = sources([(results.decoding["machine"], "python -m benchmarks.decoding")])
    return paragraphs([source, table(header, (line(*group) for group in groups.items()))])

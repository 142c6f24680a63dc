"""The report's tables of the gate inside a matrix product."""

from ..log import figure
from .results import Result, Results, sources
from .tables import NOT_MEASURED, grouped, paragraphs, table

_TIMED_TOKENS = 8192


def _share(row: Result) -> str:
    share = f"{row['us']['fusewise'] / row['us']['separate']:.2f}"
    return share if all(check["met"] for check in row["checks"]) else f"**{share}**"


def tables(results: Results) -> str:
    if results.epilogue is None:
        return NOT_MEASURED
    rows = results.epilogue["epilogue"]
    groups = grouped(rows, lambda row: (f"{row['hidden']}×{row['inner']}", row["pass"]))

    def line(key: tuple[str, str]) -> list[str]:
        us = next(row["us"] for row in groups[key] if row["tokens"] == _TIMED_TOKENS)
        times = " / ".join(figure(us[name]) for name in ("alone", "separate", "fusewise"))
        return [*key, times, *map(_share, groups[key])]

    tokens = [f"{count:,}" for count in grouped(rows, lambda row: row["tokens"])]
    header = ["hidden×intermediate", "pass", f"µs at {_TIMED_TOKENS:,} tokens", *tokens]
    source = sources([(results.epilogue["machine"], "python -m benchmarks.epilogue")])
    return paragraphs([source, table(header, map(line, groups))])

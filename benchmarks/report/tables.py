"""The report's Markdown."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from ..log import figure, verdict
from .results import Result, Results, outcome, ran, sources, speedup

TITLES = {
    "headline": "GPU, large tensors, main workloads",
    "large": "GPU, large tensors, other workloads",
    "widths": "GPU, norms and RoPE at the widths of real models",
    "products": "GPU, the loss and the experts with their matrix products",
    "awkward": "GPU, awkward shapes",
    "token": "GPU, one token in a CUDA graph",
    "call": "GPU, a call from Python",
    "scaling": "GPU, ten times the rows",
    "layouts": "GPU, unusual layouts and options",
    "cpu": "CPU",
    "avx2": "CPU, held to AVX2",
    "cpu-layouts": "CPU, unusual layouts and options",
}
COLUMNS = {
    "fusewise": "fusewise",
    "torch.ops": "`torch.ops`",
    "10x rows": "10× the rows",
    "one op": "one eager op",
    "floor": "floor",
    "eager": "eager",
    "compile": "compile",
    "liger": "Liger",
}
NOT_MEASURED = "Not measured yet."


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(parts) or NOT_MEASURED


def grouped(rows: Iterable[Result], key: Callable[[Result], Hashable]) -> dict[Any, list[Result]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _direction(row: Result) -> str:
    return "forward + backward" if row["backward"] else "forward"


def _shape(row: Result) -> str:
    return row["shape"].replace("x", "×")


def check_text(check: Mapping[str, Any]) -> str:
    what = check["what"].replace("x ", "× ", 1)
    bound = f"{'≥' if check['at_least'] else '≤'} {check['bound']:.3g}"
    return f"{check['value']:.3f}{what} (target {bound})"


def _target(row: Result) -> str:
    if not ran(row):
        return "**failed**"
    missed = [check_text(check) for check in row["checks"] if not check["met"]]
    return "**miss**: " + "; ".join(missed) if missed else "met" if row["checks"] else ""


def _times(rows: Sequence[Result]) -> str:
    names = [name for name in COLUMNS if any(name in row["us"] for row in rows)]

    def cell(row: Result, name: str) -> str:
        return (
            "failed"
            if name in row["errors"]
            else figure(row["us"][name])
            if name in row["us"]
            else ""
        )

    extra: dict[str, Callable[[Result], str]] = {}
    if any(map(speedup, rows)):
        extra["against the fastest peer"] = lambda row: (
            f"{speedup(row):.2f}×, {outcome(row)}" if speedup(row) else ""
        )
    if all("scratch_percent" in row for row in rows):
        extra["scratch"] = lambda row: f"{row['scratch_percent']:.1f}% of the inputs"
    if all("gib" in row for row in rows):
        extra["peak GiB above the inputs"] = lambda row: ", ".join(
            f"{COLUMNS[name]} {gib:.2f}" for name, gib in row["gib"].items()
        )
    extra["target"] = _target

    def line(row: Result) -> list[str]:
        times = [cell(row, name) for name in names]
        return [row["name"], _shape(row), *times, *(text(row) for text in extra.values())]

    return table(["workload", "shape", *map(COLUMNS.__getitem__, names), *extra], map(line, rows))


def _sources(rows: Sequence[Result]) -> str:
    return sources((row["machine"], row["command"]) for row in rows)


def _suite(rows: Sequence[Result]) -> str:
    if not rows:
        return NOT_MEASURED
    groups = grouped(rows, lambda row: f"{row['dtype']}, {_direction(row)}")
    tables = [f"### {title}\n\n{_times(group)}" for title, group in groups.items()]
    return paragraphs([f"Times in µs. {_sources(rows)}", *tables])


def every_row(results: Results) -> str:
    return paragraphs(f"## {title}\n\n{_suite(results.of(name))}" for name, title in TITLES.items())


def headline(results: Results) -> str:
    return _suite(results.of("headline", dtype="bfloat16"))


def products(results: Results) -> str:
    return _suite(results.of("products"))


def _met(rows: Sequence[Result]) -> int:
    return sum(verdict(row) == "met" for row in rows)


def summary(results: Results) -> str:
    def line(suite: str) -> list[object]:
        rows = results.of(suite)
        verdicts, outcomes = Counter(map(verdict, rows)), Counter(map(outcome, rows))
        against = [outcomes[name] if any(outcomes) else "" for name in ("win", "tie", "loss")]
        return [
            TITLES[suite],
            len(rows),
            _met(rows),
            verdicts["MISS"] + verdicts["ERROR"],
            *against,
        ]

    header = ["suite", "rows", "target met", "missed", "wins", "ties", "losses"]
    return table(header, map(line, TITLES))


def misses(results: Results) -> str:
    """For each suite and workload, the row that is furthest from its target."""

    def shortfall(row: Result) -> float:
        def ratio(check: Mapping[str, Any]) -> float:
            return (
                check["bound"] / check["value"]
                if check["at_least"]
                else check["value"] / max(check["bound"], 1e-9)
            )

        return max(map(ratio, row["checks"])) if ran(row) else float("inf")

    def line(rows: list[Result]) -> list[str] | None:
        missed = [row for row in rows if verdict(row) in ("MISS", "ERROR")]
        if not missed:
            return None
        worst = max(missed, key=shortfall)
        where = f"{_shape(worst)}, {worst['dtype']}, {_direction(worst)}"
        result = _target(worst).removeprefix("**miss**: ")
        return [worst["suite"], worst["name"], f"{len(missed)} of {len(rows)}", where, result]

    timed = [row for suite in TITLES for row in results.of(suite)]
    groups = grouped(timed, lambda row: (row["suite"], row["name"]))
    lines = list(filter(None, map(line, groups.values())))
    if not lines:
        return "No measured row misses its target." if timed else NOT_MEASURED
    return table(["suite", "workload", "rows missed", "worst row", "its result"], lines)


def other_cards(results: Results) -> str:
    def section(card: Results) -> str:
        met, count = _met(card.ops), Counter(map(outcome, card.ops))
        return (
            f"{_sources(card.ops)} Of {len(card.ops)} rows, {met} meet their target. Against the "
            f"fastest peer, {count['win']} win, {count['tie']} tie and {count['loss']} lose."
            f"\n\n{misses(card)}"
        )

    return paragraphs(map(section, results.other_cards))


def footprint(results: Results) -> str:
    lines = [
        [
            row["label"],
            figure(check["value"]) + check["what"],
            f"≤ {check['bound']}",
            "met" if check["met"] else "**miss**",
        ]
        for row in results.of("import")
        for check in row["checks"]
    ]
    return table(["", "measured", "target", ""], lines) if lines else NOT_MEASURED

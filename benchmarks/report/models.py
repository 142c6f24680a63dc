"""The report's tables of whole models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict

from ..log import figure
from ..models.contenders import CONTENDERS
from ..models.measure import Measurement
from ..models.targets import FP8, GRAPHS, overall, ratio
from ..models.workloads import WITH_LOGITS, WORKLOADS
from .results import Result, Results, hardware, sources
from .tables import check_text, grouped, paragraphs, table

_IN_README = ("llama_train", "qwen3_train", "flux", "vae", "smol_1k", "minilm", "llama_decode")


def _time(measured: Measurement) -> str:
    memory = f" ({measured['gib']:.1f})" if "gib" in measured else ""
    return figure(measured["ms"]) + memory


def _glue(measured: Measurement) -> str:
    return f"{measured['glue_ms']:.1f} ({measured['kernels']})" if "glue_ms" in measured else ""


def _start(measured: Measurement) -> str:
    patch = f"{measured['patch_s']:.2f} + " if "patch_s" in measured else ""
    cold = f" ({measured['one_layer_cold_s']:.0f})" if "one_layer_cold_s" in measured else ""
    return f"{patch}{measured['first_step_s']:.1f}{cold}"


def _set_up(measured: Measurement) -> str:
    seconds = max(measured["first_step_s"], measured.get("recording_s", 0))
    return f"{measured['reserved_gib']:.2f} ({seconds:.1f})"


def failure(measured: Measurement) -> str | None:
    if "error" not in measured:
        return None
    return "timed out" if measured["error"].startswith("TimeoutError") else "failed"


def _share(row: Result) -> str:
    shares = {peer: ratio(row["contenders"], "fusewise", peer) for peer in ("eager", "compile")}
    return ", ".join(f"{share:.2f}× {peer}" for peer, share in shares.items() if share)


def _target(row: Result) -> str:
    missed = [f"`{c['contender']}` {check_text(c)}" for c in row["checks"] if not c["met"]]
    parts = ["**miss**: " + "; ".join(missed)] if missed else ["met"] if row["checks"] else []
    if row["unchecked"]:
        parts.append(f"{row['unchecked']} not checked")
    return "; ".join(parts)


def _by_contender(
    rows: Sequence[Result],
    text: Callable[[Measurement], str],
    extra: Sequence[tuple[str, Callable[[Result], str]]] = (),
) -> str:
    names = [name for name in CONTENDERS if any(name in row["contenders"] for row in rows)]

    def cell(measured: Measurement | None) -> str:
        return "" if measured is None else failure(measured) or text(measured)

    def line(row: Result) -> list[str]:
        cells = [cell(row["contenders"].get(name)) for name in names]
        return [WORKLOADS[row["label"]].title, *cells, *(column(row) for _, column in extra)]

    header = ["workload", *(f"`{name}`" for name in names), *(title for title, _ in extra)]
    return table(header, map(line, rows))


def _section(rows: Sequence[Result], takes_turns: bool, on_cpu: bool) -> Iterator[str]:
    unused = ({"liger": None} if takes_turns else {}) | ({"gpu": None} if on_cpu else {})
    runs = [measured["run"] for row in rows for measured in row["contenders"].values()]
    origin = sources((run["machine"] | unused, run["command"]) for run in runs)
    yield f"A step in ms{'' if takes_turns else ', with its peak GiB in brackets'}. {origin}"
    yield _by_contender(rows, _time, [("`fusewise` takes", _share), ("targets", _target)])
    if mean := overall(rows):
        verdict = "met" if mean.met else "a **miss**"
        share = check_text(asdict(mean))
        yield f"The geometric mean of the group `main` is {share}: {verdict}."
    if replayed := [row for row in rows if "reserved_gib" in row["contenders"].get(GRAPHS, {})]:
        yield "The most GiB reserved, and in brackets the seconds of the slowest step to warm up:"
        yield _by_contender(replayed, _set_up)
    if not takes_turns:
        yield "Glue in ms, with the number of all kernels in brackets:"
        yield _by_contender(rows, _glue)
        yield "Seconds for `patch` + the first step, with the cold one-layer step in brackets:"
        yield _by_contender(rows, _start)


def tables(results: Results) -> str:
    def section_of(row: Result) -> tuple[bool, bool]:
        workload = WORKLOADS[row["label"]]
        return workload.takes_turns, workload.kind == "cpu"

    groups = grouped(results.models, section_of)
    return paragraphs(part for key in sorted(groups) for part in _section(groups[key], *key))


def for_readme(results: Results) -> str:
    rows = {row["label"]: row["contenders"] for row in results.models if row["label"] in _IN_README}

    def cell(contender: str, figures: Measurement) -> str:
        # With graphs the memory is what is reserved, and so unlike the other columns'.
        return figure(figures["ms"]) if contender == GRAPHS else _time(figures)

    def line(name: str, measured: dict[str, Measurement]) -> list[str]:
        logits = ("fusewise-logits", "fusewise") if name in WITH_LOGITS else ("fusewise", None)
        peer = "compile" if "compile" in measured else "compile-whole"
        columns = ("eager", peer, *logits, GRAPHS, FP8)
        return [
            WORKLOADS[name].title,
            *(cell(c, measured[c]) if c in measured else "" for c in columns),
        ]

    header = ["", "eager", "`torch.compile`", "`patch(model)`"]
    header += ["with `keep_logits=False`", "and `graphs=True`", "or `fp8=True`"]
    machines = (measured["fusewise"]["run"]["machine"] for measured in rows.values())
    cards = dict.fromkeys(hardware(machine | {"liger": None}) for machine in machines)
    lines = (line(name, rows[name]) for name in _IN_README if name in rows)
    caption = f"A step in ms, and its peak GiB in brackets, in bfloat16 on {'; '.join(cards)}."
    return paragraphs([caption, table(header, lines)])

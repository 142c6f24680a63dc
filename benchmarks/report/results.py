"""Reads the results of the benchmarks."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..suites import LARGE_SUITES
from ..targets import NOISE, PEERS

Result = dict[str, Any]


@dataclass
class Results:
    """An op's row also has the `machine` and the `command` of its run."""

    ops: list[Result] = field(default_factory=list)
    models: list[Result] = field(default_factory=list)
    epilogue: Result | None = None
    decoding: Result | None = None
    fp8_kernels: Result | None = None
    fp8_loss: Result | None = None
    fp8_training: Result | None = None
    # One for each subfolder.
    other_cards: list["Results"] = field(default_factory=list)

    def of(self, suite: str, **wanted: Any) -> list[Result]:
        rows = [row for row in self.ops if row["suite"] == suite]
        return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def load(folder: Path) -> Results:
    """Where files repeat a row, the one whose name sorts last wins."""
    ops, models = {}, {}
    kernels: dict[str, Result] = {}
    for path in sorted(folder.glob("*.json")):
        run = json.loads(path.read_text())
        if run.get("tiny") or "--tiny" in run.get("command", ""):
            raise SystemExit(f"{path} is from a trial with --tiny, and holds no real figures")
        if "rows" not in run:
            kernels |= dict.fromkeys(run.keys() & vars(Results()).keys(), run)
            continue
        for row in run["rows"]:
            if "machines" in run:
                machine = run["machines"].get(row["suite"], {})
                ops[row["label"]] = row | {"machine": machine, "command": run["command"]}
            else:
                models[row["label"]] = row
    other_cards = [load(path) for path in sorted(folder.iterdir()) if path.is_dir()]
    return Results(list(ops.values()), list(models.values()), other_cards=other_cards, **kernels)


def speedup(row: Result) -> float | None:
    """Over the fastest peer."""
    times = row["us"]
    peers = [times[peer] for peer in PEERS if peer in times]
    return min(peers) / times["fusewise"] if peers and ran(row) else None


def ran(row: Result) -> bool:
    return "fusewise" not in row["errors"]


def outcome(row: Result) -> str | None:
    gain = speedup(row)
    if gain is None:
        return None
    noise = 1.02 if row["suite"] in LARGE_SUITES else NOISE
    return "win" if gain > noise else "loss" if gain < 1 / noise else "tie"


def sources(runs: Iterable[tuple[Mapping[str, Any], str]]) -> str:
    """Each machine once, with the commands that ran on it."""
    commands: dict[str, dict[str, None]] = {}
    for machine, command in runs:
        commands.setdefault(hardware(machine), {})[f"`{command}`"] = None
    return " ".join(f"{machine}: {'; '.join(ran)}." for machine, ran in commands.items())


def hardware(machine: Mapping[str, Any]) -> str:
    """Such as "NVIDIA H100 (copy: 3.03 TB/s), torch 2.11.0"."""
    if machine.get("gpu"):
        copy = f" (copy: {machine['copy_tb_per_s']:.2f} TB/s)" if "copy_tb_per_s" in machine else ""
        parts = [machine["gpu"] + copy]
    else:
        isa = machine.get("fusewise_isa") or machine["cpu_isa"]
        parts = [machine.get("cpu", "CPU"), isa, f"{machine['threads']} threads"]
    libraries = {"torch": "torch", "transformers": "transformers", "liger": "Liger"}
    parts += [f"{name} {machine[key]}" for key, name in libraries.items() if machine.get(key)]
    return ", ".join(parts)

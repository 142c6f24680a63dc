"""Prints each result as it comes, and keeps the JSON file up to date."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .targets import Check


def figure(value: float) -> str:
    """Three digits, or a whole number."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def verdict(result: Mapping[str, Any]) -> str:
    if "fusewise" in result["errors"]:
        return "ERROR"
    if not result["checks"]:
        return "no target"
    return "met" if all(check["met"] for check in result["checks"]) else "MISS"


def _check_text(check: Mapping[str, Any]) -> str:
    sign = ">=" if check["at_least"] else "<="
    wanted = "" if check["met"] else f" (target {sign} {check['bound']:.3g})"
    return f"{check['value']:.3f}{check['what']}{wanted}"


def _line(result: Mapping[str, Any], brief: bool = False) -> str:
    checks = [check for check in result["checks"] if not (brief and check["met"])]
    parts = [
        result["label"],
        "" if brief else " ".join(f"{name} {figure(us)}" for name, us in result["us"].items()),
        ", ".join(map(_check_text, checks)),
        *(f"{name} FAILED: {error}" for name, error in result["errors"].items()),
        "" if brief else verdict(result),
    ]
    return " | ".join(part for part in parts if part)


class Log:
    def __init__(self, path: Path, command: str, total: int) -> None:
        self.path, self.total, self.start = path, total, time.monotonic()
        self.results: list[dict[str, Any]] = []
        self.machines: dict[str, Any] = {}
        self.command = command

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start:3.0f}s] {text}", flush=True)

    def add(self, result: dict[str, Any], checks: Iterable[Check]) -> None:
        result["checks"] = [asdict(check) | {"value": round(check.value, 4)} for check in checks]
        result["us"] = {name: round(us, 3) for name, us in result["us"].items()}
        self.results.append(result)
        self.say(f"{len(self.results)}/{self.total} {_line(result)}")
        self._write()

    def _write(self) -> None:
        # A row a line, and in one step, so that an interrupted run leaves a whole file.
        head = json.dumps({"command": self.command, "machines": self.machines})[:-1]
        rows = ",\n".join(map(json.dumps, self.results))
        partial = self.path.with_name(self.path.name + ".partial")
        partial.write_text(f'{head}, "rows": [\n{rows}\n]}}\n')
        partial.replace(self.path)

    def finish(self) -> bool:
        """Print the misses again, and say whether every row ran."""
        for result in self.results:
            if verdict(result) == "MISS" or result["errors"]:
                print(_line(result, brief=True))
        counts = Counter(map(verdict, self.results))
        tally = ", ".join(f"{count} {name}" for name, count in counts.items())
        self.say(f"{tally}; times in µs; written to {self.path}")
        return not counts["ERROR"]

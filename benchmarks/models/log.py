"""Prints each measurement, and keeps the JSON file and its checks up to date."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import targets
from .contenders import CONTENDERS
from .workloads import WORKLOADS

Row = dict[str, Any]

_FIGURES = {
    "ms": "{:.2f} ms",
    "reserved_gib": "{:.2f} GiB reserved",
    "recording_s": "recording {:.2f}s",
    "gib": "{:.2f} GiB",
    "glue_ms": "glue {:.1f}",
    "kernels": "{} kernels",
    "first_step_s": "first {:.1f}s",
    "one_layer_cold_s": "cold {:.0f}s",
    "patch_s": "patch {:.2f}s",
    "result": "= {:.5g}",
    "error": "FAILED {}",
}
# Figures that differ in any of these cannot be compared.
_COMPARABLE = ("gpu", "torch", "transformers")


def _verdicts(row: Row) -> str:
    """Such as "llama_train | fusewise 0.991x compile met | ..."."""
    parts = [row["label"]]
    for contender, measured in row["contenders"].items():
        texts = [
            f"{check['value']:.3f}{check['what']} "
            + ("met" if check["met"] else f"MISS (>{check['bound']:g})")
            for check in row["checks"]
            if check["contender"] == contender
        ]
        if texts or "error" in measured:
            parts.append(f"{contender} {', '.join(texts) or 'FAILED'}")
    if row["unchecked"]:
        parts.append(f"{row['unchecked']} unchecked")
    if len({measured["run"]["started"] for measured in row["contenders"].values()}) > 1:
        parts.append("merged")
    return " | ".join(parts)


class Log:
    def __init__(self, path: Path, run: Mapping[str, Any], tiny: bool, profile: bool) -> None:
        self.path, self.run, self.tiny, self.profile = path, run, tiny, profile
        self.rows: dict[str, Row] = {}
        self.start = time.monotonic()
        self.fusewise_failed = False

    def merge(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Starts from the file's rows. `pairs` are the measurements that this run will replace."""
        earlier = json.loads(self.path.read_text())
        if earlier["tiny"] != self.tiny or any("contenders" not in r for r in earlier["rows"]):
            raise SystemExit(f"Cannot merge: {self.path} has other sizes or an older format")
        self.rows = {row["label"]: row for row in earlier["rows"]}
        for name in self.rows.keys() & {name for name, _ in pairs}:
            for contender, measured in self.rows[name]["contenders"].items():
                then, now = measured["run"]["machine"], self.run["machine"]
                changed = [f"{key} {then[key]}" for key in _COMPARABLE if then[key] != now[key]]
                if changed and (name, contender) not in pairs:
                    raise SystemExit(
                        f"Cannot merge: {name}'s {contender} was measured with {', '.join(changed)}"
                    )

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start:3.0f}s] {text}", flush=True)

    def add(self, name: str, contender: str, measured: Mapping[str, Any]) -> None:
        known = self.rows.get(name, {}).get("contenders", {})
        known[contender] = {**measured, "run": self.run}
        checks = [] if self.tiny else list(targets.checks(name, known))
        compared = sum(check.what.startswith("x ") for _, check in checks)
        self.rows[name] = {
            "label": name,
            "contenders": {each: known[each] for each in CONTENDERS if each in known},
            "checks": [{"contender": each, **asdict(check)} for each, check in checks],
            "unchecked": len(list(targets.ratios(name))) - compared,
        }
        rows = [self.rows[each] for each in WORKLOADS if each in self.rows]
        self.path.write_text(json.dumps({"tiny": self.tiny, "rows": rows}, indent=1) + "\n")

        self.fusewise_failed |= "error" in measured and CONTENDERS[contender].patch is not None
        figures = [form.format(measured[key]) for key, form in _FIGURES.items() if key in measured]
        self.say(f"{name} {contender}: {', '.join(figures)}")
        if self.profile:
            for kernel in measured.get("largest_glue", ()):
                print(f"  {kernel}", flush=True)

    def finish(self, names: Sequence[str]) -> None:
        if not self.tiny:
            print(*(_verdicts(self.rows[name]) for name in names), sep="\n")
            if mean := targets.overall(self.rows.values()):
                verdict = "met" if mean.met else "MISS"
                print(f"geometric mean | {mean.value:.3f}{mean.what} {verdict}")
        print(f"Written to {self.path}")

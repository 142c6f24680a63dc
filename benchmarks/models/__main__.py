"""Times whole models after fusewise.patch, against eager PyTorch, Liger and torch.compile."""

import argparse
import importlib.metadata
import importlib.util
import os
import shlex
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from .. import liger
from .. import measure as op_measure
from .contenders import CONTENDERS
from .log import Log
from .measure import Settings
from .runner import Pair, Runner
from .workloads import GROUPS, WORKLOADS

PROGRAM = "python -m benchmarks.models"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(PROGRAM, description=__doc__)
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        help=f"workloads ({', '.join(WORKLOADS)}) or groups ({', '.join(GROUPS)}); "
        "default: cpu, and gpu where there is one",
    )
    add(
        "--contenders",
        type=lambda text: text.split(","),
        metavar="A,B",
        help=f"of {', '.join(CONTENDERS)} (default: all that this machine can run)",
    )
    add(
        "--json",
        type=Path,
        default=Path("benchmark-models.json"),
        metavar="PATH",
        help="default: %(default)s",
    )
    add("--merge", action="store_true", help="keep what the JSON has and this run does not measure")
    add("--profile", action="store_true", help="print the largest glue kernels")
    add("--cold", action="store_true", help="do not fill the compile caches first")
    add(
        "--limit",
        type=float,
        default=90,
        metavar="SECONDS",
        help="for one contender on one workload; a warm-up gets twice that (default: 90)",
    )
    add("--jobs", type=int, default=os.cpu_count(), help="warm-ups at a time (default: the cores)")
    add("--rounds", type=int, default=9, help="timed steps of each contender (default: 9)")
    add("--threads", type=int, default=2, help="for the CPU (default: 2)")
    add("--tiny", action="store_true", help="try it on tiny models, with or without a GPU")
    return parser


def _chosen(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Pair]:
    has_gpu = torch.cuda.is_available()
    runs_all = has_gpu or arguments.tiny
    parts = arguments.parts or (["gpu", "cpu"] if runs_all else ["cpu"])
    names = [name for part in parts for name in GROUPS.get(part, [part])]
    has_liger = has_gpu and liger.version()
    has_torchao = has_gpu and importlib.util.find_spec("torchao")
    contenders = [
        name
        for name, each in CONTENDERS.items()
        if (has_liger or each.liger is None) and (has_torchao or each.torchao is None)
    ]
    for wanted, possible in (
        (names, list(WORKLOADS) if runs_all else GROUPS["cpu"] + GROUPS["host"]),
        (arguments.contenders or (), contenders),
    ):
        for name in wanted:
            if name not in possible:
                parser.error(f"cannot run {name!r}; this machine can run {', '.join(possible)}")
    pairs = [
        (name, contender)
        for name, workload in WORKLOADS.items()
        for contender in contenders
        if name in names
        and contender in (arguments.contenders or contenders)
        and CONTENDERS[contender].runs(workload)
    ]
    return pairs or parser.error("none of these contenders runs any of these workloads")


def _describe_run(argv: list[str], settings: Settings) -> dict[str, Any]:
    host = op_measure.describe_machine(op_measure.Settings("cpu", (), 1, 1, settings.tiny))
    machine = host | {
        "threads": settings.threads,
        "gpu": torch.cuda.get_device_name() if settings.device == "cuda" else None,
        "transformers": importlib.metadata.version("transformers"),
        "liger": liger.version(),
    }
    without_output = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    without_output.add_argument("--json")
    return {
        "command": f"{PROGRAM} {shlex.join(without_output.parse_known_args(argv)[1])}".strip(),
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": machine,
    }


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if min(arguments.rounds, arguments.threads, arguments.jobs, arguments.limit) <= 0:
        parser.error("--rounds, --threads, --jobs and --limit must be positive")
    pairs = _chosen(parser, arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = Settings(device, arguments.rounds, arguments.threads, arguments.tiny)
    log = Log(arguments.json, _describe_run(argv, settings), arguments.tiny, arguments.profile)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    if arguments.merge and arguments.json.exists():
        log.merge(pairs)
    log.say(", ".join(f"{key} {value}" for key, value in log.run["machine"].items() if value))
    Runner(settings, log, arguments.limit, arguments.jobs, arguments.cold).run(pairs)
    log.finish(list(dict.fromkeys(name for name, _ in pairs)))
    return int(log.fusewise_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

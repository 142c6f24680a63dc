"""Times fusewise against eager PyTorch, torch.compile and Liger, and checks the speed targets.

suites:
  headline  large tensors on the GPU: the main workloads
  large     large tensors on the GPU: all other workloads
  widths    norms and RoPE at the widths of real models, on the GPU
  products  linear_cross_entropy and gated_experts on the GPU: time and memory
  awkward   few rows, odd widths, misaligned storage and channels-last, on the GPU
  token     one token in a CUDA graph
  call      wall time of a call from Python, on the GPU
  scaling   time and scratch memory at ten times the rows, on the GPU
  layouts   narrow, transposed and many-dimensional tensors, and rare options, on the GPU
  cpu       the CPU, with its best instruction set
  avx2      the CPU, with fusewise and eager both held to AVX2
  cpu-layouts  the rows of layouts, on the CPU
  import    import time and library size
"""

import argparse
import itertools
import os
import re
import shlex
import sys
from pathlib import Path

import torch

import fusewise

from . import footprint, runner
from .log import Log
from .measure import Settings
from .suites import CPU_SUITES, DTYPES, SUITES, Row, rows_of
from .targets import PEERS


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="default: all that this machine can run")
    add("-k", "--match", default="", metavar="REGEX", help="only rows whose label matches")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all; Liger if installed")
    add("--rounds", type=int, default=9, help="timed replays of each graph (default: 9)")
    add("--threads", type=int, default=2, help="for the CPU suites (default: 2)")
    jobs = min(os.cpu_count() or 1, 16)
    add("--jobs", type=int, default=jobs, help="processes that compile before anything is timed")
    add("--out", type=Path, default=Path("benchmark.json"), help="default: benchmark.json")
    add("--list", action="store_true", help="print the labels of the rows, and stop")
    add(
        "--tiny",
        action="store_true",
        help="try the benchmark on tiny tensors, with or without a GPU",
    )
    arguments = parser.parse_args()

    can_run = {suite: torch.cuda.is_available() or arguments.tiny for suite in SUITES}
    can_run |= dict.fromkeys([*CPU_SUITES, "import"], True)
    can_run["avx2"] = "avx2" in fusewise.build_info()["cpu_isas"]
    for suite in arguments.suites:
        if suite not in can_run:
            parser.error(f"there is no suite {suite!r}; choose from {', '.join(can_run)}")
        if not can_run[suite] and not arguments.list:
            parser.error(f"suite {suite!r} needs {'AVX2' if suite == 'avx2' else 'a GPU'}")
    if min(arguments.rounds, arguments.threads, arguments.jobs) < 1:
        parser.error("--rounds, --threads and --jobs must be positive")
    try:
        arguments.match = re.compile(arguments.match)
    except re.error as error:
        parser.error(f"--match is no regular expression: {error}")
    arguments.suites = arguments.suites or [suite for suite, able in can_run.items() if able]
    return arguments


def _chosen_rows(arguments: argparse.Namespace) -> list[Row]:
    rows = rows_of([suite for suite in SUITES if suite in arguments.suites])
    return [
        row.tiny() if arguments.tiny else row
        for row in rows
        if row.dtype in arguments.dtypes
        and arguments.match.search(row.label)
        and hasattr(fusewise, row.workload.op)
    ]


def _command() -> str:
    """As typed, less the place of its output."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--out")
    return shlex.join(["python", "-m", "benchmarks", *parser.parse_known_args()[1]])


def main() -> int:
    arguments = _arguments()
    rows, with_import = _chosen_rows(arguments), "import" in arguments.suites
    if arguments.list:
        print(*(row.label for row in rows), sep="\n")
        return 0
    if not rows and not with_import:
        raise SystemExit("No row matches. --list shows the labels.")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    log = Log(arguments.out, _command(), len(rows) + 2 * with_import)
    groups = itertools.groupby(rows, lambda row: row.suite if row.suite in CPU_SUITES else "gpu")
    for kind, group in groups:
        device = "cuda" if kind == "gpu" and torch.cuda.is_available() else "cpu"
        peers = tuple(arguments.peers)
        settings = Settings(device, peers, arguments.rounds, arguments.threads, arguments.tiny)
        runner.run(list(group), settings, arguments.jobs, log)
    if with_import:
        for name, check in footprint.checks().items():
            log.add({"label": name, "suite": "import", "us": {}, "errors": {}}, [check])
    return 0 if log.finish() else 1


if __name__ == "__main__":
    sys.exit(main())

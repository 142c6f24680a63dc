"""Runs rows in a worker process, so that a crash or a spoilt CUDA context costs only its row."""

import multiprocessing
import os
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any
from unittest import mock

from . import measure, targets
from .log import Log
from .measure import Settings
from .suites import Row

# Each costs an import of torch. Past this many, the fault is not in one row.
MOST_RESTARTS = 6
# Otherwise small cached blocks decide, by chance, which contender gets its own output memory back
# and which alternates between two. That changes the time of a float32 op by a third.
_MERGE_FREED_BLOCKS = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
# Eager hands some ops to MKL and oneDNN, which choose their instructions themselves.
_AVX2 = {
    "FUSEWISE_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def _workers(count: int, settings: Settings) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, measure.start_worker, (settings,))


def _warm_caches(rows: Sequence[Row], settings: Settings, jobs: int, log: Log) -> None:
    compiled = [row for row in rows if "compile" in measure.peers_of(row, settings)]
    jobs = min(jobs, len(compiled))
    if jobs < 2:
        return
    # So that the rows with the largest tensors do not all hold their memory at once.
    random.Random(0).shuffle(compiled)
    log.say(f"compiling {len(compiled)} rows in {jobs} processes")
    with _workers(jobs, settings) as pool:
        futures = [pool.submit(measure.warm, row, settings) for row in compiled]
        failed = 0
        for done, future in enumerate(as_completed(futures), 1):
            # Such a row compiles again when it is timed, and reports its error then.
            failed += future.exception() is not None
            if done % 50 == 0 or done == len(futures):
                log.say(f"compiled {done}/{len(futures)}, {failed} failed")


def _identity(row: Row) -> dict[str, Any]:
    named = {"label": row.label, "suite": row.suite, "name": row.name, "shape": row.shape}
    return named | {"dtype": row.dtype_of_x, "backward": row.backward}


def _time_rows(rows: Sequence[Row], settings: Settings, log: Log) -> None:
    worker = _workers(1, settings)
    machine = worker.submit(measure.describe_machine, settings).result()
    log.machines |= {row.suite: machine for row in rows}
    log.say(", ".join(f"{key} {value}" for key, value in machine.items()))
    crashed: set[tuple[str, bool]] = set()
    for row in rows:
        result: dict[str, Any] = {"us": {}, "errors": {"fusewise": "not run, after a crash"}}
        if (row.name, row.backward) not in crashed and len(crashed) <= MOST_RESTARTS:
            try:
                result = worker.submit(measure.measure, row, settings).result()
            except Exception as error:
                result["errors"]["fusewise"] = measure.summary_of(error)
                crashed.add((row.name, row.backward))
                worker.shutdown()
                worker = _workers(1, settings)
        log.add(_identity(row) | result, targets.checks(row, result))
    worker.shutdown()


def run(rows: Sequence[Row], settings: Settings, jobs: int, log: Log) -> None:
    """`rows` are all for one device and instruction set."""
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": str(settings.threads)}
    if settings.device == "cpu":
        environment |= _MERGE_FREED_BLOCKS
    if rows[0].suite == "avx2":
        environment |= _AVX2
    with mock.patch.dict(os.environ, environment):
        _warm_caches(rows, settings, jobs, log)
        _time_rows(rows, settings, log)

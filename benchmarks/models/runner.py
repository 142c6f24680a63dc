"""Fills the compile caches, and then gives each contender the machine in turn."""

import functools
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from ..measure import summary_of
from . import measure
from .contenders import CONTENDERS
from .log import Log
from .measure import Measurement, Settings
from .worker import Worker
from .workloads import WORKLOADS

# A workload and a contender.
Pair = tuple[str, str]


@dataclass(frozen=True)
class Runner:
    settings: Settings
    log: Log
    limit_s: float
    jobs: int
    cold: bool

    def _worker(self, cache: Path, names: Sequence[str], **environment: str) -> Worker:
        environment |= {
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            "TRITON_CACHE_DIR": str(cache / "triton"),
            # Otherwise the profiler stays attached, and slows each launch of the later workloads.
            "TEARDOWN_CUPTI": "1",
            "TRANSFORMERS_VERBOSITY": "error",
            "DIFFUSERS_VERBOSITY": "error",
        }
        return Worker(environment, functools.partial(measure.import_libraries, names))

    def _warm_caches(self, pairs: Sequence[Pair], caches: Path) -> dict[Pair, Measurement]:
        def warm(pair: Pair) -> Measurement:
            name, contender = pair
            worker = self._worker(caches / contender, [name], TORCHINDUCTOR_COMPILE_THREADS="2")
            with closing(worker):
                try:
                    limit_s = 2 * self.limit_s
                    seconds = worker.call(limit_s, measure.one_layer_step, *pair, self.settings)
                except Exception as error:
                    # The timed run then compiles what is missing.
                    self.log.say(f"{name} {contender}: no warm-up, {summary_of(error)}")
                    return {}
            return {"one_layer_cold_s": seconds}

        self.log.say(f"compiling {len(pairs)} one-layer models")
        with ThreadPoolExecutor(self.jobs) as threads:
            return dict(zip(pairs, threads.map(warm, pairs), strict=True))

    def _time_alone(self, pairs: Sequence[Pair], caches: Path) -> None:
        names_of = {
            contender: names
            for contender in CONTENDERS
            if (names := [name for name, each in pairs if each == contender])
        }
        with ExitStack() as stack:
            # All start now, so that their imports overlap. None uses the GPU before its turn.
            workers = {
                contender: stack.enter_context(closing(self._worker(caches / contender, names)))
                for contender, names in names_of.items()
            }
            compiled = [pair for pair in pairs if CONTENDERS[pair[1]].compiles]
            warms = compiled and self.settings.device == "cuda" and not self.cold
            warm_ups = self._warm_caches(compiled, caches) if warms else {}
            for worker in workers.values():
                worker.wait_until_prepared()
            for contender, worker in workers.items():
                for name in names_of[contender]:
                    pair = name, contender
                    try:
                        measured = worker.call(self.limit_s, measure.alone, *pair, self.settings)
                    except Exception as error:
                        measured = {"error": summary_of(error)}
                    self.log.add(*pair, measured | warm_ups.get(pair, {}))
                worker.close()

    def _compile_ahead(self, worker: Worker, pair: Pair) -> None:
        try:
            worker.call(2 * self.limit_s, measure.start_ahead, *pair, self.settings)
        except Exception as error:
            self.log.say(f"{' '.join(pair)}: no warm-up, {summary_of(error)}")

    def _time_in_turns(self, pairs: Sequence[Pair], cache: Path) -> None:
        names = list(dict.fromkeys(name for name, _ in pairs))
        compiled = [pair for pair in pairs if CONTENDERS[pair[1]].compiles]
        with ExitStack() as stack:
            usual = stack.enter_context(closing(self._worker(cache, names)))
            own = {
                name: stack.enter_context(closing(self._worker(cache / name, [name])))
                for name, _ in compiled
            }
            with ThreadPoolExecutor(self.jobs) as threads:
                threads.map(self._compile_ahead, own.values(), compiled)
            for name in names:
                contenders = [contender for each, contender in pairs if each == name]
                try:
                    worker = own.get(name, usual)
                    row = worker.call(
                        self.limit_s, measure.in_turns, name, contenders, self.settings
                    )
                except Exception as error:
                    row = {contender: {"error": summary_of(error)} for contender in contenders}
                for contender, measured in row.items():
                    self.log.add(name, contender, measured)

    def run(self, pairs: Sequence[Pair]) -> None:
        in_turns = [pair for pair in pairs if WORKLOADS[pair[0]].takes_turns]
        # A killed worker's compilers may still be writing.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            self._time_alone([pair for pair in pairs if pair not in in_turns], Path(caches))
            if in_turns:
                self._time_in_turns(in_turns, Path(caches))

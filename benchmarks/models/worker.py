"""A process whose calls have a time limit. No torch here: the environment must be set first."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def _initialize(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    warnings.simplefilter("ignore")


class Worker:
    """Runs `prepare` in the background. A call that fails costs the process, but not the worker."""

    def __init__(self, environment: Mapping[str, str], prepare: Callable[[], object]) -> None:
        self._environment, self._prepare = dict(environment), prepare
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _initialize, (self._environment,))
        self._pid = self._pool.submit(os.getpid)
        self._prepared = self._pool.submit(self._prepare)
        self._running = True

    def wait_until_prepared(self) -> None:
        # An error in preparing comes up again in the call that it concerns.
        wait([self._prepared])

    def call(self, limit_s: float, function: Callable[..., T], *arguments: Any) -> T:
        if not self._running:
            self._start()
        self.wait_until_prepared()
        try:
            future = self._pool.submit(function, *arguments)
            if not wait([future], limit_s).done:
                raise TimeoutError(f"over the limit of {limit_s:g} s")
            return future.result()
        except Exception:
            # It may be busy for minutes yet, or have a spoilt CUDA context.
            self.close()
            raise

    def close(self) -> None:
        if self._running:
            self._running = False
            with suppress(ProcessLookupError):
                os.kill(self._pid.result(), signal.SIGKILL)
            self._pool.shutdown()

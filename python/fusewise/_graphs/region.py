"""A module whose calls may be replayed: the way of one call, from its key to its result.

Regions nest, and the outermost that can be recorded is. Those inside it get their turn only if it
cannot be, or if its own calls never recur.
"""

import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._compat.graphs import is_in_backward, version_of
from .._extension import ModuleRules
from . import gpu as gpus
from . import threads
from .capture import Draws
from .gpu import Pool
from .keys import Call, Key, Refusal, host_generators, obstacle
from .policy import History, Policy, Step
from .recording import NotNow, Recording
from .tape import Tape
from .training import Flight, watch_backward

_MISS: Any = object()
# A plain call of the same size must still fit beside a pool, and so must an optimiser's state.
_SPARE_POOLS = 2


class Region:
    def __init__(self, rules: ModuleRules) -> None:
        self.policy: Policy[Recording] = Policy()
        self.replays = 0
        self.plain_calls: Counter[str] = Counter()
        """By the reason that they were not replayed."""
        self.rules = rules
        self.decoders: dict[Key, Any] = {}
        """For `generate`: each is a decoding step's, or the reason that there is none."""
        self._pools: list[weakref.ref[Pool]] = []
        """Also those of the regions inside it."""

    @staticmethod
    def may_replay() -> bool:
        return not (threads.this.is_quiet or gpus.Gpu.absence())

    @staticmethod
    def obstacle() -> str | None:
        return "its caller is capturing a graph" if gpus.Gpu.is_capturing() else obstacle()

    def call(
        self, function: Callable[..., Any], module: nn.Module, args: Any, keywords: Any
    ) -> Any:
        if threads.this.outermost is not None:
            return self._call(function, module, args, keywords)
        threads.this.outermost = self
        try:
            with threads.inside():
                return self._call(function, module, args, keywords)
        finally:
            threads.this.outermost = None

    def _call(
        self, function: Callable[..., Any], module: nn.Module, args: Any, keywords: Any
    ) -> Any:
        if reason := self.obstacle():
            if not is_in_backward():  # A checkpoint's second run is no call of the user's.
                self.plain_calls[reason] += 1
            with threads.quiet():
                return function(module, *args, **keywords)
        try:
            call = Call(function, module, (args, keywords), self.rules, gpus.Gpu.device_type)
        except Refusal as refusal:
            self.plain_calls[str(refusal)] += 1
        else:
            return self._serve(call)
        return function(module, *args, **keywords)

    def _serve(self, call: Call) -> Any:
        with threads.lock:
            history = self.policy.history_of(call.key)
            for recording in history.recordings:
                if (
                    recording.pool.is_free
                    and (result := self._try(call, recording, history)) is not _MISS
                ):
                    return result
            step = self.policy.after_miss(history)
            if step is Step.RECORD and (result := self._record(call, history)) is not _MISS:
                return result
            self._give_back_memory(call)
        if history.refusal:
            self.plain_calls[history.refusal] += 1
            return call.run()
        if step in (Step.WARM_UP, Step.TIME):
            return self._rehearse(call, history, step)
        self.plain_calls[step.value] += 1
        with threads.quiet():
            return call.run()

    def _rehearse(self, call: Call, history: History[Recording], step: Step) -> Any:
        """A plain call, which shows what a replay would miss."""
        before = host_generators(call.device), [*map(version_of, call.inputs)]
        with threads.quiet(not self.policy.sees_no_repeats):
            result = call.run() if step is Step.WARM_UP else _timed(call, history)
        try:
            call.require_no_change()
            if before[1] != [*map(version_of, call.inputs)]:
                raise Refusal("its call changes its arguments")
        except Refusal as refusal:
            history.refuse(str(refusal))
        if before[0] != host_generators(call.device):  # Another thread may have drawn them.
            history.set_back("it draws random numbers on the host")
        if torch.is_grad_enabled():
            watch_backward(result, history)
        self.plain_calls[history.refusal or step.value] += 1
        return result

    def _try(self, call: Call, recording: Recording, history: History[Recording]) -> Any:
        if not history.trials_left:
            return self._replay(call, recording, history)
        recording.gpu.synchronize()
        start = time.perf_counter()
        if (result := self._replay(call, recording, history)) is not _MISS:
            recording.gpu.synchronize()
            seconds, tensors = time.perf_counter() - start, call.tensors
            # Backward will copy the gradients out of the pool, which a plain call need not.
            gradients = sum(tensors[place].nbytes for place in recording.wiring.sources)
            history.time_replay(seconds + recording.gpu.seconds_to_copy(gradients))
        return result

    def _replay(
        self,
        call: Call,
        recording: Recording,
        history: History[Recording],
        tape: Tape | None = None,
    ) -> Any:
        recording.gpu.take_turn()
        flight = Flight(call, recording, history) if recording.wiring.sources else None
        if not recording.run(call.inputs):
            return _MISS
        results = flight.results(tape) if flight else recording.results.copies()
        recording.replays += 1
        self.replays += 1
        return recording.template.filled([*call.inputs, *results])

    def _record(self, call: Call, history: History[Recording]) -> Any:
        gpu, pool = gpus.gpu_of(call.device), threads.this.outermost.free_pool(call)
        gpu.trim()
        before = pool.bytes
        try:
            try:
                tape = (recording := Recording(gpu, pool, draws=False)).capture(call)
            except Draws:
                tape = (recording := Recording(gpu, pool, draws=True)).capture(call)
            if gpu.free_bytes() < _SPARE_POOLS * pool.bytes:
                raise Refusal("there is too little memory to record it")
        except NotNow:
            return _MISS
        except Refusal as refusal:
            history.refuse(str(refusal))
            if pool.bytes > 2 * before:  # A pool cannot shrink, so its recordings start afresh.
                for other in pool.histories:
                    other.recordings = [each for each in other.recordings if each.pool is not pool]
            return _MISS
        history.recordings.append(recording)
        pool.histories.add(history)
        return self._replay(call, recording, history, tape)

    def free_pool(self, call: Call) -> Pool:
        for reference in self._pools:
            if (pool := reference()) and pool.is_free and pool.device == call.device:
                return pool
        self._pools.append(weakref.ref(pool := Pool(call.device)))
        return pool

    def _give_back_memory(self, call: Call) -> None:
        """That of pools whose recordings have all been dropped."""
        if len(alive := [pool for pool in self._pools if pool()]) < len(self._pools):
            self._pools = alive
            gpus.gpu_of(call.device).trim()


def _timed(call: Call, history: History[Recording]) -> Any:
    gpu = gpus.gpu_of(call.device)
    gpu.synchronize()
    start = time.perf_counter()
    result = call.run()
    host_seconds = time.perf_counter() - start
    gpu.synchronize()
    history.time_plain(host_seconds, time.perf_counter() - start)
    return result

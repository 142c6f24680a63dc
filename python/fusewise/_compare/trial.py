"""The runs of one comparison, in an order in which no measurement disturbs another."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from . import profiles
from .comparison import Comparison, Cost, Kernel
from .results import Tensors, error, leaves_under, losses_in, tensors_in
from .state import Snapshot, Switch

# The tensors that count as one, under the name of their error.
Results = dict[str, Tensors]

GRADIENTS = "gradients"
# After the first: enough to record a graph, and to try it.
STEPS_TO_REPLAY = 6
_FEWEST_ROUNDS, _MOST_ROUNDS, _TIMED_SECONDS = 3, 25, 1.0


def without_optimisers() -> contextlib.AbstractContextManager[Any]:
    def refuse(*_: object) -> None:
        raise ValueError(
            "fusewise.compare: step calls an optimiser, whose state could not be put back. "
            "Have it return the loss."
        )

    return register_optimizer_step_pre_hook(refuse)


class _Watch(TorchFunctionMode):
    """Adds the generators and the leaves that a step uses to a snapshot, before they change."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot
        self._has_run_backward = False
        self._differentiated: set[Tensor] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._snapshot.add_generator(generator)
        if function in (Tensor.backward, torch.autograd.backward):
            self._has_run_backward = True
            for _, start in tensors_in(args[0]):
                self._snapshot.set_gradients_aside(leaves_under(start))
        elif function is torch.autograd.grad and not kwargs["retain_graph"]:
            self._differentiated.update(start for _, start in tensors_in(args[0]))
        return function(*args, **kwargs)

    def has_differentiated(self, losses: list[Tensor]) -> bool:
        return self._has_run_backward or not self._differentiated.isdisjoint(losses)


class _Check(NamedTuple):
    peak_bytes: int
    errors: dict[str, float]
    gradient_errors: dict[str, float]


class Trial:
    def __init__(self, step: Callable[[], Any], snapshot: Snapshot, switch: Switch) -> None:
        self._step, self._snapshot, self._switch = step, snapshot, switch
        self._needs_backward = False
        self._gpus: list[int] = []

    def comparison(self) -> Comparison:
        report = self._switch.report
        expected = self._first_results()
        unpatched = self._check(expected, patched=False)

        self._switch.turn(on=True)
        if not report.graphs:  # A replay would hide the ops, and a compiler's tracing adds some.
            self._run()
        ops = profiles.fused_ops(self._run)
        warm_ups = STEPS_TO_REPLAY if report.graphs else 0
        patched = self._check(expected, patched=True, warm_ups=warm_ups)

        # A GPU's profiler slows all later launches.
        seconds = self._times()
        kernels = [self._kernels(on) for on in (False, True)]
        busy = [sum(k.seconds for k in each) if self._gpus else None for each in kernels]
        graphs, report.graphs = repr(report.graphs) if report.graphs else None, None
        return Comparison(
            unpatched=Cost(seconds[0], unpatched.peak_bytes, busy[0]),
            patched=Cost(seconds[1], patched.peak_bytes, busy[1]),
            errors=patched.errors,
            noise=unpatched.errors,
            gradient_errors=patched.gradient_errors,
            ops=ops,
            kernels_left=[*filter(profiles.is_left, kernels[1])],
            report=report,
            graphs=graphs,
        )

    def _run(self, watch: _Watch | None = None) -> Results:
        self._snapshot.clear_gradients()
        outputs = dict(tensors_in(self._step()))
        losses = losses_in(outputs)
        if watch is not None:
            self._needs_backward = not watch.has_differentiated(losses)
        if self._needs_backward and losses:
            torch.autograd.backward(losses)
        results = {name: {name: tensor.detach()} for name, tensor in outputs.items()}
        gradients = self._snapshot.gradients()
        return results | ({GRADIENTS: gradients} if gradients else {})

    def _start(self, patched: bool) -> None:
        self._snapshot.restore()
        self._switch.turn(on=patched)

    def _first_results(self) -> Results:
        """Unpatched, and in the host's memory. A run before them finds what the step uses."""
        before = _allocations()
        self._switch.turn(on=False)
        with _Watch(self._snapshot) as watch:
            if not self._run(watch):
                raise ValueError("fusewise.compare: step gives no tensor, and leaves no gradient")
        self._gpus = [gpu for gpu, count in enumerate(_allocations()) if count > before[gpu]]
        self._start(patched=False)
        return {
            name: {part: tensor.to("cpu", copy=True) for part, tensor in tensors.items()}
            for name, tensors in self._run().items()
        }

    def _check(self, expected: Results, patched: bool, warm_ups: int = 0) -> _Check:
        """What a graph holds shows in the peak memory only while it is recorded."""
        found: Results = {}

        def run() -> None:
            found.update(self._run())

        self._snapshot.clear_gradients()
        gc.collect()
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        for _ in range(warm_ups):
            self._run()
        self._start(patched)
        if self._gpus:
            run()
            peak = sum(map(torch.cuda.max_memory_allocated, self._gpus))
        else:
            peak = self._snapshot.bytes + profiles.cpu_peak(run)
        if GRADIENTS in expected:
            found.setdefault(GRADIENTS, {})
        errors = {name: error(found[name], expected[name]) for name in expected if name in found}
        return _Check(peak, errors, self._gradient_errors(found, expected) if patched else {})

    def _gradient_errors(self, found: Results, expected: Results) -> dict[str, float]:
        ours, theirs = found.get(GRADIENTS, {}), expected.get(GRADIENTS, {})
        return {
            name: error(_only(name, ours), _only(name, theirs))
            for name in self._snapshot.names.values()
            if name in ours or name in theirs
        }

    def _times(self) -> list[float]:
        """The medians, unpatched and patched. The two take turns, since a host's speed drifts."""
        rounds: list[list[float]] = []
        while len(rounds) < _FEWEST_ROUNDS or (
            len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _TIMED_SECONDS
        ):
            rounds.append([self._time(patched) for patched in (False, True)])
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _time(self, patched: bool) -> float:
        def now() -> float:
            for gpu in self._gpus:
                torch.cuda.synchronize(gpu)
            return time.perf_counter()

        self._switch.turn(on=patched)
        self._snapshot.clear_gradients()
        start = now()
        self._run()
        return now() - start

    def _kernels(self, patched: bool) -> list[Kernel]:
        self._switch.turn(on=patched)
        return (profiles.gpu_kernels if self._gpus else profiles.cpu_kernels)(self._run)


def _only(name: str, tensors: Tensors) -> Tensors:
    return {name: tensors[name]} if name in tensors else {}


def _allocations() -> list[int]:
    """Their number so far, on each GPU."""
    stats = map(torch.cuda.memory_stats, range(torch.cuda.device_count()))
    return [each.get("allocation.all.allocated", 0) for each in stats]

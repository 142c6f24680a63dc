"""A replay as one node of autograd's graph.

The first backward pass of a recording is captured, and later ones like it replay that. Any other,
as with `create_graph`, runs the call again in Python, like a checkpoint.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.graphs import copy_each, is_watched, leaves_of, retains_graph, version_of
from .._compat.tracing import is_batched
from . import threads
from .capture import Capture
from .keys import Call, Refusal, modes
from .policy import History
from .recording import Recording, Snapshot
from .substitution import with_parameters
from .tape import Tape
from .tensors import Gradients, Template, address_of

Grads = Sequence[Tensor | None]


class Backward:
    """The graph of a recording's backward pass, for gradients of the same results."""

    def __init__(self, call: Call, recording: Recording, tape: Tape, grads: Grads) -> None:
        gpu = recording.gpu
        self.kind = _kind_of(grads)
        capture = Capture(gpu, recording.pool, recording.draws)
        results = [result for result, g in zip(tape.results, grads, strict=True) if g is not None]

        def differentiate() -> tuple[list[Tensor], Grads]:
            incoming, generator = [*map(torch.empty_like, results)], gpu.generator.get_state()
            with capture.observed():
                found = torch.autograd.grad(results, tape.sources, incoming, allow_unused=True)
            if capture.observer.draws:
                if not torch.equal(generator, gpu.generator.get_state()):
                    raise Refusal("its backward pass draws random numbers")
                # A checkpoint has drawn forward's again. torch tells a graph the generator's
                # state only if the graph advances it.
                torch.rand((), device=gpu.device)
            return incoming, found

        incoming, found = capture.run(differentiate)
        if any(g is not None and g.layout is not torch.strided for g in found):
            raise Refusal("a gradient is sparse")
        (self._stage,), self.draws = capture.stages, capture.observer.draws
        self._incoming = [*map(gpu.borrowed, incoming)]
        self._found = Gradients([None if g is None else gpu.borrowed(g) for g in found])
        self._kept = capture.memory_outside(call.state, tape.inputs, tape.observer)[0]
        used = {memory.data_ptr() for memory, _ in capture.observer.outside()}
        self.reads = [i for i, t in enumerate(call.state) if address_of(t) in used]

    def run(self, grads: Grads) -> list[Tensor | None]:
        copy_each(self._incoming, [grad for grad in grads if grad is not None])
        self._stage.graph.replay()
        return self._found.copies()


def _kind_of(grads: Grads) -> tuple[Any, ...]:
    return modes(), *(grad is None for grad in grads)


class Flight:
    """One replay, from its forward to its last backward pass. Meanwhile the pool is its own."""

    def __init__(self, call: Call, recording: Recording, history: History[Recording]) -> None:
        """Before the replay."""
        self._recording, self._history = recording, history
        self._call: Call | None = call
        self._before = Snapshot(recording)
        self._has_activations = True

    def results(self, tape: Tape | None) -> list[Tensor]:
        """After it."""
        call, recording = self._call, self._recording
        assert call is not None
        self._before.note_draws()
        self._tape, recording.pool.user = tape, weakref.ref(self)
        # The caller may put a result there, and the collector sees no cycle through a node.
        call.arguments, tensors = ((), {}), call.tensors
        self._versions = [*map(version_of, tensors)]
        self._memory = [t.untyped_storage() for t in call.state]  # `.data = ...` would free it.
        results = _Replay.apply(self, recording, *[tensors[i] for i in recording.wiring.sources])
        self._inner = {i: weakref.ref(results[i]) for i in recording.wiring.inner}
        return list(results)

    def backward(self, grads: Grads) -> Grads:
        if (call := self._call) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        with threads.lock:  # Also for a second run, which lends the model other parameters.
            self._recording.gpu.take_turn()
            try:
                found = self._replayed(call, grads)
            except Refusal as refusal:
                self._history.refuse(str(refusal))
                found = None
            found = self._recomputed(call, grads) if found is None else found
        if not retains_graph():
            self._recording.pool.user = self._call = self._tape = None
            del self._recording, self._before, self._memory, self._history
        return found

    def _replayed(self, call: Call, grads: Grads) -> Grads | None:
        recording = self._recording
        if all(grad is None for grad in grads):
            return [None] * len(recording.wiring.sources)
        if reason := _why_unusual(grads, bool(self._watched())):
            raise Refusal(reason)
        if recording.backward is None:
            self._capture(call, grads)
        if (backward := recording.backward) is None:
            return None
        if backward.kind != _kind_of(grads):
            raise Refusal("its backward passes start from different results, or in other modes")
        self._require_versions(call, [len(call.inputs) + i for i in backward.reads])
        if not self._has_activations:
            self._require_versions(call, range(len(self._versions)))
            with self._before.revisited():
                recording.run(call.inputs)
                self._before.require_same_draws()
        self._has_activations = False
        if not backward.draws:
            return backward.run(grads)
        with self._before.revisited(buffers=False):
            return backward.run(grads)

    def _capture(self, call: Call, grads: Grads) -> None:
        """It needs the flight that was captured. Failing that, a later call is recorded anew."""
        tape, self._tape, recording = self._tape, None, self._recording
        if tape is not None and (threads.is_alone() or not recording.draws):
            recording.backward = Backward(call, recording, tape, grads)
        # A checkpoint inside it has seen the module as it is now.
        if recording.backward is None or not call.has_same_state():
            self._history.drop(recording)
            self._history.set_back("it has no backward pass, or the model changes before that")

    def _watched(self) -> dict[int, Tensor]:
        inner = ((place, result()) for place, result in self._inner.items())
        return {place: t for place, t in inner if t is not None and is_watched(t)}

    def _require_versions(self, call: Call, places: Sequence[int]) -> None:
        tensors, written = call.tensors, self._recording.written
        changed = [tensors[i] for i in places if version_of(tensors[i]) != self._versions[i]]
        restored = {memory.data_ptr() for memory in written} if changed else ()
        for tensor in changed:
            if address_of(tensor) not in restored:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensor.shape)}"
                )

    def _recomputed(self, call: Call, grads: Grads) -> Grads:
        self._require_versions(call, range(len(self._versions)))
        watched, differentiable = self._watched(), torch.is_grad_enabled()
        with torch.enable_grad(), self._run_again(call) as (sources, results):
            starts = [(t, grad) for t, grad in zip(results, grads, strict=True) if grad is not None]
            found = torch.autograd.grad(
                [result for result, _ in starts],
                [*sources, *(results[place] for place in watched)],
                [grad for _, grad in starts],
                create_graph=differentiable,
                allow_unused=True,
            )
        for (place, result), total in zip(watched.items(), found[len(sources) :], strict=True):
            if result.retains_grad and total is not None:
                missed = total if (direct := grads[place]) is None else total - direct
                result.grad = missed if result.grad is None else result.grad + missed
        return found[: len(sources)]

    @contextlib.contextmanager
    def _run_again(self, call: Call) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Gives the sources and the results. Until it ends, the model is as it was in forward."""
        recording, given, count = self._recording, call.tensors, len(call.inputs)
        with threads.quiet(), recording.circumstances.of_model(call):
            if not call.has_same_state():
                raise RuntimeError(
                    "fusewise: this backward pass must run the forward pass again, but the model "
                    "has changed since. Change it after backward, or patch it without graphs=True."
                )
            # Views, so that no gradient goes on through one source to another. Some ops tell
            # parameters by their class.
            views = {i: given[i].as_subclass(type(given[i])) for i in recording.wiring.sources}
            tensors = [views.get(place, x) for place, x in enumerate(call.inputs)]
            aliases = {id(given[place]): view for place, view in views.items() if place >= count}
            with self._before.revisited(), with_parameters(call.module, aliases):
                with recording.circumstances.of_thread():
                    result = call.run(recording.arguments.filled(tensors))
                self._before.require_same_draws()
                Template(result, call.device, tensors)
                yield list(views.values()), tensors[count:]


def watch_backward(result: Any, history: History[Recording]) -> None:
    """Of a plain call. If its backward pass is unusual, so will those of its replays be."""
    results = [t for t in leaves_of(result, Tensor) if t.grad_fn is not None]
    others = [weakref.ref(t) for t in results] if results[1:] else []

    def look(passes: Iterator[int], grads: Grads) -> None:
        is_watching = any(t is not None and is_watched(t) for t in (other() for other in others))
        reason = "it has several backward passes" if next(passes) else None
        if reason := _why_unusual(grads, is_watching) or reason:
            history.refuse(reason)

    for node in {t.grad_fn for t in results}:
        node.register_prehook(functools.partial(look, itertools.count()))


def _why_unusual(grads: Grads, is_watching: bool) -> str | None:
    if torch.is_grad_enabled() or any(grad is not None and _is_special(grad) for grad in grads):
        return "its backward pass is differentiated or batched"
    return "the gradient of one of its results is watched" if is_watching else None


def _is_special(grad: Tensor) -> bool:
    return type(grad) is not Tensor or grad.layout is not torch.strided or is_batched(grad)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, recording: Recording, *_: Tensor) -> tuple[Tensor, ...]:
        results = recording.results.copies()
        ctx.flight = flight
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[place] for place in recording.wiring.constants])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.flight.backward(grads)

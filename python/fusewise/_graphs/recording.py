"""The forward pass of one call as graphs, and the tensors that go into and come out of them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.graphs import as_parameter_like, copy_each
from .._products.plain_autograd import STOCK_TENSORS
from . import threads
from .capture import Capture, replay
from .gpu import Gpu, Pool
from .keys import Call, Refusal
from .substitution import Circumstances, with_parameters
from .tape import Tape
from .tensors import Results, Template, address_of, described, span_of


class Recording:
    """It owns none of the pool's memory, and holds neither the module nor its tensors."""

    def __init__(self, gpu: Gpu, pool: Pool, draws: bool) -> None:
        """With `draws` it uses the generator, which no other thread can during a capture."""
        self.gpu, self.pool, self.draws = gpu, pool, draws
        self.backward: Any = None
        """Its graph, once a backward pass has come."""
        self.replays = 0

    def capture(self, call: Call) -> Tape | None:
        """Gives autograd's graph, if there is one, for the first backward pass to capture."""
        trained = [t for t in call.state if t.requires_grad] if torch.is_grad_enabled() else []
        if (trained or self.draws) and not threads.is_alone():
            raise NotNow
        # A parameter's own node is tied to the stream of its first use, which is not captured.
        aliases = {id(t): as_parameter_like(t.detach(), t) for t in trained}
        capture = Capture(self.gpu, self.pool, self.draws, lambda: self.load(call.inputs))
        with with_parameters(call.module, aliases):
            inputs, results = capture.run(lambda: self._run_python(call, capture))
        call.require_no_change()
        _check_results(results, capture)
        self.stages = capture.stages
        self.results = Results([*map(self.gpu.borrowed, results)])
        self.kept, self.written = capture.memory_outside(call.state, inputs)
        if any(leaf.grad is not None for leaf in (*inputs, *aliases.values())):
            raise Refusal("it runs a backward pass itself")
        sources = [*inputs, *(aliases.get(id(t), t) for t in call.state)]
        tape = Tape(results, sources, len(inputs), capture.observer)
        self.wiring, self.circumstances = tape.wiring, Circumstances(call)
        self.description = described(call.inputs) + ", with gradients" * bool(tape.wiring.sources)
        return tape if tape.wiring.sources else None

    def _run_python(self, call: Call, capture: Capture) -> tuple[list[Tensor], list[Tensor]]:
        """On inputs in the pool. Gives those, and the results."""
        self.arguments = Template(call.arguments, call.device, list(call.inputs))
        inputs = self._make_inputs(call.inputs)
        arguments, tensors = self.arguments.filled(inputs), list(inputs)
        with capture.observed():
            result = call.run(arguments)
        self.template = Template(result, call.device, tensors)
        self.template.filled(
            tensors
        )  # Not every class that pickle takes apart goes together again.
        return inputs, tensors[len(inputs) :]

    def _make_inputs(self, given: Sequence[Tensor]) -> list[Tensor]:
        with torch.inference_mode(False):
            inputs = [x.new_empty_strided(x.shape, x.stride()) for x in given]
            targets = [self.gpu.borrowed(x) for x in inputs]
            self._targets = [x if x.is_contiguous() else span_of(x) for x in targets]
        self._are_contiguous = all(x.is_contiguous() for x in given)
        return [x.requires_grad_(y.requires_grad) for x, y in zip(inputs, given, strict=True)]

    def load(self, inputs: Sequence[Tensor]) -> None:
        if not self._are_contiguous:
            inputs = [x if x.is_contiguous() else span_of(x) for x in inputs]
        if inputs:
            with torch.no_grad():
                copy_each(self._targets, list(inputs))

    def run(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the conditions were as recorded. If not, it has had no effect."""
        self.load(inputs)
        return replay(self.stages, self.gpu.generator if self.draws else None)


class NotNow(Exception):
    """A capture has to wait until no other thread is inside a model."""


class Snapshot:
    """What a replay changes outside its pool: buffers and the generator."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._generator = recording.gpu.generator.get_state() if recording.draws else None
        self._bytes = torch.cat(recording.written) if recording.written else None

    def note_draws(self) -> None:
        """Right after the replay."""
        if self._generator is not None:
            self._after = self._recording.gpu.generator.get_state()

    def require_same_draws(self) -> None:
        """Right after a second run, which shares the generator with all other threads."""
        generator = self._recording.gpu.generator
        if self._generator is not None and not torch.equal(self._after, generator.get_state()):
            raise RuntimeError(
                "fusewise: this backward pass must draw the forward pass's random numbers again, "
                "but another thread has drawn some meanwhile. Patch the model without graphs=True."
            )

    def restore(self, buffers: bool) -> None:
        written = self._recording.written
        if self._generator is not None:
            self._recording.gpu.generator.set_state(self._generator)
        if buffers and self._bytes is not None:
            copy_each(written, self._bytes.split([len(memory) for memory in written]))

    @contextlib.contextmanager
    def revisited(self, buffers: bool = True) -> Iterator[None]:
        now = Snapshot(self._recording)
        self.restore(buffers)
        try:
            yield
        finally:
            now.restore(buffers)


def _check_results(results: Sequence[Tensor], capture: Capture) -> None:
    """That a copy of each is as good as itself."""
    for result in results:
        is_plain = (
            type(result) in STOCK_TENSORS and result.layout is torch.strided and not vars(result)
        )
        if not is_plain or result.is_nested or result.is_conj() or result.is_neg():
            raise Refusal("its result holds a tensor of a special kind")
        if not capture.observer.has_made(result):
            raise Refusal("its result shares memory with an argument or with the model")
    trained = [address_of(t) for t in results if t.requires_grad and t.numel()]
    if len(set(trained)) < len(trained):
        raise Refusal("its results are views of each other")

"""Runs code once, without any effect on the device, and keeps its kernels as graphs.

Where the host reads a condition, as in `if mask.all()`, one graph ends and the next begins. A
replay reads the condition there too, and goes on only if it is the same.
"""

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._extension import Observer
from . import threads
from .gpu import Gpu, Pool
from .keys import Refusal
from .libraries import as_in_a_plain_call
from .tensors import address_of

Result = TypeVar("Result")
# Each costs a wait for the GPU, and may double the ways through the code.
_MOST_CONDITIONS = 4


class Stage(NamedTuple):
    graph: Any
    condition: Tensor | None = None
    """What the host read after it."""
    value: bool = False


def replay(stages: Sequence[Stage], generator: torch.Generator | None) -> bool:
    """Whether the conditions were as recorded. If not, the generator is left as it was."""
    state = generator.get_state() if generator is not None and stages[1:] else None
    for graph, condition, value in stages:
        graph.replay()
        if condition is not None and bool(condition) != value:
            if generator is not None and state is not None:
                generator.set_state(state)
            return False
    return True


class Draws(Refusal):
    """A capture that was not to use the generator has to start again."""


class Capture:
    def __init__(
        self, gpu: Gpu, pool: Pool, may_draw: bool, load: Callable[[], None] | None = None
    ) -> None:
        """`load` fills the inputs. Without it, no condition can be read."""
        self.stages: list[Stage] = []
        self.observer = Observer(gpu.device, may_draw)
        self._gpu, self._pool, self._may_draw, self._load = gpu, pool, may_draw, load
        self._constants: list[Tensor] = []
        self._graph: Any = None

    def run(self, body: Callable[[], Result]) -> Result:
        """Any failure comes out as a `Refusal`, and leaves the stream and the generator usable."""
        before = self._gpu.reserved_bytes()
        try:
            with self._gpu.capturing(), threads.quiet(), undisturbed(), as_in_a_plain_call():
                result, reason = self._captured(body), None
        except Exception as error:
            reason = reason_of(error)
            _forget(error)
        self._pool.bytes += self._gpu.reserved_bytes() - before
        if reason := self.observer.refusal or reason:
            raise (Draws if self.observer.draws and not self._may_draw else Refusal)(reason)
        return result

    def _captured(self, body: Callable[[], Result]) -> Result:
        generator = self._gpu.generator.get_state()
        try:
            self._begin()
            result = body()
            self._end()
        finally:
            if self._graph is not None:
                self._gpu.abandon(self._graph)
            if self._may_draw:
                self._gpu.generator.set_state(generator)
        return result

    @contextlib.contextmanager
    def observed(self) -> Iterator[None]:
        """For the model's own code, inside `run`."""
        self.observer.start(self)
        try:
            yield
        finally:
            self.observer.stop()

    def memory_outside(
        self, state: Sequence[Tensor], inputs: Sequence[Tensor], earlier: Observer | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """What the graphs use that no key vouches for, such as a cached table; and what they write.

        `earlier` has watched another capture into this pool.
        """
        of_state, of_inputs = ({*map(address_of, tensors)} for tensors in (state, inputs))
        kept, written = [], []
        for memory, is_written in self.observer.outside():
            if memory.data_ptr() in of_inputs and is_written:
                raise Refusal("its call changes its arguments")
            if memory.data_ptr() in of_inputs or (earlier and earlier.has_made(memory)):
                continue
            if memory.data_ptr() not in of_state:
                kept.append(memory)
            if is_written:
                written.append(self._gpu.borrowed(memory))
        return kept, written

    def _begin(self) -> None:
        self._graph = self._gpu.begin(self._pool, self._may_draw)

    def _end(self) -> None:
        self._gpu.end(self._graph)
        self.stages.append(Stage(self._graph))
        self._graph = None

    # For the observer.

    def condition(self, tensor: Tensor) -> bool:
        """Runs the stages so far. A replay does too, and may then have to start afresh."""
        has_written = any(is_written for _, is_written in self.observer.outside())
        if self._load is None or has_written or len(self.stages) >= _MOST_CONDITIONS:
            raise Refusal("the host reads one of its tensors")
        self._end()
        if len(self.stages) == 1:
            self._load()
        graph = self.stages.pop().graph
        graph.replay()
        self.stages.append(Stage(graph, self._gpu.borrowed(tensor), bool(tensor)))
        self._begin()
        return self.stages[-1].value

    def constant(self, tensor: Tensor) -> Tensor:
        self._constants.append(self._gpu.constant(tensor))
        return self._constants[-1]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # The graph must cast the weights itself, since they may change in place.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # Freeing another graph may free the workspace that this one uses.
        undo.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        yield


def _forget(error: BaseException | None) -> None:
    """Frees its frames now. In torch 2.11, they would keep a checkpoint's hooks active."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


def reason_of(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "there is too little memory to record it"
    return f"its capture failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"

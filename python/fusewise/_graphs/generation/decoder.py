"""A model's decoding step as a graph, for any prompt of a batch of one size."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..._compat.graphs import add_to_each, copy_each
from ..._products.autocast import autocast_dtype
from ..._products.decoding import LayerCache
from .. import threads
from ..capture import Capture, Stage, replay, undisturbed
from ..gpu import Gpu, Pool
from ..keys import Call, Refusal, host_generators
from ..tensors import address_of, described
from .cache import Cache, layouts_of, name_of_cache, room_for
from .tracing import trace

# A larger cache is freed after each call, and the next captures its graph anew, which is quick.
_MOST_KEPT_BYTES = 1 << 28
_COUNTING = ("position_ids", "cache_position")


class Decoder:
    """Its program lasts. Its graph lasts for as long as the cache stays where it is."""

    def __init__(self, gpu: Gpu, inputs: dict[str, Any], dynamic: Any) -> None:
        """`inputs` are those of a step, with None for the mask and the cache."""
        self._gpu, self._layouts = gpu, layouts_of(dynamic)
        self.description = f"a step of generate, {described([inputs['input_ids']])}"
        self.replays, self.is_in_use = 0, False
        tensors = {
            name: x
            for name, x in inputs.items()
            if isinstance(x, Tensor) and x.device == gpu.device
        }
        with torch.inference_mode(False):
            self._inputs = {name: torch.empty_like(x) for name, x in tensors.items()}
            self._position = torch.zeros((), dtype=torch.int64, device=gpu.device)
        self._counters: dict[int, Tensor] = {}
        self._cache: Any = None
        self._stages: list[Stage] = []

    def begin(self, inputs: dict[str, Any], dynamic: Any, mask: Tensor | None, steps: int) -> None:
        """`steps` is the most that may follow."""
        self.length = dynamic.get_seq_length()
        self._longest = self.length + steps
        if self._cache is None or self._cache.room <= self.length:
            self._cache, self._stages = None, []
            with torch.inference_mode(False):
                self._cache = Cache(
                    self._layouts, room_for(self.length, self._longest), self._position
                )
        was_padded = self._cache.is_padded
        self._cache.load(dynamic, self.length, mask)
        if self._cache.is_padded and not was_padded:
            self._stages = []  # Their attention may take no mask.
        copy_each([*self._inputs.values()], [inputs[name] for name in self._inputs])

    def learn(self, call: Call, inputs: dict[str, Any], dynamic: Any, mask: Tensor | None) -> None:
        """After `begin`. Takes the program from the model, and checks it against a plain step."""
        generator, model = self._gpu.generator, call.module
        state, of_host = generator.get_state(), host_generators(call.device)
        try:
            with undisturbed():
                self._program = trace(
                    model, inputs | self._inputs, dynamic, self._position, self._layer
                )
            self._program.draws = not torch.equal(state, generator.get_state())
            call.require_no_change()
            if of_host != host_generators(call.device):
                raise Refusal("it draws random numbers on the host")
            self._borrow(call.state)
            generator.set_state(state)
            found = self._program.run(self._layer)
            generator.set_state(state)
            twin = copy.copy(dynamic)
            twin.layers = [*map(copy.copy, dynamic.layers)]
            expected = model(
                **inputs | {name_of_cache(inputs): twin, "attention_mask": mask}
            ).logits
            call.require_no_change()  # The trace had only copies of the configs.
        finally:
            generator.set_state(state)
        _require_close(found, expected[:, -1], twin.layers[0].values.dtype)

    def _borrow(self, state: list[Tensor]) -> None:
        """The key vouches for the model's memory, which must be free to go."""
        tensors, outside = {address_of(tensor): tensor for tensor in state}, self._program.outside
        for number, storage in outside.items():
            if (tensor := tensors.get(storage.data_ptr())) is not None:
                outside[number] = self._gpu.borrowed(tensor).untyped_storage()

    def _layer(self, index: int, heads: int) -> LayerCache:
        if heads not in self._counters:
            self._counters[heads] = self._position.new_zeros(
                self._layouts[0].sequences, heads, dtype=torch.int32
            )
        return self._cache.layer(index, self._counters[heads])

    @property
    def draws(self) -> bool:
        return self._program.draws

    def step(self, tokens: Tensor) -> Tensor | None:
        """The logits, which the next step overwrites, or None if a condition has changed."""
        with threads.lock:
            self._gpu.take_turn()
            self._inputs["input_ids"].copy_(tokens[:, None])
            if self.length == self._cache.room:
                with torch.inference_mode(False):
                    self._cache.grow(room_for(self.length, self._longest))
                self._stages = []
            if not self._stages and not self._capture():
                return None
            if not replay(self._stages, self._gpu.generator if self.draws else None):
                return None
        self.length += 1
        return self._logits

    def _capture(self) -> bool:
        capture = Capture(self._gpu, Pool(self._gpu.device), self.draws, load=lambda: None)

        def run() -> Tensor | None:
            with capture.observed(), torch.autocast(self._gpu.device.type, enabled=False):
                if (logits := self._program.run(self._layer)) is not None:
                    counting = [self._inputs[name] for name in _COUNTING if name in self._inputs]
                    add_to_each([self._position, *counting], 1)
            return logits

        self._logits = capture.run(run)
        self._stages, self._constants = [] if self._logits is None else capture.stages, capture
        return self._logits is not None

    def store(self, dynamic: Any, length: int) -> None:
        self._cache.store(dynamic, length)

    def end(self) -> None:
        if self._cache is not None and self._cache.nbytes > _MOST_KEPT_BYTES:
            self._cache, self._stages, self._logits = None, [], None
        self.is_in_use = False


def _require_close(found: Tensor | None, expected: Tensor, dtype: torch.dtype) -> None:
    """A kernel that goes past the dispatcher, for one, is missing from a program."""
    tolerance = max(16 * torch.finfo(autocast_dtype(expected, dtype)).eps, 5e-3)
    if (
        found is None
        or not (found.float() - expected).norm() <= tolerance * expected.float().norm()
    ):
        raise Refusal("its step gives other logits when it is replayed")

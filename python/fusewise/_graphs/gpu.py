"""All that graphs need of CUDA. Tests put a simulation on the CPU in its place."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C
from .._compat.graphs import current_stream_handle, storage_at
from .._extension import build_info
from .tensors import laid_out_like


class Pool:
    """The memory of some graphs. Each may overwrite all of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.first_graph: Any = None
        """torch frees a pool with its last graph."""
        self.bytes = 0
        self.histories: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those with a recording in it."""
        self.user: weakref.ref[Any] | None = None
        """The call whose activations it holds."""

    @property
    def is_free(self) -> bool:
        return self.user is None or self.user() is None


class Gpu:
    """Its methods are called under `threads.lock`, except for the two that wait."""

    device_type = "cuda"

    @staticmethod
    @functools.cache
    def absence() -> str | None:
        if not torch.cuda.is_available():
            return "there is no GPU"
        return None if build_info()["cuda"] else "fusewise was built without CUDA"

    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.cuda.default_generators[device.index]
        with torch.cuda.device(device):
            self._capturer = torch.cuda.ExternalStream(_C.new_stream(), device)
            self._workspaces = torch.cuda.MemPool()
        self._stream = torch.cuda.current_stream(device)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def mark(self) -> Callable[[], None]:
        """Gives a function that waits for the work so far, and for none that comes later."""
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def take_turn(self) -> None:
        """Graphs share pools and workspaces, so they run in order, whatever their streams."""
        if current_stream_handle(self.device) != self._stream.cuda_stream:
            earlier, self._stream = self._stream, torch.cuda.current_stream(self.device)
            self._stream.wait_stream(earlier)

    # Memory.

    def trim(self) -> None:
        """Gives up the allocator's cache, which no pool can use."""
        torch.cuda.empty_cache()

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def seconds_to_copy(self, size: int) -> float:
        """At the least. Each cycle of the memory's clock moves the bus's bits twice."""
        card = torch.cuda.get_device_properties(self.device)
        bandwidth = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
        return 2 * size / bandwidth if bandwidth else 0

    def borrowed(self, tensor: Tensor) -> Tensor:
        """An alias that does not keep the memory from the next graph of the pool."""
        storage = tensor.untyped_storage()
        with torch.inference_mode(False):
            return laid_out_like(
                tensor, storage_at(storage.data_ptr(), storage.nbytes(), self.device)
            )

    # Capture.

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            self.take_turn()
            self.synchronize()  # A capture resets the seed that a running replay reads.
            # cuBLAS keeps a workspace for each stream, which must outlive any one pool.
            with torch.cuda.stream(self._capturer), torch.cuda.use_mem_pool(self._workspaces):
                square = torch.zeros(8, 8, device=self.device, dtype=torch.float16)
                F.linear(square @ square, square, square[0])
            yield

    def begin(self, pool: Pool, draws: bool) -> torch.cuda.CUDAGraph:
        graph, memory = torch.cuda.CUDAGraph(), pool.first_graph and pool.first_graph.pool()
        # torch makes tensors here that a replay writes in any mode.
        with torch.inference_mode(False), torch.cuda.stream(self._capturer):
            if _C.CAPTURE_TAKES_GENERATOR and not draws:
                _C.begin_without_generator(graph, memory, self.generator)
            else:
                graph.capture_begin(memory, "relaxed")
        torch.cuda.set_stream(self._capturer)
        pool.first_graph = pool.first_graph or graph
        return graph

    def end(self, graph: torch.cuda.CUDAGraph) -> None:
        """If it raises, `abandon` must follow."""
        torch.cuda.set_stream(self._capturer)
        torch.zeros((), device=self.device)  # torch warns of an empty graph.
        graph.capture_end()
        self._stream.wait_stream(
            self._capturer
        )  # For the reset of the seed, which is not captured.
        torch.cuda.set_stream(self._stream)

    def abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """torch restores its allocator and generator only at the end of a capture that works."""
        _C.restart_capture(self._capturer.cuda_stream)
        with contextlib.suppress(RuntimeError):
            self.end(graph)
        torch.cuda.set_stream(self._stream)

    def constant(self, tensor: Tensor) -> Tensor:
        """Copies a tensor of the host now, beside the capture."""
        with torch.cuda.stream(self._stream):
            return tensor.to(self.device)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    return Gpu(device)

"""CUDA graphs as lists of CPU ops, so that a machine without a GPU tests all that builds on them.

It is as unforgiving as they are. A capture computes nothing that lasts, a replay runs no Python and
uses the memory of its capture, and it overwrites that of the other recordings in its pool.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewise._compat.graphs import is_in_backward
from fusewise._graphs.tensors import address_of, laid_out_like

_OBSERVED = torch._C._dispatch_key_parse("TESTING_ONLY_GenericMode")
# A mode would hide from the observer the reads inside these, and inside `index`.
_reads = torch.library.Library("aten", "IMPL", "TESTING_ONLY_GenericMode")
_reads.impl("item", torch.ops.aten._local_scalar_dense)
_reads.impl("is_nonzero", lambda x: bool(x.item()))


def _alias(tensor):
    with torch.inference_mode(False):
        return laid_out_like(tensor, tensor.untyped_storage())


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _spoil(storages):
    for storage in storages:
        storage.fill_(0xFF)


class Graph(TorchDispatchMode):
    def __init__(self, recordings, own):
        """Each recording is the storages that its graphs made, by address."""
        super().__init__()
        self._recordings, self._own = recordings, own
        self._steps, self._made, self._before = [], {}, {}
        self._generator = torch.get_rng_state()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C._SetExcludeDispatchKeyGuard(_OBSERVED, op is not torch.ops.aten.index.Tensor):
            return self._capture(op, args, kwargs or {})

    def _capture(self, op, args, kwargs):
        if torch.Tag.inplace_view in op.tags or op.name().startswith("aten::set_"):
            return op(*args, **kwargs)
        given = {address_of(t): t.untyped_storage() for t in _tensors((args, kwargs))}
        for address, storage in given.items():
            if address not in self._made and address not in self._before:
                self._before[address] = storage, storage.clone()
        result = op(*args, **kwargs)
        made = {address_of(t): t.untyped_storage() for t in _tensors(result)}
        made = {address: storage for address, storage in made.items() if address not in given}
        self._made |= made
        if "empty" in op.name():
            for storage in made.values():
                storage.fill_(0)  # So that it holds valid indices.
        elif made or op._schema.is_mutable:
            self._steps.append((op, *tree_map_only(torch.Tensor, _alias, (args, kwargs, result))))
        return result

    def finish(self):
        self.__exit__(None, None, None)
        for storage, before in self._before.values():
            storage.copy_(before)
        _spoil(self._made.values())
        self._own |= self._made
        self._before = {}
        torch.set_rng_state(self._generator)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for other in self._recordings:
                _spoil(other.values() if other is not self._own else ())
            for op, args, kwargs, result in self._steps:
                for to, new in zip(_tensors(result), _tensors(op(*args, **kwargs)), strict=True):
                    if address_of(to) != address_of(new):
                        to.copy_(new)


class SimulatedGpu:
    device_type = "cpu"
    generator = torch.default_generator
    borrowed = staticmethod(_alias)

    def __init__(self, device):
        self.device, self._own = device, None

    absence = is_capturing = synchronize = take_turn = trim = staticmethod(lambda: None)
    reserved_bytes = free_bytes = staticmethod(lambda: 0)

    def seconds_to_copy(self, size):
        return 0

    def mark(self):
        return self.synchronize

    @contextlib.contextmanager
    def capturing(self):
        self._own = None
        yield

    def begin(self, pool, draws):
        recordings = pool.first_graph = pool.first_graph or []
        if self._own is None:
            recordings += [] if is_in_backward() else [{}]
            self._own = recordings[-1]
        return Graph(recordings, self._own).__enter__()

    def end(self, graph):
        graph.finish()

    abandon = end

"""What a step may change and `compare` must put back, and the patch that it turns on and off."""

import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._patching import patch, unpatch
from .._patching.install import Patched

Undo = Callable[[], object]
# Enough for a config and its parts. An attribute may lead on to the whole program.
_OBJECT_DEPTH = 2


class Snapshot:
    """Of the modules' attributes, tensors and gradients, and of the random generators."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.names: dict[Tensor, str] = {}
        """Of the parameters. A shared one has its first."""
        self._undos: list[Undo] = [*_default_generators()]
        self._generators: set[torch.Generator] = set()
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._storages: dict[tuple[torch.device, int], int] = {}
        self._seen: dict[int, Any] = {}
        for prefix, module in modules.items():
            self._add(vars(module), _OBJECT_DEPTH)
            for name, parameter in module.named_parameters(prefix, recurse=False):
                self.names.setdefault(parameter, name)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
        for leaf, gradient in self._gradients.items():
            leaf.grad = gradient

    @property
    def bytes(self) -> int:
        """Of the model's tensors."""
        return sum(self._storages.values())

    def restore(self) -> None:
        """All but the gradients, which stay aside."""
        for undo in self._undos:
            undo()
        self.clear_gradients()

    def set_gradients_aside(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._gradients:
                self._gradients[leaf], leaf.grad = leaf.grad, None

    def gradients(self) -> dict[str, Tensor]:
        """Those since the last clearing, by the name of their parameter, or else by a number."""
        leaves = {self.names.get(t, f"#{i}"): t for i, t in enumerate(self._gradients)}
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}

    def clear_gradients(self) -> None:
        for leaf in self._gradients:
            leaf.grad = None

    def add_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators.add(generator)
            # First, so that the older state of a default generator wins.
            self._undos.insert(0, functools.partial(generator.set_state, generator.get_state()))

    def _add(self, value: Any, depth: int) -> None:
        """With all that it holds, through so many objects."""
        if id(value) in self._seen or isinstance(value, str | int | float | None):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._add_tensor(value)
            self._add(vars(value), depth)  # bitsandbytes notes there how it has packed the data.
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._undos.append(_contents(value))
            for member in value.values() if isinstance(value, dict) else value:
                self._add(member, depth)
        elif depth and not (callable(value) or isinstance(value, ModuleType | Patched)):
            self._add(getattr(value, "__dict__", None), depth - 1)

    def _add_tensor(self, tensor: Tensor) -> None:
        _require_whole(tensor)
        if tensor.is_leaf:
            self.set_gradients_aside([tensor])
        data, requires_grad = tensor.data, tensor.requires_grad
        # torchao's weights and offloaded ones have no plain memory, and are never trained.
        if type(data) is not Tensor or data.is_meta or data.layout != torch.strided:
            return

        def undo() -> None:
            if _view_of(tensor) != _view_of(data):
                tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad

        self._undos.append(undo)
        storage = data.untyped_storage()
        if (key := (data.device, storage.data_ptr())) not in self._storages:
            self._storages[key] = storage.nbytes()
            self._undos.append(_bytes(storage))


def _require_whole(tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError("fusewise.compare: the model has lazy parameters. Call it once first.")
    if hasattr(tensor, "device_mesh") or hasattr(tensor, "ds_id"):
        raise ValueError("fusewise.compare: the model is sharded. Compare it before that.")


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _bytes(storage: torch.UntypedStorage) -> Undo:
    """Through a tensor of its own, so that autograd sees no change."""
    own = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    saved = own.to("cpu", copy=True)
    # Weights that are mapped from a file stay so, if they have not changed.
    return lambda: (own.is_cpu and own.equal(saved)) or own.copy_(saved)


def _contents(container: Any) -> Undo:
    is_dict = isinstance(container, dict)

    def identities() -> list[int]:
        return [*map(id, chain(container, container.values() if is_dict else ()))]

    saved, before = [*(container.items() if is_dict else container)], identities()

    def undo() -> None:
        if identities() == before:
            return
        container.clear()
        if is_dict:
            for key, value in saved:
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

    return undo


def _default_generators() -> Iterator[Undo]:
    yield functools.partial(random.setstate, random.getstate())
    yield functools.partial(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_available():
        yield functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    if numpy := sys.modules.get("numpy"):
        yield functools.partial(numpy.random.set_state, numpy.random.get_state())


class Switch:
    """A patch is only attributes of modules. Moving those keeps its plans and its recordings."""

    def __init__(
        self, model: Any, modules: Sequence[nn.Module], options: Mapping[str, Any]
    ) -> None:
        def attributes() -> list[dict[str, Any]]:
            return [vars(module).copy() for module in modules]

        found = attributes()
        unpatch(model)
        self._off = attributes()
        self.report = patch(model, **options)
        self._on, self._modules = attributes(), modules
        self._names = [
            _differing(first, off) | _differing(off, on)
            for first, off, on in zip(found, self._off, self._on, strict=True)
        ]

    def turn(self, on: bool) -> None:
        wanted = self._on if on else self._off
        for module, names, values in zip(self._modules, self._names, wanted, strict=True):
            for name in names:
                vars(module).pop(name, None)
                if name in values:
                    vars(module)[name] = values[name]


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> set[str]:
    return a.keys() ^ b.keys() | {name for name in a.keys() & b.keys() if a[name] is not b[name]}

"""What a step may change and `compare` must put back, and the patch that it turns on and off."""

import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat.modules import buffers_of, parameters_of
from .._patching import patch, unpatch

Undo = Callable[[], object]
_ABSENT: Any = object()


class Snapshot:
    """Of the modules' attributes, tensors and gradients, and of the random generators."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._undos: list[Undo] = [*_default_generators()]
        self._generators: set[torch.Generator] = set()
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._storages: dict[tuple[torch.device, int], int] = {}
        tensors: dict[Tensor, None] = {}
        for module in modules:
            attributes = vars(module)
            held = (value for value in attributes.values() if isinstance(value, dict | list | set))
            self._undos += map(_contents, (attributes, *held))
            for table in (parameters_of(module), buffers_of(module), attributes):
                tensors |= dict.fromkeys(t for t in table.values() if isinstance(t, Tensor))
        for tensor in tensors:
            _require_whole(tensor)
            self._add_tensor(tensor)
        self.set_gradients_aside(tensor for tensor in tensors if tensor.is_leaf)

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

    def clear_gradients(self) -> None:
        for leaf in self._gradients:
            leaf.grad = None

    def add_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators.add(generator)
            # First, so that the older state of a default generator wins.
            self._undos.insert(0, functools.partial(generator.set_state, generator.get_state()))

    def _add_tensor(self, tensor: Tensor) -> None:
        data, requires_grad = tensor.data, tensor.requires_grad
        # Quantised and offloaded weights have no plain memory, and are never trained.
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
    def members() -> list[Any]:
        is_dict = isinstance(container, dict)
        return [*container, *container.values()] if is_dict else [*container]

    saved = members()

    def undo() -> None:
        if [*map(id, members())] == [*map(id, saved)]:
            return
        container.clear()
        if isinstance(container, dict):
            container.update(zip(saved, saved[len(saved) // 2 :], strict=False))
        else:
            (container.extend if isinstance(container, list) else container.update)(saved)

    return undo


def _default_generators() -> Iterator[Undo]:
    yield functools.partial(random.setstate, random.getstate())
    yield functools.partial(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_available():
        yield functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    if numpy := sys.modules.get("numpy"):
        yield functools.partial(numpy.random.set_state, numpy.random.get_state())


class FindGenerators(TorchFunctionMode):
    """Adds to a snapshot each generator that is given to a function of torch."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._snapshot.add_generator(generator)
        return function(*args, **kwargs)


class Switch:
    """A patch is only attributes of modules. Moving those keeps its plans and its recordings."""

    def __init__(
        self, model: Any, modules: Sequence[nn.Module], options: Mapping[str, Any]
    ) -> None:
        def attributes() -> list[dict[str, Any]]:
            return [vars(module).copy() for module in modules]

        found = attributes()
        unpatch(model)
        unpatched = attributes()
        self.report = patch(model, **options)
        self._places = [
            (vars(module), name, (off.get(name, _ABSENT), on.get(name, _ABSENT)))
            for module, first, off, on in zip(modules, found, unpatched, attributes(), strict=True)
            for name in first | on
            if not first.get(name, _ABSENT) is off.get(name, _ABSENT) is on.get(name, _ABSENT)
        ]

    def turn(self, on: bool) -> None:
        for attributes, name, values in self._places:
            attributes.pop(name, None)
            if values[on] is not _ABSENT:
                attributes[name] = values[on]

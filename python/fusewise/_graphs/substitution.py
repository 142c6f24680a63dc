"""Changes a module for the length of one call."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from .._compat.graphs import attention_backends, rnn_tables
from .._compat.modules import parameters_of
from .keys import Call


def with_parameters(
    module: nn.Module, aliases: Mapping[int, Tensor]
) -> contextlib.AbstractContextManager[None]:
    """The aliases, by the ids of the parameters, take their places."""
    changes: list[tuple[dict[str, Any], str, Any]] = []
    for each in module.modules() if aliases else ():
        table = parameters_of(each)
        changes += [(table, name, aliases[id(p)]) for name, p in table.items() if id(p) in aliases]
        if isinstance(each, nn.RNNBase):
            tables = rnn_tables(each, lambda weight: aliases.get(id(weight), weight))
            changes += [(vars(each), *entry) for entry in tables.items()]
    return changed(changes)


class Circumstances:
    """What a program may well change between a forward and its backward pass."""

    def __init__(self, call: Call) -> None:
        self._options = [
            {
                name: value
                for name, value in vars(each).items()
                if isinstance(value, int | float | str)
            }
            for each in call.module.modules()
        ]
        self._trained = [tensor.requires_grad for tensor in call.state]
        kind = call.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._attention = attention_backends(with_priority=True)

    @contextlib.contextmanager
    def of_model(self, call: Call) -> Iterator[None]:
        pairs = zip(map(vars, call.module.modules()), self._options, strict=False)
        with contextlib.ExitStack() as undo:
            undo.enter_context(
                changed((own, n, old[n]) for own, old in pairs for n in old.keys() & own)
            )
            for tensor, trained in zip(call.state, self._trained, strict=True):
                if tensor.requires_grad != trained:
                    undo.callback(tensor.requires_grad_(trained).requires_grad_, not trained)
            yield

    @contextlib.contextmanager
    def of_thread(self) -> Iterator[None]:
        with torch.autocast(*self._autocast), sdpa_kernel(self._attention, set_priority=True):
            yield


@contextlib.contextmanager
def changed(changes: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    made = [(table, name, table[name], value) for table, name, value in changes]
    for table, name, _, value in made:
        table[name] = value
    try:
        yield
    finally:
        for table, name, original, value in made:
            if table.get(name) is value:
                table[name] = original

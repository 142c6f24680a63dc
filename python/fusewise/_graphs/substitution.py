"""Changes a module for the length of one call."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .._compat.modules import parameters_of

Options = list[dict[str, Any]]


def with_parameters(
    module: nn.Module, aliases: Mapping[int, Tensor]
) -> contextlib.AbstractContextManager[None]:
    """The aliases, by the ids of the parameters, take their places."""
    tables = map(parameters_of, module.modules()) if aliases else ()
    return _with(
        (t, name, aliases[id(p)]) for t in tables for name, p in t.items() if id(p) in aliases
    )


def options_of(module: nn.Module) -> Options:
    """For each submodule, its attributes that are numbers, flags or strings."""
    return [
        {name: value for name, value in vars(each).items() if isinstance(value, int | float | str)}
        for each in module.modules()
    ]


def with_options(module: nn.Module, options: Options) -> contextlib.AbstractContextManager[None]:
    pairs = zip(map(vars, module.modules()), options, strict=False)
    return _with((own, name, old[name]) for own, old in pairs for name in old.keys() & own)


@contextlib.contextmanager
def _with(changes: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    made = [(table, name, table[name], value) for table, name, value in changes]
    for table, name, _, value in made:
        table[name] = value
    try:
        yield
    finally:
        for table, name, original, value in made:
            if table.get(name) is value:
                table[name] = original

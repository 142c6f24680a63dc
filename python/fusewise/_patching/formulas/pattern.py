"""A formula that one of our ops computes, and what a match of it turns into."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import fusewise

from ..operands import is_dense_float
from .dtypes import dtype_of
from .reader import read_pattern
from .terms import (
    Match,
    Term,
    alternatives,
    has_op,
    matches,
    reads_values,
    subterms,
    term,
    without_casts,
)

Kind = Literal["activation", "norm", "gated norm", "gate", "rope", "router", "scale", "projection"]


class Prepared(Protocol):
    """A call of an op that is known to take its operands, and has not run yet."""

    @property
    def name(self) -> str: ...

    def run(self) -> Any: ...


class OpCall(NamedTuple):
    name: str
    x: Any
    operands: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> Any:
        return getattr(fusewise, self.name)(self.x, *self.operands, **self.options)

    def with_options(self, **options: Any) -> "OpCall":
        return OpCall(self.name, self.x, self.operands, {**self.options, **options})


class Found:
    """A match. `found["X"]` is what the variable X stands for, or None if there is none."""

    def __init__(self, value: Term, match: Match) -> None:
        self.value, self.conditions, self._variables = value, match.conditions, match.variables

    def __getitem__(self, name: str) -> Any:
        return self._variables.get(name)

    @property
    def dtype(self) -> Any:
        return dtype_of(self.value, self["X"])

    @property
    def data(self) -> list[Term]:
        return [self[name] for name in ("X", "GATE") if name in self._variables]

    @property
    def options(self) -> list[Any]:
        return [value for value in self._variables.values() if value not in self.data]

    def is_separable(self) -> bool:
        """Whether the data are arguments, and the other operands are cheap to get without them."""
        others = self.options
        if self.data and any(has_op(t, "linear", "addmm") for v in others for t in subterms(v)):
            return False
        return all(
            isinstance(x, Term) and x.op == "input" and not any(reads_values(v, x) for v in others)
            for x in self.data
        )


def prepare(function: Callable[..., Prepared | None], *args: Any) -> Term:
    """The term for a call of a function that checks the operands, and gives None to refuse them."""
    return term("call", function, *args)


@dataclass(frozen=True)
class Pattern:
    kind: Kind
    name: str
    text: str
    """Names in capitals are variables, of which X and GATE are the data. `a | b` is either."""
    replacement: Callable[[Found], Term]
    takes: Callable[[Any], bool] = is_dense_float
    """Which data it is for. This is asked first."""

    @functools.cached_property
    def _spellings(self) -> list[Any]:
        return alternatives(read_pattern(self.text))

    def find(self, value: Any) -> Iterator[Found]:
        # The last cast may be to any dtype.
        inner = value.args[0] if isinstance(value, Term) and value.op == "to" else value
        if not isinstance(without_casts(inner), Term):
            return
        for spelling in self._spellings:
            for match in matches(spelling, inner, Match({})):
                if (found := Found(value, match)).is_separable():
                    yield found

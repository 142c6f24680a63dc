"""Finds a stretch: statements in a row that are known code, on one or more ways through them."""

import ast
import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .facts import Facts, Obstacle
from .reader import Raises, Reader, Variables
from .source import Unsupported
from .terms import has_op

# Without limits, branches would make reading take exponential time.
_MOST_WAYS, _MOST_TRIES = 6, 16

# Takes the choices at branches, and gives a new reader and its variables.
NewReader = Callable[[Sequence[bool]], tuple[Reader, Variables]]


@dataclass
class Way:
    """What some statements compute if the conditions in `reader.steps` hold."""

    reader: Reader
    variables: Variables
    length: int = 0
    """How many statements could be read."""
    straight: int = 0
    """How many there are before the first branch."""
    useful: int = 0
    """How many there are up to the last one that computes a tensor."""
    returned: tuple[Any] | None = None
    error: type[Unsupported] | None = None
    message: str = ""


@dataclass
class Stretch:
    length: int
    ways: list[Way] = field(default_factory=list)
    """None of them if the statements are best left as they are."""
    unknown: int | None = None
    """The first statement that is unknown code on some other way."""
    is_known: bool = False
    """Whether it has no unknown code on any way, for as long as `facts` hold."""
    facts: Facts = field(default_factory=Facts)
    """Also those that made it end where it does."""
    reasons: Facts = field(default_factory=Facts)
    """More of those, which are not worth a check in each call."""
    obstacles: list[tuple[tuple[str, ...], str]] = field(default_factory=list)
    """With the submodule whose code met each."""


def find_stretch(new_reader: NewReader, statements: Sequence[ast.stmt]) -> Stretch:
    """The longest one that begins with the first statement."""
    ways_through = functools.cache(lambda count: _explore(new_reader, statements[:count]))
    attempts = ways_through(len(statements))
    if length := max(way.useful for way in attempts):
        ways = ways_through(length)
        whole = [way for way in ways if way.error is None]
        if len(whole) <= _MOST_WAYS and len(ways) < _MOST_TRIES:
            ends = [way.length for way in ways if way.error not in (None, Raises)]
            stretch = Stretch(length, whole, min(ends, default=None))
        elif straight := ways[0].straight:
            return find_stretch(new_reader, statements[:straight])
        else:
            stretch = Stretch(1)
    else:
        stretch = Stretch(max(1, min(way.length for way in attempts)))
    ways = ways_through(stretch.length)
    if len(ways) < _MOST_TRIES and all(way.error in (None, Raises) for way in ways):
        stretch.is_known = True
        for way in ways:
            stretch.facts.update(way.reader.facts)
    for way in attempts:
        # A hook or a replaced function may go, but an unknown submodule will hardly become known.
        (stretch.facts if way.error is Obstacle else stretch.reasons).update(way.reader.facts)
        stretch.facts.of_code |= way.reader.facts.of_code
        if way.error is Obstacle:
            stretch.obstacles.append((way.reader.steps.module, way.message))
    return stretch


def has_known_end(new_reader: NewReader, statements: Sequence[ast.stmt]) -> bool:
    """Whether they have unknown code on every way, but begin or end with steps."""
    ways = _explore(new_reader, statements)
    if not all(way.error not in (None, Raises) for way in ways):
        return False
    # The last statement may only clear a temporary.
    ends = (way for count in (1, 2) for way in _explore(new_reader, statements[-count:]))
    return any(way.useful for way in itertools.chain(ways, ends))


def _explore(new_reader: NewReader, statements: Sequence[ast.stmt]) -> list[Way]:
    pending: deque[list[bool]] = deque([[]])
    ways: list[Way] = []
    while pending and len(ways) < _MOST_TRIES:
        choices = pending.popleft()
        ways.append(way := _read(Way(*new_reader(choices)), statements))
        taken = list(way.reader.steps.branches.values())
        pending += ([*taken[:i], False] for i in range(len(choices), len(taken)))
    return ways


def _read(way: Way, statements: Sequence[ast.stmt]) -> Way:
    reader, steps = way.reader, way.reader.steps
    for statement in statements:
        before, called = len(steps.all), len(reader.modules_called)
        try:
            way.returned = reader.run([statement])
        except Exception as error:  # Also what the code itself would raise.
            way.error = type(error) if isinstance(error, Unsupported) else Unsupported
            way.message = str(error)
            break
        way.length += 1
        way.straight += not steps.branches
        computes = any(step.is_data and not has_op(step, "getitem") for step in steps.all[before:])
        if computes or len(reader.modules_called) > called or (way.returned and way.useful):
            way.useful = way.length
        if way.returned:
            break
    return way


def evaluated(reader: Reader, read: Callable[[], Any]) -> Any:
    """What `read` gives, or None if that takes a step or unknown code."""
    with contextlib.suppress(Exception):
        value = read()
        if not (reader.steps.all or reader.steps.conditions):
            return value
    return None

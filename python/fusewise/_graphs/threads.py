"""What the threads that call modules with graphs know of themselves and of each other."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

# Held to capture, and to launch a replay with its copies.
lock = threading.RLock()
# The threads that are inside such a call. One joins only under the lock.
_callers: set[int] = set()


class _Thread(threading.local):
    outermost: Any = None
    """The region whose call this thread is in."""
    is_quiet = False
    """Whether an outer region has decided for those inside it, which then run as before."""


this = _Thread()


@contextlib.contextmanager
def quiet(on: bool = True) -> Iterator[None]:
    before, this.is_quiet = this.is_quiet, on
    try:
        yield
    finally:
        this.is_quiet = before


@contextlib.contextmanager
def inside() -> Iterator[None]:
    """For all code that reads a model or draws random numbers, both of which a capture borrows."""
    if (thread := threading.get_ident()) in _callers:
        yield
        return
    with lock:
        _callers.add(thread)
    try:
        yield
    finally:
        _callers.remove(thread)


def is_alone() -> bool:
    return _callers <= {threading.get_ident()}

"""The switch between the fused ops and their reference formulas."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.compiler import is_dynamo_compiling

from .._compat import is_thread_marked, mark_thread

_ALWAYS = os.environ.get("FUSEWISE_UNFUSED", "0") not in ("", "0")


class _Switch:
    # Nonzero while any thread is unfused: all that a fused call has to look at.
    blocks = int(_ALWAYS)


switch = _Switch()
_lock = threading.Lock()
_thread = threading.local()


def is_unfused() -> bool:
    if _ALWAYS or getattr(_thread, "unfused", False):
        return True
    # Backward, where a checkpoint recomputes, may run on another thread than its caller.
    return not is_dynamo_compiling() and is_thread_marked()


@contextmanager
def unfused() -> Iterator[None]:
    """Inside this block, this thread's `fusewise.NAME` calls run `fusewise.reference.NAME`."""
    if switch.blocks and is_unfused():
        yield
        return
    _set(True)
    try:
        yield
    finally:
        _set(False)


def _set(on: bool) -> None:
    if is_dynamo_compiling():
        switch.blocks += 1 if on else -1
    else:
        mark_thread(on)
        with _lock:
            switch.blocks += 1 if on else -1
    _thread.unfused = on

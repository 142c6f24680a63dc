"""The switch between the fused ops and their reference formulas."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_KEY = "fusewise.unfused"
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
    # Backward, where a checkpoint recomputes, may run on a thread that has only torch's own
    # thread state from its caller.
    return not torch.compiler.is_compiling() and torch._C._is_key_in_tls(_KEY)


@contextmanager
def unfused() -> Iterator[None]:
    """Inside this block, this thread's `fusewise.NAME` calls run `fusewise.reference.NAME`."""
    if getattr(_thread, "unfused", False):
        yield
        return
    _set(True)
    try:
        yield
    finally:
        _set(False)


def _set(on: bool) -> None:
    _thread.unfused = on
    if torch.compiler.is_compiling():
        switch.blocks += 1 if on else -1
        return
    with _lock:
        switch.blocks += 1 if on else -1
    if on:
        torch._C._stash_obj_in_tls(_KEY, True)
    else:
        torch._C._remove_obj_from_tls(_KEY)

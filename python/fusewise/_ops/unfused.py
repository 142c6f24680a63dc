"""The switch between the fused ops and their reference formulas."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.compiler import is_dynamo_compiling

_ALWAYS = os.environ.get("FUSEWISE_UNFUSED", "0") not in ("", "0")

# Backward, where a checkpoint recomputes, may run on a thread that has only torch's own thread
# state from its caller. So an unfused thread also excludes a dispatch key that no tensor has.
_MARK = torch._C._dispatch_key_parse("TESTING_ONLY_GenericWrapper")


class _Switch:
    # Nonzero while any thread is unfused: all that a fused call has to look at.
    blocks = int(_ALWAYS)


switch = _Switch()
_lock = threading.Lock()
_thread = threading.local()


def is_unfused() -> bool:
    if _ALWAYS or getattr(_thread, "unfused", False):
        return True
    return not is_dynamo_compiling() and torch._C._dispatch_tls_is_dispatch_key_excluded(_MARK)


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
    _thread.unfused = on
    if is_dynamo_compiling():
        switch.blocks += 1 if on else -1
        return
    with _lock:
        switch.blocks += 1 if on else -1
    torch._C._dispatch_tls_set_dispatch_key_excluded(_MARK, on)

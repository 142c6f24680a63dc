"""The switch between the fused ops and their reference formulas."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._compat.autograd import may_hook_saved_tensors
from .._compat.ops import Function, is_thread_marked, mark_thread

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


def run_unfused(formula: Function, *args: Any, **keywords: Any) -> Any:
    """Calls a reference formula in place of its op.

    The two save different tensors for backward, often of one shape. A checkpoint that ran one and
    recomputes with the other would mix them up, so the formula first saves a tensor that no op
    does, and torch then reports the mismatch.
    """
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and may_hook_saved_tensors()):
        return formula(*args, **keywords)
    if not any(getattr(value, "requires_grad", False) for value in (*args, *keywords.values())):
        return formula(*args, **keywords)
    witness = torch.empty([0] * 7, device="cpu", requires_grad=True).exp()
    results = formula(*args, **keywords)
    first = results[0] if isinstance(results, tuple) else results
    if first.grad_fn is not None:
        # torch compares only what some part of the graph still holds.
        first.grad_fn.metadata["fusewise.unfused"] = witness
    return results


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

"""The switch with which evaluation skips the logits, as training does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


def is_loss_only() -> bool:
    return getattr(_thread, "is_on", False)


@contextmanager
def loss_only() -> Iterator[None]:
    """Inside this block, a model patched with `keep_logits=False` skips them in evaluation too.

    It holds for this thread, and is no part of any model.
    """
    before, _thread.is_on = is_loss_only(), True
    try:
        yield
    finally:
        _thread.is_on = before

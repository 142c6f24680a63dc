"""Trial runs that the caller's state neither sees nor changes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_plain_eager(function: Callable[..., T], *args: Any) -> T:
    """Modes, autocast and a checkpoint's hooks all belong to a thread, so a new thread has none."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()

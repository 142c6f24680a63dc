"""What graphs need to know about transformers and PEFT. Neither is imported here."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def as_in_a_plain_call() -> Iterator[None]:
    """Hides this thread's capture from transformers.

    Under one it does not look at its mask, and makes a dense one. Attention is then thrice as slow.
    """
    asker: Any = sys.modules.get("transformers.utils.import_utils")
    if (ask := getattr(asker, "is_cuda_stream_capturing", None)) is None:
        yield
        return
    thread = threading.get_ident()
    asker.is_cuda_stream_capturing = lambda: threading.get_ident() != thread and ask()
    try:
        yield
    finally:
        asker.is_cuda_stream_capturing = ask


def is_harmless(hook: Any) -> bool:
    """Whether a library's hook does nothing that a replay would miss."""
    library = (getattr(hook, "__module__", None) or "").partition(".")[0]
    name = getattr(hook, "__name__", "")
    if library not in ("transformers", "peft", "trl"):
        return False
    if name == "output_capturing_hook":
        # It stays after a call with `output_hidden_states`, and fills the lists of a running one.
        collector = hook.__globals__.get("_active_collector")
        return collector is not None and not collector.get()
    return name in ("make_inputs_require_grad", "make_inputs_require_grads")


def is_stock_generation(method: Any) -> bool:
    """Whether a model's class has it from transformers' `GenerationMixin`."""
    return getattr(method, "__module__", None) == "transformers.generation.utils"

"""Saved tensors and checkpoints."""

import inspect
from typing import Any

import torch

top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def may_hook_saved_tensors() -> bool:
    """Whether a hook, such as a checkpoint's, sees what is saved now."""
    return top_saved_tensors_hooks(False) is not None


def checkpoint_of(pack_hook: Any) -> tuple[Any, bool] | None:
    """The non-reentrant checkpoint that has this hook, if any, and whether it is recomputing."""
    hook = inspect.unwrap(pack_hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, False
    return cells["target_frame_ref"].cell_contents(), True


def release_saved_tensors(ctx: Any) -> None:
    """Now, and not when this backward returns, unless the graph is retained."""
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()

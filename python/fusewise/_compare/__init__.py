"""Runs a user's step on the unpatched and the patched model."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .._patching.selection import Pipeline, named_modules, roots_of
from .comparison import Comparison

__all__ = ["Comparison", "compare"]

Model = TypeVar("Model", bound=nn.Module | Pipeline)


def compare(model: Model, step: Callable[[Model], Any], **patch_options: Any) -> Comparison:
    """Says whether `patch(model, **patch_options)` gains, and how far it changes the results.

    `step` takes the model and returns tensors or a loss, alone or in containers. It runs a dozen
    times or more, and must do the same each time. If it returns a loss that requires a gradient,
    and has not called `backward`, that is done for it. It may not step an optimiser.

    The model, its gradients and the random generators are left as they were, also if it was
    patched already. For that, a copy of the weights is kept in the host's memory.
    """
    # Most programs that import fusewise never need these.
    from .state import Snapshot, Switch
    from .trial import Trial, without_optimisers

    modules = dict(named_modules(roots_of("compare", model)))
    if not callable(step):
        raise TypeError(f"fusewise.compare: step is a {type(step).__name__}, but must be callable")
    with Snapshot(modules) as snapshot, without_optimisers():
        switch = Switch(model, [*modules.values()], patch_options)
        return Trial(lambda: step(model), snapshot, switch).comparison()

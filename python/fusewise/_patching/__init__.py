"""Switches the modules of a model to the fused ops, and back."""

from collections.abc import Iterable

from torch import nn

from .report import PatchReport
from .selection import Exclusion, Pipeline, excluded_modules, named_modules, roots_of

__all__ = ["PatchReport", "patch", "unpatch"]


def patch(
    model: nn.Module | Pipeline,
    *,
    keep_logits: bool = True,
    exclude: Exclusion | Iterable[Exclusion] = (),
) -> PatchReport:
    """Makes the work between this model's matrix products run as fused ops.

    The model is changed in place and computes the same function, up to rounding. Its modules,
    parameters and hooks stay the same objects. The report says what was replaced, and what was
    left and why.

    `model` is a module, or a pipeline of transformers or diffusers. With `keep_logits=False`, a
    language model in training mode that is given labels never makes its logits, and returns None
    for them. `exclude` holds names of modules, with wildcards, and classes: those modules, and all
    inside them, run their own code.
    """
    # Most programs that import fusewise never need this much of it.
    from .explain import explain
    from .walk import Walk

    if not isinstance(keep_logits, bool):
        raise TypeError(
            f"fusewise.patch: keep_logits is {keep_logits!r}, but must be True or False"
        )
    roots = roots_of("patch", model)
    walk = Walk(roots.values(), keep_logits, excluded_modules(roots, exclude))
    return explain(dict(named_modules(roots)), walk, keep_logits)


def unpatch(model: nn.Module | Pipeline) -> None:
    """Undoes `patch`."""
    from .install import uninstall

    for _, module in named_modules(roots_of("unpatch", model)):
        uninstall(module)

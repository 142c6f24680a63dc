"""Switches the modules of a model to the fused ops, and back."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import nn

from .report import PatchReport
from .selection import Exclusion, Pipeline, excluded_modules, named_modules, roots_of

if TYPE_CHECKING:
    from .._graphs.report import GraphReport

__all__ = ["PatchReport", "graph_report", "patch", "unpatch"]


def patch(
    model: nn.Module | Pipeline,
    *,
    keep_logits: bool = True,
    graphs: bool = False,
    exclude: Exclusion | Iterable[Exclusion] = (),
) -> PatchReport:
    """Makes the work between this model's matrix products run as fused ops.

    The model is changed in place and computes the same function, up to rounding. Its modules,
    parameters and hooks stay the same objects. The report says what was replaced, and what was
    left and why.

    `model` is a module, or a pipeline of transformers or diffusers. With `keep_logits=False`, a
    model that computes its cross-entropy in training mode, or under `loss_only()`, never makes its
    logits, and returns None for them. `exclude` holds names of modules, with wildcards, and
    classes: those modules, and all inside them, run their own code.

    With `graphs=True`, calls that recur and that keep the GPU waiting are recorded as CUDA graphs,
    and replayed. A replay runs none of the model's Python, so it misses a global that has changed.
    """
    # Most programs that import fusewise never need this much of it.
    from .explain import explain
    from .walk import Walk

    for name, flag in (("keep_logits", keep_logits), ("graphs", graphs)):
        if not isinstance(flag, bool):
            raise TypeError(f"fusewise.patch: {name} is {flag!r}, but must be True or False")
    roots = roots_of("patch", model)
    walk = Walk(roots.values(), keep_logits, graphs, excluded_modules(roots, exclude))
    report = explain(dict(named_modules(roots)), walk, keep_logits)
    report.graphs = graph_report(model) if graphs else None
    return report


def graph_report(model: nn.Module | Pipeline) -> "GraphReport":
    """What `graphs=True` has recorded, how often it was replayed, and why other calls were not."""
    from .._graphs.report import GraphReport
    from .read.facts import STATE

    modules = named_modules(roots_of("graph_report", model))
    regions = {name: getattr(vars(module).get(STATE), "region", None) for name, module in modules}
    return GraphReport({name: region for name, region in regions.items() if region})


def unpatch(model: nn.Module | Pipeline) -> None:
    """Undoes `patch`."""
    from .install import uninstall

    for _, module in named_modules(roots_of("unpatch", model)):
        uninstall(module)

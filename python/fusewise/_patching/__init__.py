"""Switches the modules of a model to the fused ops, and back."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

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
    fp8: bool | Literal["always"] = False,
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

    With `fp8=True`, the linear layers of the model's blocks run as `fp8_linear`, in the calls that
    are large enough to gain. That rounds far more than 16 bits do. `fp8="always"` is for judging
    it: FP8 then runs at any size, and is emulated on a CPU.
    """
    # Most programs that import fusewise never need this much of it.
    from .explain import explain
    from .fp8_layers import mark
    from .rewrite import Settings
    from .walk import Walk

    for name, flag in (("keep_logits", keep_logits), ("graphs", graphs)):
        if not isinstance(flag, bool):
            raise TypeError(f"fusewise.patch: {name} is {flag!r}, but must be True or False")
    if not (isinstance(fp8, bool) or (isinstance(fp8, str) and fp8 == "always")):
        raise TypeError(f"fusewise.patch: fp8 is {fp8!r}, but must be True, False or 'always'")
    roots = roots_of("patch", model)
    excluded = excluded_modules(roots, exclude)
    for_fp8 = mark(list(roots.values()), fp8, graphs, excluded)
    walk = Walk(roots.values(), Settings(keep_logits, fp8=fp8), graphs, excluded)
    report = explain(dict(named_modules(roots)), walk, keep_logits, for_fp8)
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
    from .fp8_layers import MARK
    from .install import uninstall

    for _, module in named_modules(roots_of("unpatch", model)):
        uninstall(module)
        vars(module).pop(MARK, None)

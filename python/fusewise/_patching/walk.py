"""Plans and patches each module of a model, and writes the report."""

import re
from collections.abc import Mapping

from torch import nn

from . import classes
from .plan import Plan, Settings, plan_for
from .report import Entry, PatchReport

_NO_PATTERN = "its code is none that fusewise knows"


def patch_modules(
    modules: Mapping[str, nn.Module], keep_logits: bool, excluded: set[nn.Module]
) -> PatchReport:
    plans: dict[nn.Module, Plan] = {}
    for module in modules.values():
        _patch(module, plans, keep_logits, excluded)
    absorbed = {
        m.get_submodule(name): op for m, plan in plans.items() for name, op in plan.absorbed
    }

    report = PatchReport()
    for name, module in modules.items():
        plan, kind = plans[module], type(module).__name__
        if module in absorbed:
            report.replaced[name] = Entry(kind, f"part of {absorbed[module]}")
        elif plan.fused:
            report.replaced[name] = Entry(kind, "; ".join([", ".join(plan.fused), *plan.left]))
        elif plan.left or looks_fusable(module):
            report.left[name] = Entry(kind, "; ".join(plan.left) or plan.unreadable or _NO_PATTERN)
        if plan.code:
            report.code[name] = plan.code
    return report


def _patch(
    module: nn.Module, plans: dict[nn.Module, Plan], keep_logits: bool, excluded: set[nn.Module]
) -> None:
    if module in plans:
        return
    plans[module] = Plan()
    # A block's rewrite names the classes that its submodules end up with.
    for child in module.children():
        _patch(child, plans, keep_logits, excluded)
    inside = module.named_modules(remove_duplicate=False) if excluded else ()
    names = tuple(name for name, each in inside if name and each in excluded)
    plan = plan_for(module, settings := Settings(keep_logits, names))
    if module in excluded:
        is_listed = plan.methods or plan.left or looks_fusable(module)
        plan = Plan(left=("it is excluded",) if is_listed else ())
    classes.apply(module, plan, settings)
    plans[module] = plan


def looks_fusable(module: nn.Module) -> bool:
    """Whether a user would look for this module in the report."""
    cls = type(module)
    if cls.__module__ == "fusewise.nn":
        return False
    is_leaf = next(module.children(), None) is None
    is_gated = any(hasattr(module, name) for name in ("gate_proj", "gate_up_proj", "w3"))
    names = " ".join(base.__name__ for base in cls.__mro__)
    is_norm = re.search(r"(RMS|Rms|Layer)Norm(Gated)?\b", names)
    is_activation = "activation" in cls.__module__
    return bool(
        is_gated or cls.__name__.endswith("Router") or (is_leaf and (is_norm or is_activation))
    )

"""Switches the modules of a model to the fused ops, and back."""

from collections.abc import Iterable

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from . import classes
from .probe import probe
from .report import Entry, PatchReport
from .rule import Rule
from .selection import Exclusion, Pipeline, excluded_modules, named_modules, roots_of
from .table import find_rule

__all__ = ["PatchReport", "patch", "unpatch"]


def patch(
    model: nn.Module | Pipeline, *, exclude: Exclusion | Iterable[Exclusion] = ()
) -> PatchReport:
    """Makes this model's gated MLPs, RMSNorms, expert gates, routers and activations run fused ops.

    The model is changed in place and computes the same function, up to rounding. Its modules,
    parameters and hooks stay the same objects. The report says what was replaced, and what was
    left and why.

    `model` is a module or a diffusers pipeline. `exclude` holds names of modules, with wildcards,
    and classes: those modules, and all inside them, run their own code.
    """
    roots = roots_of("patch", model)
    excluded = excluded_modules(roots, exclude)
    report = PatchReport()
    in_gates: set[nn.Module] = set()
    for name, module in named_modules(roots):
        if module in in_gates:
            continue
        kind = type(module).__name__
        found = find_rule(type(module))
        if found is None:
            if _looks_fusable(module):
                report.left[name] = Entry(kind, "fusewise has no rule for this class")
            continue
        rule, known = found
        if reason := _exclusion(module, excluded):
            classes.restore(module)
            report.left[name] = Entry(kind, reason)
            continue
        if not classes.is_fused(module):
            reason = (
                _own_code(rule, known, module)
                or rule.unsupported_reason(module)
                or probe(rule, module)
            )
            if reason:
                report.left[name] = Entry(kind, reason)
                continue
            classes.fuse(module)
        report.replaced[name] = Entry(kind, rule.describe(module))
        if rule.activation:
            in_gates.add(getattr(module, rule.activation))
    return report


def unpatch(model: nn.Module | Pipeline) -> None:
    """Undoes `patch`."""
    for _, module in named_modules(roots_of("unpatch", model)):
        classes.restore(module)


def _exclusion(module: nn.Module, excluded: set[nn.Module]) -> str | None:
    if module in excluded:
        return "it is excluded"
    # Fused code takes over the work of submodules, such as a gate's activation.
    held = (name for name, child in module.named_children() if child in excluded)
    return next((f"its {name} is excluded" for name in held), None)


def _own_code(rule: Rule, known: type, module: nn.Module) -> str | None:
    """Says so if the module may not do what its known class does."""
    attributes = vars(module)
    for name in (*rule.replaces, *rule.assumes):
        if not hasattr(known, name):
            return f"this version of the class has no {name}"
        if getattr(type(module), name) is not getattr(known, name):
            return f"it is a subclass with its own {name}"
        stored = (
            classes.WRAPPED_FORWARD
            if name == "forward" and classes.WRAPPED_FORWARD in attributes
            else name
        )
        if stored in attributes and not classes.is_class_method(module, attributes[stored], name):
            return f"its {name} was replaced on this instance"
    # Removing a parametrization takes away the module's most derived class.
    return "it has a parametrization" if is_parametrized(module) else None


def _looks_fusable(module: nn.Module) -> bool:
    """Whether a user would look for this module in the report."""
    cls = type(module)
    if cls.__module__.startswith("fusewise."):
        return False
    is_activation = "activation" in cls.__module__ and next(module.children(), None) is None
    is_gated = hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj")
    return is_activation or is_gated or cls.__name__.endswith(("RMSNorm", "Router"))

"""What to do with one module, whose submodules have been dealt with."""

import functools
import inspect
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from . import experts, lora
from .formulas import Formula, formula_of_method, neighbours
from .formulas.activations import ONLY_IN_GATES
from .probe import probe
from .rewrites import rewrite
from .source import Unsupported
from .subclass import Method, has_own_method, original_class

# Removing a parametrization takes away the module's most derived class.
_PARAMETRIZED = "it has a parametrization"


class Settings(NamedTuple):
    keep_logits: bool
    excluded: tuple[str, ...]
    """Submodules that must be called, by their names in the module."""


class Plan(NamedTuple):
    methods: tuple[Method, ...] = ()
    fused: tuple[str, ...] = ()
    left: tuple[str, ...] = ()
    """Why something that could be fused is not."""
    absorbed: tuple[tuple[str, str], ...] = ()
    """The submodules whose work an op takes over, and that op."""
    code: str | None = None
    unreadable: str | None = None
    """Why it is not known what the module computes."""


def plan_for(module: nn.Module, settings: Settings) -> Plan:
    cls = original_class(type(module))
    if cls.__module__ == "fusewise.nn":
        return Plan()
    try:
        _check_class(cls)
        formula = formula_of_method(module)
        if formula and is_parametrized(module):
            return Plan(left=(_PARAMETRIZED,))
        if formula and _is_one_op(module, formula, settings):
            plan = _whole(module, formula)
        elif lora.is_lora(cls):
            plan = _of_lora(module, settings)
        else:
            plan = _of_experts(module, settings) or _rewritten(module, settings)
    except Unsupported as error:
        return Plan(unreadable=str(error))
    if plan.methods and is_parametrized(module):
        return Plan(left=(_PARAMETRIZED,))
    if plan.methods and all(has_own_method(module, method.name) for method in plan.methods):
        return Plan(left=(f"its {plan.methods[0].name} was replaced on this instance",))
    return plan


def _check_class(cls: Any) -> None:
    if not isinstance(inspect.getattr_static(cls, "forward"), FunctionType):
        raise Unsupported("its forward is not a Python method")
    if (cls.__reduce__, cls.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        raise Unsupported("it is pickled in a way of its own")


def _is_one_op(module: nn.Module, formula: Formula, settings: Settings) -> bool:
    """With submodules, a rewrite may fuse the branches that the formula does not cover."""
    if formula.kind in (*neighbours.KINDS, "rope") or settings.excluded:
        return False
    takes_only_data = formula.kind == "router" or len(formula.parameters) == len(formula.data)
    is_leaf = next(module.children(), None) is None
    return is_leaf or (formula.has_every_branch and takes_only_data)


def _whole(module: nn.Module, formula: Formula) -> Plan:
    """For a module that is one op."""
    try:
        name, in_place = probe(module, formula)
    except Unsupported as error:
        return Plan(left=(str(error),))
    if name in ONLY_IN_GATES:
        return Plan(left=("it is one kernel already, and keeps only its result for backward",))
    if in_place:
        return Plan(left=("it works in place",))
    return Plan((_method(module, "forward", formula),), (name,))


def _method(module: nn.Module, name: str, formula: Formula) -> Method:
    original = getattr(original_class(type(module)), name)
    return Method(name, original, _through(formula.prepare, original))


@functools.cache
def _through(prepare: Any, original: Any) -> Any:
    def fused(module: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        call = prepare(module, *args, **keywords) if args else None
        if call is None or getattr(call, "in_place", False):
            return original(module, *args, **keywords)
        return call.run()

    return fused


def _with_excluded_part(settings: Settings) -> Plan:
    """For a fusion that would call none of the submodules."""
    return Plan(left=(f"its {settings.excluded[0]} is excluded",))


def _of_experts(module: nn.Module, settings: Settings) -> Plan | None:
    formula = formula_of_method(module, experts.GATE)
    if formula is None or formula.kind != "gate":
        return None
    if settings.excluded:
        return _with_excluded_part(settings)
    gate = _method(module, experts.GATE, formula)
    absorbed = [name for name, child in module.named_children() if formula_of_method(child)]
    try:
        forward = experts.fused_forward(module, formula)
    except Unsupported as error:
        if experts.implementation_of(module) == "eager":
            return None
        plan = Plan((gate,), ("gated_act",), (f"not gated_experts, because {error}",))
    else:
        plan = Plan((forward, gate), ("gated_experts",))
    return plan._replace(absorbed=tuple((name, plan.fused[0]) for name in absorbed))


def _of_lora(layer: nn.Module, settings: Settings) -> Plan:
    if settings.excluded:
        return _with_excluded_part(settings)
    cls = original_class(type(layer))
    try:
        methods = (lora.fused_forward(cls, cls.forward),)
    except Unsupported as error:
        return Plan(left=(str(error),))
    # A submodule that is being copied too has no state yet.
    has_state = all(map(vars, layer.modules()))
    if has_state and isinstance(obstacle := lora.adapted(layer), str):
        return Plan(methods, left=(obstacle,))
    return Plan(methods, ("low-rank update",))


def _rewritten(module: nn.Module, settings: Settings) -> Plan:
    original = original_class(type(module)).forward
    function, code, sites = rewrite(original, module, 0, *settings)
    working = [site for site in sites if site.obstacle is None]
    return Plan(
        () if function is None else (Method("forward", original, function),),
        tuple(dict.fromkeys(site.op for site in working)),
        tuple(dict.fromkeys(site.obstacle for site in sites if site.obstacle)),
        tuple((name, site.op) for site in working for name in site.absorbed),
        code,
    )

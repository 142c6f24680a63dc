"""Plans and patches each module of a model."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from torch import nn

from .._compat.tracing import WithoutDefaultDevice
from .fp8_layers import gains_alone, mark_of
from .fusions.activations import SPELLINGS
from .install import Patched, allow_graphs, has_own_method, install, leave, uninstall
from .libraries import methods_of, stand_in
from .plans import plans_of
from .probe import isolated, probe, shapes_of
from .read.facts import STATE
from .read.flow import Names, Overwrites, children_in_place
from .read.source import Unsupported, definition_of, innermost
from .rewrite import Plan, Settings
from .selection import EXCLUDED, recordable

_FORMULAS = (*SPELLINGS, "rms_norm", "layer_norm", "gated_rms_norm")


class Walk:
    def __init__(
        self, roots: Iterable[nn.Module], settings: Settings, graphs: bool, excluded: set[nn.Module]
    ) -> None:
        self.plans: dict[nn.Module, list[Plan]] = {}
        """For each module, that of its forward, and those of the other functions that it runs."""
        self.as_blocks: dict[nn.Module, list[Plan]] = {}
        self._settings, self._excluded = settings, excluded
        roots = list(roots)
        self._recorded = {m for root in roots for m in recordable(root)} if graphs else set()
        self._probed: set[Any] = set()
        with WithoutDefaultDevice(), contextlib.ExitStack() as restore:
            # Syntax trees set the collector off again and again, for a third of the time.
            restore.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            for root in roots:
                self._visit(root, inputs_may_change=False)

    def _visit(self, module: nn.Module, inputs_may_change: bool) -> None:
        if module in self.plans:
            return
        self.plans[module] = []
        # Children come first, since a plan may take in only those that have not been left.
        forward = inspect.getattr_static(type(module), "forward")
        passes_on = _changes_what_it_passes(forward, children_in_place(module), inputs_may_change)
        for child in module.children():
            self._visit(child, passes_on)
        uninstall(module)
        if module in self._excluded:
            return leave(module, EXCLUDED)
        settings = self._settings._replace(inputs_may_change=inputs_may_change)
        try:
            if type(module).__module__ != "fusewise.nn":
                self._patch(module, settings)
        except (Unsupported, RecursionError) as error:
            uninstall(module)
            self.plans[module] = [Plan.failed(error)]
        if module in self._recorded:
            _give_region(module, settings)
        return None

    def _patch(self, module: nn.Module, settings: Settings) -> None:
        cls: Any = type(module)
        _require_usual_class(cls)
        is_linear = cls.forward is nn.Linear.forward
        if cls.forward is nn.Module.forward or (
            is_linear and not gains_alone(mark_of(module), settings.fp8)
        ):
            return
        all_plans = [plans_of(getattr(cls, name), settings) for name in methods_of(cls)]
        if any(has_own_method(module, name) for name in methods_of(cls)):
            raise Unsupported("its forward was replaced on this instance")
        install(module, settings, methods_of(cls))
        forward, *others = (each.remember(module) for each in all_plans)
        # Another method runs only if the forward is not fused.
        plans = self.plans[module] = forward if forward[0].function else sum(others, forward)
        # A plan that an obstacle has spoilt gives way to a better one when that goes.
        if not (stand_in(cls.forward) or any(plan.function or plan.has_obstacle for plan in plans)):
            uninstall(module)
        elif reason := self._fails_probe(module, plans[0]):
            leave(module, reason)
        for path in (path for plan in plans for path in plan.joined):
            for block in module.get_submodule(".".join(path)).children():
                if as_block := getattr(vars(block).get(STATE), "as_block", None):
                    self.as_blocks[block] = as_block.remember(block)

    def _fails_probe(self, module: nn.Module, plan: Plan) -> str | None:
        """Only a module that is one op can be probed, or a router, which has its product too."""
        op = plan.ops[0].label if plan.ops and plan.is_one_stretch else ""
        is_router = op.endswith("_topk") and next(module.children(), None) is None
        if not (is_router or (op in _FORMULAS and plan.step_count == 1)):
            return None
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return None
        key = (plan, *shapes_of(module).items())
        try:
            if key not in self._probed:
                isolated(probe, module, plan.function, op)
        except Unsupported as error:
            return str(error)
        self._probed.add(key)
        return None


def _require_usual_class(cls: Any) -> None:
    reduces = (cls.__reduce__, cls.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)
    if reduces or hasattr(cls, "__copy__"):
        raise Unsupported("it is copied or pickled in a way of its own")
    if not isinstance(inspect.getattr_static(cls, "forward"), FunctionType):
        raise Unsupported("its forward is not a Python method")


def _give_region(module: nn.Module, settings: Settings) -> None:
    """Also to a module that has nothing to fuse, and for `generate` to one that TRL has wrapped."""
    with contextlib.suppress(Unsupported):
        _require_usual_class(type(module))
        if STATE not in vars(module) and not has_own_method(module, "forward"):
            install(module, settings)
        elif STATE not in vars(module) and hasattr(type(module), "generate"):
            install(module, settings, names=())
        if isinstance(vars(module).get(STATE), Patched):
            allow_graphs(module)


@functools.cache
def _changes_what_it_passes(forward: Any, in_place: Names, inputs_may_change: bool) -> bool:
    """Whether a tensor that it gives a submodule may be changed in place afterwards."""
    if forward is nn.Module.forward:  # A list of modules.
        return inputs_may_change
    with contextlib.suppress(Unsupported, RecursionError):
        function = innermost(forward)
        parameters = function.__code__.co_varnames[1 : function.__code__.co_argcount]
        overwrites = Overwrites(definition_of(function).body, in_place)
        return overwrites.reach_a_callee(parameters if inputs_may_change else ())
    return True

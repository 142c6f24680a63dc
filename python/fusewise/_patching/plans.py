"""Chooses a plan for each call: the first whose guard holds, or a new one, or the original code."""

import ast
import functools
import itertools
import threading
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._compat.tracing import count_function_modes, exports_our_ops, only_sets_default_device
from .._recomputation import as_in_forward
from . import libraries
from .read.facts import STATE
from .read.source import (
    Unsupported,
    definition_of,
    innermost,
    rebuilt,
    redecorated,
    statements_at,
    with_body,
)
from .rewrite import Plan, Rewrite, Settings

# A module that has needed more plans than this keeps changing, and making them would take longer.
_MOST_PLANS, _MOST_SHARED = 12, 64
_NO_PLAN = Plan()
_numbers = itertools.count()
_planning = threading.RLock()


class State:
    """What a patched module keeps."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.plans: dict[int, list[Plan]] = {}
        """Those that have held for it, by the number of their `Plans`."""
        self.as_block: Plans | None = None
        self.region: Any = None
        """With `graphs=True`, what records and replays its calls."""

    def may_replay(self) -> bool:
        return not is_dynamo_compiling() and self.region is not None and self.region.may_replay()


class Plans:
    """Those of one function, which all modules with the same settings share."""

    def __init__(self, decorated: Any, position: int, settings: Settings, as_block: bool) -> None:
        """`position` is that of the parameter that gets the module."""
        self.decorated, self._position = decorated, position
        self._settings, self._as_block = settings, as_block
        self._number = next(_numbers)
        self._latest: tuple[Plan, ...] = ()
        self._is_planning = False
        outermost = libraries.stand_in(decorated) or decorated
        self._function = innermost(outermost)
        self.call = redecorated(outermost, self._dispatcher())
        """Takes any call that the original takes."""

    def _dispatcher(self) -> FunctionType:
        """With the function's very parameters, since some decorators read them from its code."""
        definition = definition_of(self._function)
        given = definition.args
        names = [parameter.arg for parameter in (*given.posonlyargs, *given.args)]
        if self._position >= len(names):
            raise Unsupported("its code has no parameter for the module")
        passed = [*names, *(f"*{p.arg}" for p in [given.vararg] if p)]
        passed += [f"{p.arg}={p.arg}" for p in given.kwonlyargs]
        passed += [f"**{p.arg}" for p in [given.kwarg] if p]
        chosen = f"_fusewise_plans.choose({names[self._position]}).function or _fusewise_original"
        body: list[ast.stmt] = statements_at(1, f"return ({chosen})({', '.join(passed)})")
        values = {"_fusewise_plans": self, "_fusewise_original": self._function}
        dispatcher = rebuilt(self._function, with_body(definition, body), values, "<fusewise>")
        vars(dispatcher)["__wrapped__"] = self._function
        return dispatcher

    def choose(self, module: Any) -> Plan:
        state = getattr(module, STATE, None)
        if not isinstance(state, State):
            return _NO_PLAN
        for plan in state.plans.get(self._number, ()):
            if plan.holds(module):
                return as_in_forward(module, plan)
        if is_dynamo_compiling():
            for plan in self._latest:
                if plan.holds(module):
                    return plan
            return _NO_PLAN
        known = state.plans.get(self._number, [])
        is_intercepted = count_function_modes() and not only_sets_default_device()
        if len(known) >= _MOST_PLANS or (is_intercepted and not exports_our_ops()):
            return as_in_forward(module, _NO_PLAN)
        plan = self.plan_for(module)
        # One that fuses less may go on holding when what spoilt it has gone.
        state.plans[self._number] = sorted([plan, *known], key=lambda each: -len(each.ops))
        return as_in_forward(module, plan if plan.holds(module) else _NO_PLAN)

    def plan_for(self, module: nn.Module) -> Plan:
        with _planning:
            if plan := next((plan for plan in self._latest if plan.fits(module)), None):
                return plan
            if self._is_planning:  # The function calls itself.
                return _NO_PLAN
            self._is_planning = True
            try:
                rewrite = Rewrite(self._function, self._position, module, self._settings, self)
                plan = rewrite.plan(self._as_block)
            finally:
                self._is_planning = False
            self._latest = (plan, *self._latest[: _MOST_SHARED - 1])
            return plan

    def remember(self, module: nn.Module) -> list[Plan]:
        """Plans ahead of the first call, which may be a compiler's. The delegates' plans follow."""
        plan = self.plan_for(module)
        known = vars(module)[STATE].plans.setdefault(self._number, [])
        known[:0] = [] if plan in known else [plan]
        return [plan, *(each for plans in plan.delegates for each in plans.remember(module))]

    # For `Rewrite`.

    def delegate(self, function: Any, position: int, module: nn.Module) -> "Plans | None":
        try:
            plans = plans_of(function, self._settings, position)
        except Unsupported:
            return None
        plan = plans.plan_for(module)
        return plans if plan.function or plan.has_obstacle else None

    @staticmethod
    def caller_of(block: nn.Module) -> Any:
        """`call_block`, if that is a gain."""
        plans = getattr(getattr(block, STATE, None), "as_block", None)
        plan = _NO_PLAN if plans is None or is_dynamo_compiling() else plans.plan_for(block)
        return call_block if plan.function else None

    def redirect(self, callee: Any, /, *args: Any, **keywords: Any) -> Any:
        """Calls a function, a method or an object, by a plan if it is still this function."""
        if isinstance(callee, MethodType) and callee.__func__ is self.decorated:
            return self.call(callee.__self__, *args, **keywords)
        if isinstance(callee, FunctionType) and callee is self.decorated:
            return self.call(*args, **keywords)
        if (
            not isinstance(callee, FunctionType | MethodType)
            and type(callee).__call__ is self.decorated
        ):
            return self.call(callee, *args, **keywords)
        return callee(*args, **keywords)


def plans_of(function: Any, settings: Settings, position: int = 0, as_block: bool = False) -> Plans:
    return _plans_of(function, innermost(function).__code__, settings, position, as_block)


@functools.cache
def _plans_of(
    function: Any, _: CodeType, settings: Settings, position: int, as_block: bool
) -> Plans:
    return Plans(function, position, settings, as_block)


def call_block(block: Any, x: Any, addend: Any, /, *args: Any, **keywords: Any) -> tuple[Any, Any]:
    """`block(x + addend, ...)`, as two addends of which the second may be None."""
    state = getattr(block, STATE, None)
    if isinstance(state, State) and state.as_block is not None and not state.may_replay():
        plan = state.as_block.choose(block)
        if plan.function and not any([name in keywords for name in plan.refused_keywords]):  # noqa: C419
            return plan.function(block, addend, x, *args, **keywords)
    return block(x if addend is None else x + addend, *args, **keywords), None

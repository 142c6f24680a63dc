"""The place of one fused op in a plan. It checks its operands once for each kind that comes.

A helper that gives `later(op, x, weight)` is not asked again for operands of the same dtypes, sizes
and strides under the same modes: the op is called at once. Neither is one that gives None.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._extension import signature
from .._ops.functions import DIRECT
from .._ops.unfused import is_unfused

_MOST_SIGNATURES = 64

Helper = TypeVar("Helper", bound=Callable[..., Any])
# A function, what picks its arguments from the operands and the constants, and those constants.
Route = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]


def later(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Tensors may be passed only by position, alone or inside tuples."""
    return function(*args, **keywords) if is_compiling() else partial(function, *args, **keywords)


def for_training(helper: Helper) -> Helper:
    """Marks one that is of use only where gradients are recorded. It is asked nowhere else."""
    vars(helper)["is_for_training"] = True
    return helper


def site(helper: Callable[..., Any]) -> Callable[..., Any]:
    routes: dict[bytes | None, Route | None] = {}

    def run(*operands: Any) -> Any:
        if is_dynamo_compiling():
            return helper(*operands)
        if (route := routes.get(key := signature(operands))) is not None:
            function, pick, constants = route
            return function(*pick(operands + constants))
        if key in routes:  # It has refused such operands.
            return None
        outcome = helper(*operands)
        if key is not None and not is_compiling():
            if len(routes) >= _MOST_SIGNATURES:
                routes.clear()
            if outcome is None:
                routes[key] = None
            elif type(outcome) is partial and (route := _route(outcome, operands)):
                routes[key] = route
        return outcome() if type(outcome) is partial else outcome

    run.__name__ = helper.__name__
    return run


def _route(call: "partial[Any]", operands: tuple[Any, ...]) -> Route | None:
    """None if it takes a tensor that the helper made, or if two operands cannot be told apart."""
    holders = [place for place, x in enumerate(operands) if _tensors_in(x, {})]
    places = {id(operands[place]): place for place in holders}
    is_foreign = (id(x) not in places for x in _tensors_in(call.args, places))
    if any(is_foreign) or len(places) < len(holders):
        return None
    function = call.func if is_unfused() else DIRECT.get(call.func, call.func)
    function = partial(function, **call.keywords)
    if any(_tensors_in(x, places) for x in call.args if id(x) not in places):
        return function, _builder(call.args, places), ()
    order = [places.get(id(x), len(operands) + i) for i, x in enumerate(call.args)]
    pick = operator.itemgetter(*order if order[1:] else [slice(order[0], order[0] + 1)])
    constants = tuple(None if id(x) in places else x for x in call.args)
    return function, pick, constants


def _tensors_in(value: Any, places: dict[int, int]) -> list[Any]:
    """A tuple of tensors that is an operand counts as one."""
    if isinstance(value, Tensor) or id(value) in places:
        return [value]
    items = value if isinstance(value, tuple) else ()
    return [x for item in items for x in _tensors_in(item, places)]


def _builder(value: Any, places: dict[int, int]) -> Callable[[tuple[Any, ...]], Any]:
    """What makes the same value of other operands."""
    if id(value) in places:
        return operator.itemgetter(places[id(value)])
    if not _tensors_in(value, places):
        return lambda _: value
    make, items = getattr(value, "_make", tuple), [_builder(item, places) for item in value]
    return lambda operands: make([item(operands) for item in items])

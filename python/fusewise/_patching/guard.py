"""The function that says whether a plan still holds for a module.

It is one flat expression, which Dynamo can trace, so that compiled code is guarded in the same way.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .._compat.tracing import (
    as_constant,
    count_function_modes,
    exports_our_ops,
    only_sets_default_device,
)
from .emit import Namespace
from .read.facts import Facts
from .read.terms import Term, term

Guard = Callable[[nn.Module], bool]

# A fact about a submodule that has gone raises, and that is a miss too.
_BODY = """try: return bool({})
except (AttributeError, LookupError, TypeError): return False"""


def guard_of(facts: Facts, parameter: str, has_default_device: bool) -> Guard:
    """`parameter` is the name of the module in the facts."""
    if has_default_device:
        modes = term(only_sets_default_device)
    else:
        # The modes of export only record.
        parts = term(count_function_modes), term(exports_our_ops)
        modes = Term("modes", parts, "not {0} or {1}", parts)
    # Dynamo could not trace these, and takes it that code stays as it is.
    code_is_same = as_constant(_conjunction(facts.of_code.values(), ""))
    return _conjunction([modes, term(code_is_same), *facts.of_module.values()], parameter)


def _conjunction(facts: Iterable[Term], parameter: str) -> Any:
    names, modules = Namespace([parameter]), dict[int, str]()
    expression = " and ".join(names.expression(fact, modules) for fact in facts) or "True"
    return names.function("holds", [parameter], _BODY.format(expression))

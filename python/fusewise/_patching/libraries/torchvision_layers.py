"""torchvision's stochastic depth, which logs its use even when it has nothing to drop."""

from typing import Any

from ..read.reader import Reader, Variables
from ..read.terms import UNKNOWN, is_number, present, term
from .known_code import is_defined_in


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    is_it = is_defined_in(callee, "torchvision.ops.stochastic_depth", "stochastic_depth")
    if not is_it or keywords or len(args) != 4:
        return UNKNOWN
    x, rate, mode, training = args
    if reader.is_true(training) and reader.is_true(rate):
        return UNKNOWN
    reader.facts.assume_code(callee)
    # The rate is no constant of the plan, since each block has its own.
    is_valid = reader.is_true(term(_is_rate, rate).now(_is_rate(present(rate))))
    return x if is_valid and reader.facts.constant(mode) in ("batch", "row") else UNKNOWN


def _is_rate(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 1

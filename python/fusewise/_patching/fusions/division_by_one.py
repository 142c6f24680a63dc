"""diffusers divides most blocks' results by a factor that is 1, which only copies them."""

from typing import Any

from torch import Tensor

from ..match import Found, fusion
from ..read.terms import Term, is_number, present, term


def _quotient(x: Any, one: float) -> Any:
    return x if isinstance(x, Tensor) and x.is_floating_point() else x / one


# A projection or a sum is a new tensor that autograd has not saved, and so as good as a clone.
@fusion("(NEW := F.linear(X, W, B) | LEFT + RIGHT) / ONE", through_casts=False)
def _replace(found: Found) -> Term:
    new, one = found["NEW"], found["ONE"]
    found.require(is_number(present(one)) and present(one) == 1)
    return term("clone", new).spelt("{0}({1}, {2})", _quotient, new, found.constant("ONE"))


FUSIONS = [_replace]

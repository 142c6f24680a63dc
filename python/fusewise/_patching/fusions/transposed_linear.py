"""GPT-2's Conv1D, which is a linear layer with a transposed weight."""

from ..match import Found, fusion
from ..read.terms import Term, attribute, present, term
from ..read.vocabulary import linear


@fusion(
    "torch.addmm(B, X.view(-1, X.shape[-1]), W).view(X.shape[:-1] + (OUTPUTS,))",
    through_casts=False,
)
def _replace(found: Found) -> Term:
    weight, bias, outputs = found["W"], found["B"], found.constant("OUTPUTS")
    found.require(getattr(present(weight), "ndim", None) == 2 and found.is_weight("B"))
    found.require(present(weight).shape[1] == outputs)
    found.graph.facts.assume(term("==", term("getitem", attribute(weight, "shape"), 1), outputs))
    return linear(found["X"], term("transpose", weight, 0, 1), bias)


FUSIONS = [_replace]

"""With `fp8=True`, a step that holds linear layers gets a form in FP8, and stays as its fallback.

    shared = fp8_input(x, ...)          None if this call has too few tokens to gain
    y = linears(shared, x, weight, bias)

A norm that makes x also writes it in FP8.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..fp8_layers import MARK, Mark, fewest_tokens, gains_alone, mark_of
from ..match import Graph
from ..read.facts import path_of
from ..read.terms import Fused, Term, attribute, call, has_op, present, term
from ..sites import site
from . import fp8_forms as forms
from . import linear_backward, linear_inputs, mlp
from .activations import activation

LABEL = "fp8_linear"


class Form(NamedTuple):
    helper: Callable[..., Any]
    """Takes what the layers of x share, or without `first` a `Size`, and the step's operands."""
    first: slice = slice(0)
    """Of the operands, the weights of the layers of x."""
    last: slice = slice(0)
    passes: int = 1
    """As for `fewest_tokens`."""


_SECOND = slice(1, 2)
FORMS: dict[Any, Form] = {
    "linear": Form(forms.linears, _SECOND),
    linear_inputs.linear_of_tokens: Form(forms.linears, _SECOND),
    linear_backward.linears: Form(forms.linears, slice(1, None, 2)),
    mlp.gated_mlp: Form(forms.gated_mlp, slice(1, 3), slice(3, 4)),
    mlp.linear_act: Form(forms.linear_act, _SECOND),
    mlp.mlp: Form(forms.mlp, _SECOND, slice(5, 6)),
    mlp.gated_linear: Form(forms.gated_linear, last=slice(2, 3)),
    linear_inputs.linear_of_both: Form(forms.linear_of_both, last=slice(3, 4)),
}


def _mark(graph: Graph, weight: Any) -> Mark | None:
    """None unless it is the weight of a layer that may use FP8."""
    if has_op(weight, "transpose"):
        found = _mark(graph, weight.args[0])
        return found and found._replace(outputs=found.inputs, inputs=found.outputs)
    if not (graph.around.fp8 and has_op(weight, "attr") and weight.args[1] == "weight"):
        return None
    layer = present(owner := weight.args[0])
    if not isinstance(layer, nn.Module) or path_of(owner) is None or not mlp.is_matrix(weight):
        return None
    stored = term("get", attribute(owner, "__dict__"), MARK)
    graph.facts.assume(term("==", stored, vars(layer).get(MARK)))
    return mark_of(layer)


def may_gain(graph: Graph, weight: Any) -> bool:
    """Whether FP8 is for this layer, even by itself. No fusion without a form should take it."""
    return gains_alone(_mark(graph, weight), graph.around.fp8)


def _weights(step: Term, *parts: slice) -> list[Term]:
    return [weight for part in parts for weight in step.args[part] if weight is not None]


def _all_weights(step: Term) -> list[Term]:
    return _weights(step, FORMS[step.op].first, FORMS[step.op].last)


def _size(graph: Graph, steps: Sequence[Term]) -> forms.Size | None:
    marks: Any = [_mark(graph, weight) for step in steps for weight in _all_weights(step)]
    fewest = fewest_tokens(marks, graph.around.fp8, max(FORMS[step.op].passes for step in steps))
    return None if fewest is None else forms.Size(fewest, on_cpu=graph.around.fp8 == "always")


def _wrap(graph: Graph, new: Term, results: list[Term], *inner: Term, only_if: Any = ()) -> Fused:
    """The report goes on to tell the fusions that are inside."""
    fused = [step.fusion for step in inner if step.fusion]
    modules = [step.fusion.modules if step.fusion else {step.module} for step in inner]
    label = next((each.label for each in fused if each.label), LABEL)
    graph.fuse(label, new, results, inner, only_if)
    assert new.fusion is not None
    new.fusion.modules = frozenset().union(*modules)
    return new.fusion


def _replace(
    graph: Graph, step: Term, new: Term, size: forms.Size, *before: Term, only_if: Any = ()
) -> None:
    owners = (w.args[0].args[0] if w.op == "transpose" else w.args[0] for w in _all_weights(step))
    layers = {path_of(owner) or (): size.fewest_tokens for owner in owners}
    _wrap(graph, new, [step], *before, step, only_if=only_if).fp8_layers = layers


def _fuse_layers_of(graph: Graph, x: Term, steps: list[Term], size: forms.Size) -> None:
    if _fuse_with_activation(graph, x, steps, size):
        return
    first = (weight for step in steps for weight in _weights(step, FORMS[step.op].first))
    weights = term("tuple", *first)
    shared = call(site(forms.fp8_input), x, _rows_from_norm(graph, x, size, weights), size, weights)
    for step in steps:
        new = call(FORMS[step.op].helper, shared, *step.args)
        _replace(graph, step, new, size, only_if=[shared])


def _fuse_with_activation(graph: Graph, x: Term, steps: list[Term], size: forms.Size) -> bool:
    step, inner = steps[0], {steps[0], x}
    is_one_layer = FORMS[step.op].helper is forms.linears and len(step.args) == 3
    if not (x.op is activation and is_one_layer) or graph.is_used_outside(x, inner):
        return False
    if graph.is_overwritten(x.args[:1], inner):
        return False
    new = call(forms.activated_linear, size, *x.args, *step.args[1:])
    _replace(graph, step, new, size, x)
    return True


def _rows_from_norm(graph: Graph, x: Term, size: forms.Size, weights: Term) -> Term | None:
    """A step that gives x in FP8, or None where the norm has not written it."""
    norm = x.args[0] if has_op(x, "getitem") and x.args[1] == 0 else x
    if not has_op(norm, *forms.NORMS) or graph.is_overwritten([x], {norm}):
        return None
    rows = term("nothing", norm, is_data=True).spelt("None")
    rows.line, rows.position = norm.line, norm.position
    new = call(forms.norm_with_rows, size, weights, norm.op, *norm.args)
    _wrap(graph, new, [norm, rows], norm)
    return rows


def fuse(graph: Graph) -> None:
    if not graph.around.fp8:
        return
    graph.survey()
    groups: dict[Any, list[Term]] = defaultdict(list)
    for step in graph.steps:
        if step.op in FORMS and all(_mark(graph, w) for w in _all_weights(step)):
            x = step.args[0]
            shares = _weights(step, FORMS[step.op].first) and not graph.is_overwritten([x], {step})
            groups[x if shares else (step,)].append(step)
    for steps in groups.values():
        step, form = steps[0], FORMS[steps[0].op]
        if (size := _size(graph, steps)) is None:
            continue
        if _weights(step, form.first):
            _fuse_layers_of(graph, step.args[0], steps, size)
        else:
            _replace(graph, step, call(form.helper, size, *step.args), size)
        graph.survey()

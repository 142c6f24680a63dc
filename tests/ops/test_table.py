"""The table covers what the library offers, and its checks can fail."""

import inspect

import pytest
import torch

import fusewise
from fusewise._schemas.declarations import DECLARATIONS
from support.expectations import check
from support.op_table import CASES, DIFFERENTIABLE, ONE_PER_OP, as_tuple, each, float_tensors


def test_every_public_op_is_in_the_table_and_has_a_function():
    names = torch._C._dispatch_get_all_op_names()
    ours = {name.split("::")[1].split(".")[0] for name in names if name.startswith("fusewise::")}
    public = {name for name in ours if not name.startswith("_")}
    assert public == {case.name for case in CASES} == set(fusewise.reference.__all__)


@each(CASES)
def test_the_declaration_says_what_the_op_does(case):
    """A wrong one would shard or batch the op wrongly, with no error."""
    declared = DECLARATIONS[case.name]
    assert (declared.has_out, declared.differentiable) == (case.has_out, case.differentiable)
    assert (declared.reduced_axis == -1) == case.by_row
    inputs = case.make()
    assert len(as_tuple(case.fused(*inputs))) == len(declared.results)
    tensors = [x for x in inputs if type(x) is not int]
    for role, x in zip(declared.inputs.values(), tensors, strict=False):
        if role == "per_column" and x is not None:
            assert x.ndim == 1


def test_ids_are_unique():
    assert len({case.id for case in CASES}) == len(CASES)


@each(ONE_PER_OP)
def test_function_has_the_signature_of_its_op(case):
    packet = getattr(torch.ops.fusewise, case.name)
    function = getattr(fusewise, case.name)
    parameters = dict(inspect.signature(function).parameters)
    assert function.__doc__
    assert ("out" in parameters) == ("out" in packet.overloads()) == case.has_out
    parameters.pop("out", None)
    parameters.pop("residual_out", None)
    arguments = packet.default._schema.arguments
    assert list(parameters) == [argument.name for argument in arguments]
    for argument, parameter in zip(arguments, parameters.values(), strict=True):
        assert argument.kwarg_only == (parameter.kind is parameter.KEYWORD_ONLY)
        assert argument.has_default_value() == (parameter.default is not parameter.empty)
        # A schema holds a dtype as a number.
        if argument.has_default_value() and not isinstance(parameter.default, torch.dtype):
            assert argument.default_value == parameter.default


def _never_zero(cases):
    return [case for case in cases if case in ONE_PER_OP and case.name not in ("sign", "step")]


@each(ONE_PER_OP)
def test_slightly_wrong_result_is_caught(case):
    def wrong(*inputs):
        first, *rest = as_tuple(case.fused(*inputs))
        factor = 1.0001 if first.itemsize > 1 else 0.8
        return ((first.float() * factor).to(first.dtype), *rest)

    with pytest.raises(AssertionError, match="wrong in"):
        check(case, case.make(), wrong)


@each(_never_zero(DIFFERENTIABLE))
def test_slightly_wrong_gradient_is_caught(case):
    inputs = case.make(grad=True)
    float_tensors(inputs)[0].register_hook(lambda gradient: gradient * 1.0001)
    with pytest.raises(AssertionError, match="gradient 0: wrong in"):
        check(case, inputs)

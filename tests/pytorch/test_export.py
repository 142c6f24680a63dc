"""torch.export, the decomposition into ATen ops, and the older tracers."""

import io

import pytest
import torch
from harness import (
    F64,
    assert_close,
    assert_same,
    each_family,
    gradients,
    is_tensor,
    naming,
    outs_for,
)

import fusewise
from support.op_table import CASES, ONE_PER_OP, WITH_OUT, Draw, as_tuple, each


class Family(torch.nn.Module):
    """Runs each case on its tensors."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.others = [[None if is_tensor(x) else (x,) for x in case.make()] for case in cases]

    def forward(self, tensors, outs):
        results = []
        for case, others, given, out in zip(self.cases, self.others, tensors, outs, strict=True):
            given = iter(given)
            inputs = [next(given) if other is None else other[0] for other in others]
            results.append(as_tuple(case.fused(*inputs, **out)))
        return results

    def arguments(self, device, batch, with_out=False):
        inputs = [case.make(device, F64, (batch, 5, 24)) for case in self.cases]
        outs = [
            outs_for(case.fused(*given)) if with_out else {}
            for case, given in zip(self.cases, inputs, strict=True)
        ]
        return [[x for x in given if is_tensor(x)] for given in inputs], outs

    def exported(self, device, *, strict=False, with_out=False):
        arguments = self.arguments(device, 3, with_out)
        batch = torch.export.Dim("batch")
        shapes = torch.utils._pytree.tree_map(
            lambda x: {0: batch} if x.ndim > 1 and len(x) == 3 else None, arguments
        )
        return torch.export.export(self, arguments, dynamic_shapes=shapes, strict=strict)

    def assert_runs(self, program, device, with_out=False):
        tensors, outs = self.arguments(device, 7, with_out)
        results = program.module()(tensors, outs)
        for case, actual, out in zip(self.cases, results, outs, strict=True):
            with naming(case.id):
                expected = case.eager(*case.make(device, F64, (7, 5, 24)))
                assert_close(actual, expected)
                if with_out:
                    assert_close(tuple(out.values()), expected)


def namespaces(program):
    targets = [node.target for node in program.graph.nodes]
    return [op.namespace for op in targets if isinstance(op, torch._ops.OperatorBase)]


@pytest.mark.parametrize("strict", [False, True])
@each_family(CASES)
def test_export_with_a_dynamic_batch(cases, strict, device):
    family = Family(cases)
    program = family.exported(device, strict=strict)
    assert namespaces(program) == ["fusewise"] * len(cases)
    family.assert_runs(program, device)


@each_family(CASES)
def test_a_saved_program_loads_and_decomposes_into_aten_ops(cases, device):
    family = Family(cases)
    file = io.BytesIO()
    torch.export.save(family.exported(device), file)
    file.seek(0)
    program = fusewise.decompose(torch.export.load(file))
    assert set(namespaces(program)) == {"aten"}
    family.assert_runs(program, device)


@each_family([case for case in ONE_PER_OP if case in WITH_OUT])
def test_calls_with_out_export_and_decompose(cases, device):
    family = Family(cases)
    program = family.exported(device, with_out=True)
    family.assert_runs(program, device, with_out=True)
    program = fusewise.decompose(program)
    assert set(namespaces(program)) == {"aten"}
    family.assert_runs(program, device, with_out=True)
    assert not torch.ops.fusewise.silu.out._can_decompose()


def test_decompositions_join_those_for_core_aten():
    family = Family(list({case.family: case for case in CASES}.values()))
    program = fusewise.decompose(family.exported("cpu"), torch.export.default_decompositions())
    assert set(namespaces(program)) == {"aten"}
    assert torch.ops.aten.unbind.int not in [node.target for node in program.graph.nodes]
    family.assert_runs(program, "cpu")


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("tracer", ["fx", "jit"])
@each(CASES)
def test_older_tracers_record_the_op(case, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    family = Family([case])
    ((tensors,), _), ((others,), _) = family.arguments("cpu", 3), family.arguments("cpu", 7)

    def run(given):
        return family.forward([[given[i] for i in range(len(tensors))]], [{}])[0][0]

    traced = torch.fx.symbolic_trace(run) if tracer == "fx" else torch.jit.trace(run, [tensors])
    assert "fusewise" in traced.code
    assert_same(as_tuple(traced(others))[0], run(others))


def test_a_model_with_parameters_decomposes_and_still_trains():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = map(torch.nn.Parameter, Draw(dtype=F64)((2, 32)))

        def forward(self, x):
            y = fusewise.rms_norm(x, self.weight)
            return fusewise.swiglu_oai(y, bias=self.bias), *fusewise.act_quant(y, bias=self.bias)

    model, x = Model(), Draw(dtype=F64, seed=1)((3, 32))
    program = fusewise.decompose(torch.export.export(model, (x,)))
    assert set(namespaces(program)) == {"aten"}
    decomposed = program.module()
    assert_close(decomposed(x), model(x))
    assert_close(
        gradients(decomposed(x)[0], [decomposed.weight, decomposed.bias]),
        gradients(model(x)[0], [model.weight, model.bias]),
    )


@pytest.mark.compiles
def test_an_aot_inductor_package_runs(device, tmp_path):
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    class Quantise(torch.nn.Module):
        def forward(self, x):
            return (
                *fusewise.act_quant(x),
                *fusewise.act_quant(x, out_dtype=torch.float8_e5m2),
                *fusewise.act_quant(x, out_dtype=torch.int8, group_size=32),
                *(fusewise.gelu(x, out_dtype=dtype) for dtype in floats),
            )

    x = torch.randn(4, 64, device=device)
    program = torch.export.export(Quantise(), (x,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    assert_close(tuple(torch._inductor.aoti_load_package(path)(x)), Quantise()(x), rtol=0, atol=0)

"""The sharding rules, op by op."""

import pytest
import torch
from harness import (
    F64,
    assert_close,
    assert_same,
    flat,
    gradients,
    is_tensor,
    like,
    naming,
    on_tensors,
    outcome,
    outs_for,
    together,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fusewise
from support.op_table import (
    CASES,
    DIFFERENTIABLE,
    ONE_PER_OP,
    REDUCED_LOSSES,
    WEIGHTED_LOSSES,
    WITH_OUT,
    Draw,
    as_tuple,
    class_weights,
    float_tensors,
    has_rows,
)
from support.ranks import on_two_ranks

ONE_PER_FAMILY = list({case.family: case for case in DIFFERENTIABLE}.values())


def spread(tensor, mesh, *placements):
    """Every rank has the same values, so nothing is sent."""
    spread = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return spread.requires_grad_(tensor.requires_grad)


def gathered(tensors):
    # gloo cannot send FP8.
    return tuple(
        x.float().full_tensor().to(x.dtype) if x.element_size() == 1 else x.full_tensor()
        for x in as_tuple(tensors)
    )


def sharded(inputs, mesh, dim):
    """The first tensor is split along `dim`, and the others are whole."""
    first = next(x for x in inputs if is_tensor(x))
    return on_tensors(lambda x: spread(x, mesh, Shard(dim) if x is first else Replicate()), inputs)


def incoming_for(results):
    wanted = [r for r in results if r.requires_grad]
    values = like([torch.empty(r.shape, dtype=r.dtype) for r in wanted])
    return [spread(v, r.device_mesh, *r.placements) for v, r in zip(values, wanted, strict=True)]


def is_coupled(case, inputs, dim):
    """Whether a result needs elements from both halves of the first tensor along `dim`."""
    rank = next(x for x in inputs if is_tensor(x)).ndim
    settings = case.settings
    if case.name == "multi_add":
        return dim == rank - 2
    if case.family == "image":
        return dim > 0
    gated = case.family == "gated" or settings.get("gated")
    packed = gated and not any(map(is_tensor, inputs[1:2]))
    if packed and dim == settings.get("dim", -1) % rank and not settings.get("interleaved"):
        return True
    return case.by_row and dim == rank - 1


def every_dimension_of_every_op(mesh):
    for case in CASES:
        # Three rows, and five, do not divide evenly.
        plain = case.make(dtype=F64, grad=case.differentiable)
        expected = outcome(case.eager, plain)
        for dim in range(next(x for x in plain if is_tensor(x)).ndim):
            with naming(f"{case.id} split along {dim}"):
                inputs = sharded(plain, mesh, dim)
                with CommDebugMode() as communication:
                    results = as_tuple(case.fused(*inputs))
                    found = gradients(results, inputs, incoming_for(results))
                assert_close(gathered((*results, *found)), expected)
                assert (communication.get_total_counts() > 0) == is_coupled(case, plain, dim)
                if dim == 0:
                    assert all(r.placements == (Shard(0),) for r in results)
                    wanted = [Shard(0) if has_rows(g) else Partial() for g in found]
                    count = 1 if case.name == "sigmoid_topk" else None  # Its bias gets none.
                    assert [g.placements[0] for g in found][:count] == wanted[:count]


def replicated_and_partial_inputs(mesh):
    for case in CASES:
        with naming(case.id):
            plain = case.make(dtype=F64)
            inputs = on_tensors(lambda x: spread(x, mesh, Replicate()), plain)
            results = as_tuple(case.fused(*inputs))
            assert all(r.placements == (Replicate(),) for r in results)
            assert_close(gathered(results), case.eager(*plain))

            def in_parts(x):
                if not x.is_floating_point():
                    return spread(x, mesh, Replicate())
                return DTensor.from_local(x / 2, mesh, [Partial()])

            assert_close(gathered(case.fused(*on_tensors(in_parts, plain))), case.eager(*plain))


def one_gradient_at_a_time(mesh):
    for case in DIFFERENTIABLE:
        count = len(float_tensors(case.make()))
        for i in range(count if count > 1 else 0):
            with naming(f"{case.id}, gradient {i}"):
                plain = case.make(dtype=F64)
                float_tensors(plain)[i].requires_grad_()
                expected = as_tuple(case.fused(*plain))
                inputs = sharded(plain, mesh, 0)
                results = as_tuple(case.fused(*inputs))
                found = gradients(results, inputs, incoming_for(results))
                assert_close(gathered(found), gradients(expected, plain))


def second_derivatives(mesh):
    def penalty_gradients(function, inputs):
        loss = sum(r.square().sum() for r in float_tensors(as_tuple(function(*inputs))))
        first = torch.autograd.grad(
            loss, float_tensors(inputs), create_graph=True, materialize_grads=True
        )
        penalty = loss + sum(g.square().sum() for g in first)
        return torch.autograd.grad(penalty, float_tensors(inputs), materialize_grads=True)

    for case in DIFFERENTIABLE:
        if case in ONE_PER_OP or case.settings.get("interleaved"):
            with naming(case.id):
                plain = case.make(dtype=F64, shape=(4, 2, 24), grad=True)
                found = penalty_gradients(case.fused, sharded(plain, mesh, 0))
                assert_close(gathered(found), penalty_gradients(case.eager, plain))


def writing_to_out(mesh):
    for case in WITH_OUT:
        plain = case.make(dtype=F64)
        expected = case.eager(*plain)
        for placement in (Shard(0), Replicate()):
            with naming(f"{case.id} to {placement}"):
                outs = {k: spread(v, mesh, placement) for k, v in outs_for(expected).items()}
                with CommDebugMode() as communication:
                    results = as_tuple(case.fused(*sharded(plain, mesh, 0), **outs))
                assert (communication.get_total_counts() == 0) == placement.is_shard()
                assert all(r is out for r, out in zip(results, outs.values(), strict=True))
                assert all(r.placements == (placement,) and r._version > 0 for r in results)
                assert_close(gathered(results), expected)


def options_are_part_of_the_cached_decision(mesh):
    plain = Draw(dtype=torch.bfloat16)((4, 8))
    x = spread(plain, mesh, Shard(1))
    for options in (
        {"interleaved": True},
        {"interleaved": False},
        {"interleaved": False, "dim": 0},
        {"interleaved": False, "dim": 0, "out_dtype": torch.float32},
        {"interleaved": False, "dim": 0, "out_dtype": torch.float16},
    ):
        result, expected = fusewise.gated_act(x, **options), fusewise.gated_act(plain, **options)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert_same(gathered(result), expected)


def a_pair_is_never_cut(mesh):
    plain = Draw()((4, 6))
    assert_same(
        gathered(fusewise.swiglu_oai(spread(plain, mesh, Shard(1)))), fusewise.swiglu_oai(plain)
    )


def whole_groups_are_quantised_locally(mesh):
    for width, local in [(128, True), (96, False)]:
        plain = Draw()((3, width))
        with CommDebugMode() as communication:
            results = fusewise.act_quant(spread(plain, mesh, Shard(1)), group_size=32)
        assert (communication.get_total_counts() == 0) == local
        assert_same(gathered(results), fusewise.act_quant(plain, group_size=32))


def inference_ops_refuse_backward(mesh):
    x = spread(torch.ones(4, 8, requires_grad=True), mesh, Shard(0))
    with pytest.raises(RuntimeError, match=r"scaled_act.*inference"):
        fusewise.scaled_act(x, act="silu").sum().backward()


def two_mesh_dimensions_and_plain_scalars(_):
    mesh = init_device_mesh("cpu", (1, 2))
    x, bias = Draw()((4, 8)), Draw(seed=1)([8])
    inputs = spread(x, mesh, Shard(0), Shard(1)), spread(bias, mesh, Replicate(), Shard(0))
    result = fusewise.mul(fusewise.bias_gelu(*inputs), torch.tensor(2.0))
    assert result.placements[1] == Shard(1)
    assert_same(gathered(result), fusewise.bias_gelu(x, bias) * 2)


def class_weights_of_the_loss(mesh):
    for case in [*WEIGHTED_LOSSES, *(case for case in REDUCED_LOSSES if case.variant)]:
        plain = case.make(dtype=F64, grad=True)
        expected = case.formula(*plain)
        for dim, placement in ((0, Replicate()), (1, Shard(0)), (2, Shard(0))):
            with naming(f"{case.id} split along {dim}"):
                logits, target = sharded(plain, mesh, dim)
                found = case.fused(
                    logits, target, class_weight=spread(class_weights(24), mesh, placement)
                )
                assert_close(gathered(found), expected)
                assert_close(
                    gathered(torch.autograd.grad(found.sum(), logits)),
                    torch.autograd.grad(expected.sum(), plain[0], retain_graph=True),
                )


def errors(mesh):
    x = spread(torch.ones(4, 8), mesh, Shard(0))
    with pytest.raises(RuntimeError, match="bias has shape"):
        fusewise.bias_gelu(x, spread(torch.ones(4), mesh, Replicate()))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        fusewise.bias_gelu(x, torch.ones(8))
    with pytest.raises(RuntimeError, match="out is a plain tensor, but must be a DTensor like x"):
        fusewise.silu(x, out=torch.ones(4, 8))
    with pytest.raises(RuntimeError, match="out has shape"):
        fusewise.silu(x, out=spread(torch.ones(2, 8), mesh, Replicate()))
    with pytest.raises(RuntimeError, match="swiglu: out has placements"):
        fusewise.swiglu(x, out=spread(torch.ones(4, 4), mesh, Shard(1)))
    with pytest.raises(RuntimeError, match="silu: out has placements"):
        fusewise.silu(x, out=DTensor.from_local(torch.ones(4, 8), mesh, [Partial()]))
    other = spread(torch.ones(4, 8), init_device_mesh("cpu", (1, 2)), Replicate(), Replicate())
    with pytest.raises(RuntimeError, match="mul: b is on DeviceMesh"):
        fusewise.mul(x, other)


def compiled(mesh):
    plain = [case.make(dtype=F64, shape=(4, 2, 24), grad=True) for case in ONE_PER_FAMILY]
    inputs = [sharded(given, mesh, 0) for given in plain]
    run = together(ONE_PER_FAMILY)
    results = flat(torch.compile(run, backend="aot_eager", fullgraph=True)(inputs))
    found = gradients(results, flat(inputs), incoming_for(results))
    assert_close(gathered((*results, *found)), outcome(lambda *_: flat(run(plain)), flat(plain)))

    x = spread(torch.ones(4, 8), mesh, Shard(0))
    torch.compile(lambda x: fusewise.silu(x, out=x), backend="aot_eager", fullgraph=True)(x)
    assert_same(gathered(x), fusewise.silu(torch.ones(4, 8)))


def unfused(mesh):
    for case in ONE_PER_FAMILY:
        plain = case.make(dtype=F64, shape=(4, 2, 24))
        with naming(case.id), fusewise.unfused():
            assert_close(gathered(case.fused(*sharded(plain, mesh, 0))), case.eager(*plain))


def test_values_gradients_and_communication(tmp_path):
    on_two_ranks(
        tmp_path,
        every_dimension_of_every_op,
        replicated_and_partial_inputs,
        one_gradient_at_a_time,
        options_are_part_of_the_cached_decision,
        a_pair_is_never_cut,
        whole_groups_are_quantised_locally,
        inference_ops_refuse_backward,
        two_mesh_dimensions_and_plain_scalars,
        class_weights_of_the_loss,
    )


def test_with_other_features(tmp_path):
    on_two_ranks(tmp_path, writing_to_out, errors, second_derivatives, compiled, unfused)

"""A step under DDP, FSDP2, and tensor and sequence parallelism gives one process's gradients."""

import copy

import torch
from harness import F64, is_tensor
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fusewise
from support.op_table import DIFFERENTIABLE, Draw, as_tuple, has_rows, is_float
from support.ranks import on_two_ranks

SHAPE = (4, 6, 24)


class EveryOp(nn.Module):
    """Runs each case on a scaled input. Its vectors and scalars are parameters."""

    def __init__(self, method):
        super().__init__()
        self.method = method
        self.inputs = [case.make(dtype=F64, shape=SHAPE) for case in DIFFERENTIABLE]
        self.gains = nn.Parameter(torch.ones(len(DIFFERENTIABLE), dtype=F64))
        self.small = nn.ParameterDict(
            {
                f"{c}_{i}": nn.Parameter(x.reshape(-1).clone())
                for c, inputs in enumerate(self.inputs)
                for i, x in enumerate(inputs)
                if is_float(x) and not has_rows(x)
            }
        )

    def forward(self, rows):
        loss = 0
        for c, (case, inputs) in enumerate(zip(DIFFERENTIABLE, self.inputs, strict=True)):
            given = [self._input(c, i, x, rows) for i, x in enumerate(inputs)]
            results = as_tuple(getattr(case, self.method)(*given))
            loss = loss + sum(r.tanh().mean() for r in results if is_float(r))
        return loss

    def _input(self, c, i, x, rows):
        if not is_tensor(x):
            return x
        if not has_rows(x):
            return self.small[f"{c}_{i}"].view(x.shape)
        return x[rows] * self.gains[c] if is_float(x) else x[rows]


def assert_same_gradients(model, alone):
    def whole(x):
        return x.full_tensor() if isinstance(x, DTensor) else x

    torch.testing.assert_close(
        {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None},
        {name: p.grad for name, p in alone.named_parameters() if p.grad is not None},
    )


def data_parallel(mesh):
    rows = torch.arange(SHAPE[0])
    alone = EveryOp("eager")
    alone(rows).backward()
    # A router's bias gets no gradient.
    ddp = nn.parallel.DistributedDataParallel(EveryOp("fused"), find_unused_parameters=True)
    fsdp = fully_shard(EveryOp("fused"), mesh=mesh)
    for model, inner in [(ddp, ddp.module), (fsdp, fsdp)]:
        model(rows.chunk(2)[mesh.get_local_rank()]).backward()
        assert_same_gradients(inner, alone)


class Before(nn.Module):
    """The part of a block that sequence parallelism replicates."""

    def __init__(self, ops):
        super().__init__()
        self.ops = ops
        self.bias, self.weight = map(nn.Parameter, Draw(dtype=F64)((2, 8)))

    def forward(self, x):
        y, h = self.ops.add_rms_norm(self.ops.bias_gelu(x, self.bias), x, self.weight)
        return self.ops.rms_norm(y + h, self.weight)


class Block(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops
        torch.manual_seed(0)
        self.before = Before(ops)
        self.gate, self.up = nn.Linear(8, 12, dtype=F64), nn.Linear(8, 12, dtype=F64)
        self.packed = nn.Linear(8, 24, dtype=F64)
        self.down = nn.Linear(12, 8, dtype=F64)

    def forward(self, x):
        x = self.before(x)
        inner = self.ops.swiglu(self.gate(x), self.up(x))
        return self.down(self.ops.mul(inner, self.ops.swiglu_oai(self.packed(x))))


def tensor_and_sequence_parallel(mesh):
    x = Draw(dtype=F64)((2, 4, 8))
    alone = Block(fusewise.reference)
    expected = alone(x)
    expected.square().sum().backward()

    for local in (False, True):
        columns = ColwiseParallel(input_layouts=Shard(1), use_local_output=local)
        plan = {
            "before": SequenceParallel(),
            **{name: copy.copy(columns) for name in ("gate", "up", "packed")},
            "down": RowwiseParallel(output_layouts=Replicate()),
        }
        model = parallelize_module(Block(fusewise), mesh, plan)
        with CommDebugMode() as communication:
            result = model(x.chunk(2, dim=1)[mesh.get_local_rank()])
        # One gather for each projection of the sequence, and one sum.
        assert communication.get_total_counts() == 4
        result.square().sum().backward()
        torch.testing.assert_close(result, expected)
        assert all(p.grad.placements[0].is_partial() for p in model.before.parameters())
        assert_same_gradients(model, alone)


def test_pytorchs_engines(tmp_path):
    on_two_ranks(tmp_path, data_parallel, tensor_and_sequence_parallel)

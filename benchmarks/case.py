"""A row with its tensors made: the call that each contender is timed on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import fusewise

from . import liger
from .inputs import backward_bytes, size_in_bytes
from .suites import Row
from .timing import Step


def as_tuple(result: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


class Case:
    def __init__(self, row: Row, device: str) -> None:
        self.row, self.workload = row, row.workload
        generator = torch.Generator(device).manual_seed(0)
        self.specs = self.workload.inputs(*row.size)
        dtype = getattr(torch, row.dtype)
        self.inputs = [s.make(dtype, generator, row.offset) if s else None for s in self.specs]

        # The outputs' sizes and layouts come from eager, so that a peer runs even if our op fails.
        outputs = as_tuple(self.workload.eager(*self.inputs))
        self.least_bytes = size_in_bytes([*self.inputs, *outputs])
        self.gradients: list[Tensor] = []
        if row.backward:
            floats = [output for output in outputs if output.is_floating_point()]
            self.gradients = [torch.empty_like(y).normal_(generator=generator) for y in floats]
            read = [] if self.workload.flat else self.gradients
            self.least_bytes += backward_bytes(self.specs, self.inputs, read)
        if self.workload.two_passes:
            self.least_bytes += size_in_bytes(self.inputs[:1] * (1 + row.backward) + self.gradients)

    def step(self, contender: str) -> Step | None:
        """The call to time, or None if the contender lacks this op."""
        workload = self.workload
        if contender in ("fusewise", "torch.ops"):
            op = getattr(fusewise if contender == "fusewise" else torch.ops.fusewise, workload.op)
            call = functools.partial(op, **workload.options)
            if workload.after_x:
                return self._bound(lambda x, *others: call(x, *workload.after_x, *others))
            return self._bound(call)
        if contender == "eager":
            return self._bound(workload.eager)
        if contender == "compile":
            return self._bound(_compiled(workload.eager))
        if contender == "one op":
            first = self.inputs[0]
            assert first is not None
            return functools.partial(torch.nn.functional.silu, first.to(torch.bfloat16))
        kernel = liger.kernels().get(workload.name)
        in_place = self.row.backward or workload.op == "rope"
        return self._bound(kernel, own_tensors=in_place) if kernel else None

    def _bound(self, function: Callable[..., Any], own_tensors: bool = False) -> Step:
        inputs, gradients = self.inputs, self.gradients
        if own_tensors:
            inputs = [None if x is None else _copy(x) for x in inputs]
            gradients = [gradient.clone() for gradient in gradients]
        if not self.row.backward:
            return functools.partial(function, *inputs)

        def forward_and_backward() -> tuple[Tensor, ...]:
            leaves = [
                x.detach().requires_grad_() if x is not None and spec and spec.trained else x
                for spec, x in zip(self.specs, inputs, strict=True)
            ]
            outputs = [y for y in as_tuple(function(*leaves)) if y.is_floating_point()]
            trained = [x for x in leaves if x is not None and x.requires_grad]
            found = torch.autograd.grad(outputs, trained, gradients)
            return *(y.detach() for y in outputs), *found

        return forward_and_backward


def _copy(x: Tensor) -> Tensor:
    """A clone with the same strides and alignment."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    # Rows share code objects, and Dynamo gives up on one that it has compiled eight times.
    torch.compiler.reset()
    return torch.compile(lambda *inputs: formula(*inputs), fullgraph=True, dynamic=False)

"""torch.library.opcheck on every overload, the private backward ops included."""

import pytest
import torch
from harness import on_tensors, outcome, outs_for
from torch.utils._python_dispatch import TorchDispatchMode

from fusewise._ops.registry import backward_overloads, public_overloads
from support.op_table import CASES, E4M3, E5M2, each

# The two checks that trace with AOTAutograd take most of the time.
WITHOUT_TRACING = ("test_schema", "test_autograd_registration", "test_faketensor")


class Calls(TorchDispatchMode):
    """Collects the calls of fusewise's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusewise":
            self.calls.append((op, args, kwargs))
        return op(*args, **kwargs or {})


def calls_of(case, device="cpu"):
    """The forward, backward and `out` calls that a case makes."""
    with Calls() as mode:
        outcome(case.fused, case.make(device, grad=case.differentiable))
    if case.has_out:
        outs = outs_for(case.fused(*case.make(device)))
        with mode:
            case.fused(*case.make(device), **outs)
    return mode.calls


def check(op, args, kwargs, **options):
    if op.name().endswith("_backward") or "_backward." in op.name():
        args = on_tensors(torch.detach, args)
    results = torch.library.opcheck(op, args, kwargs, **options)
    assert set(results.values()) == {"SUCCESS"}


@each(CASES)
def test_schema_autograd_and_fake_tensors(case, device):
    for op, args, kwargs in calls_of(case, device):
        # test_schema compares arguments with torch.allclose, which has no FP8.
        fp8_out = op._schema.is_mutable and kwargs["out"].dtype in (E4M3, E5M2)
        check(op, args, kwargs, test_utils=WITHOUT_TRACING[fp8_out:])


@pytest.fixture(scope="module")
def case_of_overload():
    return {op: case for case in reversed(CASES) for op, *_ in calls_of(case)}


@pytest.mark.parametrize("op", [*public_overloads(), *backward_overloads()], ids=str)
def test_aot_dispatch_with_dynamic_shapes(op, case_of_overload, device):
    if op is torch.ops.fusewise.act_quant.typed:
        x = torch.randn(3, 8, device=device)
        check(op, (x,), {"out_dtype": E4M3}, test_utils="test_aot_dispatch_dynamic")
        return
    # The first two decompose before any mode sees them, and only older programs hold the third.
    loss, with_argmax = torch.ops.fusewise.cross_entropy, torch.ops.fusewise.cross_entropy_argmax
    if op in (loss.default, with_argmax.default, loss.rows):
        logits = torch.randn(3, 8, device=device, requires_grad=True)
        target = torch.tensor([7, -100, 0], device=device)
        keywords = {} if op is loss.rows else {"class_weight": torch.rand(8, device=device)}
        check(op, (logits, target), keywords, test_utils="test_aot_dispatch_dynamic")
        return
    if op is torch.ops.fusewise.group_norm.default:
        x = torch.randn(3, 4, 5, device=device, requires_grad=True)
        check(op, (x, 2), {}, test_utils="test_aot_dispatch_dynamic")
        return
    if op.name().startswith("fusewise::_dropout_"):
        x, residual = torch.randn(2, 3, 8, device=device, requires_grad=True)
        keep = torch.ops.fusewise._draw_dropout(x.shape, 0.5, x.dtype, x.device)
        forward = getattr(torch.ops.fusewise, op._opname.removesuffix("_backward"))
        absent = [None] * ([a.name for a in forward.default._schema.arguments].index("keep") - 2)
        with Calls() as mode:
            forward(x, residual, *absent, keep)[0].sum().backward()
        check(*next(c for c in mode.calls if c[0] is op), test_utils="test_aot_dispatch_dynamic")
        return
    if op not in case_of_overload:
        # Their gradient is the incoming one, unless out_dtype differs.
        assert op.name().startswith(("fusewise::_add_backward.", "fusewise::_sub_backward."))
        return
    call = next(call for call in calls_of(case_of_overload[op], device) if call[0] is op)
    check(*call, test_utils="test_aot_dispatch_dynamic")

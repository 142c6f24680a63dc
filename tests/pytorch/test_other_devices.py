"""A device without kernels in this build runs the formulas."""

import pytest
import torch
from harness import F64, assert_close, gradients, in_new_process, like, outcome, outs_for
from torch.utils._python_dispatch import TorchDispatchMode

from support.layouts import LAYOUTS
from support.op_table import CASES, as_tuple, each


class AsOnAnotherDevice(TorchDispatchMode):
    """Sends CPU tensors to the kernels that a device such as MPS gets."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "fusewise":
            return op(*args, **kwargs or {})
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.MPS)
        return op.redispatch(keys, *args, **kwargs or {})


@pytest.mark.filterwarnings("ignore:This build of fusewise has no cpu kernels")
@each(CASES)
def test_forward_backward_and_out(case):
    inputs = case.make(dtype=F64, grad=case.differentiable)
    with AsOnAnotherDevice():
        found = outcome(case.fused, inputs)
    assert_close(found, outcome(case.eager, inputs))
    if case.has_out:
        outs = outs_for(case.eager(*inputs))
        with AsOnAnotherDevice(), torch.no_grad():
            case.fused(*inputs, **outs)
        assert_close(tuple(outs.values()), case.eager(*inputs))


def test_the_lazy_device_with_one_warning():
    """It needs a process of its own, since it cannot be shut down."""
    pytest.importorskip("torch._lazy.ts_backend")
    code = """
    import warnings
    import pytest
    import torch._lazy.ts_backend
    import fusewise
    from harness import F64, assert_close, naming, on_tensors, outcome, outs_for
    from support.op_table import CASES

    torch._lazy.ts_backend.init()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in {case.family: case for case in CASES if case.differentiable}.values():
            with naming(case.id):
                inputs = case.make(dtype=F64, grad=True)
                moved = on_tensors(lambda x: x.to("lazy"), inputs)
                found = on_tensors(torch.Tensor.cpu, outcome(case.fused, moved))
                assert_close(found, outcome(case.eager, inputs))
        x = torch.ones(4).to("lazy")
        assert_close(fusewise.silu(x, out=x).cpu(), fusewise.silu(torch.ones(4)))
    print(sum("fusewise has no lazy kernels" in str(warning.message) for warning in caught))
    with torch.inference_mode(), pytest.raises(NotImplementedError, match="no_grad"):
        fusewise.silu(x)
    """
    assert in_new_process(code) == ["1"]


@pytest.mark.filterwarnings("ignore:This build of fusewise has no cpu kernels")
@each(CASES)
def test_results_have_the_strides_that_meta_promises(case):
    """A compiled graph relies on them. They are the kernels' strides too."""
    for layout in (lambda x: x, LAYOUTS["reversed_dims"]):
        inputs = [layout(x) for x in case.make(grad=case.differentiable)]
        with Strides() as promised:
            outcome_with_transposed_gradients(case, inputs)
        with AsOnAnotherDevice(), Strides() as found:
            outcome_with_transposed_gradients(case, inputs)
        assert found.seen == promised.seen


class Strides(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if op.namespace == "fusewise":
            self.seen += [result.stride() for result in as_tuple(results)]
        return results


def outcome_with_transposed_gradients(case, inputs):
    results = [r for r in as_tuple(case.fused(*inputs)) if r.requires_grad]
    gradients(results, inputs, [LAYOUTS["channels_last"](grad) for grad in like(results)])

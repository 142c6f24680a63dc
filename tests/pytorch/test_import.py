"""What importing does and does not do, and devices without kernels. Each needs a new process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


def run(code):
    folders = [Path(__file__).parent, Path(__file__).parents[1], *sys.path]
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


HAS_RULES = """
    from torch.distributed.tensor import DTensor
    rules = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
    print(torch.ops.fusewise.swiglu.default in rules)
"""


def test_importing_and_calling_load_no_compiler_and_make_no_cuda_context():
    code = """
    import sys, torch
    before = set(sys.modules)
    import fusewise
    fusewise.swiglu(torch.ones(4, requires_grad=True)).sum().backward()
    print(*[name for name in set(sys.modules) - before if not name.startswith("fusewise")])
    assert not torch.cuda.is_initialized()
    assert not any(torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count()))
    """
    *loaded, has_rules = run(code + HAS_RULES)
    heavy = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "triton", "sympy")
    assert [name for name in loaded if name.startswith((*heavy, "transformers"))] == []
    assert has_rules == "True"


def test_dtensor_may_be_imported_first():
    assert run("    import torch.distributed.tensor, fusewise" + HAS_RULES) == ["True"]


def test_a_device_without_kernels_runs_the_formulas_with_one_warning():
    """The lazy device stands for one. It cannot be shut down again."""
    pytest.importorskip("torch._lazy.ts_backend")
    code = """
    import warnings
    import torch._lazy.ts_backend
    from harness import F64, assert_close, naming, on_tensors, outcome, outs_for
    from op_table import CASES

    torch._lazy.ts_backend.init()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in CASES:
            with naming(case.id):
                inputs = case.make(dtype=F64, grad=case.differentiable)
                moved = on_tensors(lambda x: x.to("lazy"), inputs)
                expected = outcome(case.eager, inputs)
                assert_close(on_tensors(torch.Tensor.cpu, outcome(case.fused, moved)), expected)
                if case.has_out:
                    with torch.no_grad():
                        outs = outs_for(case.fused(*moved))
                        case.fused(*moved, **outs)
                    assert_close(outs["out"].cpu(), expected[0])
    print(sum("fusewise has no lazy kernels" in str(warning.message) for warning in caught))
    """
    assert run(code) == ["1"]

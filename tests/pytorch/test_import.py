"""What importing does and does not do."""

from harness import in_new_process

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
    *loaded, has_rules = in_new_process(code + HAS_RULES)
    heavy = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "triton", "sympy")
    assert [name for name in loaded if name.startswith((*heavy, "transformers"))] == []
    assert has_rules == "True"


def test_dtensor_may_be_imported_first():
    assert in_new_process("    import torch.distributed.tensor, fusewise" + HAS_RULES) == ["True"]

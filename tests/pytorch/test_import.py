"""What importing does and does not do."""

import importlib
import importlib.metadata
import sys

import pytest
from harness import in_new_process

import fusewise
from fusewise._integrations.import_hook import after_import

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


def test_an_integration_that_cannot_load_warns_and_breaks_no_import(tmp_path, monkeypatch):
    (tmp_path / "watched_module.py").write_text("loaded = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    after_import("watched_module", run="fusewise._missing")
    with pytest.warns(RuntimeWarning, match="cannot support watched_module"):
        assert importlib.import_module("watched_module").loaded
    del sys.modules["watched_module"]


def test_the_import_hook_is_gone_once_it_has_fired():
    code = """
    import sys, fusewise
    def hooks():
        return sum(type(finder).__module__.startswith("fusewise") for finder in sys.meta_path)
    print(hooks())
    import torch.distributed.tensor
    print(hooks())
    """
    assert in_new_process(code) == ["1", "0"]


def test_a_torch_without_our_private_names_costs_only_the_features_that_need_them():
    code = """
    import pytest, torch, torch.nn.functional as F
    from torch.nn.modules import module as every_module

    del torch._C._dispatch_key_parse, torch._C._functorch.current_level
    # torch itself needs these, so they are gone only while fusewise is imported.
    hidden = [
        (owner, name, getattr(owner, name))
        for owner, name in [
            (torch._C, "_are_functorch_transforms_active"),
            (torch._C, "DispatchKeySet"),
            (every_module, "_global_forward_hooks"),
            ]
    ]
    for owner, name, _ in hidden:
        delattr(owner, name)
    import fusewise
    for owner, name, value in hidden:
        setattr(owner, name, value)

    mlp, x = fusewise.nn.GatedMLP(4, 8), torch.randn(3, 4)
    expected = mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
    torch.testing.assert_close(mlp(x), expected)
    weight = mlp.up_proj.weight
    gradients = [torch.autograd.grad(y.sum(), weight) for y in (mlp(x), expected)]
    torch.testing.assert_close(*gradients)
    with pytest.raises(NotImplementedError, match="cannot support vmap"):
        torch.vmap(fusewise.silu)(x)
    with pytest.raises(NotImplementedError, match="cannot support unfused"), fusewise.unfused():
        pass
    print(fusewise.silu(x.requires_grad_()).grad_fn.name())
    """
    assert in_new_process(code) == ["fusewise::silu_backward"]


def test_version():
    assert fusewise.__version__ == importlib.metadata.version("fusewise")

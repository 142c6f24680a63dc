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
    before = hooks()
    import torch.distributed.tensor
    print(before - hooks())
    """
    assert in_new_process(code) == ["1"]


def test_the_compile_cache_knows_the_release():
    code = """
    import fusewise, torch._inductor.config
    print(torch._inductor.config.save_config_portable()["unsafe_marked_cacheable_functions"])
    """
    assert in_new_process(code) == ["{'fusewise':", f"'{fusewise.__version__}'}}"]


def test_version():
    assert fusewise.__version__ == importlib.metadata.version("fusewise")

"""Which source patch trusts, and what stays of a function whose source it rewrites."""

import copy
import linecache
import pickle
import traceback

import pytest
import torch
from torch import nn
from written import WIDTH, assert_same, block, data, filled, load, ours, written

import fusewise
from support.model_checks import assert_close, fused_calls

GATE = "return self.down(self.act(self.a(x)) * self.b(y))"
FUSED = {"gated_act": 1}


def gate(members, before=""):
    """`members` is the body of a class, in which GATE is a gated MLP's."""
    lines = members.replace("GATE", GATE).replace("\n", "\n    ")
    module = load(f"{before}\nclass Gate(nn.Module):\n    {lines}").Gate()
    parts = {name: nn.Linear(WIDTH, WIDTH) for name in ("a", "b", "down")}
    return filled(module, act=nn.SiLU(), gate_proj=None, **parts)


def file_of(module):
    return type(module).forward.__code__.co_filename


def test_a_module_without_source_is_left():
    module = gate("def forward(self, x, y): GATE")
    del linecache.cache[file_of(module)]
    assert fusewise.patch(module).left[""].detail == "its source is not available"


@pytest.mark.parametrize(
    ("old", "new"), [("self.b(y)", "self.b(x)"), ("* 2", "* 3"), ("class", "\nclass"), ("def", "")]
)
def test_a_file_that_was_edited_after_its_import_is_not_trusted(old, new):
    module = gate("def forward(self, x, y): GATE * 2")
    size, time, lines, name = linecache.cache[file_of(module)]
    linecache.cache[name] = size, time, "".join(lines).replace(old, new).splitlines(True), name
    assert fusewise.patch(module).left[""].detail == "its source is not the code that is loaded"


DECORATORS = """
import functools, inspect
def doubled(f):
    @functools.wraps(f)
    def wrapper(*args, **keywords):
        return 2 * f(*args, **keywords)
    return wrapper
def hidden(f):
    table = {"f": f}
    @functools.wraps(f)
    def wrapper(*args):
        return 2 * table["f"](*args)
    return wrapper
def scales_y(f):
    @functools.wraps(f)
    def wrapper(*args):
        arguments = inspect.signature(f).bind(*args).arguments
        return f(*args) * (3 if "y" in arguments else 1)
    return wrapper
"""


@pytest.mark.parametrize("decorators", ["@doubled", "@doubled\n@doubled", "@torch.no_grad()"])
def test_decorators_still_run(decorators):
    assert assert_same(gate(f"{decorators}\ndef forward(self, x, y): GATE", DECORATORS)) == (
        FUSED | ({"aten.mul": decorators.count("doubled")} if "doubled" in decorators else {})
    )


def test_a_decorator_that_hides_the_function():
    module = gate("@hidden\ndef forward(self, x, y): GATE", DECORATORS)
    assert fusewise.patch(module).left[""].detail == "a decorator hides its code"


def test_a_decorator_sees_the_signature_through_another():
    assert_same(gate("@scales_y\n@doubled\ndef forward(self, x, y): GATE", DECORATORS))


def test_super_closures_and_defaults():
    source = """
        def make(scale):
            class Base(nn.Module):
                def forward(self, x):
                    return x.cos()
            class Derived(Base):
                def forward(this, x, /, y, shift=1.0, *rest, power=2, **others):
                    "A docstring."
                    return F.silu(x) * y.sin() + super().forward(x) ** power * scale + shift
            return Derived()
    """
    assert ours(assert_same(load(source).make(3.0))) == FUSED


def test_a_global_is_read_in_each_call_and_none_is_added():
    module = block(f"{GATE} * SCALE", "SCALE = 1.0")
    cls, forward = type(module), type(module).forward
    before, members = dict(forward.__globals__), dict(vars(cls))
    fusewise.patch(copy.deepcopy(module))
    assert (forward.__globals__, dict(vars(cls))) == (before, members)
    assert ours(assert_same(module, then=lambda _: forward.__globals__.update(SCALE=3.0))) == FUSED


def test_a_variable_with_the_name_of_a_helper():
    body = f"_gated_linear = _linear = _t = _known = 2\n{GATE} * _gated_linear * _t"
    assert ours(assert_same(block(body))) == FUSED


def test_a_static_forward():
    source = """
        class Clipped(nn.Module):
            @staticmethod
            def forward(x):
                return F.gelu(x).clamp(max=1)
    """
    assert_same(load(source).Clipped(), data(1))


def test_a_wrapper_of_a_norm_is_not_reported_as_a_failure():
    assert not fusewise.patch(written("return self.norm(x)", norm=nn.LayerNorm(WIDTH))).left


def test_a_global_function_named_forward():
    assert_same(block(f"x = forward(x)\n{GATE}", "def forward(x):\n    return x.cos()"))


@pytest.mark.parametrize("use", ["self.__scale", "sum(self.__scale for _ in 'a')"])
def test_a_private_attribute(use):
    assert_same(gate(f"__scale = 2\ndef forward(self, x, y): return F.gelu(x) + {use}"))


def test_a_traceback_points_at_the_original_line():
    module = block("h = self.act(self.a(x)) * self.b(x)\ny = y.view(7)\nreturn self.down(h) + y")
    name = file_of(module)
    assert "" in fusewise.patch(module).code
    x, y = data()
    for inputs, line in [((x, y), "y = y.view(7)"), ((x[..., :3], y), "h = self.act(self.a(x))")]:
        with pytest.raises(RuntimeError) as caught:
            module(*inputs)
        (frame,) = (f for f in traceback.extract_tb(caught.tb) if f.filename == name)
        assert frame.name == "forward" and frame.line.startswith(line)


def test_the_report_holds_the_new_code():
    code = fusewise.patch(nn.ModuleDict({"mlp": block(GATE), "act": nn.GELU()})).code
    assert code["mlp"].startswith("def forward(self, x, y):")
    assert "_gated_linear(" in code["mlp"]


def test_a_copy_keeps_its_exclusions():
    module = block("return self.norm(x + y)")
    fusewise.patch(module, exclude="norm")
    assert not fused_calls(pickle.loads(pickle.dumps(module)), *data())


def test_a_copy_that_starts_at_a_child_which_knows_its_parent():
    module = block("return self.norm(x + y)")
    module.norm.owners = [module]
    fusewise.patch(module)
    assert_close(copy.deepcopy(module.norm).owners[0](*data()), module(*data()))


def test_a_traced_graph_can_be_copied():
    module = torch.fx.symbolic_trace(written("return F.gelu(self.a(x))", a=nn.Linear(WIDTH, 4)))
    expected = module(*data(1))
    fusewise.patch(module)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(twin(*data(1)), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_model_with_a_scripted_part():
    model = nn.Sequential(torch.jit.script(nn.Tanh()), nn.GELU())
    assert list(fusewise.patch(model).replaced) == ["1"]


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_torchs_transformer_layer(norm_first, grad):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.1, "gelu", norm_first=norm_first)
    assert ours(assert_same(filled(layer), data(1), grad=grad))

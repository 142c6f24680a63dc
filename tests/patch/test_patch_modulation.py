"""The patterns of encoders and diffusion transformers fire, and their near misses stay right."""

import ast
import contextlib
import copy
import inspect
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from encoder_and_diffusion_models import AtenCalls
from torch import nn
from torch.autograd import forward_ad

import fusewise
from support.model_checks import TOLERANCES, FusedCalls, assert_close, count_saved, randn
from support.tiny_models import patched_copy, randomize

B, T, D = 2, 3, 8
F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(D))

    def forward(self, x):
        return x * self.weight


class CastingScale(LayerScale):
    def forward(self, x):
        return (x * self.weight).to(x.dtype)


class InPlaceScale(LayerScale):
    def forward(self, x):
        return x.mul_(self.weight)


class DroppedScale(LayerScale):
    def forward(self, x):
        return x * F.dropout(self.weight, 0.5)


class RandomScale(LayerScale):
    def forward(self, x):
        return x * torch.rand_like(self.weight)


class DerivedScale(LayerScale):
    def forward(self, x):
        return self.weight.tanh() * x * 2


class ScalarScale(LayerScale):
    def forward(self, x):
        return x * self.weight[0]


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.nf, self.weight, self.bias = D, nn.Parameter(torch.eye(D)), nn.Parameter(torch.ones(D))

    def forward(self, x):
        size = x.size()[:-1] + (self.nf,)  # noqa: RUF005 (as GPT-2 spells it)
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(size)


class WideningConv1D(Conv1D):
    def forward(self, x):
        size = x.size()[:-1] + (self.nf,)  # noqa: RUF005
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(size).float()


class Processor:
    def __call__(self, attn, x, factor=2.0):
        return attn.act(attn.fc(x)) * factor


class ChildProcessor(Processor):
    def __call__(self, attn, x):
        return super().__call__(attn, attn.act(attn.out(x)), 3.0)


class StaticProcessor:
    @staticmethod
    def __call__(attn, x, factor=2.0):
        return attn.act(attn.fc(x)) * factor


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out, self.qkv = nn.Linear(D, D), nn.Linear(D, D), nn.Linear(D, 3 * D)
        self.act, self.drop, self.ls = nn.GELU(), nn.Dropout(0.0), LayerScale()
        self.norm, self.rms = nn.LayerNorm(D), nn.RMSNorm(D, 1e-5)
        self.bare = nn.LayerNorm(D, elementwise_affine=False)
        self.conv, self.processor = Conv1D(), Processor()

    def inner(self, x, *, factor=2.0):
        return self.act(self.fc(x)) * factor

    @torch.no_grad()
    def frozen(self, x):
        return self.act(self.fc(x))

    @torch.autocast("cpu", BF16)
    def narrow(self, x):
        return self.act(self.fc(x)).dtype

    def recursive(self, x, depth):
        return self.recursive(self.act(self.fc(x)), depth - 1) if depth else x


def block(forward, **parts):
    module = type("Block", (Parts,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return randomize(module).train()


FIRING, MISSING = {}, []


def fires(op):
    return lambda forward: FIRING.update({forward: op}) or forward


def near_miss(forward):
    MISSING.append(forward)
    return forward


@fires("bias_act")
def linear_and_module(self, x, g, s):
    return self.act(self.fc(x))


@fires("bias_act")
def linear_and_function(self, x, g, s):
    h = self.fc(x)
    return F.gelu(h, approximate="tanh")


@fires("bias_act")
def transposed_linear(self, x, g, s):
    return self.act(self.conv(x))


@fires("_add_backward")
def bias_gradient(self, x, g, s):
    return self.fc(x)


@fires("addcmul")
def gated(self, x, g, s):
    return s + g * self.fc(x)


@fires("addcmul")
def gated_through_dropout(self, x, g, s):
    h = self.fc(x) * g
    h = self.drop(h)
    return h + s


@fires("add_layer_norm")
def gated_and_normed(self, x, g, s):
    h = x + g * self.fc(x)
    return h + self.norm(h)


@fires("addcmul")
def gated_and_rms_normed(self, x, g, s):
    h = x + g * self.fc(x)
    return self.rms(h), h


@fires("addcmul")
def layer_scale(self, x, g, s):
    return s + self.drop(self.ls(self.fc(x)))


@fires("add_layer_norm")
def two_layer_scales(self, x, g, s):
    x = x + self.drop(self.ls(self.fc(self.norm(x))))
    return x + self.ls(self.out(self.norm(x)))


@fires("layer_norm")
def modulated(self, x, g, s):
    return self.bare(x) * (1 + g) + s, x


@fires("layer_norm")
def modulated_affine(self, x, g, s):
    h = self.norm(x)
    return h * (g + 1.0) + s, x


@fires("addcmul")
def modulated_rms(self, x, g, s):
    return self.rms(x) * (1 + g) + s, x


@fires("layer_norm")
def modulated_in_float32(self, x, g, s):
    return (self.bare(x.float()) * (1 + g) + s).type_as(x), x


@fires("add_layer_norm")
def modulated_residual(self, x, g, s):
    h = x + g * self.fc(x)
    return h + self.out(self.bare(h) * (1 + g) + s)


@fires("layer_norm")
def normed_in_float32(self, x, g, s):
    return self.bare(x.float()).to(dtype=x.dtype), x


@fires("addcmul")
def gated_in_float32(self, x, g, s):
    h = self.fc(x)
    return (x.float() + h.float() * g).type_as(x)


@fires("addcmul")
def gated_and_left_wide(self, x, g, s):
    h = self.fc(x)
    return x.float() + h * g


@fires("addcmul")
def gated_and_cast_like(self, x, g, s):
    return (x + self.fc(x) * g).to(s)


@fires("bias_act")
def method(self, x, g, s):
    return self.inner(x, factor=3.0)


@fires("bias_act")
def processor(self, x, g, s):
    return self.processor(self, x)


def project_twice(x, attn):
    return attn.act(attn.fc(x)), attn.out(x), attn.qkv(x)


@fires("bias_act")
def helper(self, x, g, s):
    return project_twice(x, self)


def helper_with_a_namespace(self, x, g, s):
    other = types.SimpleNamespace(act=torch.tanh, fc=self.out, out=self.fc, qkv=self.qkv)
    theirs = project_twice(x, other)
    if g is not None:
        return *theirs, *project_twice(x, self)
    return theirs


@near_miss
def decorated_methods(self, x, g, s):
    return self.frozen(x) * x, x * self.narrow(x).itemsize, self.recursive(x, 5)


@near_miss
def packed(self, x, g, s):
    qkv = self.qkv(x).unflatten(-1, (3, 2, D // 2)).permute(2, 0, 3, 1, 4)
    q, k, v = qkv.unbind(0)
    return q, k * v, qkv


@near_miss
def linear_reused(self, x, g, s):
    h = self.fc(x)
    return self.act(h), h


@near_miss
def linear_aliased(self, x, g, s):
    h = kept = self.fc(x)
    return self.act(h), kept


@near_miss
def linear_edited(self, x, g, s):
    h = self.fc(x)
    h += 1
    return self.act(h).mul_(2)


@near_miss
def linear_in_a_branch(self, x, g, s):
    h = self.fc(x) if x.ndim > 2 else self.out(x)
    if g is not None:
        h = self.act(h)
    return h


@near_miss
def linear_in_a_closure(self, x, g, s):
    def later():
        return h

    h = self.fc(x)
    return self.act(h), later()


@near_miss
def linear_in_a_loop(self, x, g, s):
    h = x
    for _ in range(2):
        x = x + h
        h = self.fc(x)
        x = self.act(h)
    return x


@near_miss
def linear_and_no_grad(self, x, g, s):
    h = self.fc(x)
    with torch.no_grad():
        y = self.act(h)
    return y * x


@near_miss
def product_reused(self, x, g, s):
    h = g * self.fc(x)
    return x + h, h


@near_miss
def product_twice(self, x, g, s):
    h = g * self.fc(x)
    return h + h


@near_miss
def two_products(self, x, g, s):
    return g * self.fc(x) + s * self.out(x)


@near_miss
def nested_products(self, x, g, s):
    return (x + g * self.fc(x)).type_as(x) * (1 + g) + self.ls(x) + 1


@near_miss
def product_added_in_place(self, x, g, s):
    h = x.clone()
    h += g * self.fc(x)
    return h


@near_miss
def scale_kept(self, x, g, s):
    self.kept = h = self.ls(x)
    return x + h, self.kept


@near_miss
def norm_reused(self, x, g, s):
    h = self.bare(x)
    return h * (1 + g) + s, h


@near_miss
def norm_as_its_own_shift(self, x, g, s):
    h = self.bare(x)
    return h * (1 + g) + h


@near_miss
def norm_as_the_scale(self, x, g, s):
    return self.bare(x) * (1 + self.norm(x)) + g * self.fc(x)


@near_miss
def other_modulations(self, x, g, s):
    return self.bare(x) * (2 + g) + s, self.bare(x) * (1 - g) + s, self.bare(x) * (1 + g) - s


@near_miss
def modulation_into_a_norm(self, x, g, s):
    h = self.bare(x) * (1 + g) + s
    return self.norm(h), h


@near_miss
def other_casts(self, x, g, s):
    a = (x.float() + self.fc(x) * g).to(torch.float64)
    b = (self.bare(x.float()) * (1 + g) + s).to(x.device, x.dtype)
    return a, b, self.bare(x.float()).to(x.device)


def edited_before_the_activation(self, x, g, s):
    x = x.clone()
    h = self.fc(x)
    x.mul_(2)
    return self.act(h)


def edited_before_the_add(self, x, g, s):
    y, g = self.fc(x), g.clone()
    h = g * y
    y.add_(1)
    g[0] = 0
    return x + h


def edited_before_the_modulation(self, x, g, s):
    x = x.clone()
    alias = x.view(-1)
    h = self.bare(x)
    alias[::2] = 0
    return h * (1 + g) + s


def edited_by_an_operand(self, x, g, s):
    x, h = x.clone(), self.fc(x)
    y = (self.bare(x.float()) * (1 + g) + x.square_()).type_as(x)
    return y, (x.float() + h * x.neg_()).type_as(x), (x + h * g).type_as(h.zero_())


def edited_before_the_norm(self, x, g, s):
    h = x + g * self.fc(x)
    if g is not None:
        h.square_()
    return self.norm(h)


def inputs(device="cpu", x=(B, T, D), g=(B, 1, D), s=(B, 1, D), dtypes=(F32,) * 3):
    """A tuple is a shape, and anything else is passed as it is."""
    return [
        randn(*shape, seed=i, device=device, dtype=dtype).requires_grad_(dtype.is_floating_point)
        if isinstance(shape, tuple)
        else shape
        for i, (shape, dtype) in enumerate(zip((x, g, s), dtypes, strict=True))
    ]


def run(module, tensors, context=contextlib.nullcontext):
    """The results, and the gradients if there are any."""
    torch.manual_seed(0)
    with context():
        ys = module(*tensors)
    ys = list(ys) if type(ys) is tuple else [ys]
    assert all(type(y) is torch.Tensor for y in ys)
    leaves = [t for t in (*module.parameters(), *tensors) if getattr(t, "requires_grad", False)]
    loss = sum((y * randn(*y.shape, seed=9 + i).to(y)).sum() for i, y in enumerate(ys))
    return ys + list(torch.autograd.grad(loss, leaves, allow_unused=True) if loss.grad_fn else ())


def assert_same(module, tensors, twin=None, precision=F32, context=contextlib.nullcontext):
    twin = twin or patched_copy(module)
    for mode in (context, lambda: stacked(context(), torch.no_grad())):
        assert_close(run(twin, tensors, mode), run(module, tensors, mode), precision)


def stacked(*contexts):
    stack = contextlib.ExitStack()
    for context in contexts:
        stack.enter_context(context)
    return stack


def each(forwards):
    return pytest.mark.parametrize("forward", forwards, ids=lambda forward: forward.__name__)


def accepts(module, tensors, context=contextlib.nullcontext):
    try:
        run(module, tensors, context)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return True


@each(FIRING)
def test_it_fires(device, forward):
    twin = patched_copy(block(forward).to(device))
    with FusedCalls() as calls:
        run(twin, inputs(device))
    assert calls[FIRING[forward]], calls


@each([modulated_in_float32, normed_in_float32, gated_in_float32, modulated, gated, layer_scale])
def test_no_cast_or_arithmetic_is_left(device, forward):
    twin, tensors = patched_copy(block(forward).to(device, BF16)), inputs(device, dtypes=[BF16] * 3)
    with AtenCalls() as calls:
        twin(*tensors)
    assert not {"_to_copy", "mul", "add", "native_layer_norm"} & set(calls)


def only_modulates(self, x, g, s):
    return self.bare(x) * (1 + g) + s


def test_a_forward_that_is_one_modulation(device):
    twin, tensors = patched_copy(block(only_modulates).to(device)), inputs(device)
    with AtenCalls() as calls:
        twin(*tensors)
    assert not {"mul", "add", "native_layer_norm"} & set(calls)


@each(MISSING)
def test_near_misses(device, forward):
    module = block(forward).to(device)
    twin = patched_copy(module)
    for variant in [{}, {"g": 0.5}, {"s": ()}]:
        with named(variant):
            assert_same(module, inputs(device, **variant), twin)


@each(FIRING)
def test_operands_of_any_shape(device, forward):
    module = block(forward).to(device)
    twin = patched_copy(module)
    assert_same(module, inputs(device), twin)
    others = [(), (D,), (T, 1), (B, T, D), (4, 1, 1, D), 0.5]
    read = {
        node.id
        for node in ast.walk(ast.parse(inspect.getsource(forward)))
        if isinstance(node, ast.Name)
    }
    variants = [{name: other} for other in others for name in "gs" if name in read]
    variants += [{"x": x} for x in [(D,), (1, T, D), (B, 1, D), (B, 0, D), ()]]
    variants += [{"x": (D,), "g": g, "s": g} for g in [(), (D,)]]
    for variant in variants:
        if accepts(module, tensors := inputs(device, **variant)):
            with named(variant):
                assert_same(module, tensors, twin)


@contextlib.contextmanager
def named(variant):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"with {variant}: {error}") from error


@each([*FIRING, other_casts, nested_products])
def test_operands_of_any_dtype(device, forward):
    for dtype in (F32, BF16, F64):
        module = block(forward).to(device, dtype)
        twin = patched_copy(module)
        assert accepts(module, inputs(device, dtypes=[dtype] * 3))
        pairs = [(dtype, dtype), (F32, BF16), (BF16, F32), (F16, dtype), (F64, F32), (dtype, F64)]
        for pair in pairs:
            dtypes = dtype, *pair
            precision = max((*dtypes, F32), key=TOLERANCES.get)
            if accepts(module, tensors := inputs(device, dtypes=dtypes)):
                with named(dtypes):
                    assert_same(module, tensors, twin, precision)


@each(FIRING)
def test_autocast(device, forward):
    module = block(forward).to(device)
    twin, context = patched_copy(module), lambda: torch.autocast(device, BF16)
    for dtypes in [(F32, F32, F32), (F32, BF16, BF16), (BF16, BF16, BF16), (BF16, F32, F32)]:
        with named(dtypes):
            assert_same(module, inputs(device, dtypes=dtypes), twin, BF16, context)


@each(FIRING)
def test_hooks_see_tensors(device, forward):
    module = block(forward).to(device)
    twin = patched_copy(module)

    def change(_, args, y):
        assert type(args[0]) is torch.Tensor
        return y.sin()

    for name in ("fc", "act", "drop", "ls", "norm", "bare", "conv"):
        hooks = [getattr(m, name).register_forward_hook(change) for m in (module, twin)]
        with named(name):
            assert_same(module, inputs(device), twin)
        for hook in hooks:
            hook.remove()


@each(FIRING)
def test_submodules_replaced_after_patch(device, forward):
    module = block(forward).to(device)
    twin = patched_copy(module)
    for name in ("drop", "act", "ls", "bare", "norm", "conv", "fc"):
        for m in (module, twin):
            setattr(m, name, nn.Tanh())
        with named(name):
            assert_same(module, inputs(device), twin)


@each(FIRING)
def test_double_backward(device, forward):
    def second(module):
        tensors = inputs(device)
        y = module(*tensors)
        leaves = [*module.parameters(), *tensors]
        loss = (y[0] if type(y) is tuple else y).sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
        penalty = sum(grad.square().sum() for grad in first if grad is not None)
        return torch.autograd.grad(penalty, leaves, allow_unused=True)

    module = block(forward).to(device)
    assert_close(second(patched_copy(module)), second(module))


@each([bias_gradient, linear_and_module, modulated_residual])
def test_transforms(device, forward):
    def derivatives(module):
        x, g, s = inputs(device)
        with forward_ad.dual_level():
            y = module(forward_ad.make_dual(x, torch.ones_like(x).cumsum(-1)), g, s)
            tangent = forward_ad.unpack_dual(y).tangent
        y, grads = module(x, g, s), randn(4, B, T, D, device=device)
        batched = torch.autograd.grad(y, (x, module.fc.bias), grads, is_grads_batched=True)
        return tangent, *batched, torch.vmap(module)(x, g, s)

    module = block(forward).to(device)
    assert_close(derivatives(patched_copy(module)), derivatives(module))


@each(
    [
        edited_before_the_activation,
        edited_before_the_add,
        edited_before_the_modulation,
        edited_by_an_operand,
        edited_before_the_norm,
    ]
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_edits_in_between(device, forward, dtype):
    module = block(forward).to(device, dtype)
    assert_same(module, inputs(device, dtypes=[dtype] * 3), None, dtype, torch.no_grad)


@each([gated_through_dropout, layer_scale, two_layer_scales])
@pytest.mark.parametrize("inplace", [False, True])
def test_active_dropout(device, forward, inplace):
    assert_same(block(forward, drop=nn.Dropout(0.5, inplace)).to(device), inputs(device))


@pytest.mark.parametrize(
    "act", [nn.ReLU(), nn.ReLU(True), nn.SiLU(True), nn.Sigmoid(), nn.Tanh(), nn.PReLU()], ids=str
)
def test_other_activations(device, act):
    assert_same(block(linear_and_module, act=copy.deepcopy(act)).to(device), inputs(device))


def mlp(self, x):
    return self.out(self.act(self.fc(x)))


@pytest.mark.parametrize("act", [nn.GELU, nn.ReLU, nn.Sigmoid])
def test_an_mlp_saves_no_more_than_before(device, act):
    module = block(mlp, fc=nn.Linear(D, 56), act=act(), out=nn.Linear(56, D)).to(device)
    x = randn(5, D, device=device, grad=True)
    found, expected = (count_saved(m, x, size=5 * 56) for m in (patched_copy(module), module))
    assert found <= expected


def mixes_tokens_in_place(self, x, g, s):
    x = x.clone()
    x += self.fc(x.transpose(1, 2)).transpose(1, 2)
    return x


def test_a_strided_input_may_change_after_its_linear(device):
    # F.linear saves a contiguous copy of such an input.
    assert_same(block(mixes_tokens_in_place).to(device), inputs(device, x=(B, D, T)))


def test_the_biases_gradient_has_its_own_memory(device):
    twin = patched_copy(block(bias_gradient).to(device))
    for shape in [(D,), (1, D), (1, 1, D)]:
        grad = randn(*shape, device=device)
        (found,) = torch.autograd.grad(twin(*inputs(device, x=shape)), twin.fc.bias, grad)
        assert found.data_ptr() != grad.data_ptr() and torch.equal(found, grad.flatten())


def test_a_bias_that_broadcasts(device):
    module = block(linear_and_module)
    module.fc.bias = nn.Parameter(torch.ones(1, D))
    assert_same(module.to(device), inputs(device))


def scale_alone(self, x, g, s):
    return s + self.drop(self.ls(x))


@pytest.mark.parametrize(("p", "s"), [(0.0, (B, T, D)), (0.5, (B, T, D)), (0.0, 0.5)])
def test_a_layer_scale_that_casts_its_result(device, p, s):
    module = block(scale_alone, ls=CastingScale(), drop=nn.Dropout(p)).to(device)
    assert_same(module, inputs(device, s=s, dtypes=[BF16] * 3), precision=BF16)


@pytest.mark.parametrize("scale", [DroppedScale, RandomScale, DerivedScale, ScalarScale])
def test_other_layer_scales(device, scale):
    assert_same(block(two_layer_scales, ls=scale()).to(device), inputs(device))


def scale_and_its_input(self, x, g, s):
    h = self.fc(x)
    return x + self.ls(h), h


def test_a_layer_scale_in_place(device):
    assert_same(block(scale_and_its_input, ls=InPlaceScale()).to(device), inputs(device))


def projection_and_input(self, x, g, s):
    return self.conv(x), x


@each([transposed_linear, projection_and_input])
def test_a_transposed_linear_that_casts_its_result(device, forward):
    module = block(forward, conv=WideningConv1D()).to(device, BF16)
    assert_same(module, inputs(device, dtypes=[BF16] * 3), precision=BF16)


def test_a_transposed_weight_gets_a_gradient_in_its_own_layout(device):
    # Otherwise autograd copies it once more.
    for forward in (transposed_linear, projection_and_input):
        twin = patched_copy(block(forward).to(device))
        y = twin(*inputs(device))[0]
        assert torch.autograd.grad(y.sum(), twin.conv.weight)[0].is_contiguous()


def test_an_integer_scale(device):
    module = block(modulated_affine).to(device, BF16)
    assert_same(module, inputs(device, dtypes=(BF16, torch.int64, BF16)), precision=BF16)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("other", [ChildProcessor, StaticProcessor])
def test_other_processors(device, other, when):
    module = block(processor, processor=other() if when == "before" else Processor()).to(device)
    twin = patched_copy(module)
    module.processor = twin.processor = other()
    assert_same(module, inputs(device), twin)


def test_a_helper_that_is_also_handed_other_objects(device):
    assert_same(block(helper_with_a_namespace).to(device), inputs(device))


def test_a_helper_replaced_after_patch(device, monkeypatch):
    module = block(helper).to(device)
    twin = patched_copy(module)
    monkeypatch.setattr(sys.modules[__name__], "project_twice", lambda x, attn: attn.out(x).sin())
    assert_same(module, inputs(device), twin)


def test_a_method_replaced_after_patch(device):
    module = block(method).to(device)
    twin = patched_copy(module)
    module.inner = twin.inner = lambda x, factor: x.sin() * factor
    assert_same(module, inputs(device), twin)


def cut(self, x, order):
    return x.permute(order).unbind(0)


@pytest.mark.parametrize("order", [(2, 0, 3, 1), (0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)], ids=str)
@pytest.mark.parametrize("layout", ["dense", "sliced", "expanded", "single"])
def test_unbinding_gives_the_same_views(device, order, layout):
    x = randn(2, 4, 3, 5, device=device, grad=True)
    x = {"dense": x, "sliced": x[:, ::2], "expanded": x[:1].expand_as(x), "single": x[:, :1]}[
        layout
    ]
    module, twin = block(cut), block(cut)
    assert "faster backward of unbind" in fusewise.patch(twin).replaced[""].detail
    found, expected = (
        [(y.shape, y.stride(), y.data_ptr()) for y in m(x, order)] for m in (twin, module)
    )
    assert found == expected
    assert_same(module, [x, order], twin)


def flux_rope(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def wan_rope(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out.type_as(x)


def backwards_rope(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 1::2] = a * cos - b * sin
    out[..., 0::2] = a * sin + b * cos
    return out


def aliased_rope(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    alias = out
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    alias[..., 0::2] = a
    return out


def flux(self, x, cos, sin):
    return flux_rope(x, cos, sin)


def normed_flux(self, x, cos, sin):
    return flux_rope(self.rms(x), cos, sin)


def wan(self, x, cos, sin):
    return wan_rope(x, cos, sin)


def normed_wan(self, x, cos, sin):
    return wan_rope(self.rms(x), cos, sin)


def backwards(self, x, cos, sin):
    return backwards_rope(x, cos, sin)


def aliased(self, x, cos, sin):
    return aliased_rope(x, cos, sin)


ROPES = {flux: "rope", wan: "rope", normed_flux: "rms_norm_rope", normed_wan: "rms_norm_rope"}


@each(ROPES)
def test_rotary_spellings_fire(device, forward):
    twin = patched_copy(block(forward).to(device))
    x, cos, sin = inputs(device, (B, T, 2, D), (T, 1, D), (T, 1, D))
    with FusedCalls() as calls:
        twin(x, cos.detach(), sin.detach())
    assert calls == {ROPES[forward]: 1}


@each([*ROPES, backwards, aliased])
@pytest.mark.parametrize("learned", [False, True])
def test_rotary_operands(device, forward, learned):
    whole, table = (B, T, 2, D), (T, 1, D)
    tables = [table, (D,), (2,), (T, 1, 1), (), (3, *whole), whole, 0.5]
    variants = [{"x": whole, "g": t, "s": t} for t in tables]
    variants += [{"x": x, "g": table, "s": table} for x in [(B, 1, 2, D), (1, *whole)]]
    variants += [{"x": whole, "g": table, "s": (D,)}]
    pairs = [(BF16, F32), (BF16, BF16), (F32, BF16), (F32, F64), (BF16, F64), (F64, F32)]
    variants += [variants[0] | {"dtypes": (x, t, t)} for x, t in pairs]
    module = block(forward).to(device)
    twin = patched_copy(module)
    for variant in variants:
        x, *angles = inputs(device, **variant)
        tensors = [x, *(t.requires_grad_(learned) if torch.is_tensor(t) else t for t in angles)]
        if variant is variants[0] or accepts(module.to(x.dtype), tensors):
            with named(variant):
                precision = BF16 if BF16 in variant.get("dtypes", ()) else F32
                assert_same(module, tensors, twin.to(x.dtype), precision)

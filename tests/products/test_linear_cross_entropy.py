"""linear_cross_entropy, against the loss of the whole logits in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusewise
from fusewise._products import loss as module
from support import oracle
from support.op_table import FLOATS, Draw, class_weights, each_dtype, float_tensors

F64 = torch.float64
each_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


@pytest.fixture
def chunks_of(monkeypatch):
    monkeypatch.setattr(module, "USUAL_CLASSES", {"cpu": 1, "cuda": 1})
    return lambda rows: monkeypatch.setattr(module, "CHUNK_ROWS", {"cpu": rows, "cuda": rows})


def make(device="cpu", dtype=F64, rows=(3, 23), hidden=16, classes=101):
    draw = Draw(device, dtype)
    x, weight, bias = draw((*rows, hidden)) / 2, draw((classes, hidden)) / 8, draw([classes]) / 2
    target = draw.targets(rows, classes, -100)
    return [x.requires_grad_(), weight.requires_grad_(), target, bias.requires_grad_()]


def whole(x, weight, target, bias=None, **options):
    return oracle.cross_entropy(F.linear(x, weight, bias), target, **options)


def outcome(function, inputs, scale=1.0):
    loss = function(*inputs)
    grad = Draw(loss.device, seed=1)(loss.shape).to(loss.dtype) * scale
    return loss, *torch.autograd.grad(
        loss, [x for x in float_tensors(inputs) if x.requires_grad], grad
    )


def errors(inputs, function=fusewise.linear_cross_entropy, scale=1.0, **options):
    """Of the loss and of each gradient, in units of the dtype's epsilon."""
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    found = outcome(functools.partial(function, **options), inputs, scale)
    exact = outcome(functools.partial(whole, **options), wide, scale)
    assert [t.shape for t in found] == [t.shape for t in exact]
    unit = max(torch.finfo(inputs[0].dtype).eps, 1e-13)
    return [((a - b).norm() / b.norm()).item() / unit for a, b in zip(found, exact, strict=True)]


def assert_right(*arguments, **keywords):
    # The logits, their gradient, each chunk's sum and the scaled result are rounded.
    assert all(error < 4 for error in errors(*arguments, **keywords))


@each_dtype(FLOATS)
@each_reduction
@pytest.mark.parametrize("rows", [5, 20, 100])
def test_loss_and_gradients(rows, reduction, dtype, device, chunks_of):
    chunks_of(rows)
    inputs = make(device, dtype)
    assert_right(inputs, reduction=reduction)
    assert_right(inputs[:3], reduction=reduction, softcap=2.0, label_smoothing=0.1)
    assert fusewise.linear_cross_entropy(*inputs).dtype == torch.promote_types(dtype, torch.float32)


@each_dtype(FLOATS)
@each_reduction
def test_class_weights_and_z_loss(reduction, dtype, device, chunks_of):
    chunks_of(20)
    inputs, options = make(device, dtype), {"class_weight": class_weights(101, device)}
    assert_right(inputs, reduction=reduction, **options)
    assert_right(inputs, reduction=reduction, z_loss=0.1)
    assert_right(inputs, reduction=reduction, z_loss=0.1, label_smoothing=0.2, **options)


@each_reduction
@pytest.mark.parametrize("way", ["eager", "compiled", "unfused"])
def test_the_argmax(way, reduction, device, chunks_of):
    chunks_of(20)
    inputs, function = make(device), fusewise.linear_cross_entropy_argmax
    if way == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    elif way == "unfused":
        function = fusewise.unfused()(function)
    options = {"reduction": reduction, "class_weight": class_weights(101, device), "z_loss": 0.1}
    assert_right(inputs, lambda *args, **keywords: function(*args, **keywords)[0], **options)
    x, weight, _, bias = inputs
    assert torch.equal(function(*inputs, **options)[1], F.linear(x, weight, bias).argmax(-1))


def test_second_derivatives_with_class_weights(device):
    x, weight, target, _ = make(device, rows=(4,), hidden=3, classes=5)
    options = {"class_weight": class_weights(5, device), "z_loss": 0.1, "label_smoothing": 0.2}
    loss = functools.partial(fusewise.linear_cross_entropy, target=target, **options)
    assert torch.autograd.gradgradcheck(loss, (x, weight), fast_mode=True)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"class_weight": torch.ones(3)}, r"class_weight is \[3\], but must be \[101\]"),
        ({"class_weight": torch.ones(101).long()}, "class_weight is torch.int64, but must be"),
        ({"class_weight": torch.ones(101).requires_grad_()}, "class_weight is a tensor that needs"),
        ({"z_loss": -1.0}, "z_loss is -1, but must be"),
    ],
)
def test_errors_name_the_option(options, says):
    with pytest.raises(RuntimeError, match=says):
        fusewise.linear_cross_entropy(*make(), **options)


def test_each_input_alone_gets_its_gradient(device):
    inputs = make(device)
    for trained in float_tensors(inputs):
        for x in float_tensors(inputs):
            x.requires_grad_(x is trained)
        assert_right(inputs)


def test_many_chunks_cost_no_accuracy(device, chunks_of):
    inputs = make(device, torch.bfloat16, rows=(1024,))
    chunks_of(1024)
    in_one = errors(inputs)[2]
    chunks_of(8)
    assert errors(inputs)[2] < 1.1 * in_one


def test_a_loss_scale_keeps_small_float16_gradients(device):
    inputs = make(
        device, torch.float16, rows=(8192,), hidden=8, classes=4000 if device == "cuda" else 500
    )
    assert_right(inputs, scale=2.0**15)


def test_backward_twice(device):
    inputs = make(device)
    loss, leaves = fusewise.linear_cross_entropy(*inputs), float_tensors(inputs)
    first = torch.autograd.grad(3 * loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(3 * loss, leaves), first)


def test_a_weight_tied_to_the_embedding(device):
    _, weight, target, _ = make(device)

    def gradient(function):
        return torch.autograd.grad(function(weight[target.clamp(min=0)], weight, target), weight)

    torch.testing.assert_close(gradient(fusewise.linear_cross_entropy), gradient(whole))


@each_reduction
@pytest.mark.parametrize("rows", [0, 4])
def test_nothing_to_average(rows, reduction, device):
    inputs = make(device, rows=(rows,))
    inputs[2].fill_(-100)
    found, expected = (
        outcome(functools.partial(f, reduction=reduction), inputs)
        for f in (fusewise.linear_cross_entropy, whole)
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_autocast_acts_as_on_linear(device):
    inputs = make(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = outcome(fusewise.linear_cross_entropy, inputs)
    narrow = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    expected = outcome(fusewise.linear_cross_entropy, narrow)
    torch.testing.assert_close(found, tuple(t.float() for t in expected), rtol=0, atol=0)


def test_the_whole_logits_never_exist(device, chunks_of):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is module._chunked:
                with self:
                    return module._in_chunks(*args)
            result = op(*args, **kwargs or {})
            self.elements = max(self.elements, getattr(result, "numel", int)())
            return result

    chunks_of(32)
    inputs = make(device, rows=(320,), hidden=4, classes=128)
    with Largest() as largest:
        outcome(fusewise.linear_cross_entropy, inputs)
    assert largest.elements == 32 * 128


def test_checkpointing(device):
    assert_right(
        make(device),
        functools.partial(checkpoint, fusewise.linear_cross_entropy, use_reentrant=False),
    )


@pytest.mark.compiles
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_serves_any_number_of_rows(reduction, device):
    torch.compiler.reset()
    compiled = torch.compile(fusewise.linear_cross_entropy, fullgraph=True, dynamic=True)
    assert_right(make(device, torch.bfloat16), compiled, reduction=reduction)
    # From 4,096 rows on, Inductor compiles any sum on the CPU anew.
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(make(device, torch.bfloat16, (5, 700)), compiled, reduction=reduction)


def test_higher_derivatives_vmap_and_export(device):
    x, weight, target, bias = make(device, rows=(4,), hidden=3, classes=5)

    class Loss(torch.nn.Module):
        def forward(self, x, weight, bias):
            return fusewise.linear_cross_entropy(x, weight, target, bias)

    run, inputs = Loss(), (x, weight, bias)
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    mapped = torch.vmap(lambda x: run(x, weight, bias))(torch.stack([x, 2 * x]))
    torch.testing.assert_close(mapped[1], run(2 * x, weight, bias))
    program = fusewise.decompose(torch.export.export(run, inputs))
    torch.testing.assert_close(program.module()(*inputs), run(*inputs))


@pytest.mark.parametrize(
    ("position", "change", "says"),
    [
        (0, torch.Tensor.long, "x is torch.int64, but must be float32"),
        (1, lambda x: x.T, r"weight is \[16, 101\], but must be \[classes, 16\]"),
        (2, torch.flatten, r"target is \[69\], but must be \[3, 23\]"),
        (3, torch.Tensor.float, "bias is torch.float32, but must be torch.float64 like x"),
    ],
)
def test_errors_name_the_argument(position, change, says):
    inputs = make()
    inputs[position] = change(inputs[position])
    with pytest.raises(RuntimeError, match=f"fusewise.linear_cross_entropy: {says}"):
        fusewise.linear_cross_entropy(*inputs)

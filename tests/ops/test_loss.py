"""What the op table does not cover of cross_entropy."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check
from support.op_table import (
    FLOATS,
    LOSSES,
    REDUCED_LOSSES,
    WEIGHTED_LOSSES,
    Draw,
    as_tuple,
    both_implementations,
    class_weights,
    each,
    each_dtype,
)

each_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


def with_gradient(function, logits, *others, **options):
    logits = logits.detach().requires_grad_()
    loss = as_tuple(function(logits, *others, **options))[0]
    return loss, *torch.autograd.grad(loss, logits, torch.ones_like(loss))


@each_dtype(FLOATS)
@each(LOSSES + WEIGHTED_LOSSES + REDUCED_LOSSES)
def test_few_and_many_classes(case, dtype, backend):
    for shape in [(1,), (300, 2), (70, 10), (33, 200), (9, 1000), (5, 2100), (2, 2, 4099)]:
        check(case, case.make(backend, dtype, shape, grad=True))


@each_dtype()
@each(LOSSES + WEIGHTED_LOSSES)
def test_an_odd_vocabulary_has_the_same_bits_in_any_row(case, dtype, backend):
    logits, target = case.make(backend, dtype, (9, 50258))
    logits = logits[:, :-1].requires_grad_()
    target[:3] = torch.tensor([0, 50256, 50250])
    check(case, [logits, target.clamp(max=50256)])
    loss, gradient = with_gradient(case.fused, logits, target)
    for row in (1, 4, 8):
        alone = with_gradient(case.fused, logits[row].clone(), target[row])
        assert_same_bits(alone, (loss[row], gradient[row]))


@both_implementations
@each_reduction
def test_masked_logits_and_ignored_rows_of_nan(module, reduction, backend):
    logits = Draw(backend)((4, 3000))
    target = torch.tensor([2999, -100, 5, 0], device=backend)
    logits[0, :2900] = logits[2, 6:] = -math.inf
    expected = with_gradient(F.cross_entropy, logits, target, reduction=reduction)
    logits[1] = math.nan
    found = with_gradient(module.cross_entropy, logits, target, reduction=reduction)
    torch.testing.assert_close(found, expected)


@both_implementations
@each_reduction
@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_to_average(module, reduction, rows, device):
    inputs = Draw(device)((rows, 7)), torch.full([rows], -100, device=device)
    found = with_gradient(module.cross_entropy, *inputs, reduction=reduction)
    expected = with_gradient(F.cross_entropy, *inputs, reduction=reduction)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_large_logits_do_not_cancel(backend):
    logits, target = Draw(backend)((4, 500)) + 1e4, torch.arange(4, device=backend)
    found = with_gradient(fusewise.cross_entropy, logits, target)
    exact = with_gradient(F.cross_entropy, logits.double(), target)
    torch.testing.assert_close(found, tuple(t.float() for t in exact), rtol=3e-6, atol=0)


@pytest.mark.parametrize("wrong", [7, -1, 2**40, -(2**63)])
def test_a_target_that_is_no_class(wrong):
    logits, target = Draw("cpu")((3, 7)), torch.tensor([1, wrong, 2])
    with pytest.raises(IndexError, match=f"target holds {wrong}, but must be from 0 to 6"):
        fusewise.cross_entropy(logits, target)
    with pytest.raises(IndexError, match=f"target holds {wrong}, but must be from 0 to 6"):
        fusewise.cross_entropy(logits, target, class_weight=class_weights(7))
    for function in (
        fusewise.reference.cross_entropy,
        fusewise.unfused()(fusewise.cross_entropy),
        torch.vmap(fusewise.cross_entropy),
        torch.vmap(fusewise.reference.cross_entropy),
        torch.func.grad(fusewise.cross_entropy),
    ):
        with pytest.raises((IndexError, RuntimeError), match=f"{wrong}"):
            function(logits, target)


@both_implementations
def test_a_target_without_any_class(module, device):
    logits = torch.empty(2, 0, device=device)
    ignored = torch.tensor([-100, -100], device=device)
    assert module.cross_entropy(logits, ignored, reduction="none").tolist() == [0, 0]
    with pytest.raises((IndexError, RuntimeError)):
        module.cross_entropy(logits.cpu(), torch.tensor([-100, 0]))


@pytest.mark.cuda
@pytest.mark.skipif("UNDER_SANITIZER" in os.environ, reason="it would report the assertion")
def test_a_gpu_asserts_that_a_target_is_a_class():
    """In a process of its own, since an assertion spoils the CUDA context."""
    call = "cross_entropy(torch.zeros(2, 7).cuda(), torch.tensor([1, 7]).cuda()).item()"
    command = [sys.executable, "-c", f"import torch, fusewise; fusewise.{call}"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "a target is neither a class nor ignore_index" in printed
    assert "device-side assert" in printed


@pytest.mark.parametrize("classes", [1, 2, 21, 32, 33, 150])
def test_classes_in_the_channels_of_an_image(classes, backend):
    draw = Draw(backend)
    logits, target = draw((2, classes, 9, 7)), draw.targets((2, 9, 7), classes, -100)
    last = logits.permute(0, 2, 3, 1)
    found = with_gradient(fusewise.cross_entropy, last, target, label_smoothing=0.1)
    dense = with_gradient(fusewise.cross_entropy, last.contiguous(), target, label_smoothing=0.1)
    assert_same_bits(found[1], dense[1])
    loss, gradient = with_gradient(F.cross_entropy, logits, target, label_smoothing=0.1)
    torch.testing.assert_close(found, (loss, gradient.permute(0, 2, 3, 1)))


@each(REDUCED_LOSSES)
def test_a_reduced_loss_under_pytorchs_transforms(case, device):
    logits, target = case.make(device, torch.float64, (3, 5, 8), grad=True)

    def loss(x):
        return case.fused(x, target)

    assert torch.autograd.gradcheck(loss, logits, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, logits, fast_mode=True)
    torch.compiler.reset()  # torch 2.11 does not guard `|` of dicts, and would reuse another case.
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradient(compiled, logits), with_gradient(loss, logits))
    expected = torch.stack([case.fused(*row) for row in zip(logits, target, strict=True)])
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(torch.vmap(case.fused)(logits, target), expected)


@each(WEIGHTED_LOSSES + REDUCED_LOSSES)
def test_the_reference_and_its_exported_form(case, device):
    inputs = case.make(device, torch.float64, grad=True)
    expected = with_gradient(case.formula, *inputs)
    torch.testing.assert_close(with_gradient(case.reference, *inputs), expected)

    class Loss(torch.nn.Module):
        def forward(self, logits, target):
            return case.fused(logits, target)

    program = torch.export.export(Loss(), inputs)
    for each_program in (program, fusewise.decompose(program)):
        torch.testing.assert_close(each_program.module()(*inputs), expected[0])


@both_implementations
@each_reduction
@pytest.mark.parametrize("classes", [7, 300])
@pytest.mark.parametrize("targets", [[0, 1, 2], [0, 0, -100], [-100] * 3], ids=str)
def test_class_weights_of_zero(module, reduction, classes, targets, backend):
    logits, target = Draw(backend)((3, classes)), torch.tensor(targets, device=backend)
    weight = class_weights(classes, backend) - 0.25
    options = {"reduction": reduction, "label_smoothing": 0.1}
    found = with_gradient(module.cross_entropy, logits, target, class_weight=weight, **options)
    expected = with_gradient(F.cross_entropy, logits, target, weight, **options)
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    if not expected[0].isnan().any():
        torch.testing.assert_close(found[1], expected[1])


@each_dtype(FLOATS)
def test_class_weights_of_any_dtype_and_stride(dtype, backend):
    case = WEIGHTED_LOSSES[1]
    inputs = case.make(backend, shape=(5, 100))
    weight = class_weights(100, backend).to(dtype).repeat_interleave(2)[::2]
    found = with_gradient(case.fused, *inputs, class_weight=weight)
    assert_same_bits(found, with_gradient(case.fused, *inputs))


@both_implementations
def test_class_weights_get_no_gradient(module):
    logits, target = LOSSES[0].make()
    with pytest.raises(RuntimeError, match="class_weight is a tensor that needs a gradient"):
        module.cross_entropy(logits, target, class_weight=class_weights(24).requires_grad_())


def test_class_weights_are_not_positional():
    with pytest.raises((RuntimeError, TypeError), match="positional"):
        fusewise.cross_entropy(*LOSSES[0].make(), class_weights(24))


def test_a_batch_of_class_weights(device):
    logits, target = LOSSES[0].make(device)
    weights = torch.stack([class_weights(24, device), class_weights(24, device).flip(0)])

    def loss(weight):
        return fusewise.cross_entropy(logits, target, class_weight=weight, label_smoothing=0.1)

    torch.testing.assert_close(torch.vmap(loss)(weights), torch.stack([*map(loss, weights)]))


@each_dtype(FLOATS)
@pytest.mark.parametrize("classes", [1, 5, 32, 33, 200, 1031, 2100, 50257])
def test_the_argmax_has_torchs_rules(classes, dtype, backend):
    """Few values make many ties, also between 0 and -0. The cap would make more."""
    draw = Draw(backend, dtype)
    logits = draw((12, classes)).round()
    logits[0], logits[1], logits[2] = -math.inf, math.nan, logits[2].clamp(max=0)
    logits[3, -1] = logits[4, classes // 2 :] = logits[5, ::3] = math.inf
    logits[5, -1] = logits[6, classes // 3 :: 7] = math.nan
    logits[7, :-1], logits[8] = -math.inf, logits[8].clamp(max=3)
    target = draw.targets([12], classes, -100)
    target[9] = -100
    for given in (logits, logits.T.contiguous().T):
        loss, argmax = fusewise.cross_entropy_argmax(given, target, reduction="none", softcap=0.1)
        assert argmax.tolist() == logits.cpu().argmax(-1).tolist()
        alone = fusewise.cross_entropy(given, target, reduction="none", softcap=0.1)
        torch.testing.assert_close(loss, alone, rtol=0, atol=0, equal_nan=True)


def test_the_overload_that_older_programs_hold(device):
    logits, target = LOSSES[0].make(device)
    found = with_gradient(torch.ops.fusewise.cross_entropy.rows, logits, target, softcap=2.0)
    assert_same_bits(found, with_gradient(LOSSES[0].fused, logits, target, softcap=2.0))

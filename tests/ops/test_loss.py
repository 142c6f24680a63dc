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
    Draw,
    both_implementations,
    each,
    each_dtype,
)

each_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


def with_gradient(function, logits, *others, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *others, **options)
    return loss, *torch.autograd.grad(loss, logits, torch.ones_like(loss))


@each_dtype(FLOATS)
@each(LOSSES + REDUCED_LOSSES)
def test_few_and_many_classes(case, dtype, backend):
    for shape in [(1,), (300, 2), (70, 10), (33, 200), (9, 1000), (5, 2100), (2, 2, 4099)]:
        check(case, case.make(backend, dtype, shape, grad=True))


@each_dtype()
@each(LOSSES)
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

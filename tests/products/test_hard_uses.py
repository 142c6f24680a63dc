"""Uses of the products that are legal but rare."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import fusewise
from fusewise._products.forked_norm import fork_norm
from support.model_checks import assert_close, randn

TOKENS, WIDTH, CLASSES, EXPERTS = 12, 8, 20, 4


def leaves(device, *shapes):
    return [randn(*shape, seed=i, device=device, grad=True) for i, shape in enumerate(shapes)]


def head(device):
    x, weight = leaves(device, (TOKENS, WIDTH), (CLASSES, WIDTH))
    return x, weight, torch.arange(TOKENS, device=device)


def plain_loss(x, weight, target, **options):
    return F.cross_entropy(F.linear(x, weight), target, **options)


def mixture(device, experts=EXPERTS, k=2):
    shapes = (TOKENS, WIDTH), (TOKENS, k), (experts, 16, WIDTH), (experts, WIDTH, 8), (experts, 16)
    x, *others = leaves(device, *shapes)
    return x, torch.arange(TOKENS * k, device=device).view(-1, k) % max(experts, 1), *others


def gradients(y, inputs, grad=None, **options):
    wanted = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(y, wanted, torch.ones_like(y) if grad is None else grad, **options)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiles", [False, True])
def test_a_batch_without_labels_has_zero_gradients(device, dtype, compiles):
    def loss(x, weight, target):
        total = fusewise.linear_cross_entropy(
            x.to(dtype), weight.to(dtype), target, reduction="sum"
        )
        return total / (target != -100).sum()

    torch.compiler.reset()
    x, weight, target = head(device)
    loss = torch.compile(loss, backend="aot_eager", fullgraph=True) if compiles else loss
    found = gradients(loss(x, weight, target.fill_(-100)), (x, weight))
    assert not any(gradient.any() for gradient in found)


def test_a_compiled_mlp_with_tied_weights(device, monkeypatch):
    monkeypatch.setattr("fusewise._products.gated_mlp.may_have_epilogue", lambda x: True)
    torch.compiler.reset()
    x, w = inputs = leaves(device, (TOKENS, WIDTH), (WIDTH, WIDTH))
    mlp = torch.compile(lambda x, w: fusewise.gated_mlp(x, w, w, w), backend="aot_eager")
    expected = F.linear(F.silu(F.linear(x, w)) * F.linear(x, w), w)
    assert_close(gradients(mlp(x, w), inputs), gradients(expected, inputs))


def test_an_option_that_changes_after_forward(device):
    x, weight, target = head(device)
    inputs = mixture(device)
    calls = [
        (
            lambda cap: fusewise.linear_cross_entropy(
                x, weight, target, softcap=cap, reduction="none"
            ),
            (x, weight),
        ),
        (lambda limit: fusewise.gated_experts(*inputs, limit=limit), inputs),
    ]
    for call, operands in calls:
        y = call(option := torch.tensor(0.5))
        option.fill_(9)
        assert_close(gradients(y, operands), gradients(call(0.5), operands))


def test_batched_gradients(device):
    inputs, grads = head(device), torch.tensor([1.0, -2.0], device=device)
    found, expected = (
        gradients(loss(*inputs), inputs, grads, is_grads_batched=True)
        for loss in (fusewise.linear_cross_entropy, plain_loss)
    )
    assert_close(found, expected)

    inputs, grads = mixture(device), randn(2, TOKENS, WIDTH, device=device)
    found = gradients(fusewise.gated_experts(*inputs), inputs, grads, is_grads_batched=True)
    assert_close(
        [g[1] for g in found], [*gradients(fusewise.gated_experts(*inputs), inputs, grads[1])]
    )


def test_a_checkpointed_loss_holds_no_gradients(device):
    inputs = head(device)
    loss = checkpoint(fusewise.linear_cross_entropy, *inputs, use_reentrant=False)
    assert loss.grad_fn.gradients is None
    assert_close(gradients(loss, inputs), gradients(plain_loss(*inputs), inputs))


def test_flops_are_counted_as_in_eager(device):
    inputs = head(device)
    found, expected = (
        flops(lambda loss=loss: loss(*inputs).backward())
        for loss in (fusewise.linear_cross_entropy, plain_loss)
    )
    assert found == expected > 0
    inputs = mixture(device)[:-1]
    forward = 2 * TOKENS * 2 * 3 * 8 * WIDTH
    assert flops(lambda: fusewise.gated_experts(*inputs).sum().backward()) == 3 * forward


def test_experts_with_a_bias_under_a_selective_checkpoint(device):
    def policy(_, op, *args, **keywords):
        keeps = "_grouped_product" in op.name()
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    inputs, contexts = (
        mixture(device),
        functools.partial(create_selective_checkpoint_contexts, policy),
    )
    y = checkpoint(fusewise.gated_experts, *inputs, use_reentrant=False, context_fn=contexts)
    assert_close(gradients(y, inputs), gradients(fusewise.gated_experts(*inputs), inputs))


def test_a_graph_of_the_gradients_without_experts(device):
    inputs = mixture(device, experts=0)
    found = gradients(fusewise.gated_experts(*inputs), inputs, create_graph=True)
    assert not any(gradient.any() for gradient in found)


def test_experts_in_steps_see_only_their_own_tokens(device):
    x, *others = mixture(device, experts=130, k=65)
    assert flops(lambda: fusewise.gated_experts(x, *others)) == 2 * TOKENS * 65 * 3 * 8 * WIDTH
    x, *others = mixture(device)
    of_x = torch.func.grad(lambda x: fusewise.gated_experts(x, *others).sum())
    assert_close(of_x(x), gradients(fusewise.gated_experts(x, *others), [x])[0])


def test_a_graph_of_the_gradient_of_huge_logits(device):
    logits = torch.full((1, 5), -1e9, device=device, requires_grad=True)
    loss = fusewise.cross_entropy(logits, torch.zeros(1, dtype=torch.int64, device=device))
    (found,) = gradients(loss, [logits], create_graph=True)
    assert_close(found, torch.tensor([[-0.8, 0.2, 0.2, 0.2, 0.2]], device=device))


def test_compiled_autograd_over_a_forked_norm(device):
    def run():
        y, residual = fork_norm("rms_norm", *inputs, eps=1e-3)
        return gradients((y.sin() + residual).sum(), inputs)

    torch.compiler.reset()
    inputs = leaves(device, (TOKENS, WIDTH), (WIDTH,))
    expected = run()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert_close(run(), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_a_norm_without_a_weight_checks_its_width(count):
    norm = fusewise.nn.RMSNorm(5, elementwise_affine=False)
    with pytest.raises(RuntimeError, match=r"x has shape \[2, 8\], but must end in \[5\]"):
        norm(*[torch.ones(2, 8)] * count)


@pytest.mark.cuda
@pytest.mark.compiles
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_experts_in_a_compilers_cuda_graphs(dtype):
    torch.compiler.reset()
    inputs = [
        t.detach().to(dtype).requires_grad_() if t.requires_grad else t for t in mixture("cuda")
    ]
    compiled = torch.compile(fusewise.gated_experts, mode="reduce-overhead")
    expected = gradients(fusewise.gated_experts(*inputs), inputs)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(gradients(compiled(*inputs), inputs), expected)


@pytest.mark.cuda
def test_a_loss_of_many_chunks_with_float16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    x, weight = (t.half() for t in leaves("cuda", (9000, WIDTH), (32768, WIDTH)))
    target = torch.arange(9000, device="cuda")
    found = gradients(fusewise.linear_cross_entropy(x, weight, target, reduction="sum"), [weight])
    exact = plain_loss(x.float(), weight.float(), target, reduction="sum")
    assert_close(found, gradients(exact, [weight]))

"""Replayed training gives the gradients, buffers and random numbers of the patched model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import CALLS, WIDTH, Net, Twins, around, gradients, rows, train

import fusewise
from fusewise._graphs import gpu, policy, threads
from support.fp8 import require_fp8


@pytest.fixture
def twins(device):
    return Twins(Net(dropout=0.3, statistics=True), device)


def loss_of(model, x):
    return model(x).square().mean()


def test_gradients_accumulate(twins):
    assert twins.repeat(train) == CALLS - 2
    assert twins.report.recorded[""] == [(f"float32[8, {WIDTH}], with gradients", CALLS - 2)]


@pytest.mark.parametrize("trains", [True, False])
def test_a_replay_must_also_pay_for_copying_its_gradients(device, trains, monkeypatch):
    sizes = set()
    monkeypatch.setattr(policy, "REPLAY_SHARE", 1e6)
    monkeypatch.setattr(gpu.Gpu, "seconds_to_copy", lambda _, size: sizes.add(size) or size * 1e6)
    model, x = Net().to(device), rows(device)
    report = fusewise.patch(model, graphs=True).graphs
    for _ in range(3 + policy.TRIALS):
        with torch.set_grad_enabled(trains):
            loss = loss_of(model, x)
        if trains:
            loss.backward()
    assert sizes == {sum(p.nbytes for p in model.parameters()) if trains else 0}
    assert bool(report.recorded) != trains


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_optimiser_and_shapes_that_alternate(twins, set_to_none):
    optimisers = {m: torch.optim.SGD(m.parameters(), 0.01) for m in (twins.graphed, twins.plain)}

    def step(model, x):
        found = [train(model, part) for part in (x, x[:4], x)]
        optimisers[model].step()
        model.zero_grad(set_to_none)
        return found, list(model.parameters())

    assert twins.repeat(step) == 3 * CALLS - 4


def test_gradients_are_the_callers_own(twins):
    def steps(model):
        inputs = [rows(twins.device, seed=seed, grad=True) for seed in range(CALLS)]
        return [torch.autograd.grad(loss_of(model, x), [x, *model.parameters()]) for x in inputs]

    twins.check(steps)
    assert twins.report.replays == CALLS - 2


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), None])
def test_several_forwards_before_a_backward(twins, order):
    def step(model, x):
        losses = [loss_of(model, part) for part in (x, x * 2, x[:4])]
        with torch.no_grad():
            reference = model(x)
        for loss in [losses[i] for i in order] if order else [sum(losses)]:
            loss.backward()
        return reference, gradients(model)

    twins.repeat(step, 2 * CALLS)
    assert twins.repeat(step) == 4 * CALLS


def test_a_forward_with_no_backward(twins):
    assert twins.repeat(loss_of) == CALLS - 2

    def step(model, x):
        loss = loss_of(model, x)
        model.eval()
        loss.backward()
        return gradients(model.train())

    twins.repeat(step, calls=1)
    twins.repeat(train)
    assert twins.repeat(train) == CALLS


def test_retain_graph(twins):
    def step(model, x):
        y = model(x)
        y.sum().backward(retain_graph=True)
        other = train(model, x * 2)
        model.eval()
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()
        return other, gradients(model.train())

    twins.repeat(lambda m, x: (loss_of(m, x) + loss_of(m, x)).backward(), 2 * CALLS)
    assert twins.repeat(step) == 2 * CALLS


def test_retain_graph_with_a_backward_that_overwrites_what_it_saved(device):
    def with_loss(self, forward, x):
        target = torch.arange(8, device=x.device) % 4
        return fusewise.linear_cross_entropy(self.blocks[0](x), self.head.weight, target)

    def step(model, x):
        loss = model(x)
        for retains in (True, True, False):
            (3 * loss).backward(retain_graph=retains)
        return gradients(model)

    twins = Twins(around(with_loss), device)
    twins.repeat(train)
    assert twins.repeat(step) == CALLS


def _penalty(model, x):
    (of_x,) = torch.autograd.grad(loss_of(model, x.requires_grad_()), x, create_graph=True)
    of_x.square().sum().backward()
    return gradients(model)


def test_a_call_that_runs_again_has_parameters(device):
    """Under autocast, only a parameter's gradient is made in float32."""

    def scaled(self, forward, x):
        return forward(x) * (2 if isinstance(self.head.weight, nn.Parameter) else 1)

    twins = Twins(around(scaled), device)
    twins.repeat(lambda model, x: train(model, x.requires_grad_()))
    assert twins.repeat(_penalty, calls=1) == 1


def test_no_other_thread_enters_a_call_that_runs_again(device):
    """It would find other parameters in the model."""
    free = []

    def try_the_lock():
        free.append(threads.lock.acquire(blocking=False))
        if free[-1]:
            threads.lock.release()

    def watched(self, forward, x):
        if self.head.weight.grad_fn is not None:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(try_the_lock).result()
        return forward(x)

    twins = Twins(around(watched), device)
    twins.repeat(lambda model, x: train(model, x.requires_grad_()))
    assert twins.repeat(_penalty, calls=1) == 1
    assert free == [False]


def test_a_call_that_runs_again_notices_that_another_thread_has_drawn(device):
    def disturbed(self, forward, x):
        if self.head.weight.grad_fn is not None:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(torch.rand, 3, device=device).result()
        return forward(x)

    twins = Twins(around(disturbed, dropout=0.3), device)
    twins.repeat(lambda model, x: train(model, x.requires_grad_()))
    with pytest.raises(RuntimeError, match="another thread has drawn"):
        _penalty(twins.graphed, rows(device))


def _batched(model, x):
    y = model.eval()(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y, -y]).detach(), is_grads_batched=True)


@pytest.mark.parametrize("step", [_penalty, _batched])
def test_a_backward_pass_that_is_differentiated_or_batched(twins, step):
    twins.repeat(lambda model, x: train(model, x.requires_grad_()))
    twins.repeat(step, 2 * CALLS)
    assert "differentiated or batched" in twins.reasons()


def _with_features(self, forward, x):
    features = self.blocks[0](x)
    return features, self.head(features), features.argmax(-1)


def test_a_backward_pass_from_another_result(device):
    def step_from(place):
        def step(model, x):
            model.zero_grad()
            model(x)[place].square().sum().backward()
            return gradients(model)

        return step

    twins = Twins(around(_with_features, dropout=0.3), device)
    assert twins.repeat(step_from(1)) == CALLS - 2
    twins.repeat(step_from(0))
    assert "start from different results" in twins.reasons()


def test_the_gradient_of_a_result_from_which_another_is_computed(device):
    def step(model, x):
        features, y, _ = model(x)
        features.retain_grad()
        (y.square().sum() + features.sum()).backward()
        return features.grad, gradients(model)

    twins = Twins(around(_with_features, dropout=0.3), device)
    twins.repeat(lambda model, x: model(x)[1].sum().backward())
    assert twins.repeat(step, calls=1) == 1


def test_results_that_are_trained_apart(device):
    def step(model, x):
        for result in model(x):
            result.sum().backward()
        return gradients(model)

    twins = Twins(around(lambda self, _, x: [block(x) for block in self.blocks]), device)
    twins.repeat(step)
    assert "its results are trained apart" in twins.reasons()


def test_a_result_or_an_input_that_the_caller_changes_in_place(device):
    def step(model, x):
        h = x * 2
        y = model(h).relu_()
        h += 1
        y.sum().backward()
        return gradients(model)

    assert Twins(around(lambda _, forward, x: forward(x + 1)), device).repeat(step) == CALLS - 2


def test_a_weight_that_changes_before_backward(twins):
    def step(model, x):
        losses = [loss_of(model, x) for _ in range(2)]
        with torch.no_grad():
            model.head.bias.add_(1)  # Backward does not read it.
            losses[0].backward()
            model.head.weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[1].backward()
        return gradients(model)

    twins.repeat(lambda m, x: (loss_of(m, x) + loss_of(m, x)).backward(), 2 * CALLS)
    assert twins.repeat(step, calls=1) == 2


def test_frozen_and_tied_weights(twins):
    twins.repeat(train)
    twins.both(lambda model: model.blocks[0].requires_grad_(False))
    twins.both(lambda model: setattr(model.blocks[1].up, "weight", model.blocks[1].gate.weight))
    assert twins.repeat(train) == CALLS - 2


def test_a_trained_tensor_that_is_no_parameter(device):
    def step(model, x):
        train(model, x)
        return model.extra.grad

    twins = Twins(around(lambda self, forward, x: forward(x) * self.extra), device)
    twins.both(lambda m: setattr(m, "extra", torch.ones(4, device=device, requires_grad=True)))
    assert twins.repeat(step) > 0


def test_sparse_gradients(device):
    def step(model, x):
        model(x.argmax(-1)).sum().backward()
        return model[0].weight.grad.to_dense()

    twins = Twins(nn.Sequential(nn.Embedding(WIDTH, WIDTH, sparse=True), Net()), device)
    twins.repeat(step)
    assert "sparse" in twins.reasons().lower()


def test_a_backward_pass_that_the_host_reads(device):
    class Normalised(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad / grad.norm().item())

    twins = Twins(around(lambda _, forward, x: Normalised.apply(forward(x)), dropout=0.3), device)
    twins.repeat(train)
    assert "the host reads" in twins.reasons()


def test_autocast_with_a_grad_scaler(twins):
    tools = {
        model: (
            torch.optim.SGD(model.parameters(), 0.01),
            torch.amp.GradScaler(twins.device, 2**20),
        )
        for model in (twins.graphed, twins.plain)
    }

    def step(model, x):
        optimiser, scaler = tools[model]
        with torch.autocast(twins.device, torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        return loss, torch.tensor(scaler.get_scale()), list(model.parameters())

    assert twins.repeat(step, 2 * CALLS) == 2 * CALLS - 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_the_model(twins, reentrant):
    def step(model, x):
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
        return x.grad, gradients(model)

    twins.repeat(step)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside_the_model(device, reentrant):
    def checkpointed(self, forward, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return self.head(x)

    # The simulation cannot rewind its generator.
    twins = Twins(around(checkpointed, dropout=0.3 * (device == "cuda")), device)
    replays = twins.repeat(lambda model, x: train(model, x.requires_grad_()))
    assert "reentrant checkpoint" in twins.reasons() if reentrant else replays == CALLS - 2


@pytest.mark.parametrize("as_views", [False, True])
def test_ddp(twins, as_views, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(tmp_path / "s"), 1), rank=0, world_size=1
    )
    try:
        wrapped = {
            model: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)
            for model in (twins.graphed, twins.plain)
        }

        def step(model, x):
            with wrapped[model].no_sync():
                train(wrapped[model], x)
            return train(wrapped[model], x * 2)

        assert twins.repeat(step) == 2 * CALLS - 2
    finally:
        dist.destroy_process_group()


def _twice(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    x.add_(1)  # No backward pass reads it.
    y.square().sum().backward()
    return gradients(model)


def _with_a_hook_on_a_result(model, x):
    features, y, _ = model(x)
    features.register_hook(lambda grad: 3 * grad)
    y.sum().backward()
    return gradients(model)


@pytest.mark.parametrize(
    ("body", "step", "reason"),
    [
        (lambda _, forward, x: forward(x + 1), _twice, "several backward passes"),
        (_with_features, _with_a_hook_on_a_result, "is watched"),
        (lambda _, f, x: f(x).sum().backward(), lambda m, x: (m(x), gradients(m)), "pass itself"),
    ],
)
def test_a_loop_whose_backward_passes_are_unusual_is_not_recorded(device, body, step, reason):
    twins = Twins(around(body), device)
    twins.repeat(step)
    assert reason in twins.reasons()
    assert "" not in twins.report.recorded


def test_a_second_run_in_python_has_the_attention_kernel_of_the_first(device):
    def attends(self, forward, x):
        heads = x.view(1, 2, 8, 8)
        return forward(nn.functional.scaled_dot_product_attention(heads, heads, heads).view(8, -1))

    def model_of(model):
        return nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)(model.forward)

    def penalty(model, x):
        (of_x,) = torch.autograd.grad(
            loss_of(model_of(model), x.requires_grad_()), x, create_graph=True
        )
        of_x.square().sum().backward()
        return gradients(model)

    twins = Twins(around(attends), device)
    twins.repeat(lambda model, x: loss_of(model_of(model), x.requires_grad_()).backward())
    assert twins.repeat(penalty, calls=1) == 1


@pytest.mark.parametrize("freezes", [False, True])
def test_a_target_from_the_same_model(twins, freezes):
    def step(model, x):
        target = model(x * 2).detach()
        loss = (model(x) - target).square().mean()
        model.head.requires_grad_(not freezes)
        loss.backward()
        return gradients(model.requires_grad_())

    twins.repeat(step, 3 * CALLS)
    assert "the model changes" in twins.reasons() if freezes else twins.repeat(step) == 2 * CALLS


def test_a_result_that_is_kept_in_the_argument(device):
    def step(model, x):
        batch = {"x": x}
        batch["result"] = model(batch)

    twins = Twins(around(lambda self, f, batch: _with_features(self, f, batch["x"])), device)
    assert twins.repeat(step, 3 * CALLS) == 3 * CALLS - 2


def test_a_recurrent_layer(device):
    model = around(lambda self, forward, x: forward(self.rnn(x)[0]))
    model.rnn = nn.GRU(WIDTH, WIDTH)
    twins = Twins(model, device)
    twins.both(lambda model: model.rnn.flatten_parameters())
    assert twins.repeat(train) == CALLS - 2
    assert list(twins.report.recorded) == [""]


def test_fp8(device):
    require_fp8(device)
    twins = Twins(Net().to(torch.bfloat16), device, fp8="always")

    def step(model, x):
        model.zero_grad()
        found = train(model, x.bfloat16())
        for parameter in model.parameters():
            parameter.data.mul_(0.9)  # A replay must quantise the weights again.
        return found

    assert twins.repeat(step) > 0

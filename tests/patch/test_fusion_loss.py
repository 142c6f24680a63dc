"""transformers' causal loss in a forward, with the logits kept and without."""

import copy
import pickle

import pytest
import torch
from torch import nn
from written import SHAPE, WIDTH, Ops, data, load, ours, written

import fusewise
from support.model_checks import assert_close

losses = pytest.importorskip("transformers.loss.loss_utils")
VOCABULARY = 23
LOSS = "loss = self.loss_function(logits, labels, 23, **options)"
LABELS = (torch.arange(12).view(SHAPE[:2]) * 5 % VOCABULARY).masked_fill(torch.eye(2, 6) > 0, -100)


def head(steps="pass", after="pass"):
    body = (
        f"logits = self.lm_head(x)\n{steps}\n{LOSS}\n{after}\nreturn dict(loss=loss, logits=logits)"
    )
    parts = {"lm_head": nn.Linear(WIDTH, VOCABULARY), "loss_function": losses.ForCausalLMLoss}
    return written(body, "x, labels, **options", scale=0.5, **parts)


def compare(module, keep_logits, **options):
    """The patched module's logits and ops."""

    def step(module):
        x = data(1)[0].requires_grad_()
        with Ops() as ops:
            outputs = module(x, LABELS, **options)
        grads = torch.autograd.grad(outputs["loss"], [x, *module.parameters()])
        return [outputs["loss"], *grads], outputs["logits"], ops

    twin = copy.deepcopy(module)
    fusewise.patch(twin, keep_logits=keep_logits)
    (found, logits, ops), (expected, expected_logits, _) = step(twin), step(module)
    assert_close(found, expected)
    if logits is not None:
        assert_close(logits, expected_logits)
    return logits, ops


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ("pass", {}),
        ("pass", {"num_items_in_batch": 7, "ignore_index": -100}),
        ("pass", {"num_items_in_batch": torch.tensor(7), "shift_labels": LABELS.flip(0)}),
        ("logits = logits.float() * self.scale", {}),
        ("logits = torch.tanh(logits / self.scale) * self.scale", {}),
        ("logits = (logits * 3).tanh() / 2", {}),
    ],
)
def test_the_loss_is_one_op(steps, options, keep_logits):
    logits, ops = compare(head(steps), keep_logits, **options)
    assert (logits is not None) == keep_logits
    assert ours(ops).keys() >= {"cross_entropy" if keep_logits else "_linear_cross_entropy"}
    assert not ops["aten._log_softmax"] and (keep_logits or not ops["aten.tanh"])


@pytest.mark.parametrize(
    "changes",
    [
        {"steps": "logits = logits + 1"},
        {"steps": "logits = logits * -2"},
        {"steps": "logits = logits.tanh().tanh()"},
        {"steps": "logits[..., 0] = 0"},
        {"steps": "logits *= 2"},
        {"after": "loss = loss + logits.logsumexp(-1).square().mean()"},
        {"after": "loss = loss + (lambda: logits.mean())()"},
    ],
    ids=str,
)
def test_logits_that_are_needed_are_kept(changes):
    logits, ops = compare(head(**changes), False)
    assert logits is not None and ours(ops) == {"cross_entropy": 1}


def test_logits_are_kept_in_evaluation_and_under_a_hook():
    hooked = head()
    hooked.lm_head.register_forward_hook(lambda _, inputs, y: 2 * y)
    for module in (head().eval(), hooked):
        assert compare(module, False)[0] is not None


def test_loss_only_skips_the_logits_in_evaluation():
    with fusewise.loss_only():
        with fusewise.loss_only():
            assert compare(head().eval(), True)[0] is not None
        assert compare(head().eval(), False)[0] is None
    assert compare(head().eval(), False)[0] is not None


def test_loss_only_is_no_part_of_a_copy_and_is_seen_by_compiled_code():
    module = head().eval()
    fusewise.patch(module, keep_logits=False)
    with fusewise.loss_only():
        restored = pickle.loads(pickle.dumps(module))
    torch.compiler.reset()
    compiled = torch.compile(restored, fullgraph=True, backend="aot_eager")
    expected = module(*data(1), LABELS)
    for run in (restored, compiled, compiled):
        assert_close(run(*data(1), LABELS), expected)
        with fusewise.loss_only():
            assert_close(run(*data(1), LABELS), expected | {"logits": None})


def test_code_may_read_the_shape_of_logits_that_are_never_made():
    module = head(steps="logits = logits.tanh()\nlabels = labels.view(logits.shape[:2])")
    assert compare(module, False)[0] is None


def test_logits_in_a_tuple_that_is_read_again():
    module = head(after="both = (logits,) + (loss,)\nloss = loss + both[0].mean()")
    assert compare(module, False)[0] is not None


def test_another_loss_function_gets_real_logits():
    module = head()
    twin = copy.deepcopy(module)
    fusewise.patch(twin, keep_logits=False)
    twin.loss_function = lambda logits, *_: logits.square().mean()
    assert_close(twin(*data(1), LABELS)["loss"], module.lm_head(*data(1)).square().mean())


@pytest.mark.parametrize(
    ("parameter", "factor", "reason"),
    [
        (", smoothing=0", "1", "uses 'smoothing'"),
        ("", "0.5", "uses 0.5"),
        ("", "2", "other values"),
    ],
)
def test_a_changed_library_keeps_its_loss(parameter, factor, reason, monkeypatch):
    source = f"""
        from transformers.loss.loss_utils import ForCausalLMLoss as usual, fixed_cross_entropy
        def ForCausalLMLoss(logits, labels, vocab_size{parameter}, **kwargs):
            return usual(logits, labels, vocab_size, **kwargs) * {factor}
    """
    monkeypatch.setattr(losses, "ForCausalLMLoss", load(source).ForCausalLMLoss)
    logits, ops = compare(head(), False)
    assert logits is not None and not ours(ops)
    assert reason in fusewise.patch(head()).replaced[""].detail.partition(";")[2]

"""One training step of a language model, patched and not, and how to compare the two."""

import copy

import torch

import fusewise
from support.model_checks import TOLERANCES
from support.tiny_models import token_ids

NORMS = ("rms_norm", "add_rms_norm")
ROTATIONS = ("rope", "rms_norm_rope")


def patched(model, **options):
    twin = copy.deepcopy(model)
    fusewise.patch(twin, **options)
    return twin


def batch(device="cpu", seed=0):
    ids = token_ids(device, seed)
    labels = ids.clone()
    labels[0, :3] = -100
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gradients(model):
    return {name: local(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def step(model, inputs):
    """The outputs and gradients in training mode. Each call has the same dropout."""
    model.train().zero_grad()
    torch.manual_seed(0)
    # Some models shift their labels in place.
    outputs = model(**copy.deepcopy(inputs))
    outputs.loss.backward()
    return outputs, gradients(model)


def assert_same_gradients(found, expected):
    """Each within float32's tolerance of its largest element."""
    assert expected
    assert list(found) == list(expected)
    largest = max(grad.abs().max().item() for grad in expected.values() if grad.numel())
    for name, grad in expected.items():
        # Terms that cancel, as for the keys' bias, leave rounding errors of the terms' size.
        size = max(grad.abs().max().item() if grad.numel() else 0, largest / 100)
        torch.testing.assert_close(
            found[name],
            grad,
            rtol=0,
            atol=TOLERANCES[torch.float32] * size,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def total(calls, names):
    return sum(calls[name] for name in names)


def assert_layers_fused(calls, layers=2, gates=2):
    """The gates, norms and rotary embedding of a decoder ran as our ops."""
    assert calls["gated_act"] >= gates, calls
    assert total(calls, NORMS) >= 2 * layers + 1, calls
    assert total(calls, ROTATIONS) >= layers, calls


def loss_op(keep_logits):
    return "cross_entropy" if keep_logits else "_linear_cross_entropy"

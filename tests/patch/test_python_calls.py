"""The GPU waits for Python, so a patched layer must run less of it than an eager one."""

import contextlib
import sys

import pytest
import torch

import fusewise
from support.tiny_models import tiny, token_ids


def python_calls(model, ids):
    """Of a call after the first."""
    events = []
    model(ids)
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        model(ids)
    finally:
        sys.setprofile(None)
    return events.count("call")


def calls_in_a_layer(family, training, is_patched, mode):
    counts, ids = [], token_ids()
    for layers in (2, 3):
        model = tiny(family, num_hidden_layers=layers, use_cache=False).train(training)
        if is_patched:
            fusewise.patch(model)
        with torch.set_grad_enabled(training), mode():
            counts.append(python_calls(model, ids))
    return counts[1] - counts[0]


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, lambda: torch.device("cpu")], ids=["plain", "default device"]
)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "llama", "bert"])
def test_a_layer_makes_fewer_calls_than_eager(family, training, mode):
    ours, eager = (calls_in_a_layer(family, training, p, mode) for p in (True, False))
    assert ours < eager

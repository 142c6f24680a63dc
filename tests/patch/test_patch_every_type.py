"""Any causal model type computes the same, patched. FUSEWISE_ALL_TYPES=1 runs them all."""

import os
import random

import causal_types
import pytest
import torch
from patched_runs import assert_same_gradients, batch, patched, step

from support.model_checks import assert_close

SAMPLE = sorted(random.Random(0).sample(causal_types.TYPES, 15))
TYPES = causal_types.TYPES if os.environ.get("FUSEWISE_ALL_TYPES") == "1" else SAMPLE


@pytest.fixture(scope="module", params=TYPES)
def original(request):
    """The model, and the outputs and gradients of its step."""
    try:
        model = causal_types.build(request.param)
    except causal_types.CannotBuild as error:
        pytest.skip(f"cannot be built tiny: {error}")
    try:
        outputs, gradients = step(model, batch())
    except Exception as error:
        pytest.skip(f"does not run unpatched: {type(error).__name__}: {error}")
    if not all(tensor.isfinite().all() for tensor in (outputs.loss, *gradients.values())):
        pytest.skip("is not finite unpatched")
    # Training changes some buffers, so the tests start again from a fresh model.
    return causal_types.build(request.param), outputs, gradients


def test_loss_logits_and_gradients(original):
    model, expected, expected_gradients = original
    found, found_gradients = step(patched(model), batch())
    assert list(found) == list(expected)
    assert_close([found.loss, found.logits], [expected.loss, expected.logits])
    assert_same_gradients(found_gradients, expected_gradients)


def test_loss_and_gradients_without_logits(original):
    model, expected, expected_gradients = original
    found, found_gradients = step(patched(model, keep_logits=False), batch())
    assert_close(found.loss, expected.loss)
    assert_same_gradients(found_gradients, expected_gradients)
    # A model with a loss of its own keeps them.
    if found.logits is not None:
        assert_close(found.logits, expected.logits)


@pytest.mark.parametrize("keep_logits", [True, False])
@torch.no_grad()
def test_evaluation(original, keep_logits):
    model, _, _ = original
    twin = patched(model, keep_logits=keep_logits)
    torch.manual_seed(0)
    expected = model(**batch())
    torch.manual_seed(0)
    found = twin(**batch())
    assert_close([found.loss, found.logits], [expected.loss, expected.logits])

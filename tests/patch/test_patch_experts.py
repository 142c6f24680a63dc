"""transformers' experts as one op, and the pin that ties this to their code."""

import pytest
import torch
from written import assert_same, data, load

import fusewise
from support.tiny_models import HIDDEN, tiny

moe = pytest.importorskip("transformers.integrations.moe")
TOKENS = 6


def experts_of(family, implementation):
    model = tiny(family, experts_implementation=implementation, num_hidden_layers=1)
    return model.model.layers[0].mlp.experts


def inputs():
    indices = torch.arange(2 * TOKENS).view(TOKENS, 2) % 3
    return [*data(1, shape=(TOKENS, HIDDEN)), indices, data(2, shape=(TOKENS, 2))[1]]


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_no_arithmetic_of_the_gate_is_left(family, implementation):
    ops = assert_same(experts_of(family, implementation), inputs())
    assert (ops["_sort_by_expert"], ops["gated_act"]) == (1, 1)
    assert not ops.keys() & {"aten.silu", "aten.sigmoid", "aten.clamp", "aten.mul"}


def test_an_activation_that_is_replaced_later_is_called():
    def replace(experts):
        experts.act_fn = torch.nn.Tanh()

    ops = assert_same(experts_of("mixtral", "grouped_mm"), inputs(), then=replace)
    assert ops["aten.tanh"] and not ops["_sort_by_expert"]


@pytest.mark.parametrize(
    ("factor", "reason"),
    [("self.gain", "uses 'gain'"), ("1.5", "uses 1.5"), ("2", "other values")],
)
def test_a_changed_implementation_keeps_its_products(factor, reason, monkeypatch):
    source = f"""
        from transformers.integrations.moe import grouped_mm_experts_forward as usual
        def forward(self, x, indices, weights):
            return usual(self, x, indices, weights) * {factor}
    """
    experts = experts_of("mixtral", "grouped_mm")
    experts.gain = 1.0
    monkeypatch.setitem(
        moe.ALL_EXPERTS_FUNCTIONS._local_mapping, "grouped_mm", load(source).forward
    )
    ops = assert_same(experts, inputs())
    assert (ops["_sort_by_expert"], ops["gated_act"]) == (0, 1)
    assert reason in fusewise.patch(experts).replaced[""].detail

"""A dropout that does nothing, in a forward that is rewritten anyway."""

import pytest
import torch
from torch import nn
from written import assert_same, block, data

import fusewise

BODY = "return self.drop(F.gelu(x)) + self.same(y)"


def test_it_is_called_only_while_it_drops():
    def dropouts(module):
        with torch.profiler.profile() as profile:
            module(*data())
        return sum(event.name == "aten::dropout" for event in profile.events())

    module = block(BODY, drop=nn.Dropout(0.5))
    fusewise.patch(module)
    assert (dropouts(module.eval()), dropouts(module.train())) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.drop, "p", 0.5),
        lambda module: setattr(module, "same", nn.Tanh()),
        lambda module: module.drop.register_forward_hook(lambda _, inputs, y: 2 * y),
    ],
    ids=["rate", "module", "hook"],
)
def test_a_change_after_patch(change):
    assert assert_same(block(BODY), then=change)["gelu"] == 1


@pytest.mark.parametrize("cls", [nn.Dropout, nn.Identity])
def test_a_class_with_another_forward(cls, monkeypatch):
    assert_same(block(BODY), then=lambda _: monkeypatch.setattr(cls, "forward", lambda _, x: 2 * x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_keeps_it(strict):
    module = block(BODY, drop=nn.Dropout(0.5)).eval()
    fusewise.patch(module)
    program = torch.export.export(module, tuple(data()), strict=strict)
    assert torch.ops.aten.dropout.default in [node.target for node in program.graph.nodes]

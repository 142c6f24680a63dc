"""A checkpoint ends its recomputation with an exception, while the last node is being made."""

import pytest
import torch
from patched_runs import patched
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from written import WIDTH, block

import fusewise
from support.model_checks import randn


def _lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["down"])
    return peft.inject_adapter_in_model(config, block("return self.down(x)"))


MODULES = {
    "lora": _lora,
    "linears": lambda: block("return self.a(x) + self.b(x)"),
    "gated_linear": lambda: block("return self.down(self.act(x) * self.b(y))"),
    "linear_act": lambda: block("return self.act(self.a(x))"),
    "forked_norm": lambda: block("return x + self.norm(x)"),
    "an op that saves its result": lambda: block(
        "return self.norm(x + y)", norm=nn.LayerNorm(WIDTH)
    ),
}


def inputs_left_alive(function):
    storages = []

    def doubled(x):
        x = 2 * x
        storages.append(StorageWeakRef(x.untyped_storage()))
        return function(x)

    checkpoint(doubled, randn(2, 6, WIDTH, grad=True), use_reentrant=False).sum().backward()
    assert len(storages) == 2
    return sum(not storage.expired() for storage in storages)


@pytest.mark.parametrize("name", MODULES)
def test_a_patched_module(name):
    module = patched(MODULES[name]())
    assert inputs_left_alive(lambda x: module(x, x)) == 0


def test_the_loss():
    weight, target = randn(5, WIDTH, grad=True), torch.zeros(2, 6, dtype=torch.int64)
    assert inputs_left_alive(lambda x: fusewise.linear_cross_entropy(x, weight, target)) == 0

"""A division by a factor that is 1."""

import pytest
import torch
from written import assert_same, block, data

SUM = "return (self.norm(x) + y) / self.factor"


@pytest.mark.parametrize("body", [SUM, "return self.a(self.norm(x)) / self.factor"])
@pytest.mark.parametrize(("factor", "divisions"), [(1.0, 0), (1, 0), (1 + 1e-12, 1), (2.0, 1)])
def test_only_a_factor_of_one_goes(body, factor, divisions):
    assert assert_same(block(body, factor=factor))["aten.div"] == divisions


def test_a_factor_that_changes():
    ops = assert_same(block(SUM, factor=1.0), then=lambda module: setattr(module, "factor", 3.0))
    assert ops["aten.div"] == 1


def test_a_dividend_that_is_used_again_is_still_copied():
    body = "h = self.norm(x) + y\nq = h / self.factor\nx.data_ptr()\nq.mul_(2)\nreturn q, h"
    assert assert_same(block(body, factor=1.0))["aten.div"] == 1


def test_integers_still_become_floats():
    module = block("return self.same(x + y) / self.factor, self.norm(x.float())", factor=1)
    assert_same(module, [x.to(torch.int64) for x in data()])

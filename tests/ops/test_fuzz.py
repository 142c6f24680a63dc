"""A short run of the fuzzer. It reaches every function, and its checks of products can fail."""

import pytest
import torch
from fuzz import (
    CASES_A_BATCH,
    PRODUCT_MAKERS,
    Dice,
    check_non_finite,
    draw_call,
    draw_trial,
    is_product,
    run_batch,
)

import fusewise
from support import products
from support.op_table import Draw, as_tuple

CASES = 8 * CASES_A_BATCH
NOT_ARITHMETIC = {
    "build_info",
    "compare",
    "decompose",
    "graph_report",
    "loss_only",
    "nn",
    "patch",
    "reference",
    "unfused",
    "unpatch",
}
each_batch = pytest.mark.parametrize("first", range(0, CASES, CASES_A_BATCH))


def assert_pass(numbers, device):
    reports = run_batch(numbers, device)
    assert not reports, "\n".join(reports[:5])


@each_batch
def test_fuzzed_ops(first, device):
    assert_pass([n for n in range(first, first + CASES_A_BATCH) if not is_product(n)], device)


@each_batch
def test_fuzzed_products(first, device):
    assert_pass(filter(is_product, range(first, first + CASES_A_BATCH)), device)


def test_a_flushed_factor_spreads_over_its_group_alone():
    case, inputs, _ = draw_call(Dice(29599), "cuda")
    results = case.fused(*inputs)
    check_non_finite(case, inputs, results)
    with pytest.raises(AssertionError, match="non-finite values"):
        check_non_finite(case, inputs, (results[0], torch.full_like(results[1], torch.nan)))


def test_every_public_function_is_drawn():
    missing = {name for name in fusewise.__all__ if name.islower()} - NOT_ARITHMETIC
    missing.remove("fp8_linear")  # No bound of an element holds for it.
    for number in range(10 * CASES):
        missing.discard(draw_trial(number, "cpu")[1].name)
        if not missing:
            break
    assert not missing


@pytest.mark.parametrize("wrong", ["result", "gradient 0"])
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.2)])
@pytest.mark.parametrize("maker", dict.fromkeys(PRODUCT_MAKERS))
def test_wrong_product_is_caught(maker, dtype, factor, wrong, monkeypatch):
    draw = Draw("cpu", dtype)
    product = maker(Dice(1), draw)
    grad, expected = products.expectations(product, draw)
    if wrong == "result":
        right = getattr(fusewise, product.name)

        def scaled(*args, **keywords):
            return as_tuple(right(*args, **keywords))[0] * factor

        monkeypatch.setattr(fusewise, product.name, scaled)
    else:
        product.inputs[0].requires_grad_().register_hook(lambda gradient: gradient * factor)
    with pytest.raises(AssertionError, match=f"{wrong}: wrong in"):
        products.check_product(product, product.inputs, grad, expected, product.name)

"""A short run of the fuzzer."""

import pytest

from fuzz import CASES_A_BATCH, run_batch


@pytest.mark.parametrize("first", range(0, 8 * CASES_A_BATCH, CASES_A_BATCH))
def test_fuzz(first, device):
    reports = run_batch(range(first, first + CASES_A_BATCH), device)
    assert not reports, "\n".join(reports[:5])

"""A short run of the fuzzer of `patch`."""

import pytest
from fuzz_patch import HAS_LOSS, run_cases

CASES = 600
OPS = [
    *("gated_act", "bias_act", "rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"),
    *("addcmul", "rope", "rms_norm_rope"),
    *("cross_entropy", "_linear_cross_entropy") * HAS_LOSS,
]


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_random_modules_do_the_same_when_patched():
    reports, reached = run_cases(range(CASES))
    assert not reports, "\n".join([f"{len(reports)} cases fail", *reports[:5]])

    assert not [name for name in (*OPS, "raised") if reached[name] < 2]
    assert reached["returned"] > CASES * 0.7 and reached["gradients"] > CASES * 0.25
    assert reached["checkpointed gradients"] > CASES * 0.1

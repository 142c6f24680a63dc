"""A short run of the rewriter's fuzzer."""

from unittest import mock

import pytest
from fuzz_rewrites import HAS_LOSS, run_cases

from fusewise._patching.rewrites import mlps

CASES = 360
# As the report names them.
FUSIONS = [
    *("gated_mlp", "gated_linear", "gated_act", "linear_act", "add_rms_norm", "add_layer_norm"),
    *("addcmul", "modulated layer_norm", "layer_norm without casts", "rope", "rms_norm_rope"),
    *("residual gradient", "shared input gradient", "bias gradient", "packed gradient"),
    *("cross_entropy", "linear_cross_entropy") * HAS_LOSS,
]
# The report cannot tell whether a helper has fallen back. Ops and autograd's nodes can.
RUN = [
    *("gated_act", "bias_act", "add_rms_norm", "add_layer_norm", "addcmul", "layer_norm", "rope"),
    *("rms_norm_rope", "GatedLinear", "Linears", "ForkedNorm"),
    *("cross_entropy", "_linear_cross_entropy") * HAS_LOSS,
]


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_random_forwards_do_the_same_when_patched():
    # A whole MLP has no op or node of its own.
    with mock.patch.object(mlps, "unchecked_gated_mlp", wraps=mlps.unchecked_gated_mlp) as mlp:
        reports, reached = run_cases(range(CASES))
    assert not reports, "\n".join(reports[:5])

    wanted = [*(f"report: {name}" for name in FUSIONS), *RUN, "raised"]
    assert not [name for name in wanted if reached[name] < 2]
    assert mlp.call_count >= 2
    assert reached["returned"] > CASES * 0.7 and reached["gradients"] > CASES * 0.25

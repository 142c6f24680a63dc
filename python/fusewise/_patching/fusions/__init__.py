"""Every fusion, in the order in which they are tried. A later one may take in earlier ones."""

from collections.abc import Sequence

from ..match import Fusion, Graph, apply
from . import (
    activations,
    add_norm,
    addcmul,
    attention_copies,
    division_by_one,
    gated_norms,
    gates,
    linear_backward,
    mlp,
    modulation,
    norm_rope,
    norms,
    residual_backward,
    rotary,
    routers,
    transposed_linear,
    unbind_backward,
)

# Of spelt-out formulas, and then of several ops.
FORMULAS = (
    transposed_linear.FUSIONS,
    routers.FUSIONS,
    gated_norms.FUSIONS,
    norms.FUSIONS,
    rotary.FUSIONS,
    activations.FUSIONS,
    gates.FUSIONS,
    gates.PACKED,
)
COMBINATIONS = (
    mlp.GATED,
    mlp.PLAIN,
    mlp.TWO_LAYERS,
    norm_rope.FUSIONS,
    modulation.FUSIONS,
    addcmul.FUSIONS,
    add_norm.FUSIONS,
    unbind_backward.FUSIONS,
    division_by_one.FUSIONS,
    attention_copies.FUSIONS,
)


def fuse(graph: Graph, of_libraries: Sequence[Sequence[Fusion]]) -> None:
    for fusions in (*FORMULAS, *of_libraries, *COMBINATIONS):
        apply(fusions, graph)
    residual_backward.fuse(graph)
    linear_backward.fuse(graph)

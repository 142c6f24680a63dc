"""Every fusion, in the order in which they are tried. A later one may take in earlier ones."""

from collections.abc import Sequence

from ..match import Fusion, Graph, apply
from . import (
    activations,
    add_norm,
    addcmul,
    attention_copies,
    channel_norm,
    convolutions,
    division_by_one,
    dropout,
    fp8,
    gated_norms,
    gates,
    group_norm,
    joined_heads,
    linear_backward,
    linear_inputs,
    mlp,
    modulation,
    norm_rope,
    norms,
    residual_backward,
    rotary,
    routers,
    transposed_add,
    transposed_linear,
    unbind_backward,
)

# Of spelt-out formulas, and then of several ops.
FORMULAS = (
    transposed_linear.FUSIONS,
    routers.FUSIONS,
    gated_norms.FUSIONS,
    norms.FUSIONS,
    group_norm.FUSIONS,
    channel_norm.FUSIONS,
    rotary.FUSIONS,
    activations.FUSIONS,
    gates.FUSIONS,
    gates.PACKED,
)
COMBINATIONS = (
    *group_norm.STAGES,
    channel_norm.ACTIVATED,
    dropout.AFTER_ACTIVATIONS,
    mlp.GATED,
    mlp.PLAIN,
    mlp.TWO_LAYERS,
    norm_rope.FUSIONS,
    modulation.FUSIONS,
    addcmul.FUSIONS,
    add_norm.FUSIONS,
    dropout.BEFORE_ADDS,
    unbind_backward.FUSIONS,
    division_by_one.FUSIONS,
    attention_copies.FUSIONS,
    linear_inputs.FUSIONS,
)


def fuse(graph: Graph, of_libraries: Sequence[Sequence[Fusion]]) -> None:
    for fusions in (*FORMULAS, *of_libraries, *COMBINATIONS):
        apply(fusions, graph)
    convolutions.fuse(graph)
    joined_heads.fuse(graph)
    residual_backward.fuse(graph)
    linear_backward.fuse(graph)
    transposed_add.fuse(graph)
    fp8.fuse(graph)

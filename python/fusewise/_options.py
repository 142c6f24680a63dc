"""The types of the ops' options, so that a type checker finds a misspelt one."""

from typing import Literal, TypedDict

import torch

Act = Literal[
    "identity", "relu", "relu2", "sigmoid", "silu", "swish", "gelu", "gelu_tanh", "quick_gelu"
]
Approximate = Literal["none", "tanh"]
NormGate = Literal["silu", "sigmoid"]
Reduction = Literal["none", "sum", "mean"]
Rounding = Literal["even", "away"]
ScaleLayout = Literal["row", "column", "column_aligned"]


class GateOptions(TypedDict, total=False):
    """The keywords of `fusewise.gated_act`."""

    act: Act
    beta: float
    interleaved: bool
    swap: bool
    dim: int
    limit: float | None
    limit_after: bool
    offset: float
    out_dtype: torch.dtype | None
    round_steps: bool

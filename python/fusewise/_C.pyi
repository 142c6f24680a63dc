from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

def build_info() -> dict[str, Any]: ...
def activations() -> list[tuple[str, bool, bool]]: ...
def declarations() -> dict[str, dict[str, Any]]: ...
def allow_pdl(allowed: bool, /) -> None: ...
def use_cpu_isa(name: str, /) -> None: ...
def fast_call(
    op: str, overloads: list[str], general: Callable[..., Any], /
) -> Callable[..., Any]: ...
def signature(operands: tuple[Any, ...], /) -> bytes | None: ...
def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], /
) -> list[Tensor]: ...
def low_rank_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dropped: Tensor | None,
    a: Tensor,
    b: Tensor,
    scaling: float,
    /,
) -> Tensor: ...
def gated_linear(
    x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, options: Mapping[str, Any], /
) -> Tensor | None: ...
def gated_mlp(
    x: Tensor, weights: Sequence[Tensor], down: Tensor, options: Mapping[str, Any], /
) -> Tensor | None: ...
def linear_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    down: Tensor | None,
    down_bias: Tensor | None,
    options: Mapping[str, Any],
    /,
) -> Tensor | None: ...
def gate_in_forward(
    x: Tensor, weights: Sequence[Tensor], keeps_arguments: bool, options: Mapping[str, Any], /
) -> list[Tensor]: ...
def gate_in_backward(
    grad: Tensor,
    down: Tensor,
    x: Tensor,
    up: Tensor | None,
    wants_product: bool,
    options: Mapping[str, Any],
    /,
) -> list[Tensor]: ...
def force_epilogue(used: bool | None, /) -> None: ...
def forked_norm(
    norm: str, x: Tensor, parameters: Sequence[Tensor | None], options: Mapping[str, Any], /
) -> list[Tensor] | None: ...

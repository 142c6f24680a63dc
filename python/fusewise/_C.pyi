from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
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
    fp8_input: Sequence[Tensor] | None,
    keep: Tensor | None,
    /,
) -> Tensor: ...
def narrowed(weight: Tensor, dtype: torch.dtype, /) -> Tensor: ...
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
def force_epilogue(used: bool | None, /) -> None: ...
def forked_norm(
    norm: str, x: Tensor, parameters: Sequence[Tensor | None], options: Mapping[str, Any], /
) -> list[Tensor] | None: ...

class ModuleRules:
    def __init__(
        self,
        module: type,
        ours: type,
        handle: type,
        ignored: Sequence[int],
        vetted: Sequence[int],
        objection: Callable[[Any, str, Any], str | None],
        /,
    ) -> None: ...

_Fingerprint = tuple[int, list[Tensor], torch.device | None]

def fingerprint_of_arguments(arguments: object, device_type: str, /) -> _Fingerprint | str: ...
def fingerprint_of_module(
    module: torch.nn.Module, device_type: str, rules: ModuleRules, /
) -> _Fingerprint | str: ...

class Observer:
    refusal: str | None
    draws: bool
    def __init__(self, device: torch.device, may_draw: bool, /) -> None: ...
    def start(self, host: object, /) -> None: ...
    def stop(self) -> None: ...
    def outside(self) -> list[tuple[Tensor, bool]]: ...
    def has_made(self, tensor: Tensor, /) -> bool: ...

def new_stream() -> int: ...
def restart_capture(stream: int, /) -> None: ...

CAPTURE_TAKES_GENERATOR: bool

def begin_without_generator(
    graph: torch.cuda.CUDAGraph, pool: tuple[int, int] | None, generator: torch.Generator, /
) -> None: ...

class Norm:
    def __init__(
        self, weight: Tensor | None, eps: float, weight_offset: float, round_before_weight: bool, /
    ) -> None: ...

class Rotation:
    def __init__(
        self,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        norm: Norm | None,
        key_weight: Tensor | None,
        /,
    ) -> None: ...

class LayerCache:
    def __init__(
        self, keys: Tensor, values: Tensor, position: Tensor, visible: Tensor, finished: Tensor, /
    ) -> None: ...

def few_rows(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gate: Mapping[str, Any] | None,
    norm: Norm | None,
    addend: Tensor | None,
    /,
    early: bool = False,
) -> list[Tensor] | None: ...
def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Rotation | None,
    cache: LayerCache,
    scale: float,
    softcap: float | None,
    /,
) -> Tensor | None: ...

"""Modules for the activations, the gated units, the norms and a gated MLP."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ._compat.modules import submodule
from ._ops import functions as ops
from ._options import Act, Approximate, GateOptions
from ._products.gated_linear import gated_linear, unchecked_gated_linear
from ._products.gated_mlp import unchecked_gated_mlp
from ._stock_linear import stock_parameters
from .reference._common import promoted

__all__ = [
    "ELU",
    "GELU",
    "GatedAct",
    "GatedMLP",
    "GeGLU",
    "Hardsigmoid",
    "Hardswish",
    "LayerNorm",
    "LeakyReLU",
    "Mish",
    "QuickGELU",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReLU2",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Step",
    "SwiGLU",
    "SwiGLUOAI",
    "Swish",
    "Tanh",
]


class _WithOptions(nn.Module):
    """Keeps the keywords of an op as attributes."""

    _option_names: tuple[str, ...] = ()

    def _keep(self, **options: Any) -> None:
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class _Activation(_WithOptions):
    _op: ClassVar[str]

    def forward(self, x: Tensor) -> Tensor:
        return getattr(ops, self._op)(x, **self._options())


class _GatedUnit(_WithOptions):
    _op: ClassVar[str]

    def forward(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        return getattr(ops, self._op)(x, up, **self._options())


class ReLU(_Activation):
    """`fusewise.relu` as a module."""

    _op = "relu"


class ReLU2(_Activation):
    """`fusewise.relu2` as a module."""

    _op = "relu2"


class ReLU6(_Activation):
    """`fusewise.relu6` as a module."""

    _op = "relu6"


class Sigmoid(_Activation):
    """`fusewise.sigmoid` as a module."""

    _op = "sigmoid"


class Tanh(_Activation):
    """`fusewise.tanh` as a module."""

    _op = "tanh"


class Hardsigmoid(_Activation):
    """`fusewise.hardsigmoid` as a module."""

    _op = "hardsigmoid"


class Hardswish(_Activation):
    """`fusewise.hardswish` as a module."""

    _op = "hardswish"


class SiLU(_Activation):
    """`fusewise.silu` as a module."""

    _op = "silu"


class QuickGELU(_Activation):
    """`fusewise.quick_gelu` as a module."""

    _op = "quick_gelu"


class Mish(_Activation):
    """`fusewise.mish` as a module."""

    _op = "mish"


class Softplus(_Activation):
    """`fusewise.softplus` as a module."""

    _op = "softplus"


class Step(_Activation):
    """`fusewise.step` as a module."""

    _op = "step"


class LeakyReLU(_Activation):
    """`fusewise.leaky_relu` as a module."""

    _op = "leaky_relu"

    def __init__(self, negative_slope: float = 0.01) -> None:
        super().__init__()
        self._keep(negative_slope=negative_slope)


class ELU(_Activation):
    """`fusewise.elu` as a module."""

    _op = "elu"

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self._keep(alpha=alpha)


class GELU(_Activation):
    """`fusewise.gelu` as a module."""

    _op = "gelu"

    def __init__(self, approximate: Approximate = "none") -> None:
        super().__init__()
        self._keep(approximate=approximate)


class Swish(_Activation):
    """`fusewise.swish` as a module."""

    _op = "swish"

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        self._keep(beta=beta)


class SwiGLU(_GatedUnit):
    """`fusewise.swiglu` as a module."""

    _op = "swiglu"


class ReGLU(_GatedUnit):
    """`fusewise.reglu` as a module."""

    _op = "reglu"


class GeGLU(_GatedUnit):
    """`fusewise.geglu` as a module."""

    _op = "geglu"

    def __init__(self, approximate: Approximate = "none") -> None:
        super().__init__()
        self._keep(approximate=approximate)


class SwiGLUOAI(_GatedUnit):
    """`fusewise.swiglu_oai` as a module."""

    _op = "swiglu_oai"

    def __init__(
        self, *, alpha: float = 1.702, limit: float | None = 7.0, interleaved: bool | None = None
    ) -> None:
        super().__init__()
        self._keep(alpha=alpha, limit=limit, interleaved=interleaved)


class GatedAct(_GatedUnit):
    """`fusewise.gated_act` as a module."""

    _op = "gated_act"

    def __init__(
        self,
        act: Act = "silu",
        *,
        beta: float = 1.0,
        interleaved: bool = False,
        swap: bool = False,
        dim: int = -1,
        limit: float | None = None,
        limit_after: bool = False,
        offset: float = 0.0,
        round_steps: bool = False,
    ) -> None:
        super().__init__()
        self._keep(
            act=act,
            beta=beta,
            interleaved=interleaved,
            swap=swap,
            dim=dim,
            limit=limit,
            limit_after=limit_after,
            offset=offset,
            round_steps=round_steps,
        )


class RMSNorm(_WithOptions):
    """`fusewise.rms_norm` over the last dimension or dimensions, of `size`, with a learned weight.

    The weight starts at 1 - weight_offset, so that a new module only normalises. `eps=None` is the
    machine epsilon of the dtype that it computes in, as in `torch.nn.RMSNorm`.
    """

    weight: nn.Parameter | None
    eps: float | None
    weight_offset: float

    def __init__(
        self,
        size: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        *,
        weight_offset: float = 0.0,
        round_before_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.size = size
        self._keep(eps=eps, weight_offset=weight_offset, round_before_weight=round_before_weight)
        self.register_parameter("weight", None)
        if elementwise_affine:
            self.weight = nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """The norm of x; or, with `residual`, `fusewise.add_rms_norm`'s pair of norm and sum."""
        operands = (x, residual, self.weight, self.size, self._options())
        if isinstance(x, torch.fx.Proxy):
            looks_at_x = self.eps is None or self.weight is None or isinstance(self.size, Sequence)
            if looks_at_x or _may_be_none(residual):
                return _norm_as_leaf(*operands)
        return _norm(*operands)

    def extra_repr(self) -> str:
        return f"{self.size}, {super().extra_repr()}"


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    size: int | Sequence[int],
    options: dict[str, Any],
) -> Any:
    if options["eps"] is None:
        dtype = torch.promote_types(promoted(x, residual), torch.float32)
        options = {**options, "eps": torch.finfo(dtype).eps}
    if not isinstance(size, Sequence):
        if weight is None:  # Otherwise the op finds a misfit.
            like_sum = x if residual is None else torch.broadcast_tensors(x, residual)[0]
            _first_normalised("RMSNorm", like_sum, [size])
        if residual is None:
            return ops.rms_norm(x, weight, **options)
        return ops.add_rms_norm(x, residual, weight, **options)

    first = _first_normalised("RMSNorm", x, size)
    weight = None if weight is None else weight.flatten()
    if residual is None:
        return ops.rms_norm(x.flatten(first), weight, **options).unflatten(-1, size)
    x, residual = (addend.flatten(first) for addend in torch.broadcast_tensors(x, residual))
    return tuple(r.unflatten(-1, size) for r in ops.add_rms_norm(x, residual, weight, **options))


def _first_normalised(module: str, x: Tensor, size: Sequence[int]) -> int:
    first = -len(size)
    if first == 0 or tuple(x.shape[first:]) != tuple(size):
        raise RuntimeError(
            f"fusewise.nn.{module}: x has shape {list(x.shape)}, but must end in {list(size)}"
        )
    return first


def _may_be_none(value: object) -> bool:
    """Whether it stands for an optional argument of the root of a symbolic trace."""
    if not isinstance(value, torch.fx.Proxy):
        return False
    return value.node.op == "placeholder" and value.node.args == (None,)


@torch.fx.wrap
def _norm_as_leaf(*operands: Any) -> Any:
    """A symbolic trace records this call, and so leaves its branches to run time."""
    return _norm(*operands)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` through `fusewise.layer_norm`, whose result has x's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return _layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@torch.fx.wrap
def _layer_norm(
    x: Tensor, size: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    first = _first_normalised("LayerNorm", x, size)
    if first == -1:
        return ops.layer_norm(x, weight, bias, eps=eps)
    weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    return ops.layer_norm(x.flatten(first), weight, bias, eps=eps).unflatten(-1, size)


class GatedMLP(_WithOptions):
    """down_proj(gated_act(gate_proj(x), up_proj(x), **gate_options)), through `gated_mlp`.

    The parameters have Llama's names; with `packed`, one `gate_up_proj` makes both inputs of the
    gate, as in Phi-3. A projection that is wrapped or has hooks is called as a module. Then, and
    with biases, the gate and a plain `down_proj` run as `gated_linear`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        packed: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **gate_options: Unpack[GateOptions],
    ) -> None:
        super().__init__()
        _check_gate(packed, gate_options)
        self.packed = packed
        self._keep(**gate_options)
        if packed:
            self.gate_up_proj = nn.Linear(hidden_size, 2 * intermediate_size, bias, device, dtype)
        else:
            self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
            self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate = submodule(self, "gate_up_proj" if self.packed else "gate_proj")
        up = None if self.packed else submodule(self, "up_proj")
        down, options = submodule(self, "down_proj"), self._options()
        layers = [stock_parameters(layer) for layer in (gate, up, down) if layer is not None]
        weights = [layer[0] for layer in layers if layer is not None and layer[1] is None]
        if len(weights) == len(layers) and isinstance(x, Tensor):
            up_weight = None if up is None else weights[1]
            return unchecked_gated_mlp(x, weights[0], up_weight, weights[-1], options)
        halves = gate(x), None if up is None else up(x)
        if layers[-1] is None:
            return down(ops.gated_act(*halves, **options))
        return unchecked_gated_linear(*halves, *layers[-1], options)


def _check_gate(packed: bool, options: GateOptions) -> None:
    """Makes a wrong option fail where it was written, and not at the first call."""
    if options.get("dim", -1) != -1:
        raise ValueError(f"fusewise.nn.GatedMLP: dim is {options['dim']}, but must be -1")
    x = torch.empty(1, 2, device="meta")
    weight = torch.empty(1, 1 if packed else 2, device="meta", dtype=options.get("out_dtype"))
    gated_linear(x, None if packed else x, weight, **options)

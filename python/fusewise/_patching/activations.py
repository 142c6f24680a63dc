"""Activation modules: on their own, and as the activation of a gate."""

from typing import Any

import torch
from torch import Tensor

import fusewise

from .._options import Act
from .._submodules import has_hooks
from .rule import Rule, Samples, path_of

_TORCH = "torch.nn.modules.activation."
_TIMM = "timm.layers.activations."
_TRANSFORMERS = "transformers.activations."

# The `act` that each class computes.
_ACTS: dict[str, Act] = {
    _TORCH + "GELU": "gelu",
    _TORCH + "ReLU": "relu",
    _TORCH + "SiLU": "silu",
    _TORCH + "Sigmoid": "sigmoid",
    _TIMM + "GELU": "gelu",
    _TIMM + "GELUTanh": "gelu_tanh",
    _TIMM + "QuickGELU": "quick_gelu",
    _TIMM + "Sigmoid": "sigmoid",
    _TIMM + "Swish": "silu",
    _TRANSFORMERS + "AccurateGELUActivation": "gelu_tanh",
    _TRANSFORMERS + "FastGELUActivation": "gelu_tanh",
    _TRANSFORMERS + "GELUActivation": "gelu",
    _TRANSFORMERS + "GELUTanh": "gelu_tanh",
    _TRANSFORMERS + "NewGELUActivation": "gelu_tanh",
    _TRANSFORMERS + "QuickGELUActivation": "quick_gelu",
    _TRANSFORMERS + "ReLUSquaredActivation": "relu2",
    _TRANSFORMERS + "SiLUActivation": "silu",
}


# The forward that each of those classes had when a gate with it was last checked.
_checked_forwards: dict[type, Any] = {}


def act_of(module: Any) -> Act | None:
    """The `act` that a module of exactly one of the known classes computes."""
    act = _ACTS.get(path_of(type(module)))
    if act == "gelu" and module.__dict__.get("approximate") == "tanh":
        return "gelu_tanh"
    return act


def gate_act_of(module: Any) -> Act | None:
    """`act_of`, if nothing would notice that the module is never called."""
    act, cls = act_of(module), type(module)
    if act is None or _checked_forwards.get(cls, cls.forward) is not cls.forward:
        return None
    return None if has_hooks(module) else act


class Activation(Rule):
    classes = tuple(_ACTS)

    @staticmethod
    def forward(module: Any, x: Tensor) -> Tensor | None:
        act = act_of(module)
        if act is None or module.__dict__.get("inplace"):
            return None
        dtype = None
        # CUDA's autocast takes powers in float32, so some originals widen their result.
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            original: Any = super(type(module), module)
            dtype = original.forward(x.new_empty(0)).dtype
        if act == "gelu_tanh":
            return fusewise.gelu(x, "tanh", out_dtype=dtype)
        return getattr(fusewise, act)(x, out_dtype=dtype)

    def unsupported_reason(self, module: Any) -> str | None:
        if act_of(module) is None:
            return "it is a subclass of a known activation"
        if act_of(module) in ("relu", "sigmoid"):
            return "it is one kernel already, and keeps only its result for backward"
        return "it works in place" if getattr(module, "inplace", False) else None

    def describe(self, module: Any) -> str:
        return str(act_of(module))

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        return samples.tokens()


class GateRule(Rule):
    """For a module whose `activation` submodule becomes part of a fused gate."""

    def unsupported_reason(self, module: Any) -> str | None:
        activation = getattr(module, str(self.activation))
        if act_of(activation) is None:
            return f"no fused gate has its activation, {type(activation).__name__}"
        _checked_forwards[type(activation)] = type(activation).forward
        return None

    def describe(self, module: Any) -> str:
        activation = getattr(module, str(self.activation))
        if has_hooks(activation):
            return f"unfused for as long as {self.activation} has hooks"
        return f"{self.gate_op(module)}, {act_of(activation)}"

    def gate_op(self, module: Any) -> str:
        return "gated_act"

"""Activation modules: on their own, and as the activation of a gate."""

from typing import Any

from torch import Tensor

import fusewise

from .._submodules import has_hooks
from .rule import Rule, Samples, path_of

_TORCH = "torch.nn.modules.activation."
_TIMM = "timm.layers.activations."
_TRANSFORMERS = "transformers.activations."

# The `act` that each class computes.
_ACTS = {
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


def act_of(module: Any) -> str | None:
    """The `act` that a module of exactly one of the known classes computes."""
    act = _ACTS.get(path_of(type(module)))
    if act == "gelu" and module.__dict__.get("approximate") == "tanh":
        return "gelu_tanh"
    return act


def gate_act_of(module: Any) -> str | None:
    """`act_of`, if nothing would notice that the module is never called."""
    act = act_of(module)
    return None if act is None or has_hooks(module) else act


class Activation(Rule):
    classes = tuple(_ACTS)

    @staticmethod
    def forward(module: Any, x: Tensor) -> Tensor | None:
        act = act_of(module)
        if act is None or module.__dict__.get("inplace"):
            return None
        return fusewise.gelu(x, "tanh") if act == "gelu_tanh" else getattr(fusewise, act)(x)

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
        return None

    def describe(self, module: Any) -> str:
        activation = getattr(module, str(self.activation))
        if has_hooks(activation):
            return f"unfused for as long as {self.activation} has hooks"
        return f"{self.gate_op(module)}, {act_of(activation)}"

    def gate_op(self, module: Any) -> str:
        return "gated_act"

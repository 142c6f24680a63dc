"""The gated MLPs of transformers and timm, and the projections with an activation of diffusers."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import fusewise

from .._compat import submodules_of
from .._submodules import does_nothing, gate_and_project, is_stock_linear, project
from .activations import GateRule, gate_act_of
from .rule import HIDDEN, INNER, Rule, Samples, in_transformers

_LLAMA_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class _GatedMLP(GateRule):
    inputs: ClassVar[tuple[str, ...]]
    """The projections before the gate: two, or one that is packed."""
    between: ClassVar[tuple[str, ...]] = ()
    """Dropouts and norms between the gate and `output`."""
    output: ClassVar[str]

    def gate_op(self, module: Any) -> str:
        called = [name for name in self.between if not does_nothing(getattr(module, name))]
        if not is_stock_linear(getattr(module, self.output)):
            called.append(self.output)
        return f"gated_act before the module {called[0]}" if called else "gated_linear"

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        for name in self.inputs:
            setattr(miniature, name, samples.linear(HIDDEN, 2 * INNER // len(self.inputs)))
        for name in self.between:
            setattr(miniature, name, nn.Identity())
        setattr(miniature, self.output, samples.linear(INNER, HIDDEN))
        return samples.tokens()


class LlamaMLP(_GatedMLP):
    classes = in_transformers(
        "MLP",
        llama="Llama",
        mistral="Mistral",
        qwen2="Qwen2",
        qwen3="Qwen3",
        qwen3_moe="Qwen3Moe",
        gemma="Gemma",
        gemma2="Gemma2",
        gemma3="Gemma3",
        deepseek_v3="DeepseekV3",
    )
    inputs, activation, output = ("gate_proj", "up_proj"), "act_fn", "down_proj"

    @staticmethod
    def forward(mlp: Any, x: Tensor) -> Tensor | None:
        parts = submodules_of(mlp)
        # A projection that is no module is not among the parts.
        if not parts.keys() >= _LLAMA_PARTS or (act := gate_act_of(parts["act_fn"])) is None:
            return None
        gate, up = project(parts["gate_proj"], x), project(parts["up_proj"], x)
        return gate_and_project(gate, up, parts["down_proj"], act=act)


class Phi3MLP(_GatedMLP):
    classes = in_transformers("MLP", phi3="Phi3")
    inputs, activation, output = ("gate_up_proj",), "activation_fn", "down_proj"

    @staticmethod
    def forward(mlp: Any, x: Tensor) -> Tensor | None:
        if (act := gate_act_of(mlp.activation_fn)) is None:
            return None
        return gate_and_project(project(mlp.gate_up_proj, x), None, mlp.down_proj, act=act)


class T5GatedMLP(_GatedMLP):
    classes = in_transformers("DenseGatedActDense", t5="T5")
    inputs, activation, between, output = ("wi_0", "wi_1"), "act", ("dropout",), "wo"

    @staticmethod
    def forward(mlp: Any, x: Tensor) -> Tensor | None:
        if (act := gate_act_of(mlp.act)) is None:
            return None
        gate, up, weight = mlp.wi_0(x), mlp.wi_1(x), mlp.wo.weight
        # A float16 T5 keeps wo in float32.
        casts = isinstance(weight, Tensor) and weight.dtype not in (gate.dtype, torch.int8)
        if does_nothing(mlp.dropout) and not casts:
            return gate_and_project(gate, up, mlp.wo, act=act)
        product = mlp.dropout(fusewise.gated_act(gate, up, act=act))
        return mlp.wo(product.to(weight.dtype) if casts else product)


class _TimmMLP(_GatedMLP):
    activation, between, output = "act", ("drop1", "norm"), "fc2"

    @staticmethod
    def finish(mlp: Any, x: Tensor, up: Tensor | None, **options: Any) -> Tensor:
        if does_nothing(mlp.drop1) and does_nothing(mlp.norm):
            return mlp.drop2(gate_and_project(x, up, mlp.fc2, **options))
        return mlp.drop2(mlp.fc2(mlp.norm(mlp.drop1(fusewise.gated_act(x, up, **options)))))

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        miniature.drop2 = nn.Identity()
        return super().init_probe(miniature, samples)


class TimmSwiGLU(_TimmMLP):
    classes = ("timm.layers.mlp.SwiGLU",)
    inputs = ("fc1_g", "fc1_x")

    @staticmethod
    def forward(mlp: Any, x: Tensor) -> Tensor | None:
        if (act := gate_act_of(mlp.act)) is None:
            return None
        return _TimmMLP.finish(mlp, mlp.fc1_g(x), mlp.fc1_x(x), act=act)


class TimmGluMlp(_TimmMLP):
    classes = ("timm.layers.mlp.GluMlp",)
    inputs = ("fc1",)

    @staticmethod
    def forward(mlp: Any, x: Tensor) -> Tensor | None:
        if (act := gate_act_of(mlp.act)) is None:
            return None
        return _TimmMLP.finish(
            mlp, mlp.fc1(x), None, act=act, swap=mlp.gate_last, dim=mlp.chunk_dim
        )


class DiffusersSwiGLU(GateRule):
    classes = ("diffusers.models.activations.SwiGLU",)
    activation = "activation"

    @staticmethod
    def forward(module: Any, x: Tensor) -> Tensor | None:
        if (act := gate_act_of(module.activation)) is None:
            return None
        return fusewise.gated_act(module.proj(x), act=act, swap=True)

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        return _init_projection(miniature, samples)


class _DiffusersGelu(Rule):
    assumes = ("gelu",)

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        return _init_projection(miniature, samples)


class DiffusersGEGLU(_DiffusersGelu):
    classes = ("diffusers.models.activations.GEGLU",)
    op = "gated_act, gelu"

    @staticmethod
    def forward(module: Any, x: Tensor) -> Tensor:
        return fusewise.gated_act(module.proj(x), act="gelu", swap=True)


class DiffusersGELU(_DiffusersGelu):
    classes = ("diffusers.models.activations.GELU",)
    op = "gelu"

    @staticmethod
    def forward(module: Any, x: Tensor) -> Tensor:
        return fusewise.gelu(module.proj(x), module.approximate)


def _init_projection(miniature: Any, samples: Samples) -> Tensor:
    miniature.proj = samples.linear(HIDDEN, 2 * INNER)
    return samples.tokens()

"""The experts and the router of transformers' mixtures of experts.

transformers runs experts with grouped or batched matrix products and calls `_apply_gate` between
them, or, as its "eager" implementation, in the loop that is their class's own forward.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusewise

from .._submodules import is_stock_tensor
from .activations import GateRule, gate_act_of
from .rule import HIDDEN, INNER, TOKENS, Rule, Samples, in_transformers


class MixtralExperts(GateRule):
    classes = in_transformers(
        "Experts", mixtral="Mixtral", qwen3_moe="Qwen3Moe", deepseek_v3="DeepseekV3"
    )
    # Their loop has the gate written out.
    replaces = ("forward", "_apply_gate")
    activation = "act_fn"

    @staticmethod
    def _apply_gate(experts: Any, packed: Tensor) -> Tensor | None:
        act = gate_act_of(experts.act_fn)
        return None if act is None else fusewise.gated_act(packed, act=act)

    @staticmethod
    def forward(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
        if experts.config._experts_implementation not in ("eager", None):
            return None
        if (act := gate_act_of(experts.act_fn)) is None:
            return None
        # A quantised weight is a tensor subclass, which may not come apart into its experts.
        if not (is_stock_tensor(experts.gate_up_proj) and is_stock_tensor(experts.down_proj)):
            return None
        # Sorted by expert, each one's tokens are a slice. An index past the last expert marks a
        # token that another rank serves.
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount().tolist()
        total = torch.zeros_like(x)
        for picks, gate_up, down in zip(
            order.split(counts), experts.gate_up_proj, experts.down_proj, strict=False
        ):
            if len(picks) == 0:
                continue
            tokens = picks // chosen.shape[1]
            y = fusewise.gated_linear(F.linear(x[tokens], gate_up), None, down, act=act)
            total.index_add_(0, tokens, (y * weights.flatten()[picks, None]).to(total.dtype))
        return total

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        miniature.config = SimpleNamespace(_experts_implementation="eager")
        miniature.num_experts = 3
        miniature.gate_up_proj = samples.normal(3, 2 * INNER, HIDDEN)
        miniature.down_proj = samples.normal(3, HIDDEN, INNER)
        return samples.tokens(2 * INNER)

    def exercise(self, call: Callable[..., Any], x: Tensor) -> Tensor:
        chosen = torch.arange(2 * TOKENS).view(TOKENS, 2) % 3
        weights = x[:, HIDDEN : HIDDEN + 2].sigmoid()
        return torch.cat(
            [call("_apply_gate", x), call("forward", x[:, :HIDDEN], chosen, weights)], 1
        )


class GptOssExperts(Rule):
    classes = in_transformers("Experts", gpt_oss="GptOss")
    op = "swiglu_oai"
    replaces = ("_apply_gate",)
    assumes = ("forward",)

    @staticmethod
    def _apply_gate(experts: Any, packed: Tensor) -> Tensor:
        return fusewise.swiglu_oai(packed, alpha=experts.alpha, limit=experts.limit)

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        return samples.tokens(2 * INNER)

    def exercise(self, call: Callable[..., Any], x: Tensor) -> Tensor:
        return call("_apply_gate", x)


class DeepseekRouter(Rule):
    classes = in_transformers("TopkRouter", deepseek_v3="DeepseekV3")
    op = "sigmoid_topk"

    @staticmethod
    def forward(router: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = F.linear(x.view(-1, router.hidden_dim).float(), router.weight.float())
        weights, chosen = fusewise.sigmoid_topk(
            logits,
            router.e_score_correction_bias,
            k=router.top_k,
            groups=router.num_group,
            top_groups=router.topk_group,
            normalize=router.norm_topk_prob,
            scale=router.routed_scaling_factor,
        )
        # Autocast narrows the logits, and the original's weights with them.
        return logits, weights.to(logits.dtype), chosen

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        miniature.hidden_dim = HIDDEN
        miniature.weight = samples.normal(miniature.num_experts, HIDDEN) / HIDDEN**0.5
        miniature.e_score_correction_bias = samples.normal(miniature.num_experts).float() / 4
        return samples.normal(TOKENS, HIDDEN)

    def exercise(self, call: Callable[..., Any], x: Tensor) -> Tensor:
        # The original lists the chosen experts in no particular order.
        logits, weights, chosen = call("forward", x)
        return torch.cat([logits, torch.zeros_like(logits).scatter(1, chosen, weights)], 1)

"""The RMSNorms of transformers, which differ in where they round and in their result's dtype."""

from typing import Any

import torch
from torch import Tensor

import fusewise

from .rule import HIDDEN, Rule, Samples, in_transformers


class _Norm(Rule):
    op = "rms_norm"

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        miniature.weight = samples.normal(HIDDEN)
        return samples.tokens()


class LlamaNorm(_Norm):
    classes = in_transformers(
        "RMSNorm",
        llama="Llama",
        mistral="Mistral",
        mixtral="Mixtral",
        qwen2="Qwen2",
        qwen3="Qwen3",
        qwen3_moe="Qwen3Moe",
        phi3="Phi3",
        deepseek_v3="DeepseekV3",
    )

    @staticmethod
    def forward(norm: Any, x: Tensor) -> Tensor | None:
        weight, eps = norm.weight, norm.variance_epsilon
        if weight.dtype == x.dtype:
            return fusewise.rms_norm(x, weight, eps=eps, round_before_weight=True)
        # Here the weight does widen the result, as a float32 one does under autocast.
        if torch.promote_types(weight.dtype, x.dtype) != torch.float32:
            return None
        return fusewise.rms_norm(
            x, weight, eps=eps, round_before_weight=True, out_dtype=torch.float32
        )


class GemmaNorm(_Norm):
    classes = in_transformers("RMSNorm", gemma="Gemma", gemma2="Gemma2", gemma3="Gemma3")
    assumes = ("_norm",)

    @staticmethod
    def forward(norm: Any, x: Tensor) -> Tensor:
        return fusewise.rms_norm(x, norm.weight, eps=norm.eps, weight_offset=1.0)


class GptOssNorm(_Norm):
    classes = in_transformers("RMSNorm", gpt_oss="GptOss")

    @staticmethod
    def forward(norm: Any, x: Tensor) -> Tensor:
        return fusewise.rms_norm(x, norm.weight, eps=norm.variance_epsilon)


class T5Norm(_Norm):
    classes = in_transformers("LayerNorm", t5="T5")

    @staticmethod
    def forward(norm: Any, x: Tensor) -> Tensor | None:
        weight, eps = norm.weight, norm.variance_epsilon
        if weight.dtype == x.dtype:
            return fusewise.rms_norm(x, weight, eps=eps, round_before_weight=True)
        if torch.float64 in (weight.dtype, x.dtype):
            return None
        return fusewise.rms_norm(x, weight, eps=eps, out_dtype=weight.dtype)

"""Liger's kernels, for the ops that it has. Their backward, and RoPE, may write over its inputs."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .products import PRODUCTS


def version() -> str | None:
    try:
        return importlib.metadata.version("liger-kernel")
    except importlib.metadata.PackageNotFoundError:
        return None


class _Rope(torch.autograd.Function):
    """Liger rotates queries and keys together and in place, so it gets the two halves of x."""

    @staticmethod
    def rotate(kernel: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        from liger_kernel.ops import rope

        getattr(rope, kernel)(*x.chunk(2, 0 if len(x) > 1 else 1), cos[0], sin[0])
        return x.detach()

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _Rope.rotate("rope_forward", x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Rope.rotate("rope_backward", grad, *ctx.angles), None, None


def kernels() -> dict[str, Callable[..., Any]]:
    """By workload."""
    import torch.distributed.tensor  # noqa: F401 (Liger uses it without importing it)
    from liger_kernel.ops import fused_add_rms_norm, geglu, relu_squared, rms_norm, swiglu
    from liger_kernel.transformers import functional

    norm, add_norm = rms_norm.LigerRMSNormFunction, fused_add_rms_norm.LigerFusedAddRMSNormFunction
    return {
        "relu2": relu_squared.LigerReLUSquaredFunction.apply,
        "swiglu, packed": swiglu.LigerFusedGateUpSiLUMulFunction.apply,
        "swiglu, two tensors": swiglu.LigerSiLUMulFunction.apply,
        "geglu tanh, two tensors": geglu.LigerGELUMulFunction.apply,
        **dict.fromkeys(
            ("rms_norm", "rms_norm, wide", "rms_norm, heads"),
            lambda *inputs: norm.apply(*inputs, 1e-6),
        ),
        "add_rms_norm": lambda *inputs: add_norm.apply(*inputs, 1e-6),
        "layer_norm": lambda *inputs: functional.liger_layer_norm(*inputs, 1e-5),
        "rope": _Rope.apply,
        "cross_entropy, host included": functional.liger_cross_entropy,
        **{
            name: functional.liger_fused_linear_cross_entropy
            for name, workload in PRODUCTS.items()
            if workload.op == "linear_cross_entropy"
        },
    }

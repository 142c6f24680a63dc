"""Liger's kernels, for the ops that it has. Their backward may write over its inputs."""

import importlib.metadata
from collections.abc import Callable
from typing import Any


def version() -> str | None:
    try:
        return importlib.metadata.version("liger-kernel")
    except importlib.metadata.PackageNotFoundError:
        return None


def kernels() -> dict[str, Callable[..., Any]]:
    """By workload."""
    import torch.distributed.tensor  # noqa: F401 (Liger uses it without importing it)
    from liger_kernel.ops import fused_add_rms_norm, geglu, relu_squared, rms_norm, swiglu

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
    }

"""The contenders, each switched on as its users would do it."""

from dataclasses import dataclass
from typing import Any

import torch

from .workloads import FOR_FP8, WITH_LOGITS, WORKLOADS, Built, Workload


@dataclass(frozen=True)
class Contender:
    # The kinds of workload that it runs.
    kinds: tuple[str, ...]
    # The arguments of fusewise.patch and of Liger's patching, where they are called.
    patch: dict[str, Any] | None = None
    liger: dict[str, Any] | None = None
    # The name of torchao's FP8 recipe.
    torchao: str | None = None
    compiles: bool = False
    # Whether it replays CUDA graphs, which takes some steps to set in.
    replays: bool = False
    # The only workloads that it runs, of those kinds.
    only: tuple[str, ...] = ()

    def runs(self, workload: Workload) -> bool:
        if self.only and workload not in map(WORKLOADS.get, self.only):
            return False
        return workload.kind in self.kinds and not (self.compiles and workload.is_slow_to_compile)


_CAUSAL = ("causal training",)
_COMPILABLE = (*_CAUSAL, "training", "inference")
_ALL = (*_COMPILABLE, "generation", "small", "host", "cpu", "run")
_NO_LOGITS = {"keep_logits": False}

# In the order of a run. Liger is last, as it is the likeliest to use up its time limit.
CONTENDERS = {
    "eager": Contender(_ALL),
    "fusewise": Contender(_ALL, patch=_NO_LOGITS),
    "fusewise+graphs": Contender(
        (*_COMPILABLE, "generation", "small", "run"),
        patch=_NO_LOGITS | {"graphs": True},
        replays=True,
    ),
    "fusewise+fp8": Contender(_COMPILABLE, patch=_NO_LOGITS | {"fp8": True}),
    "fusewise+fp8+graphs": Contender(
        _COMPILABLE, patch=_NO_LOGITS | {"fp8": True, "graphs": True}, replays=True, only=FOR_FP8
    ),
    "fusewise-logits": Contender(_ALL, patch={}, only=WITH_LOGITS),
    "compile": Contender(_COMPILABLE, compiles=True),
    "compile-whole": Contender(("generation", "small"), compiles=True, replays=True),
    "compile+fusewise": Contender(_COMPILABLE, patch=_NO_LOGITS, compiles=True),
    "torchao": Contender(_COMPILABLE, torchao="tensorwise", compiles=True, only=FOR_FP8),
    "torchao-rows": Contender(_COMPILABLE, torchao="rowwise", compiles=True, only=FOR_FP8),
    "liger": Contender(_CAUSAL, liger={}),
    "liger-ce": Contender(
        _CAUSAL, liger={"cross_entropy": True, "fused_linear_cross_entropy": False}
    ),
}


def apply_liger(built: Built, options: dict[str, Any]) -> None:
    """What Trainer's use_liger_kernel calls. It changes transformers for the whole process."""
    import torch.distributed.tensor  # noqa: F401 (Liger uses it without importing it)
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model=built.model, **options)


def apply_torchao(built: Built, recipe: str) -> None:
    """To the blocks. For inference it stores the weights in FP8, but not those of modulations."""
    from torchao import float8, quantization

    for block in built.blocks:
        if built.model.training:
            config = float8.Float8LinearConfig.from_recipe_name(recipe)
            float8.convert_to_float8_training(block, config=config)
            continue
        scales = quantization.PerRow() if recipe == "rowwise" else quantization.PerTensor()
        quantization.quantize_(
            block,
            quantization.Float8DynamicActivationFloat8WeightConfig(granularity=scales),
            lambda module, name: isinstance(module, torch.nn.Linear) and "norm" not in name,
        )


def apply_compile(built: Built, workload: Workload, device: str, whole: bool) -> None:
    from torch._inductor import config

    # Otherwise a launch configuration chosen while the GPU was shared would be kept.
    config.autotune_local_cache = False
    # Only a trial compiles on the CPU, where Inductor would take minutes.
    backend = "inductor" if device == "cuda" else "aot_eager"
    if whole and workload.kind == "generation":
        built.model.generation_config.cache_implementation = "static"  # type: ignore[union-attr]
        return
    if whole:
        built.model.compile(backend=backend, mode="reduce-overhead" if device == "cuda" else None)
        return
    for block in built.blocks:
        block.compile(backend=backend)
    if workload.kind == "causal training":
        model: Any = built.model
        model.loss_function = torch.compile(model.loss_function, backend=backend)

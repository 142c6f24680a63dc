"""Loads the compiled library, once it is known to match this torch."""

import json
import os
from pathlib import Path
from typing import Any

import torch

_REBUILD = (
    "pip install --no-deps nvidia-cutlass==4.2.0.0 && "
    "pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation SOURCE "
    "(SOURCE is fusewise's folder, sdist or git URL)"
)


def _check_build() -> None:
    record = Path(__file__).with_name("_built_with.json")
    if not record.exists():
        raise ImportError(f"fusewise in {record.parent} has not been built. Run: {_REBUILD}")
    built_for = json.loads(record.read_text())["torch"]
    if built_for != str(torch.__version__):
        raise ImportError(
            f"fusewise was built for torch {built_for}, but this is torch {torch.__version__}. "
            f"Rebuild it: {_REBUILD}"
        )


_check_build()

from . import _C  # noqa: E402
from ._C import ModuleRules as ModuleRules  # noqa: E402
from ._C import Observer as Observer  # noqa: E402

declarations, fast_call, signature = _C.declarations, _C.fast_call, _C.signature
fingerprint_of_arguments, fingerprint_of_module = (
    _C.fingerprint_of_arguments,
    _C.fingerprint_of_module,
)
linears_node, gated_linear_node, forked_norm_node = _C.linears, _C.gated_linear, _C.forked_norm
gated_mlp_node, linear_act_node = _C.gated_mlp, _C.linear_act
low_rank_linear_node, narrowed = _C.low_rank_linear, _C.narrowed

if _isa := os.environ.get("FUSEWISE_CPU_ISA"):
    _C.use_cpu_isa(_isa)


if (_pdl := os.environ.get("FUSEWISE_PDL", "")) not in ("", "0", "1"):
    raise ValueError(f"fusewise: FUSEWISE_PDL is {_pdl!r}, but must be 0 or 1")
_C.allow_pdl(_pdl != "0")


def build_info() -> dict[str, Any]:
    """What this copy was built with, and the CPU instruction set in use.

    The keys are `torch`, `compiler`, `cuda` (the toolkit's version, or None),
    `cuda_architectures`, `cutlass` (its version, or None if `gated_mlp` has no kernels of its own),
    `cpu_isa` and `cpu_isas` (those that this processor runs).
    """
    return _C.build_info()

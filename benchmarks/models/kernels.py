"""Splits the device time of a step into matrix products, attention and glue."""

from collections.abc import Callable
from typing import Any

from fusewise._compare.profiles import KINDS, gpu_kernels, kind_of

LARGEST = 10


def profile(step: Callable[[], object]) -> dict[str, Any]:
    kernels = gpu_kernels(step)
    of_kind = {kind: [k for k in kernels if kind_of(k.name) == kind] for kind in KINDS}
    return {
        **{f"{kind}_ms": 1e3 * sum(k.seconds for k in each) for kind, each in of_kind.items()},
        "kernels": sum(kernel.calls for kernel in kernels),
        "largest_glue": [
            f"{1e3 * seconds:.2f} ms {calls}x {name[:130]}"
            for name, calls, seconds in of_kind["glue"][:LARGEST]
        ],
    }

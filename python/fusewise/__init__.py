"""Fused elementwise ops for PyTorch. Importing this registers `torch.ops.fusewise`."""

from typing import TYPE_CHECKING

from . import _fallback, _functions, _vmap, nn, reference
from ._extension import build_info
from ._gated_linear import gated_linear
from ._import_hook import after_import
from ._patching import PatchReport, patch, unpatch
from ._switch import unfused
from .export import decompose

# A function has the signature and the documentation of its reference formula.
if TYPE_CHECKING:
    from .reference import *
else:
    globals().update(_functions.FUNCTIONS)

__all__ = [
    "PatchReport",
    "build_info",
    "decompose",
    "gated_linear",
    "nn",
    "patch",
    "reference",
    "unfused",
    "unpatch",
]
__all__ += reference.__all__

_fallback.register()
_vmap.register()
after_import("torch.distributed.tensor", run="fusewise._dtensor")

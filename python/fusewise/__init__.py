"""Fused elementwise ops for PyTorch. Importing this registers `torch.ops.fusewise`."""

from typing import TYPE_CHECKING

__version__ = "0.3.0"

from torch import __version__ as _torch_version

from . import nn as nn
from . import reference as reference
from ._compare import Comparison as Comparison
from ._compare import compare as compare
from ._extension import build_info as build_info
from ._integrations import other_devices as _other_devices
from ._integrations import vmap as _vmap
from ._integrations.import_hook import after_import as _after_import
from ._loss_only import loss_only as loss_only
from ._ops import functions as _functions
from ._ops.unfused import unfused as unfused
from ._options import Act as Act
from ._options import GateOptions as GateOptions
from ._patching import PatchReport as PatchReport
from ._patching import graph_report as graph_report
from ._patching import patch as patch
from ._patching import unpatch as unpatch
from ._products.experts import gated_experts as gated_experts
from ._products.fp8 import fp8_linear as fp8_linear
from ._products.gated_linear import gated_linear as gated_linear
from ._products.gated_mlp import gated_mlp as gated_mlp
from ._products.linear_act import linear_act as linear_act
from ._products.loss import linear_cross_entropy as linear_cross_entropy
from ._products.loss import linear_cross_entropy_argmax as linear_cross_entropy_argmax
from .export import decompose as decompose

# A function has the signature and the documentation of its reference formula. A type checker
# cannot work out a computed `__all__`, and would hide what it does not find there.
if TYPE_CHECKING:
    from .reference._activations import *
    from .reference._arithmetic import *
    from .reference._experts import *
    from .reference._gated import *
    from .reference._images import *
    from .reference._loss import *
    from .reference._norms import *
    from .reference._quantised import *
    from .reference._rotary import *
else:
    globals().update(_functions.FUNCTIONS)
    __all__ = ["build_info", "decompose", "nn", "reference", "unfused"]
    __all__ += ["gated_experts", "gated_linear", "gated_mlp", "linear_act", "linear_cross_entropy"]
    __all__ += ["fp8_linear", "linear_cross_entropy_argmax", "loss_only"]
    __all__ += ["Act", "GateOptions", "PatchReport", "graph_report", "patch", "unpatch"]
    __all__ += ["Comparison", "compare"]
    __all__ += reference.__all__

_other_devices.register()
_vmap.register()
_after_import("torch.distributed.tensor", run="fusewise._integrations.dtensor")
_after_import("torch.utils.flop_counter", run="fusewise._integrations.flops")
_after_import("torch._inductor.config", run="fusewise._integrations.compile_cache")
if _torch_version < "2.12":
    _after_import("torch._inductor.graph", run="fusewise._integrations.aot_inductor")

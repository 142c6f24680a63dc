"""Every op in plain PyTorch, with the same arguments, errors and rules for kinks and infinities."""

from . import _activations, _arithmetic, _gated
from ._activations import *
from ._arithmetic import *
from ._gated import *

__all__: list[str] = []
__all__ += _activations.__all__
__all__ += _gated.__all__
__all__ += _arithmetic.__all__

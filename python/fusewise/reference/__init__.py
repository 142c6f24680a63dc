"""Every op in plain PyTorch, with the same arguments, errors and rules for kinks and infinities."""

from typing import TYPE_CHECKING

from . import _activations, _arithmetic, _gated
from ._activations import *
from ._arithmetic import *
from ._gated import *

# A type checker cannot work out a computed list, and would take it to be empty.
if TYPE_CHECKING:
    __all__: list[str]
else:
    __all__ = [name for module in (_activations, _gated, _arithmetic) for name in module.__all__]

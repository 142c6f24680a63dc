"""Every op in plain PyTorch, with the same arguments, errors and rules for kinks and infinities.

A formula finishes before it writes to `out`, so it does not refuse an `out` that overlaps an input.
"""

from typing import TYPE_CHECKING

from . import (
    _activations,
    _arithmetic,
    _experts,
    _gated,
    _images,
    _loss,
    _norms,
    _quantised,
    _rotary,
)
from ._activations import *
from ._arithmetic import *
from ._experts import *
from ._gated import *
from ._images import *
from ._loss import *
from ._norms import *
from ._quantised import *
from ._rotary import *

# A type checker cannot work out a computed list, and would take it to be empty.
if TYPE_CHECKING:
    __all__: list[str]
else:
    _MODULES = (
        _activations,
        _gated,
        _arithmetic,
        _quantised,
        _norms,
        _images,
        _rotary,
        _experts,
        _loss,
    )
    __all__ = [name for module in _MODULES for name in module.__all__]

"""Stand-ins that can pass through a dropout which does nothing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusewise

from ..._submodules import does_nothing
from ..formulas.neighbours import Scaled


class Gated(NamedTuple):
    """A gate that has not run yet."""

    x: Tensor
    up: Tensor | None
    options: dict[str, Any]

    @property
    def dtype(self) -> torch.dtype:
        return self.options["out_dtype"]

    def run(self) -> Tensor:
        return fusewise.gated_act(self.x, self.up, **self.options)

    def to(self, *args: Any, **keywords: Any) -> Tensor:
        return self.run().to(*args, **keywords)


def pass_through(dropout: Any, x: Any) -> Any:
    if isinstance(x, (Gated, Scaled)):
        return x if does_nothing(dropout) else dropout(x.run())
    return dropout(x)

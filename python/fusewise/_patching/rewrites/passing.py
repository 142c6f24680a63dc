"""Stand-ins that can pass through a dropout which does nothing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusewise

from ..._options import Act
from ..._products.linear_act import unchecked_linear_act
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


class Activated(NamedTuple):
    """A linear layer and its activation, which have not run yet."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    act: Act
    beta: float

    def run(self) -> Tensor:
        return unchecked_linear_act(*self)


def pass_through(dropout: Any, x: Any) -> Any:
    if isinstance(x, (Gated, Activated, Scaled)):
        return x if does_nothing(dropout) else dropout(x.run())
    return dropout(x)

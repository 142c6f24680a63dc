"""Dropouts that do nothing, and the stand-ins that can pass through them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import fusewise

from ..._options import Act
from ..._products.linear_act import unchecked_linear_act
from ..._submodules import does_nothing
from ..formulas.neighbours import Scaled
from .body import Body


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


def rewrite(body: Body) -> None:
    """Calling a dropout that does nothing takes as long as launching a kernel."""
    if any(site.op for site in body.sites):
        for call, _ in list(body.calls("dropout")):
            body.replace(call, pass_through, call.func, call.args[0])


def pass_through(dropout: Any, x: Any) -> Any:
    if isinstance(x, (Gated, Activated, Scaled)):
        return x if does_nothing(dropout) else dropout(x.run())
    # An exported graph must keep the dropout, since it may be switched to training.
    is_skipped = type(x) is Tensor and not is_dynamo_compiling() and does_nothing(dropout)
    return x if is_skipped else dropout(x)

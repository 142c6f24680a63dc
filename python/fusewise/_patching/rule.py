"""What `patch` needs to know about one kind of module."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._compat import parameters_of

# The sizes of a probe's miniature module.
TOKENS, HIDDEN, INNER = 12, 16, 24


def path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def in_transformers(suffix: str, **prefixes: str) -> tuple[str, ...]:
    """Class paths, from each family's folder and the start of its class names."""
    return tuple(
        f"transformers.models.{family}.modeling_{family}.{prefix}{suffix}"
        for family, prefix in prefixes.items()
    )


class Samples:
    """Repeatable random values that leave the global generator alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def tokens(self, width: int = HIDDEN) -> Tensor:
        """Rows from small enough to show an eps to large enough to reach a clamp."""
        sizes = torch.logspace(-3.5, 2, TOKENS, dtype=torch.float64)
        return self.normal(TOKENS, width) * sizes[:, None]

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        linear = nn.Linear(inputs, outputs, device="meta")
        # Set directly, since loaders patch register_parameter to put weights on the meta device.
        parameters_of(linear)["weight"] = nn.Parameter(self.normal(outputs, inputs) / inputs**0.5)
        parameters_of(linear)["bias"] = nn.Parameter(self.normal(outputs))
        return linear


class Rule:
    """A subclass lists the classes that it knows, and has a fused version of each of `replaces`.

    A fused method is static. It takes the module and the tensors of a usual call, and returns None
    to leave this call to the original. It reads eps, limits and the like from the module each time.
    """

    classes: ClassVar[tuple[str, ...]]
    """Paths, so that no library has to be imported."""
    op: ClassVar[str]
    replaces: ClassVar[tuple[str, ...]] = ("forward",)
    assumes: ClassVar[tuple[str, ...]] = ()
    """Other methods whose meaning the fused ones take for granted."""
    activation: ClassVar[str | None] = None
    """The name of the submodule that becomes part of the fused gate."""

    def unsupported_reason(self, module: Any) -> str | None:
        """Why this instance cannot be fused, if so."""
        return None

    def describe(self, module: Any) -> str:
        return self.op

    def init_probe(self, miniature: Any, samples: Samples) -> Tensor:
        """Gives small weights to a copy of the module that has none, and returns an input."""
        raise NotImplementedError

    def exercise(self, call: Callable[..., Any], x: Tensor) -> Tensor:
        """What the probe compares. `call(name, *args)` runs the original or the fused method."""
        return call("forward", x)

"""What each op declares about its operands (csrc/call/declaration.h)."""

from typing import Literal, NamedTuple

from .._extension import declarations

Role = Literal["data", "broadcast", "broadcast_to", "per_column", "per_row", "per_tensor", "index"]


class Declaration(NamedTuple):
    inputs: dict[str, Role]
    results: dict[str, Role]
    """By their keywords in the `out` overload; a backward op's by the inputs they belong to."""
    has_out: bool
    reduced_axis: int
    """Counted from the end, or 0 for none. 1 stands for all but the first."""
    keepdim: bool
    differentiable: bool
    has_gate: bool
    """Whether the first input may hold both of a gate's, when the second is None."""
    backward_of: str
    composite: bool
    """Whether it only calls other ops, and so needs no rules of its own."""

    @property
    def outs(self) -> tuple[str, ...]:
        return tuple(self.results) if self.has_out else ()

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the parameters that take tensors."""
        return (*self.inputs, "out", *self.outs)

    @property
    def data(self) -> tuple[str, ...]:
        return tuple(name for name, role in self.inputs.items() if role in ("data", "broadcast"))


# By NAME, or by NAME.OVERLOAD. An overload with `out` has the declaration of the one without.
DECLARATIONS = {name: Declaration(**fields) for name, fields in declarations().items()}

"""What code computes, as a graph of terms.

The arguments of a term are terms or Python constants. `(x * 2).mean(-1)` is

    Term("mean", (Term("mul", (Term("input", ("x",)), 2)), -1, False))

There are three kinds. An *option* is what the module holds, such as `self.eps` or a weight, and has
a `value`. An *input* is a variable from before the stretch. A *step* is computed from others.
"""

import ast
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

UNKNOWN: Any = object()
METADATA = ("dtype", "shape", "ndim", "device", "is_cuda")


class Operator(NamedTuple):
    op: str
    function: str
    """Its name in the module `operator`."""
    text: str


OPERATORS: dict[type, Operator] = {
    ast.Add: Operator("add", "add", "{0} + {1}"),
    ast.Sub: Operator("sub", "sub", "{0} - {1}"),
    ast.Mult: Operator("mul", "mul", "{0} * {1}"),
    ast.Div: Operator("div", "truediv", "{0} / {1}"),
    ast.FloorDiv: Operator("//", "floordiv", "{0} // {1}"),
    ast.Mod: Operator("%", "mod", "{0} % {1}"),
    ast.Pow: Operator("pow", "pow", "{0} ** {1}"),
    ast.MatMult: Operator("matmul", "matmul", "{0} @ {1}"),
    ast.USub: Operator("neg", "neg", "-{0}"),
    ast.Invert: Operator("invert", "invert", "~{0}"),
    ast.Eq: Operator("==", "eq", "{0} == {1}"),
    ast.NotEq: Operator("!=", "ne", "{0} != {1}"),
    ast.Lt: Operator("<", "lt", "{0} < {1}"),
    ast.LtE: Operator("<=", "le", "{0} <= {1}"),
    ast.Gt: Operator(">", "gt", "{0} > {1}"),
    ast.GtE: Operator(">=", "ge", "{0} >= {1}"),
    ast.Is: Operator("is", "is_", "{0} is {1}"),
    ast.IsNot: Operator("is not", "is_not", "{0} is not {1}"),
}
ARITHMETIC = ("add", "sub", "mul", "div", "//", "%", "pow", "matmul")
_TESTS = ("is", "is not", "in", "not in", "==", "!=", "<", "<=", ">", ">=", "not")
_SYNTAX = {operator.op: operator.text for operator in OPERATORS.values()}
_SYNTAX |= {"in": "{0} in {1}", "not in": "{0} not in {1}", "not": "not {0}"}
_SYNTAX |= {"star": "*{0}", "getitem": "{0}[{1}]"}
_PLAIN = (bool, int, float, str, torch.dtype, enum.Enum)
_positions = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    op: Any
    """A name, or the function that the term calls."""
    args: tuple[Any, ...]
    """In the one form that patterns match, however the source spelt them."""
    text: str
    """The source's own spelling, as a format of the `operands`."""
    operands: tuple[Any, ...]
    is_data: bool = False
    """False if it is known to be no tensor."""
    value: Any = UNKNOWN
    line: int = 0
    module: tuple[str, ...] = ()
    """The path to the submodule whose code has this step."""
    position: int = dataclasses.field(default_factory=_positions.__next__)
    key: int = 0
    """Equal for terms that compute the same."""
    fusion: "Fused | None" = None

    def __post_init__(self) -> None:
        sources = [arg.needs_inputs for arg in self.args if isinstance(arg, Term)]
        self.needs_inputs: bool = self.value is UNKNOWN and (self.op == "input" or any(sources))
        self.key = self.key or hash(tuple(map(key_of, (self.op, *self.args))))

    def spelt(self, text: str, *operands: Any) -> "Term":
        self.text, self.operands = text, operands
        return self

    def now(self, value: Any) -> "Term":
        """Makes it an option, whose value is this at present."""
        self.value, self.needs_inputs = value, False
        self.is_data = isinstance(value, torch.Tensor)
        return self

    def become(self, other: "Term") -> None:
        """Everything that uses this term now gets the same value from the other's computation."""
        self.op, self.args, self.fusion = other.op, other.args, other.fusion
        self.spelt(other.text, *other.operands)


@dataclasses.dataclass
class Fused:
    """What a call of a fused op has beyond its arguments. The call gives None to refuse them."""

    label: str | None
    """Its name in the report. None if it is worth running only as part of a larger fusion."""
    fallback: Term
    conditions: tuple[Term, ...]
    dtype: Any
    modules: frozenset[tuple[str, ...]]
    fp8_layers: dict[tuple[str, ...], int] = dataclasses.field(default_factory=dict)
    """The layers that it runs in FP8, and from how many tokens."""


def term(op: Any, *args: Any, is_data: bool | None = None) -> Term:
    """An operator, a tuple, a tensor's method, or a call of the function `op`."""
    places = [f"{{{index}}}" for index in range(len(args))]
    if callable(op):
        text = f"{{{len(args)}}}({', '.join(places)})"
        return Term(op, args, text, (*args, op), bool(is_data))
    if op in ("tuple", "list"):
        items = "".join(f"{place}, " for place in places)
        text = f"({items})" if op == "tuple" else f"[{items}]"
    else:
        text = _SYNTAX.get(op) or f"{{0}}.{op}({', '.join(places[1:])})"
    if is_data is None:
        sources = args[:1] if op == "getitem" else () if op in _TESTS else args
        is_data = any(map(may_be_tensor, sources))
    return Term(op, args, text, args, is_data)


def call(function: Any, *args: Any, **keywords: Any) -> Term:
    """A step that gives a tensor."""
    return term(function, *args, *keywords.values(), is_data=True).spelt(
        f"{{0}}({argument_list(1, args, keywords)})", function, *args, *keywords.values()
    )


def argument_list(first: int, args: Iterable[Any], keywords: Iterable[str]) -> str:
    """The format for operands from number `first` on. The keyword `**` unpacks a dict."""
    prefixes = [*("" for _ in args), *(name if name == "**" else f"{name}=" for name in keywords)]
    return ", ".join(f"{prefix}{{{index}}}" for index, prefix in enumerate(prefixes, first))


def attribute(owner: Any, name: str, value: Any = UNKNOWN) -> Term:
    is_data = isinstance(value, torch.Tensor)
    return Term("attr", (owner, name), f"{{0}}.{name}", (owner,), is_data, value)


def key_of(value: Any) -> Any:
    if isinstance(value, Term):
        return value.key
    if type(value) is str:
        return (value,)
    return repr(value) if is_plain(value) else id(value)


def has_op(value: Any, *ops: Any) -> bool:
    return isinstance(value, Term) and value.op in ops


def may_be_tensor(value: Any) -> bool:
    return isinstance(value, Term) and value.is_data


def present(value: Any) -> Any:
    """A constant itself, an option's value, or UNKNOWN."""
    return value.value if isinstance(value, Term) else value


def is_step(value: Any) -> bool:
    return isinstance(value, Term) and value.value is UNKNOWN and value.op != "input"


def is_plain(value: Any) -> bool:
    """Whether operators on it are known to run no code of the user's."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_plain, value))
    return value is None or value is ... or isinstance(value, _PLAIN)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def subterms(values: Iterable[Any], enters: Callable[[Term], bool] = bool) -> Iterator[Term]:
    """Each once, without looking inside those that it does not enter."""
    pending, seen = list(values), set()
    while pending:
        if isinstance(value := pending.pop(), Term) and value not in seen:
            seen.add(value)
            yield value
            pending += value.args if enters(value) else ()


def substituted(value: Any, new: dict[Term, Any], enters: Callable[[Term], bool]) -> Any:
    """A copy with other terms in place of the keys of `new`, to which it adds what it copies."""
    if not isinstance(value, Term):
        return value
    if value not in new and enters(value):
        fusion = value.fusion
        of_fusion = (fusion.fallback, fusion.dtype, *fusion.conditions) if fusion else ()
        parts = value.args, value.operands, of_fusion
        args, operands, more = (tuple(substituted(v, new, enters) for v in p) for p in parts)
        if fusion:
            fusion = dataclasses.replace(
                fusion, fallback=more[0], dtype=more[1], conditions=more[2:]
            )
        is_same = (args, operands, more) == parts
        changes: Any = {"args": args, "operands": operands, "fusion": fusion}
        new[value] = value if is_same else dataclasses.replace(value, **changes)
    return new.get(value, value)

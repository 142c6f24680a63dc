"""Turns terms back into a Python function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..._compat import parameter
from . import vocabulary
from .reader import SELF
from .terms import Term

_SYNTAX = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} / {})",
    "pow": "({} ** {})",
    "either": "({} | {})",
    "neg": "(-{})",
    "invert": "(~{})",
    "not": "(not {})",
    "star": "*{}",
    "getitem": "{}[{}]",
    "slice": "slice({}, {}, {})",
    **{op: f"({{}} {op} {{}})" for op in ("//", "is", "is not", "in", "==", "!=")},
    **{op: f"({{}} {op} {{}})" for op in ("<", "<=", ">", ">=")},
}
Case = tuple[Sequence[Term], Term]


def _with_item(tensor: Any, index: Any, value: Any) -> Any:
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


class _Writer:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []

    def constant(self, value: Any) -> str:
        if value is None or value is ... or type(value) in (bool, int, str):
            return repr(value)
        for name, known in self.constants.items():
            if known is value:
                return name
        label = "".join(filter(str.isalnum, getattr(value, "__name__", "constant")))
        self.constants[name := f"_{label}_{len(self.constants)}"] = value
        return name

    def expression(self, value: Any, computed: dict[Term, str] | None = None) -> str:
        """With `computed`, each term gets a statement of its own, and is computed once."""
        if not isinstance(value, Term):
            return self.constant(value)
        if value.op == "input":
            return value.args[0]
        if computed is not None and value in computed:
            return computed[value]
        text = self._spell(value, [self.expression(argument, computed) for argument in value.args])
        if computed is None or value.op == "star":
            return text
        computed[value] = f"_{len(computed)}"
        self.lines.append(f"        {computed[value]} = {text}")
        return computed[value]

    def _spell(self, value: Term, args: list[str]) -> str:
        if value.op in _SYNTAX:
            return _SYNTAX[value.op].format(*args)
        if value.op == "attr" and value.args[0] == SELF and value.args[1] in ("weight", "bias"):
            return f"{self.constant(parameter)}({', '.join(args)})"
        if value.op in ("attr", "global"):
            return f"{args[0]}.{value.args[1]}"
        if value.op == "setitem":
            return f"{self.constant(_with_item)}({', '.join(args)})"
        if value.op == "tuple":
            return f"({''.join(f'{item}, ' for item in args)})"
        if value.op == "call":
            return f"{args[0]}({', '.join(args[1:])})"
        if hasattr(vocabulary.torch.Tensor, value.op) and value.op != "relu":
            return f"{args[0]}.{value.op}({', '.join(args[1:])})"
        return f"{self.constant(vocabulary.function_of(value.op))}({', '.join(args)})"


def function_of(signature: inspect.Signature, cases: Sequence[Case]) -> Callable[..., Any]:
    """A function that gives the first value that is not None, of a case whose conditions hold."""
    writer = _Writer()
    for conditions, value in cases:
        tests = [writer.expression(condition) for condition in dict.fromkeys(conditions)]
        writer.lines.append(f"    if {' and '.join(tests) or True}:")
        result = writer.expression(value, {})
        writer.lines.append(f"        if {result} is not None: return {result}")
    parameters = signature.parameters.values()
    bare = inspect.Signature([inspect.Parameter(p.name, p.kind) for p in parameters])
    body = "\n ".join([f" def prepare{bare}:", *writer.lines, "return prepare"])
    namespace: dict[str, Any] = {}
    exec(f"def enclosing({', '.join(writer.constants)}):\n{body}", globals(), namespace)
    function = namespace["enclosing"](**writer.constants)
    optional = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
    return function

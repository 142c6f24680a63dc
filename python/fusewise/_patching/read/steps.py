"""The record of one way through a stretch: its steps, and the conditions under which it is taken.

The conditions are checked before the first step, so they may read only the stretch's inputs.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._products.checks import FLOAT_DTYPES
from .dtypes import is_dtype_of_tensor, without
from .shapes import with_sizes_foreseen
from .source import Unsupported
from .terms import Term, attribute, has_op, is_step, may_be_tensor, present, subterms, term
from .vocabulary import ALIASES, VIEWS

_MOST_BRANCHES = 8
_OF_SEVERAL_RESULTS = ("tuple", "list", "chunk", "split", "unbind", "topk")
_KEEP = {
    "device": ("linear", "to", "dropout", "rms_norm", "cat", "reshape", "unflatten"),
    "shape": ("to", "dropout"),
}


class Steps:
    def __init__(self, choices: Sequence[bool]) -> None:
        """The first branches go as `choices` says, and later ones are taken."""
        self.all: list[Term] = []
        self.effects: list[Term] = []
        """Those that must run, in this order, whether or not their results are used."""
        self.conditions: list[Term] = []
        self.branches: dict[int, bool] = {}
        self.overwritten: dict[Term, Term] = {}
        """Each tensor that was changed in place, and the step that did it."""
        self.inputs: dict[str, Term] = {}
        self.line: int = 0
        self.module: tuple[str, ...] = ()
        self._choices, self._aliased = choices, set[Term]()

    def declare(self, variables: Collection[str], numbers: Collection[str]) -> None:
        """The function's variables, and those among them that are known to hold no tensor."""
        self.variables, self._numbers = variables, numbers

    def input(self, name: str) -> Term:
        if name not in self.inputs:
            self.inputs[name] = Term("input", (name,), name, (), name not in self._numbers)
        return self.inputs[name]

    def add(self, step: Term) -> Term:
        # Some calls stand for several terms.
        for part in [*subterms([step], lambda part: not part.line)]:
            if is_step(part) and not part.line:
                part.line, part.module = self.line, self.module
        if step.op in ALIASES and not has_op(step.args[0], "topk"):
            self._aliased.add(step.args[0])
        elif step.op == "list":
            self._aliased.update(step.args)
        self.all.append(step)
        return step

    def add_effect(self, step: Term) -> Term:
        step.key = hash(("effect", step.position))
        self.effects.append(self.add(step))
        return step

    def metadata(self, tensor: Term, name: str) -> Term:
        """Of the earliest tensor that is sure to have the same, so that later ones may be fused."""
        self.require_type(tensor, Tensor)
        while has_op(tensor, *_KEEP.get(name, ())):
            source = tensor.args[0]
            if tensor.op == "cat":
                source = source.args[0] if has_op(source, "tuple", "list") and source.args else None
            if not may_be_tensor(source) or source.op == "star":
                break
            if tensor.op == "to" and tensor.args[1] is not torch.float32:
                break  # A cast that narrows is fused with the steps before it.
            tensor = source
        return self.add(attribute(tensor, name))

    def is_tensor(self, value: Any) -> bool:
        """Whether it is known to be a tensor or a tuple, and so not None."""
        return is_step(value) and value.is_data and not _is_given(value)

    # Changes in place.

    def overwrite(self, old: Any, new: Term, spelling: Term) -> Term:
        """For a step in place, on a tensor that the stretch made and of which it has no view."""
        is_top = has_op(old, "getitem") and has_op(old.args[0], "topk")
        is_new = self.is_tensor(old) and old.op not in (*ALIASES, *_OF_SEVERAL_RESULTS)
        is_own = is_top or is_new or old in self.overwritten.values()
        if not is_own or old in self._aliased:
            raise Unsupported("it works in place")
        step = term("to", new, attribute(old, "dtype")).spelt(spelling.text, *spelling.operands)
        self.overwritten[old] = self.add(step)
        return step

    def current(self, value: Any) -> Any:
        """What a variable that was set to this value holds by now."""
        while isinstance(value, Term) and value in self.overwritten:
            value = self.overwritten[value]
        if has_op(value, "tuple") and any(self.current(item) is not item for item in value.args):
            return term("tuple", *map(self.current, value.args))
        return value

    # Conditions.

    def require_type(self, value: Any, kinds: Any) -> None:
        """An input might be any object, whose methods only have the names of a tensor's."""
        if _is_given(value):
            self.conditions.append(term(isinstance, value, kinds))

    def require_float(self, dtype: Term) -> None:
        self.conditions.append(term("in", without(dtype, self.is_tensor), FLOAT_DTYPES))

    def unpack(self, value: Term, count: int) -> list[Term]:
        items = [term("getitem", value, index) for index in range(count)]
        if _is_given(value):
            self.require_type(value, (tuple, list))
            self.conditions.append(term("==", term(len, value), count))
        else:
            checked = term(_checked_tuple, value, count, is_data=value.is_data)
            for index, item in enumerate(items):
                item.spelt(item.text, checked, index)
        return list(map(self.add, items))

    def branch(self, condition: Term) -> bool:
        foreseen = without(with_sizes_foreseen(condition, self), self.is_tensor)
        if not isinstance(foreseen, Term):
            return bool(foreseen)
        if foreseen.key not in self.branches:
            for part in subterms([condition], lambda part: not part.is_data):
                if is_dtype_of_tensor(part) and self.is_tensor(part.args[0]):
                    # Only among floats is promotion as simple as `dtype_of` has it.
                    self.require_float(part)
            if (taken := len(self.branches)) == _MOST_BRANCHES:
                raise Unsupported("it has too many branches")
            choice = self._choices[taken] if taken < len(self._choices) else True
            self.branches[foreseen.key] = choice
            self.conditions.append(foreseen if choice else term("not", foreseen))
        return self.branches[foreseen.key]


def _checked_tuple(value: Any, count: int) -> Any:
    if len(value) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(value)}")
    return tuple(value)


def _is_given(value: Any) -> bool:
    """Whether it is an input, or an item of one."""
    while has_op(value, "getitem") and may_index_tuple(value.args[1]):
        value = value.args[0]
    return has_op(value, "input") and value.is_data


def may_index_tuple(index: Any) -> bool:
    """As far as is known before the stretch begins."""
    parts = index.args if has_op(index, slice) else [index]
    return index is not None and all(type(present(part)) in (int, type(None)) for part in parts)


def memory_of(value: Any, views: bool = False) -> Any:
    """The term that made the memory which a value may have, or with `views` is sure to have."""
    while has_op(value, *(VIEWS if views else ALIASES)) and may_be_tensor(value.args[0]):
        value = value.args[0]
    return value

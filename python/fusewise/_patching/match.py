"""Puts fused ops in place of the steps that they compute.

A fusion is a pattern, and a function that says what to call instead:

    @fusion("X * X.sigmoid()")
    def _silu(found):
        return found.call("silu", helper, found["X"], found.dtype)

The helper checks its operands as it runs. If it gives None, the steps run after all.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._products.autocast import autocasts
from .._products.checks import FLOAT_DTYPES
from .fp8_layers import Fp8
from .pattern import Match, Matcher, parse
from .read.dtypes import dtype_of, is_dtype_of_tensor, without
from .read.flow import Later, Names
from .read.reader import Reader
from .read.source import Unsupported
from .read.steps import memory_of
from .read.terms import (
    ARITHMETIC,
    Fused,
    Term,
    attribute,
    call,
    has_op,
    is_step,
    key_of,
    may_be_tensor,
    substituted,
    subterms,
    term,
)
from .read.vocabulary import VIEWS

# What the steps' result has for data that are not row-major: their strides, none, or others.
Layout = Literal["kept", "contiguous", "other"]
RETURNED = "return"
_DROPOUTS = ("dropout", "drop_path")
# How many of a product's first operands may come in autocast's dtype.
_FACTORS = {"linear": 1, "attention": 3, "attention_interface": 3}


class Surroundings(NamedTuple):
    """What the rest of the function does to a stretch's values."""

    later: Later
    changing: Names
    """The variables whose tensors it may change in place."""
    changing_inputs: Names
    """Also those whose tensors may have come from a caller that does."""
    branches: Names
    """Those that are set to the result of a submodule."""
    keep_logits: bool
    fp8: Fp8


class Graph:
    """One way through a stretch, as it is being fused."""

    def __init__(self, reader: Reader, outputs: dict[str, Any], around: Surroundings) -> None:
        """`outputs` has the values of the variables that are needed later, and what is RETURNED."""
        self.facts, self.outputs, self.around = reader.facts, outputs, around
        self.effects, self._overwritten = list(reader.steps.effects), reader.steps.overwritten
        """They must run. So must a step whose result is not used, since it may raise."""
        needed = set(subterms([*outputs.values(), *self.effects]))
        for step in reversed(reader.steps.all):
            if step.is_data and step not in needed and step.op not in (*VIEWS, "tuple", "list"):
                self.effects.append(step)
                needed.update(subterms([step], lambda part: part not in needed))
        self.ordered = {*reader.steps.effects, *self._overwritten.values()}
        """The steps that may not change places with others."""
        self.notes: list[tuple[tuple[str, ...], str]] = []
        """Why something is not fused, by the submodule that has it."""
        self.steps: list[Term] = []
        self.users: dict[Term, list[Term]] = {}
        self.survey()

    def survey(self) -> None:
        """Finds the steps that are still needed, and what uses each."""
        terms = list(subterms([*self.outputs.values(), *self.effects]))
        self.steps = sorted(filter(is_step, terms), key=lambda step: step.position)
        self.users = defaultdict(list)
        for user in self.steps:
            for operand in filter(lambda value: isinstance(value, Term), user.args):
                self.users[operand].append(user)

    def names_of(self, value: Term) -> list[str]:
        return [name for name, output in self.outputs.items() if output is value]

    def is_used_outside(self, step: Term, inner: set[Term]) -> bool:
        """Its dtype or shape count too, unless only the inner steps use those."""
        return (
            bool(self.names_of(step))
            or (step in self.effects and not (step.op in _DROPOUTS and step in inner))
            or any(
                user not in inner and (user.is_data or self.is_used_outside(user, inner))
                for user in self.users[step]
            )
        )

    def may_change_later(self, value: Term) -> bool:
        """Whether unknown code may change its memory in place."""
        memory = memory_of(value)
        names = [name for name, output in self.outputs.items() if memory_of(output) is memory]
        if memory.op == "input":
            return not self.around.changing_inputs.isdisjoint([*names, *memory.args])
        return not self.around.changing.isdisjoint(names)

    def is_overwritten(self, operands: Iterable[Any], inner: set[Term]) -> bool:
        """The one rule for changes in place: no other step makes one to a fusion's operand."""
        first = min(step.position for step in inner if step.is_data)
        changed = {
            memory_of(old)
            for old, step in self._overwritten.items()
            if step.position > first and step not in inner
        }
        return any(memory_of(operand) in changed for operand in operands if may_be_tensor(operand))

    def changes_order(self, inner: set[Term], position: int) -> bool:
        """Whether a dropout among these would pass an ordered step, if it ran at `position`."""
        places = [step.position for step in inner if step.op in _DROPOUTS]
        first, last = min([position, *places]), max([position, *places])
        return any(first < step.position < last for step in self.ordered - inner)

    def fuse_steps(self, label: str, new: Term, last: Term, inner: set[Term]) -> bool:
        """For a fusion that no pattern can spell. No inner step but the last has another use."""
        operands = subterms(new.args, lambda part: has_op(part, "tuple"))
        if self.is_overwritten(operands, inner):
            return False
        self.fuse(label, new, [last], inner, dtype=_foreseen_dtype(last, inner))
        return True

    def fuse(
        self,
        label: str | None,
        new: Term,
        results: Sequence[Term],
        inner: Iterable[Term],
        conditions: Sequence[Term] = (),
        dtype: Any = None,
    ) -> None:
        """Lets the call `new` compute the results, as a tuple if there are several."""
        first = min(result.position for result in results)
        copies: dict[Term, Any] = {}
        for result in sorted(results, key=lambda step: step.position):
            own = substituted(result, copies, lambda step: step.position >= first)
            copies[result] = copy.copy(own)
        unfused = [copies[result] for result in results]
        steps = [step for step in inner if step.is_data]
        earlier = [step.fusion for step in steps if step.fusion]
        new.fusion = Fused(
            label,
            unfused[0] if len(unfused) == 1 else term("tuple", *unfused),
            (*conditions, *(c for fused in earlier for c in fused.conditions)),
            dtype,
            frozenset(step.module for step in steps).union(*(fused.modules for fused in earlier)),
        )
        new.line, new.position = results[0].line, first
        if dropouts := [step for step in steps if step.op in _DROPOUTS and step in self.ordered]:
            drawing = results[0] if len(results) == 1 else new
            self.effects = [*(step for step in self.effects if step not in dropouts), drawing]
            self.ordered = self.ordered.difference(dropouts) | {drawing}
        for index, result in enumerate(results):
            result.become(new if len(results) == 1 else term("getitem", new, index))


class Found:
    """A match. `found["X"]` is what the variable X stands for, or None if there is none."""

    def __init__(self, graph: Graph, root: Term, match: Match) -> None:
        self.graph, self.root, self._match = graph, root, match
        self.inner = {root, *match.inner}
        self.results = [root]
        """The steps that the helper computes. Others may be added, which are used elsewhere."""
        self.label: str | None = None

    def __getitem__(self, name: str) -> Any:
        return self._match.variables.get(name)

    def constant(self, name: str, default: Any = None) -> Any:
        """A variable that stands for a number or the like. The guard sees that it stays so."""
        return default if self[name] is None else self.graph.facts.constant(self[name])

    def require(self, holds: object, reason: str = "") -> None:
        """The report gives the reason, if there is one."""
        if not holds:
            if reason:
                self.graph.notes.append((self.root.module, reason))
            raise Unsupported(reason)

    def is_weight(self, name: str) -> bool:
        """Whether it is absent, or made of the module's own tensors alone."""
        return self[name] is None or (may_be_tensor(self[name]) and not self[name].needs_inputs)

    @property
    def is_for_products(self) -> bool:
        """Whether only linear layers and attention read the result, and so autocast narrows it."""
        y, users = self.root, self.graph.users[self.root]
        is_other = (y in user.args[_FACTORS.get(user.op, 0) :] for user in users)
        return bool(users) and not any(is_other) and not self.graph.names_of(y)

    @property
    def dtype(self) -> Any:
        """The result's, or None if it is that of X."""
        dtype = dtype_of(self.root, self.inner.__contains__)
        return None if key_of(dtype) == attribute(self["X"], "dtype").key else dtype

    @property
    def layout(self) -> Layout:
        """In PyTorch, the first operand of a step decides the order of its result in memory."""
        step = self.root
        while step in self.inner and step.needs_inputs:
            if step.op in ("cat", "stack", "layer_norm", "rms_norm"):
                return "contiguous"
            if step.op == "mean":
                return "other"
            operands = step.args if step.op in ARITHMETIC else step.args[:1]
            step = next((x for x in operands if may_be_tensor(x) and x.needs_inputs), step.args[0])
        return "kept" if key_of(memory_of(step)) == key_of(memory_of(self["X"])) else "other"

    def saved(self, name: str, *savers: str) -> Any:
        """An operand that the op keeps for backward: a copy, if only that is safe from change.

        `savers` are steps that would keep it too, so that no model that trains changes it.
        """
        x = self[name]
        users = self.graph.users[x] if may_be_tensor(x) else ()
        ops = {user.op for user in users if user in self.inner}
        if not users or ops.intersection(savers) or not self.graph.may_change_later(x):
            return x
        if ops & {"layer_norm", "group_norm"}:
            return call(copy_for_norm, x, "group_norm" in ops)
        return call(_copy_in_training, x)

    def call(self, label: str | None, helper: Callable[..., Any], *args: Any) -> Term:
        self.label = label
        return call(helper, *(without(argument, self.inner.__contains__) for argument in args))

    def conditions(self) -> list[Term]:
        """Under which it is right to ignore casts to the dtypes of other tensors."""
        bound, conditions = {key_of(value) for value in self._match.variables.values()}, []
        for cast in (step for step in self.inner if step.op == "to"):
            dtype = cast.args[1]
            owner = dtype.args[0] if is_dtype_of_tensor(dtype) else dtype
            if isinstance(owner, Term) and owner not in self.inner and owner.key not in bound:
                conditions.append(term("in", without(dtype, self.inner.__contains__), FLOAT_DTYPES))
                if (
                    cast.operands[-1] is owner and owner.is_data and self["X"]
                ):  # `type_as` moves too.
                    devices = (attribute(tensor, "device") for tensor in (owner, self["X"]))
                    conditions.append(term("==", *devices))
        return sorted(conditions, key=lambda condition: condition.key)


Replacement = Callable[[Found], Term]


class Fusion(NamedTuple):
    text: str
    helpers: tuple[Callable[..., Any], ...]
    through_casts: bool
    replacement: Replacement


def fusion(
    text: str, *helpers: Callable[..., Any], through_casts: bool = True
) -> Callable[[Replacement], Fusion]:
    """`helpers` are the earlier fusions that the pattern names."""
    return lambda replacement: Fusion(text, helpers, through_casts, replacement)


def apply(fusions: Sequence[Fusion], graph: Graph) -> None:
    """From the last step back, so that a match is as large as it can be."""
    taken: set[Term] = set()
    for root in reversed(graph.steps):
        if root.is_data and root not in taken:
            for each in fusions:
                if found := _fuse(each, root, graph, frozenset(taken)):
                    taken.update(step for step in found.inner if step.is_data)
                    break
    if taken:
        graph.survey()


def _fuse(fusion: Fusion, root: Term, graph: Graph, opaque: frozenset[Term]) -> Found | None:
    # The last cast may be to any dtype.
    is_cast = fusion.through_casts and root.op == "to"
    value = root.args[0] if is_cast else root
    pattern = parse(fusion.text, fusion.helpers)
    for match in Matcher(fusion.through_casts, opaque).matches(pattern, value, Match({})):
        found = Found(graph, root, match)
        try:
            new = fusion.replacement(found)
            conditions = found.conditions()
        except Unsupported:
            continue
        steps = (step for step in found.inner if step.is_data and not has_op(step, "tuple", "list"))
        needed = {
            s for s in steps if s not in found.results and graph.is_used_outside(s, found.inner)
        }
        if needed:
            return _fuse(fusion, root, graph, opaque | needed)
        if graph.is_overwritten(match.variables.values(), found.inner) or _is_early(found, new):
            continue
        for option in match.options:
            graph.facts.constant(option)
        if callable(new.op):
            dtype = _foreseen_dtype(root, found.inner)
            graph.fuse(found.label, new, found.results, found.inner, conditions, dtype)
        else:
            root.become(new)  # Only another spelling.
        return found
    return None


def _is_early(found: Found, new: Term) -> bool:
    """Whether an operand or a mask cannot be had where the first of the results is needed."""
    first = min(result.position for result in found.results)
    if found.graph.changes_order(found.inner, first):
        return True
    later = subterms(new.args, lambda step: step.position > first)
    return any(
        s in found.results or (s.position > first and s in found.graph.ordered) for s in later
    )


def _foreseen_dtype(result: Term, inner: set[Term]) -> Any:
    try:
        return dtype_of(result, inner.__contains__)
    except Unsupported:
        return None


def _copy_in_training(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) and torch.is_grad_enabled() else x


def copy_for_norm(x: Any, of_groups: bool) -> Any:
    """torch's own norms save their input, unless they work on a widened or a contiguous copy."""
    if not (torch.is_grad_enabled() and isinstance(x, Tensor)):
        return x
    is_widened = x.dtype in (torch.bfloat16, torch.float16) and autocasts(x)
    return x.clone() if is_widened or (of_groups and not x.is_contiguous()) else x

"""Writes the report: what each module will run, and why others were left."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .fp8_layers import when_used
from .fusions.fp8 import LABEL as FP8_LABEL
from .read.facts import STATE
from .report import Entry, PatchReport
from .rewrite import Path, Plan
from .walk import Walk

_ONE_KERNEL = (nn.ReLU, nn.Sigmoid)


class _Findings:
    """Each module's work is told once, by the outermost plan that runs it."""

    def __init__(self, walk: Walk) -> None:
        self.ops: dict[nn.Module, list[str]] = defaultdict(list)
        self.part_of: dict[nn.Module, str] = {}
        self.notes: dict[nn.Module, list[str]] = defaultdict(list)
        self.fp8: dict[nn.Module, int] = {}
        self._walk, self._inlined = walk, set[nn.Module]()

    def add(self, module: nn.Module) -> None:
        """Parents must come first."""
        if module not in self._inlined and not _is_left(module):
            as_block = self._walk.as_blocks.get(module)
            for plan in as_block if as_block and as_block[0].function else self._walk.plans[module]:
                self._add(module, plan)

    def _add(self, root: nn.Module, plan: Plan) -> None:
        def at(path: Path) -> nn.Module:
            return root.get_submodule(".".join(path))

        self._inlined.update(map(at, plan.inlined))
        for op in plan.ops:
            self.fp8 |= {at(path): tokens for path, tokens in op.fp8_layers.items()}
            if op.label == FP8_LABEL:
                continue
            self.ops[at(op.module)].append(op.label)
            for part in op.parts:
                for length in range(len(op.module) + 1, len(part) + 1):
                    self.part_of.setdefault(at(part[:length]), op.label)
        for path, note in plan.notes:
            if not path or path in plan.inlined:
                self.notes[at(path)].append(note)


def explain(
    modules: Mapping[str, nn.Module],
    walk: Walk,
    keep_logits: bool,
    for_fp8: Mapping[nn.Module, str],
) -> PatchReport:
    """`for_fp8` is what `fp8_layers.mark` gave."""
    findings, report = _Findings(walk), PatchReport()
    for module in modules.values():
        findings.add(module)
    said = (text for texts in (*findings.ops.values(), *findings.notes.values()) for text in texts)
    if (
        modules
        and not keep_logits
        and not any(re.search("linear_cross|keep_logits", t) for t in said)
    ):
        note = "keep_logits=False has no effect, since it has no cross-entropy that can be fused"
        findings.notes[next(iter(modules.values()))].append(note)

    for name, module in modules.items():
        kind, plans = type(module).__name__, walk.plans[module]
        ops, notes = (
            list(dict.fromkeys(found[module])) for found in (findings.ops, findings.notes)
        )
        if (tokens := findings.fp8.get(module)) is not None:
            report.fp8[name] = Entry(kind, when_used(module, tokens))
        has_plan = any(plan.function for plan in plans) and not isinstance(module, nn.Linear)
        is_listed = has_plan or _looks_fusable(module)
        if not ops and module in findings.part_of and is_listed:
            ops = [f"part of {findings.part_of[module]}"]
        if not ops and plans and plans[0].joined:
            ops = ["joins the add that ends a block with the next norm"]
        if ops:
            report.replaced[name] = Entry(kind, "; ".join([", ".join(ops), *notes]))
        elif reason := _reason(module, plans, notes):
            report.left[name] = Entry(kind, reason)
        elif isinstance(module, nn.Linear) and module in for_fp8 and tokens is None:
            report.left[name] = Entry(kind, for_fp8[module])
        if code := "\n\n".join(plan.code for plan in plans if plan.code and not _is_left(module)):
            report.code[name] = code
    return report


def _is_left(module: nn.Module) -> bool:
    return isinstance(vars(module).get(STATE), str)


def _reason(module: nn.Module, plans: list[Plan], notes: list[str]) -> str | None:
    """None for a module that no one would look for in the report."""
    state, unreadable = vars(module).get(STATE), plans[0].unreadable if plans else None
    if isinstance(state, str):
        return state if plans or _looks_fusable(module) or next(module.children(), None) else None
    if notes:
        return next((note for note in notes if "keep_logits" in note), notes[0])
    if unreadable or not _looks_fusable(module):
        return unreadable
    if is_parametrized(module):
        return "it has a parametrization"
    if getattr(module, "inplace", False) is True:
        return "it works in place"
    if isinstance(module, _ONE_KERNEL):
        return "it is one kernel already"
    return "fusewise has no op for what it computes"


def _looks_fusable(module: nn.Module) -> bool:
    cls = type(module)
    if cls.__module__ == "fusewise.nn" or isinstance(module, nn.MultiheadAttention):
        return False
    is_leaf = all(name == "parametrizations" for name, _ in module.named_children())
    is_gated = any(
        name in ("gate_proj", "gate_up_proj", "w3") for name, _ in module.named_children()
    )
    is_norm = re.search(r"Norm|_norm\b", " ".join(base.__name__ for base in cls.__mro__))
    is_activation = "activation" in cls.__module__
    return bool(
        is_gated
        or cls.__name__.endswith(("Router", "Experts"))
        or (is_leaf and (is_norm or is_activation))
    )

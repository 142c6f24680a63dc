"""What `patch` did."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from .._names import in_any_layer

if TYPE_CHECKING:
    from .._graphs.report import GraphReport


class Entry(NamedTuple):
    kind: str
    """The name of the module's class."""
    detail: str
    """What a replaced module runs now, or why a module was left."""


class PatchReport:
    """`replaced` and `left` map the names of modules to entries. It prints a summary.

    `code` maps the name of each module whose `forward` was rewritten to the new source. With
    `graphs=True`, `graphs` is the model's `graph_report`. `fp8` has the layers that use FP8, and
    says from how many tokens in a call.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, Entry] = {}
        self.left: dict[str, Entry] = {}
        self.code: dict[str, str] = {}
        self.fp8: dict[str, Entry] = {}
        self.graphs: GraphReport | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PatchReport) and all(
            vars(self)[part] == vars(other)[part] for part in ("replaced", "left", "code", "fp8")
        )

    def __repr__(self) -> str:
        lines = _section("Replaced", self.replaced)
        lines += _section("FP8 in", self.fp8) if self.fp8 else []
        lines += _section("Left", self.left)
        return "\n".join([*lines, repr(self.graphs)] if self.graphs else lines)


def _section(title: str, entries: dict[str, Entry]) -> list[str]:
    """One line for the modules that differ only in their layer's number."""
    groups: dict[tuple[str, Entry], str] = {}
    counts: Counter[tuple[str, Entry]] = Counter()
    for name, entry in entries.items():
        key = in_any_layer(name), entry
        counts[key] += 1
        groups[key] = name if counts[key] == 1 else key[0]
    lines = [f"{title} {len(entries)} module{'' if len(entries) == 1 else 's'}"]
    for key, name in groups.items():
        kind, detail = key[1]
        lines.append(f"{counts[key]:5} x {name or 'the model'} ({kind}): {detail}")
    return lines

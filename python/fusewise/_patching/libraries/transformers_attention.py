"""transformers' attention interface, where it is the stock wrapper of PyTorch's attention.

That shows Q, K and V to no other code, and its result is contiguous. It is read only after a copy,
which may then be left out. Elsewhere nothing would be gained for the longer guard.
"""

from typing import Any

import torch.nn.functional as F

from ..read.reader import Reader, Variables
from ..read.terms import UNKNOWN, Term, call, has_op, present, term
from ..read.vocabulary import ATTENTION, name_of
from .known_code import is_defined_in


def _is_stock(function: Any) -> bool:
    home = "transformers.integrations.sdpa_attention"
    return is_defined_in(function, home, "sdpa_attention_forward")


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    is_lookup = has_op(callee, "attr") and callee.args[1] == "get_interface"
    if not (is_lookup or _is_stock(callee)):
        return UNKNOWN
    if not any(step.op == "contiguous" for step in reader.steps.all):
        return UNKNOWN
    if is_lookup:
        return _looked_up(reader, callee.args[0], args[0])
    kernel = reader.facts.attribute(F, ATTENTION)
    if name_of(kernel.value) != ATTENTION or any(has_op(x, "star") for x in args):
        return UNKNOWN
    reader.facts.assume_same(kernel)
    reader.facts.assume_code(callee)
    module, query, key, value, *others = args
    spelling = call(callee, *args, **keywords)
    operands = query, key, value, module, *others, *keywords.values()
    step = Term("attention_interface", operands, f"{spelling.text}[0]", spelling.operands, True)
    return term("tuple", reader.steps.add_effect(step), None)


def _looked_up(reader: Reader, registry: Any, implementation: Any) -> Any:
    cls: Any = type(present(registry))
    lookups = getattr(cls, "get_interface", None), getattr(cls, "__getitem__", None)
    homes = "transformers.modeling_utils", "transformers.utils.generic"
    if not all(map(is_defined_in, lookups, homes)):
        return UNKNOWN
    if reader.facts.constant(implementation) != "sdpa":
        return UNKNOWN
    reader.facts.attribute(registry, "get_interface")
    entry = term("getitem", registry, "sdpa").now(registry.value["sdpa"])
    reader.facts.assume_same(entry)
    return entry if _is_stock(entry.value) else UNKNOWN

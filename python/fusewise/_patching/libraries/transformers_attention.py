"""transformers' attention interface, where it is the stock wrapper of PyTorch's attention.

That shows Q, K and V to no other code, and its result is contiguous. It is read only where a copy
or a cast before it may be left out. Elsewhere nothing would be gained for the longer guard.
"""

from typing import Any

import torch
import torch.nn.functional as F

from ..read.reader import Reader, Variables
from ..read.terms import UNKNOWN, Term, attribute, call, has_op, present, term
from ..read.vocabulary import ATTENTION, name_of
from .known_code import is_defined_in


def _is_stock(function: Any) -> bool:
    home = "transformers.integrations.sdpa_attention"
    return is_defined_in(function, home, "sdpa_attention_forward")


def _may_gain(reader: Reader) -> bool:
    """After a copy, or a float32 model's rotary embedding, whose result autocast would cast."""
    first = {step.op: step for step in reversed(reader.steps.all)}
    if "contiguous" in first:
        return True
    if "linear" not in first or "cat" not in first:  # A rotary embedding is known by its `cat`.
        return False
    weight = first["linear"].args[1]
    dtype = getattr(present(weight), "dtype", None)
    if dtype not in (None, torch.float32):  # So that no float32 model shares this plan.
        reader.facts.assume(term("is not", attribute(weight, "dtype"), torch.float32))
    return dtype is torch.float32


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    is_lookup = has_op(callee, "attr") and callee.args[1] == "get_interface"
    if not ((is_lookup or _is_stock(callee)) and _may_gain(reader)):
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
    if keywords.get("position_bias") is not None:  # Its mask then depends on the dtype of K.
        operands += (key,)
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

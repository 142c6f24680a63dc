"""The dtype that PyTorch would give a step that never runs, as a term to work out in each call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat.ops import has_cuda_autocast_rule, may_autocast
from ..._products.autocast import autocast_dtype
from .source import Unsupported
from .terms import ARITHMETIC, Term, attribute, has_op, may_be_tensor, substituted, subterms, term

# CUDA's autocast runs these in float32.
_WIDENED = {"pow", "square", "rsqrt", "exp", "sum", "softmax", "layer_norm"}
_WIDENED |= {"group_norm", "normalize"}
_WIDENED |= {
    op
    for op, kernel in (("rms_norm", "rms_norm"), ("interpolate", "upsample_nearest2d"))
    if has_cuda_autocast_rule(kernel)
}
_NARROWED = ("linear", "matmul", "addmm", "conv", "conv_transpose")
_OF_OTHER_KINDS = (
    *("bool", "move", "attention", "attention_interface", "view_as_complex", "view_as_real"),
)
# The place of an op's mode, and those modes for which autocast's rule is the one here.
_MODES = {"pad": (2, ("constant",)), "interpolate": (3, ("nearest", "nearest-exact", "bilinear"))}

Absent = Callable[[Term], bool]


def is_dtype_of_tensor(value: Any) -> bool:
    return has_op(value, "attr") and value.args[1] == "dtype" and may_be_tensor(value.args[0])


def is_borrowed_dtype(value: Any) -> bool:
    return is_dtype_of_tensor(value) or has_op(value, torch.promote_types, torch.result_type)


def without(value: Any, is_absent: Absent) -> Any:
    """The same value, computed without the steps that are absent. Only their dtypes can be."""

    def enters(part: Term) -> bool:
        return not part.is_data or has_op(part, "tuple", "star")

    def needs_absent(part: Term) -> bool:
        return any(each.is_data and is_absent(each) for each in subterms([part], enters))

    parts = subterms([value], lambda part: enters(part) and not _is_foreseen(part))
    dtypes = {p: dtype_of(p, is_absent) for p in parts if _is_foreseen(p) and needs_absent(p)}
    if needs_absent(value := substituted(value, dtypes, enters)):
        raise Unsupported("it looks at a value that fusing would not make")
    return value


def _is_foreseen(value: Any) -> bool:
    return is_dtype_of_tensor(value) or has_op(value, *RULES)


def dtype_of(value: Term, is_absent: Absent) -> Any:
    sources = _Sources(is_absent).of(value)
    if len(sources) != 1:
        return term(promoted, *sources)
    return attribute(sources[0], "dtype") if may_be_tensor(sources[0]) else sources[0]


def dtype_in_products(x: Term, dtype: Any) -> Term:
    """The dtype in which a product gets a tensor like x. None stands for that of x."""
    return term(_narrowed, x, x if dtype is None else dtype)


class _Sources:
    """Finds the tensors and the dtypes that promote to the dtype of a tensor, or to a dtype."""

    def __init__(self, is_absent: Absent) -> None:
        self._is_absent, self._known = is_absent, dict[Term, list[Any]]()

    def of(self, *values: Any) -> list[Any]:
        for value in values:
            if isinstance(value, Term) and value not in self._known:
                self._known[value] = self._find(value)
        found = (self._known.get(value, [value]) for value in values)
        return list(dict.fromkeys(source for sources in found for source in sources))

    def _find(self, value: Term) -> list[Any]:
        if is_dtype_of_tensor(value):
            return self.of(value.args[0]) if self._is_absent(value.args[0]) else [value]
        if value.op is promoted:
            return self.of(*value.args)
        if value.op in (_widened, _narrowed):
            return self._under_autocast(value.op, value.args[0], self.of(*value.args[1:]))
        if not value.is_data:
            return [without(value, self._is_absent)]
        if not (self._is_absent(value) or value.op in ("tuple", "list")):
            return [value]
        if value.fusion and value.fusion.dtype is not None:
            return self.of(value.fusion.dtype)
        is_index = value.op == "getitem" and has_op(value.args[0], "topk") and value.args[1] != 0
        place, modes = _MODES.get(value.op, (0, ()))
        is_unusual = modes and value.args[place] not in modes
        if is_index or is_unusual or value.op in _OF_OTHER_KINDS or callable(value.op):
            raise Unsupported("it looks at a dtype that cannot be foreseen")
        if value.op == "to":
            return self.of(value.args[1])
        operands = value.args if value.op in (*ARITHMETIC, "tuple", "list") else value.args[:1]
        sources = self.of(*filter(may_be_tensor, operands))
        if value.op in _WIDENED and sources != [torch.float32]:
            return self._under_autocast(_widened, value, sources)
        is_product = value.op in _NARROWED
        return self._under_autocast(_narrowed, value, sources) if is_product else sources

    def _under_autocast(self, rule: Any, data: Term, sources: list[Any]) -> list[Term]:
        """Autocast goes by the device, which any of the operands has."""
        while self._is_absent(data) or data.op in ("tuple", "list"):
            data = next(filter(may_be_tensor, data.args))
        return [term(rule, data, *sources)]


def promoted(*sources: Any) -> Any:
    """Of dtypes and tensors. Numbers have no say, nor has a tensor that is only one number."""
    result = None
    for source in sources:
        if isinstance(source, Tensor):
            dtype = source.dtype if source.ndim else None
        else:
            dtype = source if isinstance(source, torch.dtype) else None
        if dtype is not None and dtype is not result:
            result = dtype if result is None else torch.promote_types(result, dtype)
    return result


def _widened(data: Any, *sources: Any) -> Any:
    dtype = promoted(*sources)
    if not (may_autocast() and isinstance(data, Tensor) and data.is_cuda):
        return dtype
    widens = dtype is not torch.float64 and torch.is_autocast_enabled("cuda")
    return torch.float32 if widens else dtype


def _narrowed(data: Any, *sources: Any) -> Any:
    dtype = promoted(*sources)
    return autocast_dtype(data, dtype) if isinstance(data, Tensor) else dtype


RULES = (promoted, _widened, _narrowed)

"""The routers of mixtures of experts. Each pattern is a pair: the weights and the indices."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operands import FLOATS, is_dense_float, is_number, is_row_of
from .dtypes import dtype_of
from .pattern import Found, OpCall, Pattern, prepare
from .terms import Term, term

_MOST_EXPERTS = 1024


class Routing(NamedTuple):
    call: OpCall
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.call.name

    def run(self) -> tuple[Tensor, Tensor]:
        weights, indices = self.call.run()
        return weights.to(self.dtype), indices


def _fits(logits: Any, dims: tuple[Any, ...], k: Any, scale: Any, dtype: Any) -> bool:
    return (
        is_dense_float(logits)
        and logits.ndim == 2
        and all(dim in (None, -1, 1) for dim in dims)
        and isinstance(k, int)
        and 1 <= k <= logits.shape[1] <= _MOST_EXPERTS
        and is_number(scale)
        and dtype in FLOATS
    )


def _softmax(logits: Any, dims: Any, k: Any, scale: Any, dtype: Any, normalize: bool) -> Any:
    if not _fits(logits, dims, k, scale, dtype):
        return None
    options = {"k": k, "normalize": normalize, "scale": scale}
    return Routing(OpCall("softmax_topk", logits, (), options), dtype)


def _sigmoid(
    logits: Any, dims: Any, k: Any, scale: Any, dtype: Any, normalize: bool, *ranking: Any
) -> Any:
    bias, groups, top_groups, size = ranking
    if not (_fits(logits, dims, k, scale, dtype) and is_row_of(bias, logits)):
        return None
    options = {"k": k, "normalize": normalize, "scale": scale}
    if groups is not None:
        # The original ranks a group by its two best experts.
        divides = size > 1 and groups * size == logits.shape[1]
        if not (divides and 1 <= top_groups <= groups and k <= top_groups * size):
            return None
        options |= {"groups": groups, "top_groups": top_groups}
    return Routing(OpCall("sigmoid_topk", logits, (bias,), options), dtype)


def _replace(name: str, normalize: bool, found: Found) -> Term:
    logits, scale = found["LOGITS"], 1.0 if found["SCALE"] is None else found["SCALE"]
    dims = term("tuple", found["DIM"], found["OTHER_DIM"])
    common = logits, dims, found["K"], scale, dtype_of(found.value.args[0], logits), normalize
    if name == "softmax_topk":
        return prepare(_softmax, *common)
    return prepare(_sigmoid, *common, *(found[v] for v in ("BIAS", "GROUPS", "TOP_GROUPS", "SIZE")))


def _best(scores: str, k: str = "K") -> str:
    return f"{scores}.topk({k}, DIM, True, SORTED)"


def _sigmoid_choices() -> tuple[str, ...]:
    scores = "(LOGITS.sigmoid() + BIAS)"
    of_groups = f"{scores}.view(-1, GROUPS, SIZE).topk(2)[0].sum(-1)"
    kept = f"torch.zeros_like({of_groups}).scatter(1, {_best(of_groups, 'TOP_GROUPS')}[1], 1)"
    spread = f"{kept}.unsqueeze(-1).expand(-1, GROUPS, SIZE).view(-1, EXPERTS)"
    masked = f"{scores}.masked_fill(~{spread}.bool(), -math.inf)"
    return f"{_best(masked)}[1]", f"{_best(scores)}[1]"


def _pattern(name: str, normalize: bool, weights: str, indices: str) -> Pattern:
    text = f"(({weights}) | ({weights}) * SCALE, {indices})"
    return Pattern("router", name, text, functools.partial(_replace, name, normalize))


def _patterns() -> list[Pattern]:
    top = _best("LOGITS.softmax(OTHER_DIM)")
    top_logits = _best("LOGITS")
    patterns = [
        _pattern("softmax_topk", False, f"{top}[0]", f"{top}[1]"),
        _pattern("softmax_topk", True, f"{top}[0] / {top}[0].sum(-1, True)", f"{top}[1]"),
        _pattern("softmax_topk", True, f"{top_logits}[0].softmax(OTHER_DIM)", f"{top_logits}[1]"),
    ]
    for indices in _sigmoid_choices():
        p = f"LOGITS.sigmoid().gather(OTHER_DIM, {indices})"
        patterns.append(_pattern("sigmoid_topk", False, p, indices))
        patterns.append(
            _pattern("sigmoid_topk", True, f"{p} / ({p}.sum(-1, True) + 1e-20)", indices)
        )
    return patterns


PATTERNS = tuple(_patterns())

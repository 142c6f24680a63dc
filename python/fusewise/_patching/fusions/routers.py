"""The routers of mixtures of experts. A pattern is the weights, and TOP is the choice."""

import functools
from typing import Any

from torch import Tensor

from ..._ops import functions as ops
from ..match import Found, Fusion, fusion
from ..operands import FLOATS, are_floats
from ..read.dtypes import dtype_of
from ..read.steps import memory_of
from ..read.terms import Term, has_op, is_number, present, term
from ..sites import later

_MOST_EXPERTS = 1024


def route(
    logits: Any, bias: Any, experts: int | None, op: str, options: dict[str, Any], dtype: Any
) -> Any:
    """`experts` is their number, if the code depends on it."""
    if not (are_floats(logits, bias) and logits.ndim == 2 and dtype in FLOATS):
        return None
    count = logits.shape[1]
    if not options["k"] <= count <= _MOST_EXPERTS or experts not in (None, count):
        return None
    if op == "softmax_topk":
        return later(_in_dtype, dtype, ops.softmax_topk, logits, **options)
    fits = bias is not None and bias.shape == (count,)
    return later(_in_dtype, dtype, ops.sigmoid_topk, logits, bias, **options) if fits else None


def _in_dtype(dtype: Any, op: Any, *operands: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    weights, indices = op(*operands, **options)
    return weights.to(dtype), indices


def _replace(op: str, normalize: bool, found: Found) -> Term:
    k, scale, experts = found.constant("K"), found.constant("SCALE", 1.0), None
    found.require(type(k) is int and k >= 1 and is_number(scale))
    found.require(all(found.constant(name) in (None, -1, 1) for name in ("DIM", "OTHER_DIM")))
    _require_few_experts(found)
    options = {"k": k, "normalize": normalize, "scale": scale}
    if found["GROUPS"] is not None:
        groups, top_groups, size = map(found.constant, ("GROUPS", "TOP_GROUPS", "SIZE"))
        # The original ranks a group by its two best experts.
        found.require(size > 1 and 1 <= top_groups <= groups and k <= top_groups * size)
        options |= {"groups": groups, "top_groups": top_groups}
        experts = groups * size
    indices = [
        u for u in found.graph.users[found["TOP"]] if has_op(u, "getitem") and u.args[1] == 1
    ]
    found.require(len(indices) == 1)
    dtype = dtype_of(found.root, found.inner.__contains__)
    found.inner.update(indices)
    found.results += indices
    return found.call(op, route, found.saved("LOGITS"), found["BIAS"], experts, op, options, dtype)


def _require_few_experts(found: Found) -> None:
    """The helper checks it anyway. This is for the report."""
    logits = memory_of(found["LOGITS"])
    weight: Any = memory_of(logits.args[1]) if has_op(logits, "linear") else None
    if isinstance(present(weight), Tensor):
        is_few = term("<=", term(len, weight), _MOST_EXPERTS).now(
            len(weight.value) <= _MOST_EXPERTS
        )
        found.require(found.graph.facts.decide(is_few), f"it has over {_MOST_EXPERTS} experts")


def _best(scores: str, k: str = "K") -> str:
    return f"{scores}.topk({k}, DIM, True, SORTED)"


def _sigmoid_choices() -> tuple[str, ...]:
    scores = "(LOGITS.sigmoid() + BIAS)"
    of_groups = f"{scores}.view(-1, GROUPS, SIZE).topk(2)[0].sum(-1)"
    kept = f"torch.zeros_like({of_groups}).scatter(1, {_best(of_groups, 'TOP_GROUPS')}[1], 1)"
    spread = f"{kept}.unsqueeze(-1).expand(-1, GROUPS, SIZE).view(-1, EXPERTS)"
    return _best(f"{scores}.masked_fill(~{spread}.bool(), -1e999)"), _best(scores)


def _router(op: str, normalize: bool, weights: str) -> Fusion:
    return fusion(f"({weights}) * SCALE | {weights}")(functools.partial(_replace, op, normalize))


def _routers() -> list[Fusion]:
    p = f"(TOP := {_best('LOGITS.softmax(OTHER_DIM)')})[0]"
    routers = [
        _router("softmax_topk", True, f"{p} / {p}.sum(-1, True)"),
        _router("softmax_topk", False, p),
        _router("softmax_topk", True, f"(TOP := {_best('LOGITS')})[0].softmax(OTHER_DIM)"),
    ]
    for choice in _sigmoid_choices():
        p = f"LOGITS.sigmoid().gather(OTHER_DIM, (TOP := {choice})[1])"
        routers.append(_router("sigmoid_topk", True, f"{p} / ({p}.sum(-1, True) + 1e-20)"))
        routers.append(_router("sigmoid_topk", False, p))
    return routers


FUSIONS = _routers()

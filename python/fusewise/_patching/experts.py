"""The experts of transformers' mixtures, as a whole.

Their class declares the layout of its weights, has its gate in a method, and runs the
implementation that the configuration names: its own loop, or one that all classes share.
"""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import fusewise

from .._compat import parameters_of
from .._products.common import runs_separately
from .._products.experts import MOST_CHOSEN
from .formulas import Formula
from .operands import is_dense_float
from .pins import pin
from .probe import TOKENS, WIDTH, Samples, bare_copy, compare, probing
from .source import Unsupported, innermost
from .subclass import Method, has_own_method, original_class

GATE = "_apply_gate"
_WEIGHTS = ("gate_up_proj", "down_proj")
_BIASES = ("gate_up_proj_bias", "down_proj_bias")
_KNOWN = {
    *(*_WEIGHTS, *_BIASES, GATE, "act_fn", "num_experts", "is_transposed", "has_bias"),
    # Of experts without a gate, with a norm, or on other ranks.
    *("has_gate", "up_proj", "up_proj_bias", "has_post_expert_norm", "_apply_post_expert_norm"),
    *("_is_expert_parallel", "cpu", "mps"),
}
_FEW_TOKENS = 64


def implementation_of(experts: Any) -> str:
    config = getattr(experts, "config", None)
    return getattr(config, "_experts_implementation", None) or "eager"


def fused_forward(experts: nn.Module, gate: Formula) -> Method:
    original = original_class(type(experts)).forward
    shared = inspect.getclosurevars(original).nonlocals.get("experts_interface")
    if shared is None:
        raise Unsupported("it does not use transformers' interface for experts")
    if has_own_method(experts, "forward"):
        raise Unsupported("its forward was replaced on this instance")
    if not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        raise Unsupported("it has no gate, or a norm after it")
    if any(type(parameters_of(experts).get(name)) is not nn.Parameter for name in _WEIGHTS):
        raise Unsupported("its weights are sharded or quantised")

    functions = {"eager": innermost(original)} | {
        n: shared[n] for n in ("grouped_mm", "batched_mm")
    }
    reasons = {name: _check(experts, gate, function) for name, function in functions.items()}
    if "auto" in shared:  # It chooses between the two.
        functions["auto"] = shared["auto"]
        reasons["auto"] = reasons["grouped_mm"] or reasons["batched_mm"]
    name = implementation_of(experts)
    if reason := reasons.get(name, f"its implementation is {name}"):
        raise Unsupported(reason)
    checked = tuple((name, functions[name]) for name in functions if not reasons[name])
    return Method("forward", original, _forward(original, gate, checked))


@functools.cache
def _forward(original: Any, gate: Formula, checked: tuple[tuple[str, Any], ...]) -> Any:
    shared = inspect.getclosurevars(original).nonlocals["experts_interface"]
    functions, loop, prepare = dict(checked), innermost(original), gate.prepare

    def forward(experts: Any, /, *args: Any, **keywords: Any) -> Any:
        name = implementation_of(experts)
        if len(args) == 3 and not keywords and shared.get(name, loop) is functions.get(name):
            is_ours = not _is_decoding(name, args[0])
            if is_ours and (result := _run(experts, prepare, *args)) is not None:
                return result
        return original(experts, *args, **keywords)

    return forward


def _is_decoding(implementation: str, x: Any) -> bool:
    """For a few tokens, batched_mm is faster, and in no dtype does it wait for the GPU."""
    if not getattr(x, "is_cuda", False):
        return False
    is_few = implementation == "auto" and not torch.is_grad_enabled() and len(x) <= _FEW_TOKENS
    return is_few or implementation == "batched_mm"


def _run(experts: Any, prepare: Any, x: Any, indices: Any, weights: Any) -> Tensor | None:
    gate_up, down = experts.gate_up_proj, experts.down_proj
    biases = [getattr(experts, name) for name in _BIASES] if experts.has_bias else []
    for tensor in (x, weights, gate_up, down, *biases):
        if not is_dense_float(tensor) or tensor.device != x.device:
            return None
    if runs_separately(x, indices, weights, gate_up, down, *biases) or GATE in experts.__dict__:
        return None
    fits = x.ndim == 2 and indices.dtype is torch.int64 and indices.shape == weights.shape
    if not (fits and indices.ndim == 2 and indices.shape[1] <= MOST_CHOSEN):
        return None
    is_mixed = any([tensor.dtype is not x.dtype for tensor in (gate_up, down, *biases)])  # noqa: C419
    if is_mixed and not torch.is_autocast_enabled(x.device.type):
        return None
    if (gate := prepare(experts, x.new_empty(0, 2))) is None:
        return None
    if experts.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    options = {name: value for name, value in gate.options.items() if name != "out_dtype"}
    return fusewise.gated_experts(x, indices, weights, gate_up, down, *biases, **options).to(
        x.dtype
    )


_checked: dict[tuple[Any, ...], str | None] = {}


def _check(experts: Any, gate: Formula, function: Any) -> str | None:
    """What speaks against standing in for this implementation."""
    key = (gate, function, *(v for v in vars(experts).values() if isinstance(v, int | float)))
    if key not in _checked:
        try:
            pin(function, _KNOWN)
            with probing():
                _probe(experts, gate, function)
            _checked[key] = None
        except Unsupported as error:
            _checked[key] = str(error)
    return _checked[key]


def _probe(experts: Any, gate: Formula, function: Any) -> None:
    miniature, samples, count, inner = bare_copy(experts), Samples(torch.float32), 3, 24
    shapes = [(2 * inner, WIDTH), (WIDTH, inner)]
    for weight, bias, shape in zip(_WEIGHTS, _BIASES, shapes, strict=True):
        matrices = samples.normal(count, *shape)
        vars(miniature)[weight] = matrices.mT.contiguous() if experts.is_transposed else matrices
        vars(miniature)[bias] = samples.normal(count, shape[0])
    miniature.num_experts, miniature.config = count, SimpleNamespace()
    indices = torch.arange(2 * TOKENS).view(TOKENS, 2) % count
    compare(
        functools.partial(_run, miniature, gate.prepare),
        functools.partial(function, miniature),
        *(samples.tokens(WIDTH), indices, samples.normal(TOKENS, 2)),
    )

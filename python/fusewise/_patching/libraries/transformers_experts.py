"""The experts of transformers' mixtures, as a whole.

Their class declares the layout of its weights, has its gate in a method, and runs the
implementation that the configuration names: its own loop, or one that all classes share.
"""

import functools
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..._products.experts import MOST_CHOSEN, gated_experts
from ..._products.plain_autograd import runs_separately
from ..fusions.gates import gate
from ..fusions.mlp import is_matrix
from ..match import Found, fusion
from ..operands import are_floats
from ..probe import TOKENS, WIDTH, Samples, bare_copy, compare, isolated
from ..read.facts import Obstacle
from ..read.reader import Reader, Variables
from ..read.source import Unsupported, enclosed, innermost
from ..read.terms import UNKNOWN, Term, call, present, term
from .known_code import require_known

GATE = "_apply_gate"
_WEIGHTS = ("gate_up_proj", "down_proj")
_BIASES = ("gate_up_proj_bias", "down_proj_bias")
_NORMS = ("has_post_expert_norm", "post_expert_norm")
_KNOWN = {
    *(*_WEIGHTS, *_BIASES, GATE, "act_fn", "num_experts", "is_transposed", "has_bias"),
    # Of experts without a gate, with a norm, or on other ranks.
    *("has_gate", "up_proj", "up_proj_bias", *_NORMS, "_apply_post_expert_norm"),
    *("_is_expert_parallel", "cpu", "mps"),
}
_SHARED = ("grouped_mm", "batched_mm")
_FEW_TOKENS = 64


def is_forward(function: Any) -> bool:
    return (
        isinstance(function, FunctionType) and "experts_interface" in function.__code__.co_freevars
    )


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    if not is_forward(callee) or len(args) != 4 or keywords:
        return UNKNOWN
    experts = args[0]

    def option(name: str) -> Any:
        return reader.attribute(experts, name, default=None)

    if not reader.is_true(option("has_gate")) or any(map(reader.is_true, map(option, _NORMS))):
        raise Obstacle("its experts have no gate, or a norm after them")
    name = reader.facts.constant(reader.attribute(option("config"), "_experts_implementation"))
    interface = enclosed(callee, "experts_interface")
    if (name := name or "eager") not in ("eager", "auto", *_SHARED):
        raise Obstacle(f"the implementation of its experts is {name}")
    if name != "eager":
        reader.facts.assume_same(term("getitem", interface, name).now(interface[name]))
    for function in _implementations(callee, name):
        require_known(function, _KNOWN)

    names = (*_WEIGHTS, *(_BIASES if reader.is_true(option("has_bias")) else ()))
    weights = term("tuple", *map(option, names))
    if not all(map(is_matrix, weights.args)):
        raise Obstacle("its experts are quantised")
    # Only its options are needed, so the gate is read on a tensor that is never made.
    packed = reader.steps.add(term("packed", args[1], is_data=True))
    gated = reader.call(option(GATE), [packed], {})
    layout = name, reader.is_true(option("is_transposed"))
    step = call(_call, callee, *args, weights, layout, gated)
    return reader.steps.add(step.spelt("{0}({1}, {2}, {3}, {4})", callee, *args))


def _call(*_: Any) -> None:
    """Names the call of the experts for the pattern."""


def _implementations(forward: Any, name: str) -> list[Any]:
    """ "auto" chooses between the shared ones."""
    if name == "eager":
        return [innermost(forward)]
    interface = enclosed(forward, "experts_interface")
    return [interface[each] for each in (_SHARED if name == "auto" else [name])]


def experts(
    x: Any, indices: Any, weights: Any, parameters: Any, layout: tuple[str, bool], options: Any
) -> Tensor | None:
    implementation, is_transposed = layout
    if not (are_floats(x, weights, *parameters) and isinstance(indices, Tensor)):
        return None
    if _is_decoding(implementation, x) or runs_separately(x, indices, weights, *parameters):
        return None
    fits = x.ndim == 2 and indices.dtype is torch.int64 and indices.shape == weights.shape
    if not (fits and indices.ndim == 2 and indices.shape[1] <= MOST_CHOSEN):
        return None
    is_mixed = any([tensor.dtype is not x.dtype for tensor in parameters])  # noqa: C419
    if is_mixed and not torch.is_autocast_enabled(x.device.type):
        return None
    gate_up, down, *biases = parameters
    if is_transposed:
        gate_up, down = gate_up.mT, down.mT
    return gated_experts(x, indices, weights, gate_up, down, *biases, **options).to(x.dtype)


def _is_decoding(implementation: str, x: Tensor) -> bool:
    """For a few tokens, batched_mm is faster, and in no dtype does it wait for the GPU."""
    is_few = implementation == "auto" and not torch.is_grad_enabled() and len(x) <= _FEW_TOKENS
    return x.is_cuda and (is_few or implementation == "batched_mm")


@fusion(
    "_call(FORWARD, EXPERTS, X, INDICES, WEIGHTS, PARAMETERS, LAYOUT,"
    " gate(PACKED, None, OPTIONS, DTYPE))",
    _call,
    gate,
    through_casts=False,
)
def _replace(found: Found) -> Term:
    options = dict(found["OPTIONS"])
    found.require(options.pop("dim") == -1 and found["PACKED"].op == "packed")
    module, layout = present(found["EXPERTS"]), found["LAYOUT"]
    plain = (value for value in vars(module).values() if isinstance(value, int | float))
    key = (found["FORWARD"], layout, *options.items(), *plain)
    if key not in _probed:
        try:
            for function in _implementations(found["FORWARD"], layout[0]):
                isolated(_probe, module, function, layout, options)
            _probed[key] = ""
        except Unsupported as error:
            _probed[key] = str(error)
    found.require(not _probed[key], _probed[key])
    operands = (found[name] for name in ("X", "INDICES", "WEIGHTS", "PARAMETERS"))
    return found.call("gated_experts", experts, *operands, layout, options)


_probed: dict[tuple[Any, ...], str] = {}


def _probe(module: Any, function: Any, layout: tuple[str, bool], options: dict[str, Any]) -> None:
    miniature, samples, count, inner = bare_copy(module), Samples(torch.float32), 3, 24
    shapes = [(2 * inner, WIDTH), (WIDTH, inner)]
    for weight, bias, shape in zip(_WEIGHTS, _BIASES, shapes, strict=True):
        matrices = samples.normal(count, *shape)
        vars(miniature)[weight] = matrices.mT.contiguous() if layout[1] else matrices
        vars(miniature)[bias] = samples.normal(count, shape[0])
    miniature.num_experts, miniature.config = count, SimpleNamespace()
    parameters = [vars(miniature)[name] for name in (*_WEIGHTS, *(_BIASES * module.has_bias))]
    indices = torch.arange(2 * TOKENS).view(TOKENS, 2) % count
    compare(
        functools.partial(experts, parameters=parameters, layout=layout, options=options),
        functools.partial(function, miniature),
        *(samples.tokens(WIDTH), indices, samples.normal(TOKENS, 2)),
    )


FUSIONS = ([_replace],)

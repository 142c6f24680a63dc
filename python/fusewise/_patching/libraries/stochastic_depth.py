"""Stochastic depth, or drop path, as torchvision, timm and transformers have it.

It multiplies each sample by a random factor. Given ones, the library's own code gives those
factors, and so draws what it would have drawn.
"""

import functools
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..probe import TOKENS, WIDTH, Samples, compare, isolated
from ..read.reader import Reader, Variables
from ..read.terms import UNKNOWN, Term, call, is_number, present, term
from .known_code import is_defined_in, require_known

_OF_TORCHVISION = "torchvision.ops.stochastic_depth", "stochastic_depth"
_OF_TIMM = "timm.layers.drop", "drop_path"


class _Use(NamedTuple):
    x: Any
    rate: Any
    training: Any
    options: tuple[Any, ...] = ()
    """What a function takes after the rate. A module's `forward` has none."""


def read(reader: Reader, callee: Any, args: list[Any], keywords: Variables) -> Any:
    if keywords or (use := _use_of(reader, callee, args)) is None:
        return UNKNOWN
    reader.facts.assume_code(callee)
    # The rate is no constant of the plan, since each block has its own.
    if not reader.is_true(term(_is_rate, use.rate).now(_is_rate(present(use.rate)))):
        return UNKNOWN
    if not (reader.is_true(use.training) and reader.is_true(use.rate)):
        # torchvision logs its use even then. The others can simply be read.
        return use.x if is_defined_in(callee, *_OF_TORCHVISION) else UNKNOWN
    if not use.options:
        require_known(callee, _Options._fields)
    function = callee if use.options else _as_function(callee)
    options = [*map(reader.facts.constant, use.options)]
    _require_a_factor_for_each_sample(function, callee.__code__, *options)
    reader.steps.require_type(use.x, Tensor)
    depth, spelling = term("tuple", function, use.rate, *options), call(callee, *args)
    step = Term("drop_path", (use.x, depth), spelling.text, spelling.operands, is_data=True)
    return reader.steps.add_effect(step)


def _use_of(reader: Reader, callee: Any, args: list[Any]) -> _Use | None:
    match args:
        case [x, rate, mode, training] if is_defined_in(callee, *_OF_TORCHVISION):
            is_valid = reader.facts.constant(mode) in ("batch", "row")
            return _Use(x, rate, training, (mode, training)) if is_valid else None
        case [x, rate, training, scales] if is_defined_in(callee, *_OF_TIMM):
            return _Use(x, rate, training, (training, scales))
        case [module, x] if _is_forward_of_transformers(callee):
            rate = reader.attribute(module, "drop_prob", default=None)
            return _Use(x, rate, reader.attribute(module, "training"))
    return None


def _is_forward_of_transformers(callee: Any) -> bool:
    """Each of its models has a class of its own."""
    home = callee.__globals__.get("__name__", "") if isinstance(callee, FunctionType) else ""
    return home.startswith("transformers.") and callee.__qualname__.endswith("DropPath.forward")


class _Options(NamedTuple):
    """All that such a `forward` reads of its module."""

    drop_prob: float
    training: bool = True


@functools.cache
def _as_function(forward: Any) -> Any:
    return lambda x, rate: forward(_Options(rate), x)


def _is_rate(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 1


class _OwnGenerator(TorchFunctionMode):
    """Other threads may be using the global one."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = function in (torch.rand, Tensor.bernoulli_)
        own = {"generator": torch.Generator().manual_seed(0)} if draws else {}
        return function(*args, **(kwargs or {}) | own)


@functools.cache
def _require_a_factor_for_each_sample(function: Any, _code: Any, *options: Any) -> None:
    def dropped(x: Tensor) -> Tensor:
        with _OwnGenerator():
            return function(x, 0.3, *options)

    x = Samples(torch.float32).normal(TOKENS, 3, WIDTH)
    isolated(compare, lambda x: x * dropped(x.new_ones(TOKENS, 1, 1)), dropped, x)

"""The batching rule: the batch becomes the first dimension of a single fused call."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from ._geometry import geometry
from ._registry import bind, formula_of, library, name_of, public_overloads
from .reference._checks import on_meta


def _rule(op: OpOverload, _: Any, in_dims: tuple[Any, ...], *args: Any, **keywords: Any) -> Any:
    arguments = bind(op, args, keywords)
    batched = {name: d for name, d in zip(arguments, in_dims, strict=False) if d is not None}
    for name, d in batched.items():
        arguments[name] = arguments[name].movedim(d, 0)

    # A call on one sample finds the errors, and the dtype, to which 0-d tensors contribute less.
    sample = {name: on_meta(value, skip=int(name in batched)) for name, value in arguments.items()}
    expected = op(**sample)
    shape = geometry(sample)
    if batched.keys() & shape.vectors:
        return torch.vmap(functools.partial(formula_of(op), **keywords), in_dims)(*args), 0

    for name in batched:
        missing = shape.rank - sample[name].ndim
        arguments[name] = arguments[name][(slice(None), *[None] * missing)]
    if "dim" in arguments and arguments["dim"] >= 0:
        arguments["dim"] += 1
    if "out_dtype" in arguments:
        arguments["out_dtype"] = expected.dtype
    return op(**arguments), 0


def _refuse(op: OpOverload, *_: Any, **__: Any) -> None:
    raise RuntimeError(f"fusewise.{name_of(op)}: out= does not work under vmap; leave it away")


def register() -> None:
    for op in public_overloads():
        if op._schema.is_mutable:
            library.impl(op, functools.partial(_refuse, op), "FuncTorchBatched")
        else:
            torch.library.register_vmap(op, functools.partial(_rule, op), lib=library)

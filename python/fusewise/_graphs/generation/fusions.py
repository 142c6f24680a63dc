"""Joins the steps of a program into the kernels of decoding.

These cross the borders of modules, and a cache's update, which `patch` takes for unknown code.
"""

from collections import defaultdict
from typing import Any

import torch

from ..._ops.registry import bind, with_defaults
from ..._products import decoding
from .program import Place, Program, Step

_aten, _ours = torch.ops.aten, torch.ops.fusewise
_MOST_LAYERS = 3


def fuse(program: Program, attend: Any) -> None:
    """`attend` is the op of the attention steps. It takes a `rotation`."""
    program.drop_unused_steps()
    _join_layers(program)
    uses = _Uses(program)
    for step in program.steps:
        if step.op is attend:
            _take_rotation(step, uses)
        elif step.op is decoding.layers:
            _take_gate(step, uses)
            _take_norm(step, uses)
    program.steps = [uses.moved.get(s, s) for s in program.steps if s not in uses.taken]


class _Uses:
    def __init__(self, program: Program) -> None:
        self.taken: set[Step] = set()
        self.moved: dict[Step, Step] = {}
        """Steps that give their turn to the one that took them in."""
        self._makers = {memory: step for step in program.steps for memory in step.makes()}
        self._readers: dict[int, list[Step | None]] = defaultdict(
            list, {program.result.memory: [None]}
        )
        for step in program.steps:
            for memory in step.reads():
                self._readers[memory].append(step)
        self._written = program.written()

    def only_reader(self, place: Place) -> Step | None:
        readers = self._readers[place.memory]
        return readers[0] if len(readers) == 1 else None

    def maker_for(self, reader: Step, place: Place, *ops: Any) -> Step | None:
        """The step with one of these ops whose first result is there, for this reader alone."""
        maker: Any = self._makers.get(place.memory)
        is_it = maker and maker.op in ops and self.only_reader(place) is reader
        return (
            maker
            if is_it and maker.results[0].memory == place.memory and self.is_still(maker)
            else None
        )

    def is_still(self, step: Step) -> bool:
        """Whether nothing changes its operands in place, so that it may run at another time."""
        return self._written.isdisjoint(step.reads())


def _arguments(step: Step) -> dict[str, Any]:
    op: Any = step.op
    return with_defaults(op, bind(op, step.args, step.keywords))


def _are_the_same_rows(a: Any, b: Any) -> bool:
    sizes = [(p.memory, p.dtype, p.shape.numel(), p.shape[-1:]) for p in (a, b)]
    return a.is_dense and b.is_dense and sizes[0] == sizes[1]


def _norm_of(arguments: dict[str, Any]) -> decoding.Norm:
    return decoding.Norm(*(arguments[name] for name in decoding.Norm._fields))


def _join_layers(program: Program) -> None:
    """The linear layers of one input become one step, where the first of them was."""
    written = program.written()
    joined: dict[Place, Step] = {}
    steps = []
    for step in program.steps:
        *bias, x, matrix = (
            step.args if step.op in (_aten.mm.default, _aten.addmm.default) else (None, None)
        )
        parameters = {place.memory for place in (matrix, *bias) if place is not None}
        is_layer = (
            x is not None and not step.keywords and parameters <= program.outside.keys() - written
        )
        if not is_layer or x.memory in written or any(len(b.shape) != 1 for b in bias):
            steps.append(step)
            continue
        if x not in joined or len(joined[x].results) == _MOST_LAYERS:
            steps.append(Step(decoding.layers, (x, [], []), {}))
            joined[x] = steps[-1]
        weight = Place(
            matrix.memory,
            matrix.dtype,
            matrix.offset,
            matrix.shape[::-1],
            matrix.strides[::-1],
            False,
        )
        joined[x].args[1].append(weight)
        joined[x].args[2].append(bias[0] if bias else None)
        joined[x].results += step.results
    program.steps = steps


def _take_gate(layers: Step, uses: _Uses) -> None:
    gate, *others = {uses.only_reader(place) for place in layers.results if place}
    if others or gate is None or gate.op is not _ours.gated_act.default:
        return
    options = _arguments(gate)
    x, up, bias = (options.pop(name) for name in ("x", "up", "bias"))
    factors = [x] if up is None else [x, up]
    if options.pop("dim") != -1 or bias is not None or len(factors) != len(layers.results):
        return
    if all(map(_are_the_same_rows, factors, layers.results)):
        layers.keywords["gate"], layers.results = options, gate.results
        uses.taken.add(gate)


def _take_norm(layers: Step, uses: _Uses) -> None:
    rows = layers.args[0]
    norm = uses.maker_for(layers, rows, _ours.rms_norm.default, _ours.add_rms_norm.default)
    if norm is None or not _are_the_same_rows(rows, norm.results[0]):
        return
    given = _arguments(norm)
    x, addend = given["x"], given.get("residual")
    if given.get("residual2") is not None or given["out_dtype"] not in (None, x.dtype):
        return
    if x.is_dense and (
        addend is None or (addend.is_dense and (addend.shape, addend.dtype) == (x.shape, x.dtype))
    ):
        layers.args = (x, *layers.args[1:])
        layers.keywords |= {"norm": _norm_of(given), "addend": addend}
        layers.results = [*layers.results, *norm.results[1:]]
        uses.taken.add(layers)
        uses.moved[norm] = layers


def _take_rotation(attention: Step, uses: _Uses) -> None:
    context, query, key, *others = attention.args
    turns = [
        uses.maker_for(attention, p, _ours.rope.default, _ours.rms_norm_rope.default)
        for p in (query, key)
    ]
    if (
        turns[0] is None
        or turns[1] is None
        or [turns[0].results[0], turns[1].results[0]] != [query, key]
    ):
        return
    of_query, of_key = _arguments(turns[0]), _arguments(turns[1])
    own = {"x": None, "weight": None}
    is_cast = of_query["x"].dtype != query.dtype or of_key["x"].dtype != key.dtype
    by_head = any(of_query[name].shape[-3:-2] not in ((), (1,)) for name in ("cos", "sin"))
    if of_query | own != of_key | own or is_cast or by_head:
        return
    norms = (_norm_of(given) if "eps" in given else None for given in (of_query, of_key))
    angles = (of_query[name] for name in ("cos", "sin", "interleaved"))
    attention.args = (context, of_query["x"], of_key["x"], *others)
    attention.keywords["rotation"] = decoding.Rotation(*angles, *norms)
    uses.taken.update((turns[0], turns[1]))

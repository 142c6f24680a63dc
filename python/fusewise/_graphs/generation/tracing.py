"""Runs a model for one token, with our cache and attention, and gives its program."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..._products import decoding
from ..._products.autocast import autocast_dtype
from ..keys import Refusal
from ..substitution import changed
from .cache import Layout, layouts_of, name_of_cache
from .fusions import fuse
from .program import CONTEXT, Program, Tracer

_NAME = "fusewise_decoding"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# Of an attention function. The cache knows the window, and the rest has no say for one token.
_HARMLESS = {"sliding_window", "position_ids", "use_cache", "is_causal", "return_dict", "tokenizer"}


def attend(
    context: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer: int,
    scale: float,
    softcap: float | None,
    rotation: Any = None,
) -> Tensor:
    """`context` gives a layer's cache for so many query heads."""
    return decoding.attention(
        query, key, value, context(layer, query.shape[1]), scale, softcap, rotation
    )


class _Attention:
    """Stands for the cache's `update`, and for the attention function that follows it."""

    def __init__(
        self, tracer: Tracer, context: Any, layouts: tuple[Layout, ...], caps: bool
    ) -> None:
        self._caps = caps
        self._tracer, self._context, self._layouts = tracer, context, layouts
        self._updated: tuple[Any, ...] = (None, None, None)
        self.layers: list[int] = []

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._updated = key, value, layer_idx
        return key, value

    def __call__(
        self,
        _module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        dropout: float = 0,
        scaling: float | None = None,
        softcap: float | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        new_key, new_value, layer = self._updated
        if key is not new_key or value is not new_value or key.shape != value.shape:
            raise Refusal("its attention does not take keys and values as they are cached")
        extras = [name for name in others.keys() - _HARMLESS if isinstance(others[name], Tensor)]
        extras += ["a mask"] * (attention_mask is not None) + ["dropout"] * bool(dropout)
        if extras:
            raise Refusal(f"its attention has {extras[0]}")
        self.layers.append(layer)
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        operands = (x.to(self._layouts[layer].dtype) for x in (query, key, value))
        result = self._tracer.step(
            attend, self._context, *operands, layer, scale, softcap if self._caps else None
        )
        step = self._tracer.program.steps[-1]
        step.args, step.has_effect = (CONTEXT, *step.args[1:]), True
        return result.to(autocast_dtype(result)), None


def trace(
    model: Any, inputs: dict[str, Any], dynamic: Any, position: Tensor, context: Any
) -> Program:
    """`inputs` lack the cache, whose name they have, and which `context` stands for."""
    text = model.config.get_text_config(decoder=True)
    if unknown := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Refusal(f"it has a layer of {min(unknown)}")
    tracer = Tracer(position.device)
    caps = text._attn_implementation != "sdpa"  # That one ignores a soft cap.
    attention = _Attention(tracer, context, layouts_of(dynamic), caps)
    stand_in = copy.copy(dynamic)
    vars(stand_in).update(
        layers=[None] * len(dynamic.layers),
        update=attention.update,
        get_seq_length=lambda *_, **__: position,
    )
    with _attending_with(attention, model), tracer:
        logits = model(**inputs | {name_of_cache(inputs): stand_in}).logits[:, -1]
    if tracer.refusal:
        raise Refusal(tracer.refusal)
    if sorted(attention.layers) != [*range(len(dynamic.layers))]:
        raise Refusal("its layers do not each call the attention function once")
    tracer.program.result = tracer.place_of(logits)
    fuse(tracer.program, attend)
    return tracer.program


@contextlib.contextmanager
def _attending_with(attention: _Attention, model: Any) -> Iterator[None]:
    """transformers makes no mask for a function that has none registered."""
    from transformers import PreTrainedConfig
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    tables: list[Any] = [*map(vars, model.modules())]
    tables = [table for table in tables if isinstance(table.get("config"), PreTrainedConfig)]
    # Copies, since another thread may be running a model that shares them.
    configs = copy.deepcopy([table["config"] for table in tables])
    for config in configs:
        config._attn_implementation_internal = _NAME
    ALL_ATTENTION_FUNCTIONS[_NAME] = attention
    try:
        with changed((t, "config", config) for t, config in zip(tables, configs, strict=True)):
            yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[_NAME]

"""Gives `generate` our decoding loop, for the calls that it serves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .. import threads
from ..libraries import is_stock_generation
from .loop import decode
from .steps import note_plain

_MODES = ("greedy_search", "sample")
_MODE_KEYWORDS = "_extract_generation_mode_kwargs"


@functools.cache
def methods_for(cls: Any) -> dict[str, Callable[..., Any]]:
    """For a model's instance. Their first argument has its `module()` and its `region`."""
    if not all(
        is_stock_generation(getattr(cls, n, None)) for n in ("generate", "_sample", _MODE_KEYWORDS)
    ):
        return {}
    signature = inspect.signature(cls.generate)

    @functools.wraps(cls.generate)
    def generate(state: Any, /, *args: Any, **keywords: Any) -> Any:
        model, region = state.module(), state.region
        if not region.may_replay():
            return cls.generate(model, *args, **keywords)
        given = signature.bind(model, *args, **keywords)
        with threads.inside():
            if reason := region.obstacle() or _why_not(model, given):
                note_plain(region, reason)
                return cls.generate(model, *args, **keywords)
            given.arguments["custom_generate"] = _Loop(region)
            return cls.generate(*given.args, **given.kwargs)

    def mode_keywords(state: Any, custom_generate: Any, /, *args: Any) -> Any:
        """A loop of the user's would get neither the streamer nor the tokenizer."""
        theirs = None if isinstance(custom_generate, _Loop) else custom_generate
        return getattr(cls, _MODE_KEYWORDS)(state.module(), theirs, *args)

    return {"generate": generate, _MODE_KEYWORDS: mode_keywords}


def _why_not(model: Any, given: inspect.BoundArguments) -> str | None:
    named = given.arguments.get
    if named("custom_generate") is not None:
        return "the caller has a loop of its own"
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    config, _ = model._prepare_generation_config(named("generation_config"), **named("kwargs", {}))
    if (mode := config.get_generation_mode(named("assistant_model"))) not in _MODES:
        return f"the mode is {mode.value}"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are returned"
    if config.is_assistant or not config.use_cache:
        return "the model is an assistant, or has no cache"
    return None


class _Loop:
    def __init__(self, region: Any) -> None:
        self._region = region

    def __call__(self, model: Any, input_ids: Any, **keywords: Any) -> Any:
        return decode(self._region, model, input_ids, **keywords)

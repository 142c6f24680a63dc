"""The model's side of one call of `generate`: replayed steps, or failing those plain ones."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..._compat.modules import COMPILED_CALL, may_have_hooks
from .. import gpu as gpus
from .. import threads
from ..capture import reason_of
from ..keys import Call, Refusal
from .cache import layouts_of, name_of_cache, why_unknown
from .decoder import Decoder

_MOST_DECODERS = 8


def note_plain(region: Any, reason: str) -> None:
    """Tells the report why a call's steps are not replayed."""
    region.plain_calls[f"in generate, {reason}"] += 1


class Steps(contextlib.ExitStack):
    def __init__(self, region: Any, model: Any, config: Any, keywords: dict[str, Any]) -> None:
        """`keywords` are what transformers carries from one step to the next."""
        super().__init__()
        self._region, self._model, self._config, self._keywords = region, model, config, keywords
        self._name = name_of_cache(keywords)
        self._is_seen = config.return_dict_in_generate or getattr(
            self.cache, "_is_user_defined", False
        )
        self._decoder: Any = None
        self._is_first = True
        self._ahead: Tensor | None = None
        self._generator: Tensor | None = None

    @property
    def cache(self) -> Any:
        return self._keywords[self._name]

    def first(self, ids: Tensor) -> Tensor:
        model, keywords = self._model, self._keywords
        # Left to make its own cache, the model can be replayed for a prompt's shape that recurs.
        is_own = not (hasattr(self.cache, "_is_user_defined") or self._config.prefill_chunk_size)
        outputs = model._prefill(
            ids, self._config, keywords | {self._name: None} if is_own else keywords
        )
        self._keywords = model._update_model_kwargs_for_generation(outputs, keywords)
        if hasattr(model, "_optimize_model_for_decode"):
            self.enter_context(model._optimize_model_for_decode())
        self.callback(lambda: self._leave_decoder(keeps=self._is_seen))
        return outputs.logits[:, -1]

    def run_ahead(self, tokens: Tensor) -> None:
        """Starts the next step, unless that could not be taken back."""
        if self._decoder is not None:
            self._generator = (
                gpus.gpu_of(tokens.device).generator.get_state() if self._decoder.draws else None
            )
            self._ahead = self._replayed(tokens)

    def next(self, ids: Tensor) -> Tensor:
        if self._is_first:
            self._is_first = False
            self._start_decoder(ids)
        if self._ahead is None:
            self.run_ahead(ids[:, -1])
        if self._ahead is None:
            return self._plain(ids)
        logits, self._ahead = self._ahead, None
        self._decoder.replays += 1
        self._region.replays += 1
        return logits

    def _inputs(self, ids: Tensor) -> dict[str, Any]:
        inputs = self._model.prepare_inputs_for_generation(
            ids, next_sequence_length=1, **self._keywords
        )
        return {**inputs, "return_dict": True}

    def _plain(self, ids: Tensor) -> Tensor:
        with threads.quiet():
            outputs = self._model(**self._inputs(ids))
        self._keywords = self._model._update_model_kwargs_for_generation(outputs, self._keywords)
        return outputs.logits[:, -1]

    def _start_decoder(self, ids: Tensor) -> None:
        try:
            with threads.lock, threads.quiet():
                self._decoder = self._decoder_for(
                    self._inputs(ids), self._config.max_length - ids.shape[1]
                )
        except Refusal as refusal:
            return note_plain(self._region, str(refusal))
        self._decoder.is_in_use, self._start = True, self._decoder.length
        for layer in self.cache.layers:  # The decoder has them now.
            layer.keys = layer.values = layer.values.new_empty(0)
        return None

    def _decoder_for(self, inputs: dict[str, Any], steps: int) -> Decoder:
        model, decoders = self._model, self._region.decoders
        mask = inputs.get("attention_mask")
        _require_usual_step(model, inputs, self.cache)
        inputs = {name: x for name, x in inputs.items() if name != "tokenizer"}
        inputs |= {"attention_mask": None, self._name: None}
        call = Call(
            model,
            model,
            ((layouts_of(self.cache),), inputs),
            self._region.rules,
            gpus.Gpu.device_type,
        )
        if isinstance(known := decoders.get(call.key), str):
            raise Refusal(known)
        if (known and known.is_in_use) or not (known or threads.is_alone()):
            raise Refusal("another thread is inside the model")
        self._key = call.key
        try:
            gpu = gpus.gpu_of(call.device)
            gpu.take_turn()
            decoder = known or Decoder(gpu, inputs, self.cache)
            decoder.begin(inputs, self.cache, mask, steps)
            if not known:
                decoder.learn(call, inputs, self.cache, mask)
        except Exception as error:
            decoders[call.key] = reason_of(error)
            raise Refusal(decoders[call.key]) from None
        decoders.pop(call.key, None)
        decoders[call.key] = decoder
        if len(decoders) > _MOST_DECODERS:
            del decoders[next(iter(decoders))]
        return decoder

    def _replayed(self, tokens: Tensor) -> Tensor | None:
        try:
            if (logits := self._decoder.step(tokens)) is not None:
                return logits
            note_plain(self._region, "a condition in the model's step has changed")
            self._region.decoders.pop(self._key, None)
        except Refusal as refusal:
            note_plain(self._region, str(refusal))
            self._region.decoders[self._key] = str(refusal)
        self._leave_decoder(keeps=True)
        return None

    def _leave_decoder(self, keeps: bool) -> None:
        """With `keeps`, the cache and the keywords become what plain steps would have left."""
        decoder, self._decoder = self._decoder, None
        if decoder is None:
            return
        length = decoder.length - (self._ahead is not None)
        if self._ahead is not None and self._generator is not None:
            gpus.gpu_of(self._ahead.device).generator.set_state(self._generator)
        if keeps:
            decoder.store(self.cache, length)
        if keeps and length > self._start:
            self._keywords = _advanced(self._model, self._keywords, length - self._start)
        decoder.end()


def _advanced(model: Any, keywords: dict[str, Any], steps: int) -> dict[str, Any]:
    # transformers would repeat the last few types, where steps one by one repeat the very last.
    types = keywords.get("token_type_ids")
    keywords = model._update_model_kwargs_for_generation({}, keywords, num_new_tokens=steps)
    if types is not None:
        keywords["token_type_ids"] = torch.cat([types, types[:, -1:].expand(-1, steps)], 1)
    return keywords


def _require_usual_step(model: Any, inputs: dict[str, Any], cache: Any) -> None:
    if may_have_hooks(model) or vars(model).get(COMPILED_CALL):
        raise Refusal("the model has a hook, or is compiled")
    if not any(value is cache for value in inputs.values()):
        raise Refusal("its step takes another cache")
    if reason := why_unknown(inputs):
        raise Refusal(reason)
    if not all(layer.is_initialized and layer.keys.ndim == 4 for layer in cache.layers):
        raise Refusal("some of its layers have nothing in the cache")
    mask = inputs.get("attention_mask")
    is_usual = mask is None or (
        isinstance(mask, Tensor) and mask.shape[1:] == (cache.get_seq_length() + 1,)
    )
    if not is_usual or inputs.get("position_ids") is None or inputs["input_ids"].shape[1] != 1:
        raise Refusal("its step has no position_ids, or a mask of its own")

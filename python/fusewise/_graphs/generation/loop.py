"""The decoding loop, which keeps ahead of the GPU.

It launches the model's next step before it knows whether all sequences have ended, and so may run
one in vain. Processors, criteria and the generator see only the steps that count.
"""

from typing import Any

import torch
from torch import Tensor

from .. import gpu as gpus
from .cache import name_of_cache, why_unknown
from .steps import Steps, note_plain


def decode(region: Any, model: Any, input_ids: Tensor, **keywords: Any) -> Any:
    """Takes the arguments of transformers' own loop."""
    from transformers.generation import GenerateDecoderOnlyOutput

    reason = "the processes keep in step" if keywords.get("synced_gpus") else why_unknown(keywords)
    if input_ids.device.type != gpus.Gpu.device_type:
        reason = f"the prompt is on {input_ids.device}"
    if reason:
        note_plain(region, reason)
        return type(model)._sample(model, input_ids, **keywords)

    keywords.pop("synced_gpus", None)
    config, streamer = keywords.pop("generation_config"), keywords.pop("streamer", None)
    text = _Text(
        input_ids, config, keywords.pop("logits_processor"), keywords.pop("stopping_criteria")
    )
    gpu = gpus.gpu_of(input_ids.device)
    with Steps(region, model, config, keywords) as steps:
        logits = steps.first(input_ids)
        while True:
            tokens = text.extend(logits)
            unfinished = text.unfinished.to("cpu", non_blocking=True)
            streamed = None if streamer is None else tokens.to("cpu", non_blocking=True)
            wait = gpu.mark()
            if text.ids.shape[1] < config.max_length:
                steps.run_ahead(tokens)
            wait()
            if streamer is not None:
                streamer.put(streamed)
            if not unfinished.any():
                break
            logits = steps.next(text.ids)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return text.ids
    cache = {name_of_cache(keywords): steps.cache}
    return GenerateDecoderOnlyOutput(text.ids, text.scores, text.logits, **cache)


class _Text:
    """The sequences so far, and all that chooses their next tokens."""

    def __init__(self, ids: Tensor, config: Any, processors: Any, criteria: Any) -> None:
        self.ids, self._processors, self._criteria = ids, processors, criteria
        self._samples, keeps = config.do_sample, config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if keeps and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keeps and config.output_logits else None
        self.unfinished = ids.new_ones(len(ids), dtype=torch.bool)
        # transformers pads only if there is an end token. A single sequence ends with the loop.
        pads = len(ids) > 1 and any(hasattr(each, "eos_token_id") for each in criteria)
        self._padding = config._pad_token_tensor.to(ids.device) if pads else None

    def extend(self, logits: Tensor) -> Tensor:
        """`logits` are [sequences, vocabulary], and not its own. Gives the new tokens."""
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        scores = self._processors(self.ids, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        tokens = scores.softmax(-1).multinomial(1)[:, 0] if self._samples else scores.argmax(-1)
        if self._padding is not None:
            tokens = tokens.where(self.unfinished, self._padding)
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.unfinished = self.unfinished > self._criteria(self.ids, self.scores)
        return tokens

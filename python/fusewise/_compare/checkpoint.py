"""A transformers checkpoint, and a step of it on random inputs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .results import tensors_in

STEPS = ("training", "inference", "generate")
NEW_TOKENS = 32
_AUDIO_SAMPLES_A_TOKEN = 320


def load(name: str, device: str, dtype: torch.dtype) -> Any:
    """As the class that saved it. No code of the checkpoint's runs."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    is_model = isinstance(saved_as, type) and issubclass(saved_as, transformers.PreTrainedModel)
    cls: Any = saved_as if is_model else transformers.AutoModel
    return cls.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)


def most_tokens(model: Any, kind: str) -> int | None:
    config = model.config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions")
    limits = [limit for name in names if (limit := getattr(config, name, None) or 0) > 0]
    # RoBERTa's positions start at 2.
    return limits[0] - 2 - (NEW_TOKENS if kind == "generate" else 0) if limits else None


def step_of(model: Any, kind: str, batch: int, tokens: int) -> Callable[[Any], Any]:
    """It also sets the model's mode."""
    model.train(kind == "training")
    text = model.config.get_text_config()
    if getattr(text, "pad_token_id", 0) is None:  # A classifier needs one, and no text has this.
        text.pad_token_id = 0
    try:
        (step := _step_of(model, kind, batch, tokens))(model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{error}\nFor inputs of your own, call fusewise.compare.") from error
    return step


def _step_of(model: Any, kind: str, batch: int, tokens: int) -> Callable[[Any], Any]:
    inputs = _inputs(model, batch, tokens)
    if kind == "generate":
        if not model.can_generate():
            raise ValueError(f"a {type(model).__name__} cannot generate")
        options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        if "input_ids" in inputs:
            options["attention_mask"] = torch.ones_like(inputs["input_ids"])  # type: ignore[assignment]
        return lambda model: {"tokens": model.generate(**inputs, **options)}

    accepted = inspect.signature(model.forward).parameters
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    predicts_tokens = "labels" in accepted and model.get_output_embeddings() is not None
    if kind == "training" and predicts_tokens and "PreTraining" not in type(model).__name__:
        inputs["labels"] = (
            inputs["input_ids"] if "input_ids" in inputs else _ids(model, batch, tokens)
        )
        return lambda model: model(**inputs)
    if model.config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = _ids(model, batch, tokens)
    if kind == "inference":
        return torch.no_grad()(lambda model: model(**inputs))
    return lambda model: _with_loss(model(**inputs))


def _with_loss(outputs: Any) -> dict[str, Tensor]:
    """Any will do whose gradient a norm does not cancel."""
    name, first = next((n, t) for n, t in tensors_in(outputs) if t.requires_grad)
    targets = torch.arange(first.shape[-1], device=first.device).sin()
    return {"loss": (first.float() - targets).square().mean(), name: first}


def _ids(model: Any, batch: int, tokens: int) -> Tensor:
    config = model.config.get_text_config()
    # Special tokens lie at the ends of a vocabulary.
    ids = torch.randint(config.vocab_size // 4, config.vocab_size // 2, (batch, tokens))
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        ids[:, -1] = end  # Some classifiers read its place.
    return ids.to(model.device)


def _inputs(model: Any, batch: int, tokens: int) -> dict[str, Any]:
    config, name = model.config, model.main_input_name

    def random(*shape: int) -> Tensor:
        return torch.randn(batch, *shape).to(model.device, model.dtype)

    def images(config: Any) -> Tensor:
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return random(getattr(config, "num_channels", 3), *sides)

    if name == "input_ids":
        inputs = {name: _ids(model, batch, tokens)}
        if hasattr(config, "vision_config") and not model.can_generate():  # Such as CLIP.
            inputs["pixel_values"] = images(config.vision_config)
        return inputs
    if name == "pixel_values":
        return {name: images(getattr(config, "vision_config", getattr(config, "encoder", config)))}
    if name == "input_values":
        return {name: random(tokens * _AUDIO_SAMPLES_A_TOKEN)}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return {name: random(config.num_mel_bins, 2 * config.max_source_positions)}
    raise ValueError(f"its input is {name}, which cannot be made up")

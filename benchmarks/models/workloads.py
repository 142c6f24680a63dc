"""The models, their sizes and their steps. Each is built on the default device."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
BF16 = torch.bfloat16
NEW_TOKENS = 64

# What a trial puts in place of the sizes that a transformers configuration names.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 16,
    "num_local_experts": 8,
    "vocab_size": 128,
}
TINY_VIT = {"embed_dim": 64, "num_heads": 4}
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
QWEN3_06B = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN25_15B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
SIGLIP_SO400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "patch_size": 14,
}
# The next three have small vocabularies, so that the loss does not hide the layers.
QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 8192,
    "experts_implementation": "grouped_mm",
}
GEMMA3_1B = {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "vocab_size": 8192,
}
BERT_BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "vocab_size": 1024,
}
GPT_OSS_20B = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "experts_implementation": "grouped_mm",
}
SMOLLM2_360M = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
MINILM = BERT_BASE | {"hidden_size": 384, "intermediate_size": 1536, "vocab_size": 30522}
SMALL_LLAMA = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 1000,
}
GPT2 = {"hidden_size": 768, "num_attention_heads": 12}


@dataclass(frozen=True)
class Scale:
    tiny: bool = False
    one_layer: bool = False

    def pick(self, full: T, tiny: T) -> T:
        return tiny if self.tiny else full

    def layers(self, count: int) -> int:
        return 1 if self.tiny or self.one_layer else count

    def config(self, family: str, layers: int, sizes: dict[str, Any]) -> Any:
        from transformers import AutoConfig

        sizes = {name: self.pick(size, TINY.get(name, size)) for name, size in sizes.items()}
        return AutoConfig.for_model(family, num_hidden_layers=self.layers(layers), **sizes)


@dataclass(frozen=True)
class Built:
    model: nn.Module
    # Takes the model or a copy of it, and returns a number that all contenders should agree on.
    step: Callable[[Any], Tensor]
    # What the `compile` contenders compile.
    blocks: Sequence[nn.Module] = ()


@dataclass(frozen=True)
class Workload:
    title: str
    kind: Literal[
        "causal training", "training", "inference", "generation", "small", "host", "cpu", "run"
    ]
    """A "run" has one step, which is all of its work."""
    build: Callable[[Scale], Built]
    library: str = "transformers"
    is_slow_to_compile: bool = False

    @property
    def takes_turns(self) -> bool:
        """The host sets the time of these, and its speed drifts, so the contenders alternate."""
        return self.kind in ("generation", "small", "host", "cpu")


def _training(model: nn.Module, loss_of: Callable[[Any], Tensor], blocks: Any) -> Built:
    def step(model: nn.Module) -> Tensor:
        loss = loss_of(model)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return Built(model.train(), step, blocks)


def _inference(model: nn.Module, output_of: Callable[[Any], Tensor], blocks: Any = ()) -> Built:
    step = torch.no_grad()(lambda model: output_of(model).float().square().mean())
    return Built(model.eval(), step, blocks)


def _causal_model(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(config, dtype=BF16)


def _causal(
    family: str, layers: int, sizes: dict[str, Any], tokens: tuple[int, int], scale: Scale
) -> Built:
    model = _causal_model(scale.config(family, layers, sizes))
    ids = torch.randint(model.config.vocab_size, scale.pick(tokens, (2, 8)))
    return _training(
        model, lambda model: model(ids, labels=ids, use_cache=False).loss, model.model.layers
    )


def _causal_training(title: str, *arguments: Any) -> Workload:
    return Workload(f"{title}, training", "causal training", partial(_causal, *arguments))


def _under_autocast(model: Any, ids: Tensor) -> Built:
    @torch.autocast(ids.device.type, BF16)
    def loss_of(model: nn.Module) -> Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    return _training(model, loss_of, model.model.layers)


def _mixed_precision(scale: Scale) -> Built:
    """float32 weights, as Trainer's `bf16=True` leaves them."""
    model = _causal_model(scale.config("qwen2", 14, QWEN25_15B)).float()
    ids = torch.randint(model.config.vocab_size, scale.pick((4, 2048), (2, 8)))
    return _under_autocast(model, ids)


def _lora(tokens: tuple[int, int], scale: Scale, *, dropout: float, checkpoints: bool) -> Built:
    from peft import LoraConfig, get_peft_model

    model = _causal_model(scale.config("llama", 16, LLAMA_1B))
    if checkpoints:
        model.gradient_checkpointing_enable()
    # In place. The adapters are float32, and random, since a product with zeros is faster.
    options = {"lora_dropout": dropout, "target_modules": "all-linear", "init_lora_weights": False}
    get_peft_model(model, LoraConfig(r=16, **options))
    ids = torch.randint(model.config.vocab_size, scale.pick(tokens, (2, 8)))
    return _under_autocast(model, ids)


def _trainer(scale: Scale) -> Built:
    """Two texts at a time of up to 512 tokens, padded to a multiple of 64."""
    from transformers import Trainer, TrainingArguments

    model = _lora((1, 1), scale, dropout=0.05, checkpoints=False).model
    steps, on_cpu = scale.pick(200, 2), torch.get_default_device().type == "cpu"
    lengths = torch.randint(16, scale.pick(513, 20), (2 * steps,)).tolist()
    texts = [torch.randint(1, 100, (length,), device="cpu") for length in lengths]

    def collate(rows: list[Tensor]) -> dict[str, Tensor]:
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        ids = nn.functional.pad(ids, (0, -ids.shape[1] % 64))
        return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}

    def run(model: nn.Module) -> Tensor:
        options: dict[str, Any] = {
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
        }
        options |= {"per_device_train_batch_size": 2, "max_steps": steps, "report_to": []}
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(folder, bf16=True, use_cpu=on_cpu, **options)
            trainer = Trainer(model, arguments, data_collator=collate, train_dataset=texts)
            return torch.tensor(trainer.train().training_loss)

    return Built(model, run)


def _bert(scale: Scale) -> Built:
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_config(scale.config("bert", 12, BERT_BASE), dtype=BF16)
    ids = torch.randint(model.config.vocab_size, scale.pick((32, 512), (2, 8)))
    return _training(model, lambda model: model(ids, labels=ids).loss, model.bert.encoder.layer)


def _timm_model(name: str, scale: Scale, **sizes: int) -> Any:
    import timm

    return timm.create_model(name, depth=scale.layers(12), **scale.pick(sizes, TINY_VIT))


def _vit(scale: Scale) -> Built:
    model = _timm_model("deit3_large_patch16_224", scale).to(BF16)
    images = torch.randn(scale.pick(64, 1), 3, 224, 224, dtype=BF16)
    return _training(model, lambda model: model(images).float().logsumexp(-1).mean(), model.blocks)


def _siglip(scale: Scale) -> Built:
    from transformers import SiglipVisionModel

    model = SiglipVisionModel(scale.config("siglip_vision_model", 12, SIGLIP_SO400M)).to(BF16)
    images = torch.randn(scale.pick(64, 1), 3, 224, 224, dtype=BF16)
    blocks = [each for each in model.modules() if type(each).__name__ == "SiglipEncoderLayer"]
    return _training(
        model, lambda model: model(images).pooler_output.float().square().mean(), blocks
    )


def _sd3(scale: Scale) -> Built:
    """One 1024x1024 image, with guidance. The last block differs from the others."""
    from diffusers import SD3Transformer2DModel

    heads, side, words = scale.pick((24, 128, 333), (1, 8, 5))
    model = SD3Transformer2DModel(
        num_layers=1 + scale.layers(7),
        num_attention_heads=heads,
        caption_projection_dim=64 * heads,
        pos_embed_max_size=192,
    ).to(BF16)
    inputs = {
        "hidden_states": torch.randn(2, 16, side, side, dtype=BF16),
        "encoder_hidden_states": torch.randn(2, words, 4096, dtype=BF16),
        "pooled_projections": torch.randn(2, 2048, dtype=BF16),
        "timestep": torch.full((2,), 500.0),
    }
    return _inference(model, lambda model: model(**inputs).sample, model.transformer_blocks)


def _vae(scale: Scale) -> Built:
    """Stable Diffusion's, which decodes one 1024x1024 image."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=scale.pick((128, 256, 512, 512), (32,) * 4),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=scale.pick(2, 1),
    ).to(BF16)
    latents = torch.randn(1, 4, *scale.pick((128, 128), (4, 4)), dtype=BF16)
    return _inference(model, lambda model: model.decode(latents).sample, [model.decoder])


def _flux(scale: Scale) -> Built:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        num_layers=scale.layers(3),
        num_single_layers=scale.layers(6),
        num_attention_heads=scale.pick(24, 1),
    ).to(BF16)
    patches, words = scale.pick((4096, 512), (16, 4))
    inputs = {
        "hidden_states": torch.randn(1, patches, 64, dtype=BF16),
        "encoder_hidden_states": torch.randn(1, words, 4096, dtype=BF16),
        "pooled_projections": torch.randn(1, 768, dtype=BF16),
        "timestep": torch.full((1,), 0.5, dtype=BF16),
        "img_ids": 64 * torch.rand(patches, 3),
        "txt_ids": torch.zeros(words, 3),
    }
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    return _inference(model, lambda model: model(**inputs).sample, blocks)


def _wan(scale: Scale) -> Built:
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(
        num_layers=scale.layers(6),
        num_attention_heads=scale.pick(12, 1),
        ffn_dim=scale.pick(8960, 128),
    )
    # The mix of dtypes that from_pretrained gives.
    in_float32 = set(model._keep_in_fp32_modules)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        dtype = BF16 if in_float32.isdisjoint(name.split(".")) else torch.float32
        tensor.data = tensor.data.to(dtype)
    video = torch.randn(1, 16, *scale.pick((5, 60, 104), (1, 4, 4)), dtype=BF16)
    text = torch.randn(1, scale.pick(512, 8), 4096, dtype=BF16)
    timestep = torch.full((1,), 500)
    return _inference(model, lambda model: model(video, timestep, text).sample, model.blocks)


def _decode(
    family: str,
    layers: int,
    sizes: dict[str, Any],
    prompt: tuple[int, int],
    scale: Scale,
    **options: Any,
) -> Built:
    model = _causal_model(scale.config(family, layers, sizes))
    ids, new = torch.randint(1, 100, scale.pick(prompt, (2, 8))), scale.pick(NEW_TOKENS, 4)
    options |= {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    return Built(model.eval(), lambda model: model.generate(ids, **options).float().mean())


def _generation(title: str, *arguments: Any, compiles: bool = True, **options: Any) -> Workload:
    build = partial(_decode, *arguments, **options)
    return Workload(
        f"{title}, {NEW_TOKENS} tokens by `generate`",
        "generation",
        build,
        is_slow_to_compile=not compiles,
    )


def _grpo(scale: Scale) -> Built:
    """The work of a step of GRPO: sample texts, weigh their log-probabilities, and update."""
    model = _causal_model(scale.config("qwen3", 28, QWEN3_06B))
    prompts, new = torch.randint(1, 100, (16, 32)), scale.pick(NEW_TOKENS, 4)
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": True, "top_k": 0}
    advantages = torch.randn(len(prompts), 1)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step(model: Any) -> Tensor:
        texts = model.generate(prompts, disable_compile=True, pad_token_id=0, **options)
        logits = model(texts, use_cache=False, logits_to_keep=new + 1).logits[:, :-1]
        chosen = logits.log_softmax(-1).gather(2, texts[:, -new:, None])[..., 0].float()
        (-advantages * chosen).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        return chosen.detach().mean()

    return Built(model.train(), step)


def _gpt_oss(scale: Scale) -> Built:
    """The half of a decoder layer that is not attention: norm, router and experts."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP, GptOssRMSNorm

    config = scale.config("gpt_oss", 1, GPT_OSS_20B)
    layer = nn.Sequential(GptOssRMSNorm(config.hidden_size), GptOssMLP(config)).to(BF16)
    for parameter in layer[1].parameters():
        nn.init.normal_(parameter, std=0.02)
    x = torch.randn(*scale.pick((4, 2048), (2, 8)), config.hidden_size, dtype=BF16)
    return _training(
        layer, lambda layer: layer(x.detach().requires_grad_())[0].square().mean(), list(layer)
    )


def _text(
    family: str,
    layers: int,
    sizes: dict[str, Any],
    scale: Scale,
    *,
    tokens: tuple[int, int] = (1, 256),
    dtype: torch.dtype = torch.float32,
) -> Built:
    from transformers import AutoModel

    config = scale.config(family, layers, sizes | {"use_cache": False})
    model = AutoModel.from_config(config, dtype=dtype)
    ids = torch.randint(100, scale.pick(tokens, (1, 16)))
    return _inference(model, lambda model: model(ids).last_hidden_state)


def _one_image(dtype: torch.dtype, sizes: dict[str, int], scale: Scale) -> Built:
    model = _timm_model("vit_base_patch16_224", scale, **sizes).to(dtype)
    image = torch.randn(1, 3, 224, 224, dtype=dtype)
    return _inference(model, lambda model: model(image))


def _unet(scale: Scale) -> Built:
    """One 512x512 image, with guidance."""
    from diffusers import UNet2DConditionModel

    sizes = scale.pick({}, {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1})
    model = UNet2DConditionModel(cross_attention_dim=768, **sizes).to(BF16)
    latents = torch.randn(2, 4, *scale.pick((64, 64), (8, 8)), dtype=BF16)
    text, timesteps = torch.randn(2, 77, 768, dtype=BF16), torch.full((2,), 500)
    return _inference(model, lambda model: model(latents, timesteps, text).sample)


def _host(title: str, family: str, names: Iterable[str]) -> Workload:
    """Twelve layers that are too narrow to keep any device busy."""
    sizes = {name: TINY[name] for name in names}
    build = partial(_text, family, 12, sizes, tokens=(1, 16), dtype=BF16)
    return Workload(f"tiny {title}", "host", build)


WORKLOADS = {
    "llama_train": _causal_training("Llama 3.2 1B", "llama", 16, LLAMA_1B, (4, 2048)),
    "qwen3_train": _causal_training("Qwen3 0.6B", "qwen3", 28, QWEN3_06B, (4, 2048)),
    "moe_train": _causal_training("Qwen3-MoE", "qwen3_moe", 4, QWEN3_30B_A3B, (4, 2048)),
    "gemma3_train": _causal_training("Gemma 3", "gemma3_text", 12, GEMMA3_1B, (16, 512)),
    "bert_train": Workload("BERT, training", "training", _bert),
    "vit_train": Workload("ViT-L, training", "training", _vit, "timm"),
    "flux": Workload("FLUX.1, inference", "inference", _flux, "diffusers"),
    "wan": Workload("Wan, inference", "inference", _wan, "diffusers"),
    "llama8b_train": _causal_training(
        "Llama 3.1 8B", "llama", 4, LLAMA_8B | {"vocab_size": 8192}, (2, 4096)
    ),
    "qwen25_amp": Workload("Qwen2.5 1.5B, under autocast", "causal training", _mixed_precision),
    "siglip": Workload("SigLIP, training", "training", _siglip),
    "sd3": Workload("Stable Diffusion 3, inference", "inference", _sd3, "diffusers"),
    "vae": Workload("VAE decoder, inference", "inference", _vae, "diffusers"),
    "lora_train": Workload(
        "Llama 3.2 1B, LoRA",
        "causal training",
        partial(_lora, (4, 2048), dropout=0.0, checkpoints=True),
        "peft",
    ),
    "llama_decode": _generation("Llama 3.2 1B", "llama", 16, LLAMA_1B, (1, 32)),
    "llama8b_decode": _generation("Llama 3.1 8B", "llama", 32, LLAMA_8B, (1, 32), compiles=False),
    "qwen3_decode": _generation(
        "Qwen3 0.6B, 16 sampled texts", "qwen3", 28, QWEN3_06B, (16, 32), do_sample=True, top_k=0
    ),
    "llama_4k_decode": _generation(
        "Llama 3.2 1B after a prompt of 4,096", "llama", 16, LLAMA_1B, (1, 4096), compiles=False
    ),
    "qwen3_grpo": Workload(
        "Qwen3 0.6B, a step of GRPO", "generation", _grpo, is_slow_to_compile=True
    ),
    "gpt_oss": Workload("gpt-oss layer, training", "training", _gpt_oss),
    "smol_1k": Workload(
        "SmolLM2 360M, training on 1,024 tokens",
        "small",
        partial(_causal, "llama", 32, SMOLLM2_360M, (1, 1024)),
    ),
    "lora_1k": Workload(
        "Llama 3.2 1B, LoRA on 1,024 tokens",
        "small",
        partial(_lora, (2, 512), dropout=0.05, checkpoints=False),
        "peft",
    ),
    "minilm": Workload(
        "MiniLM, 32 short texts",
        "small",
        partial(_text, "bert", 6, MINILM, tokens=(32, 64), dtype=BF16),
    ),
    "one_image": Workload("ViT-B, one image", "small", partial(_one_image, BF16, {}), "timm"),
    "sd_unet": Workload(
        "Stable Diffusion 1.5's UNet", "small", _unet, "diffusers", is_slow_to_compile=True
    ),
    "lora_trainer": Workload("Llama 3.2 1B, LoRA, 200 steps of Trainer", "run", _trainer, "peft"),
    "llama_host": _host("Llama", "llama", QWEN3_06B),
    "qwen3_host": _host("Qwen3", "qwen3", QWEN3_06B),
    "bert_host": _host("BERT", "bert", BERT_BASE),
    "gpt2_host": _host("GPT-2", "gpt2", GPT2),
    "vit_host": Workload("tiny ViT", "host", partial(_one_image, BF16, TINY_VIT), "timm"),
    "llama_cpu": Workload("small Llama, inference", "cpu", partial(_text, "llama", 4, SMALL_LLAMA)),
    "gpt2_cpu": Workload("GPT-2, inference", "cpu", partial(_text, "gpt2", 2, GPT2)),
    "bert_cpu": Workload("BERT, inference", "cpu", partial(_text, "bert", 12, BERT_BASE)),
    "vit_cpu": Workload("ViT-B, inference", "cpu", partial(_one_image, torch.float32, {}), "timm"),
}
OPTIONAL = ("gpt_oss",)
# The rows of the geometric mean.
MAIN = tuple(WORKLOADS)[:13]
# Those in which `keep_logits` has a say.
WITH_LOGITS = (
    *(name for name, each in WORKLOADS.items() if each.kind == "causal training"),
    *("bert_train", "smol_1k", "lora_1k"),
)
# Those on which torchao's FP8 is timed, and ours with graphs.
FOR_FP8 = ("llama_train", "llama8b_train", "flux")
_OF_KIND = {
    kind: [name for name, workload in WORKLOADS.items() if workload.kind == kind]
    for kind in ("generation", "small", "host", "cpu")
}
GROUPS = {
    "gpu": [name for name in WORKLOADS if name not in (*_OF_KIND["cpu"], *OPTIONAL)],
    "main": list(MAIN),
    "fp8": list(FOR_FP8),
    "llama": ["llama_train", "llama_decode"],
    **_OF_KIND,
}

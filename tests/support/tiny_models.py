"""A tiny random model of each family, from the real libraries."""

import copy

import pytest
import torch

import fusewise

BATCH, LENGTH, HIDDEN, INNER, VOCABULARY = 2, 11, 32, 56, 97
TOKENS = BATCH * LENGTH

_ENCODER = {
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _ENCODER | _TEXT | {"num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-3}
_T5 = _TEXT | {
    "d_model": HIDDEN,
    "d_ff": INNER,
    "d_kv": 8,
    "num_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2}
_DEEPSEEK = (
    _ENCODER
    | _TEXT
    | {
        "num_key_value_heads": 4,
        "moe_intermediate_size": 24,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    }
)


def _decoder(norms=1, rope="rope", gates=2):
    return {"gated_act": gates, "rms_norm": norms, "add_rms_norm": 4, rope: 4}


# The class, its configuration, and the public ops that one forward pass must run.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER, _decoder()),
    "llama-bias-gelu": (
        "LlamaForCausalLM",
        _DECODER | {"mlp_bias": True, "hidden_act": "gelu"},
        _decoder(),
    ),
    "mistral": ("MistralForCausalLM", _DECODER, _decoder()),
    "qwen2": ("Qwen2ForCausalLM", _DECODER, _decoder()),
    "qwen3": ("Qwen3ForCausalLM", _DECODER, _decoder(rope="rms_norm_rope")),
    "gemma": ("GemmaForCausalLM", _DECODER, _decoder()),
    "gemma2": ("Gemma2ForCausalLM", _DECODER, _decoder(5)),
    "gemma3": ("Gemma3ForCausalLM", _DECODER, _decoder(5, "rms_norm_rope")),
    "phi3": ("Phi3ForCausalLM", _DECODER, _decoder()),
    "mixtral": (
        "MixtralForCausalLM",
        _EXPERTS | {"num_local_experts": 4},
        _decoder() | {"softmax_topk": 2},
    ),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
        _decoder(rope="rms_norm_rope") | {"softmax_topk": 1},
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        _EXPERTS | {"num_local_experts": 4},
        _decoder() | {"softmax_topk": 2},
    ),
    "deepseek-v3": ("DeepseekV3ForCausalLM", _DEEPSEEK, _decoder(5, gates=3) | {"sigmoid_topk": 1}),
    "gpt2": (
        "GPT2LMHeadModel",
        _TEXT | {"n_embd": HIDDEN, "n_layer": 2, "n_head": 4},
        {"bias_act": 2, "layer_norm": 1, "add_layer_norm": 4},
    ),
    "bert": (
        "BertForMaskedLM",
        _ENCODER | _TEXT,
        {"bias_act": 3, "layer_norm": 2, "add_layer_norm": 4},
    ),
    "t5": ("T5ForConditionalGeneration", _T5, {"rms_norm": 12}),
    "t5-gelu": (
        "T5ForConditionalGeneration",
        _T5 | {"feed_forward_proj": "gelu"},
        {"gelu": 4, "rms_norm": 12},
    ),
    "t5-gated": (
        "T5ForConditionalGeneration",
        _T5 | {"feed_forward_proj": "gated-gelu"},
        {"gated_act": 4, "rms_norm": 12},
    ),
    "clip": (
        "CLIPTextModel",
        _ENCODER | _TEXT,
        {"bias_act": 2, "layer_norm": 2, "add_layer_norm": 3},
    ),
}


def build(family, **changes):
    transformers = pytest.importorskip("transformers")
    name, options, _ = FAMILIES[family]
    cls = getattr(transformers, name)
    return cls(cls.config_class(**options | changes))


def randomize(model):
    """Fresh models have norms of 1, biases of 0 and activations too small to bend."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.copy_(noise * HIDDEN**-0.5)
            elif tensor.is_floating_point():
                tensor.copy_(noise * 0.2 + name.endswith("weight"))
    return model.eval()


def tiny(family, device="cpu", **changes):
    return randomize(build(family, **changes)).to(device)


def patched_copy(model):
    twin = copy.deepcopy(model)
    fusewise.patch(twin)
    return twin


def token_ids(device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH), generator=generator).to(device)


def logits(model):
    """Or the last hidden state, for a model without a head."""
    ids = token_ids(next(model.parameters()).device)
    return model(ids, decoder_input_ids=ids)[0] if "T5" in type(model).__name__ else model(ids)[0]


def tokenizer():
    """Its words are w0, w1 and so on."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = {f"w{i}": i for i in range(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w3"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def slices_before_the_head():
    """Older versions of transformers do so in `forward`, which puts `lm_head` in the report."""
    from transformers import modeling_utils

    return not hasattr(modeling_utils, "slice_logits_to_keep")

"""A tiny random model of any causal model type of the installed transformers."""

import copy
import dataclasses

import pytest
import torch

from support.tiny_models import HIDDEN, INNER, VOCABULARY

transformers = pytest.importorskip("transformers")
_CLASS_NAMES = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(_CLASS_NAMES)
MOST_PARAMETERS = 20_000_000
HEADS, MOST_LAYERS = 4, 8

_LAYER_COUNTS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
    num_decoder_layers num_encoder_layers num_blocks"""

# The tiny value of each setting, under all the names that configurations give it.
_NAMES = {
    HIDDEN: """hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim
        input_embedding_size output_embedding_size out_hidden_size lru_width attention_hidden_size
        hidden_size_global backbone_hidden_size ple_embed_dim projector_input_dim
        projector_output_dim vision_output_dim output_channels shape_embed_dim
        pronunciation_embed_dim""",
    INNER: """intermediate_size intermediate_size_mlp ffn_dim decoder_ffn_dim encoder_ffn_dim dff
        ffn_hidden_size d_inner dim_ff feed_forward_size dense_intermediate_size mlp_dim
        first_dense_intermediate_size mlp_only_intermediate_size prompt_mid_dim""",
    24: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_experts_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size""",
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size
        shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab
        ngram_vocab_size_base""",
    HEADS: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads
        index_num_heads indexer_n_heads rotary_dim time_step_rank mamba_dt_rank zero_expert_num
        split_ngram_parts""",
    8: """head_dim d_head dim_head kv_channels attention_head_size swa_head_dim v_head_dim
        qk_rope_head_dim qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        mamba_d_head mamba_head_dim mamba_headdim query_pre_attn_scalar
        num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size
        hidden_size_per_layer_input laurel_rank adapter_rank""",
    16: """kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim global_head_dim
        qk_head_dim router_hidden_size hc_lowrank""",
    # Shorter than the tests' sequences, so that it masks something.
    6: "sliding_window sliding_window_size attention_chunk_size attention_window_size",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        moe_topk moe_k top_k_experts n_group num_expert_group n_groups o_groups""",
    1: """topk_group first_k_dense_replace num_dense_layers depth conf_num_hidden_layers
        num_global_layers n_shared_experts""",
    0: "num_kv_shared_layers",
}
_TINY = {name: value for value, names in _NAMES.items() for name in names.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
# These have no default in some configurations, whose models then do not run.
_NEEDED = """head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_group topk_group
    top_k_experts num_experts moe_intermediate_size n_shared_experts"""

# What the rules above get wrong. A dictionary under a sub-configuration's name goes to that one.
_HYBRID = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_CONVOLUTION = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_GEMMA4 = {"global_head_dim": 16}
_LLAMA4 = {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "moe_layers": [1], "layer_types": None}
OVERRIDES = {
    # With narrower heads, a change of the weights by one ulp already exceeds the tolerance.
    "bailing_hybrid": {"head_dim": 16},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": HIDDEN, "moe_top_k": 2},
    },
    "dory": {
        # Its learned scales are divided by this, and so is their noise.
        "initializer_range": 1.0,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "n_input_layers": 1,
        "n_output_layers": 1,
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True},
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 6},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "jamba": _HYBRID,
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "mlp_only_layers": [0],
        "head_dim": 16,
        "index_num_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
    },
    "lara_mini": {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "lfm2": _CONVOLUTION | {"full_attn_idxs": [1], "block_multiple_of": 8},
    "lfm2_moe": _CONVOLUTION,
    "llama4": {"text_config": _LLAMA4},
    "llama4_text": _LLAMA4,
    "mamba2": {"num_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        # It reseeds the generator before each dropout.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"num_heads": 2, "qk_dim_factor": 1.0, "norm_eps": 0.1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": None,
        "attention_head_dim": None,
    },
    "zaya": {"num_experts_per_tok": 1},
}


class CannotBuild(Exception):
    pass


def _layers_to_keep(tables, count):
    """The first layer of each kind, where `tables` have an entry for each layer."""
    kinds = [repr([table[i] for table in tables]) for i in range(count)]
    kept = {kinds.index(kind) for kind in kinds}
    if len(kept) > MOST_LAYERS:
        kept = {table.index(entry) for table in tables for entry in table}
    # Some models demand that the last layer is of a certain kind.
    return sorted(kept | {0, count - 1})


def _options(default, changes):
    """The arguments that make a tiny configuration of the same class as `default`."""
    fields = {field.name for field in dataclasses.fields(default)}
    values = {name: value for name, value in vars(default).items() if name in fields}
    options = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = type(value)(**_options(value, changes.get(name, {})))
        elif name in _TINY and type(value) is int and value > 0:
            options[name] = _TINY[name]
        elif name in _TINY and isinstance(value, list | tuple):
            options[name] = [_TINY[name]] * len(value)
        elif name in _NEEDED.split() and value is None:
            options[name] = _TINY[name]
        elif name in ("rms_norm_eps", "norm_eps"):
            # Heads this small are often near 0, where a norm would magnify every rounding.
            options[name] = 1e-3
        elif name in _TOKENS and value is not None:
            options[name] = _TOKENS[name]

    if "kv_lora_rank" in values and "num_key_value_heads" in values:
        options["num_key_value_heads"] = HEADS
    for name in _LAYER_COUNTS.split():
        if type(count := values.get(name)) is int:
            tables = {
                key: table
                for key, table in (values | options).items()
                if isinstance(table, list | tuple) and len(table) == count > 2
            }
            kept = _layers_to_keep(list(tables.values()), count)
            options |= {key: [table[i] for i in kept] for key, table in tables.items()}
            options[name] = len(kept)
    if "is_decoder" in values and not default.is_encoder_decoder:
        options["is_decoder"] = True
    return options | {
        name: copy.deepcopy(value)
        for name, value in changes.items()
        if not isinstance(values.get(name), transformers.PreTrainedConfig)
    }


def merged(options, changes):
    both = options | changes
    for name in options.keys() & changes.keys():
        if name.endswith("_config"):
            both[name] = merged(options[name], changes[name])
    return both


def tiny_config(model_type, **changes):
    cls = transformers.CONFIG_MAPPING[model_type]
    return cls(**_options(cls(), merged(OVERRIDES.get(model_type, {}), changes)))


def randomize(model):
    """Fresh models have norms of 1, biases of 0 and activations too small to bend."""
    generator = torch.Generator().manual_seed(0)
    biases = [(name, b) for name, b in model.named_buffers() if name.endswith("correction_bias")]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *biases]:
            if not tensor.is_floating_point():
                continue
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.copy_(noise * max(HIDDEN, tensor.shape[-1]) ** -0.5)
            elif name.endswith("A_log"):
                # A state that decays at the initial rates, up to 16, is gone after one token. The
                # rate's gradient is then mostly rounding error, in the unpatched model too.
                tensor.copy_(noise * 0.2 - 1)
            else:
                # Around the initial value, which is 0 for some norms and 1 for others.
                tensor.copy_(noise * 0.2 + (0 if name.endswith("bias") else tensor))
        for module in model.modules():
            # Gemma 4 leaves the scale of its scores to this weight. With 1, the softmax is so
            # sharp that it magnifies every rounding.
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                for weight in module.q_norm.parameters():
                    weight *= weight.shape[-1] ** -0.5
    return model.eval()


def build(model_type, class_name=None, **changes):
    """In float32 and in evaluation mode. `changes` go to the configuration, as OVERRIDES do."""
    try:
        cls = getattr(transformers, class_name or _CLASS_NAMES[model_type])
        config = tiny_config(model_type, **changes)
        if not isinstance(config, cls.config_class):
            config = config.get_text_config()
        with torch.device("meta"):
            size = sum(p.numel() for p in cls(copy.deepcopy(config)).parameters())
        if size > MOST_PARAMETERS:
            raise ValueError(f"it still has {size} parameters")
        torch.manual_seed(0)
        return randomize(cls(config).float())
    except Exception as error:
        raise CannotBuild(f"{model_type}: {type(error).__name__}: {error}") from error

"""Conversion between GGUF metadata and Config. A file means what llama.cpp computes from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from llama_impl.architectures import ARCHITECTURES, LLAMA, MIXTRAL, Architecture, get_architecture
from llama_impl.architectures.base import build_layer_types, find_layer_period, get_layer_types
from llama_impl.checkpoint.gguf_rope import ROPE_KEYS, apply_rope_scaling, encode_rope_scaling
from llama_impl.checkpoint.hugging_face_config import require_same_model
from llama_impl.checkpoint.tensors import Shape
from llama_impl.config import FULL_ATTENTION, SIZE_LIMITS, SLIDING_ATTENTION, Config, require_choice, require_size
from llama_impl.errors import InputError

GGUF_ARCHITECTURES = {item.gguf_name: item for item in ARCHITECTURES.values()} | {"llama": LLAMA}
# Keys are given without the architecture's prefix.
COMMON_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
# Each is read only for the families that store the field.
FAMILY_KEYS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope_local_base_freq": "rope.freq_base_swa",
}
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
HEAD_DIM_KEYS = ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa")
ROTARY_DIM_KEYS = ("rope.dimension_count", "rope.dimension_count_swa")
# Keys that do not affect llama.cpp's logits for these architectures.
IGNORED_KEYS = (
    *("tensor_data_layout", "pooling_type", "use_parallel_residual", "attention.layer_norm_epsilon"),
    *("rope.scaling.finetuned", "rope.scaling.yarn_truncate", "rope.scaling.yarn_log_multiplier"),
)
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale", "rope.scaling.alpha"), (0,)),
    **dict.fromkeys(("expert_shared_count", "expert_shared_feed_forward_length", "nextn_predict_layers"), (0,)),
    **dict.fromkeys(FAMILY_KEYS.values(), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_gating_func"), (0, 1)),
    "expert_weights_scale": (0, 1),
}
# For each Gemma: the default period of full layers, and the layer count by which llama.cpp recognizes the 27B model.
GEMMA_LAYER_COUNTS = {"gemma2": (2, 46), "gemma3": (6, 62)}


def build_gguf_config(config: Config) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metadata and the RoPE tensors. Refuses a config that llama.cpp would evaluate differently."""
    architecture = get_architecture(config)
    name = architecture.gguf_name
    format_name = f"GGUF's {name} architecture"
    if name in ("qwen2", "phi3") and config.head_dim * config.num_attention_heads != config.hidden_size:
        raise InputError(f"{format_name} requires head_dim = hidden_size / num_attention_heads")
    if (
        name != "llama"
        and config.rope_type in ("llama3", "longrope")
        and (name, config.rope_type) != ("phi3", "longrope")
    ):
        raise InputError(f"{format_name} cannot represent {config.rope_type} RoPE scaling")
    metadata, rope_tensors = encode_rope_scaling(config)
    metadata |= {key: config[field] for field, key in COMMON_KEYS.items()}
    metadata |= {HEAD_DIM_KEYS[0]: config.head_dim, ROTARY_DIM_KEYS[0]: config.rotary_dim}
    for field, key in FAMILY_KEYS.items():
        if field in config:
            metadata[key] = float(config[field]) if field.endswith("softcapping") else config[field]
    if name == "phi3" or name in GEMMA_LAYER_COUNTS:
        metadata[WINDOW] = config.sliding_window or 0
    if name in GEMMA_LAYER_COUNTS:
        layer_types = get_layer_types(config)
        period = find_layer_period(layer_types, GEMMA_LAYER_COUNTS[name][0])
        metadata[WINDOW_PATTERN] = period or [layer_type == SLIDING_ATTENTION for layer_type in layer_types]
    metadata = {f"{name}.{key}": value for key, value in metadata.items()}
    flags = {"output.weight": not config.tie_word_embeddings, "blk.0.attn_output.bias": config.attention_bias}
    flags["blk.0.ffn_up.bias"] = config.mlp_bias
    shapes: dict[str, Shape] = {tensor: () for tensor, is_present in flags.items() if is_present}
    actual = parse_gguf_config(metadata | {"general.architecture": name}, shapes, rope_tensors)
    require_same_model(config, replace(actual, rope_scaling=config.rope_scaling), format_name)
    return metadata, rope_tensors


def parse_gguf_config(
    file_metadata: Mapping[str, Any], shapes: Mapping[str, Shape], rope_tensors: Mapping[str, np.ndarray]
) -> Config:
    """Tying and biases are not metadata: they follow from the tensors that are present."""
    name = require_choice("general.architecture", file_metadata.get("general.architecture"), tuple(GGUF_ARCHITECTURES))
    metadata = {key.partition(".")[2]: value for key, value in file_metadata.items() if key.startswith(f"{name}.")}
    for key, value in metadata.items():
        if isinstance(value, list) and key != WINDOW_PATTERN and len(set(value)) == 1:
            metadata[key] = value[0]  # one value for each layer
    architecture = MIXTRAL if name == "llama" and metadata.get("expert_count") else GGUF_ARCHITECTURES[name]
    keys = COMMON_KEYS | {field: key for field, key in FAMILY_KEYS.items() if field in architecture.stored_fields}
    known_keys = {*keys.values(), *HEAD_DIM_KEYS, *ROTARY_DIM_KEYS, *ROPE_KEYS, *IGNORED_KEYS, WINDOW, WINDOW_PATTERN}
    for key, value in metadata.items():
        is_shared_theta = key == "rope.freq_base_swa" and value == metadata.get("rope.freq_base", 10000)
        if key not in known_keys and not is_shared_theta:
            require_choice(f"{name}.{key}", value, NEUTRAL_VALUES.get(key, ()))
    sizes = {
        field: require_size(f"{name}.{keys[field]}", metadata.get(keys[field]), limit)
        for field, limit in SIZE_LIMITS.items()
        if keys[field] in metadata or field not in ("num_key_value_heads", "head_dim", "vocab_size")
    }
    defaults = {field: architecture.defaults.get(field) for field in FAMILY_KEYS if name in GEMMA_LAYER_COUNTS} | {
        "num_key_value_heads": sizes["num_attention_heads"],
        "head_dim": sizes["hidden_size"] // sizes["num_attention_heads"],
        "vocab_size": (shapes.get("token_embd.weight") or [None])[0],
        "rope_theta": 10000.0,
    }
    fields: dict[str, Any] = {field: metadata.get(key, defaults.get(field)) for field, key in keys.items()}
    fields |= {"model_type": architecture.model_type, "tie_word_embeddings": "output.weight" not in shapes}
    fields |= architecture.implied_fields
    config = Config(**fields | _read_family_fields(architecture, fields, metadata, shapes))
    for size_keys, size in ((HEAD_DIM_KEYS, config.head_dim), (ROTARY_DIM_KEYS, config.rotary_dim)):
        for key in size_keys:
            require_choice(f"{name}.{key}", metadata.get(key, size), (size,))
    return apply_rope_scaling(config, metadata, rope_tensors)


def _read_family_fields(
    architecture: Architecture, fields: Mapping[str, Any], metadata: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> dict[str, Any]:
    """The fields that llama.cpp derives or fixes itself. It applies a sliding window only to the Gemmas."""
    name, head_dim = architecture.gguf_name, require_size("attention.key_length", fields["head_dim"])
    if architecture is LLAMA:
        return {"attention_bias": "blk.0.attn_output.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    if name == "qwen3moe":
        return {"norm_topk_prob": True}
    if name == "phi3":
        rotary_dim = require_size(f"phi3.{ROTARY_DIM_KEYS[0]}", metadata.get(ROTARY_DIM_KEYS[0], head_dim))
        stored_window = require_size(f"phi3.{WINDOW}", metadata.get(WINDOW) or 1)
        return {
            "partial_rotary_factor": rotary_dim / head_dim,
            "sliding_window": stored_window
            if stored_window >= fields["max_position_embeddings"]
            else None,  # no effect
        }
    if name not in GEMMA_LAYER_COUNTS:
        return {}
    default_period, layer_count_27b = GEMMA_LAYER_COUNTS[name]
    layer_count = fields["num_hidden_layers"]
    window = metadata.get(WINDOW, 4096) if name == "gemma2" else metadata.get(WINDOW) or None
    pattern = metadata.get(WINDOW_PATTERN, default_period) if window else 1
    if isinstance(pattern, list):
        require_choice(f"length of {name}.{WINDOW_PATTERN}", len(pattern), (layer_count,))
        layer_types = [SLIDING_ATTENTION if is_sliding else FULL_ATTENTION for is_sliding in pattern]
    else:  # 0 means that every layer is sliding
        layer_types = build_layer_types(layer_count, require_size(WINDOW_PATTERN, pattern or layer_count + 1))
    is_27b = layer_count == layer_count_27b
    return {
        "sliding_window": window,
        "layer_types": layer_types,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": fields["hidden_size"] // fields["num_attention_heads"] if is_27b else head_dim,
        "final_logit_softcapping": fields["final_logit_softcapping"] or (0 if name == "gemma2" else None),
        "tie_word_embeddings": name == "gemma2" or fields["tie_word_embeddings"],
    }

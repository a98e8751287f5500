"""LLaMA, Mistral and Mixtral."""

from typing import Any

from llama_impl.architectures.base import Architecture
from llama_impl.config import FULL_ATTENTION, SLIDING_ATTENTION, require_choice, require_size
from llama_impl.errors import InputError


def _read_llama_fields(raw_config: dict[str, Any]) -> dict[str, Any]:
    window = raw_config.get("sliding_window")
    for layer_type in raw_config.get("layer_types", ()):
        require_choice("layer_types", layer_type, (FULL_ATTENTION,))
    if window is None or raw_config.get("use_sliding_window") is False or "layer_types" in raw_config:
        return {}
    if require_size("sliding_window", window) < raw_config["max_position_embeddings"]:
        raise InputError(
            f"sliding_window={window} is ambiguous for model_type='llama', where transformers applies it only "
            "with a cache: set model_type to 'mistral', or remove the key"
        )
    return {}


def _read_mistral_fields(raw_config: dict[str, Any]) -> dict[str, Any]:
    layer_types = raw_config.get("layer_types", [SLIDING_ATTENTION])
    if SLIDING_ATTENTION in layer_types and FULL_ATTENTION in layer_types:
        raise InputError("layer_types that differ between layers are not supported for model_type='mistral'")
    return {"sliding_window": raw_config["sliding_window"] if SLIDING_ATTENTION in layer_types else None}


LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    "llama",
    stored_fields=("attention_bias", "mlp_bias"),
    read_fields=_read_llama_fields,
)
MISTRAL = Architecture(
    "mistral",
    "MistralForCausalLM",
    "llama",
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    stored_fields=("attention_bias", "mlp_bias"),
    implied_fields={"model_type": "llama"},
    read_fields=_read_mistral_fields,
    write_keys=lambda config: {"sliding_window": config.sliding_window},
)
MIXTRAL = Architecture(
    "mixtral",
    "MixtralForCausalLM",
    "llama",
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    stored_fields=("sliding_window", "num_local_experts", "num_experts_per_tok"),
    implied_fields={"norm_topk_prob": True},
    tensor_renames={
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    },
)

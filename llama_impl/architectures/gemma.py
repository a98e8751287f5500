"""Gemma 2, and the text model of Gemma 3."""

from typing import Any

from llama_impl.architectures.base import Architecture, build_layer_types, find_layer_period, get_layer_types
from llama_impl.config import Config, require_size

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_STORED_FIELDS = (
    *("attention_bias", "sliding_window", "hidden_activation"),
    *("query_pre_attn_scalar", "final_logit_softcapping"),
)
_IMPLIED_FIELDS = {"norm_unit_offset": True, "output_norms": True, "scale_embeddings": True}


def _read_layer_types(raw_config: dict[str, Any], period: Any) -> dict[str, Any]:
    layer_types = build_layer_types(raw_config["num_hidden_layers"], require_size("sliding_window_pattern", period))
    return {"layer_types": raw_config.get("layer_types", layer_types)}


def _write_gemma2_keys(config: Config) -> dict[str, Any]:
    return {"layer_types": config.layer_types or get_layer_types(config)}


def _write_gemma3_keys(config: Config) -> dict[str, Any]:
    keys = _write_gemma2_keys(config)
    period = find_layer_period(keys["layer_types"], 6)  # older readers know only the period
    return keys | ({"sliding_window_pattern": period} if period else {})


GEMMA2 = Architecture(
    "gemma2",
    "Gemma2ForCausalLM",
    "gemma2",
    defaults={
        **_DEFAULTS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    stored_fields=(*_STORED_FIELDS, "attn_logit_softcapping"),
    implied_fields=_IMPLIED_FIELDS,
    read_fields=lambda raw_config: _read_layer_types(raw_config, 2),
    write_keys=_write_gemma2_keys,
)
GEMMA3_TEXT = Architecture(
    "gemma3_text",
    "Gemma3ForCausalLM",
    "gemma3",
    defaults={
        **_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    },
    stored_fields=(*_STORED_FIELDS, "rope_local_base_freq"),
    implied_fields=_IMPLIED_FIELDS | {"qk_norm": True},
    read_fields=lambda raw_config: _read_layer_types(raw_config, raw_config["sliding_window_pattern"]),
    write_keys=_write_gemma3_keys,
)

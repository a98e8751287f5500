"""Qwen2 (also Qwen2.5), Qwen3 and Qwen3-MoE."""

from typing import Any

from llama_impl.architectures.base import Architecture, get_layer_types
from llama_impl.config import FULL_ATTENTION, SLIDING_ATTENTION, Config, require_boolean
from llama_impl.errors import InputError

_DEFAULTS = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_DENSE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 32, "max_window_layers": 28}


def _read_window(raw_config: dict[str, Any]) -> dict[str, Any]:
    is_enabled = require_boolean("use_sliding_window", raw_config["use_sliding_window"])
    return {"sliding_window": raw_config["sliding_window"] if is_enabled else None}


def _write_window(config: Config) -> dict[str, Any]:
    return {"use_sliding_window": config.sliding_window is not None, "sliding_window": config.sliding_window}


def _read_layer_windows(raw_config: dict[str, Any]) -> dict[str, Any]:
    window, first_index = _read_window(raw_config), raw_config["max_window_layers"]
    if window["sliding_window"] is None:
        return window
    if not isinstance(first_index, int):
        raise InputError(f"max_window_layers must be an integer, got {first_index!r}")
    indices = range(raw_config["num_hidden_layers"])
    layer_types = [SLIDING_ATTENTION if index >= first_index else FULL_ATTENTION for index in indices]
    return window | {"layer_types": raw_config.get("layer_types", layer_types)}


def _write_layer_windows(config: Config) -> dict[str, Any]:
    layer_types = get_layer_types(config)
    first_index = [*layer_types, SLIDING_ATTENTION].index(SLIDING_ATTENTION)
    return _write_window(config) | {"layer_types": layer_types, "max_window_layers": first_index}


QWEN2 = Architecture(
    "qwen2",
    "Qwen2ForCausalLM",
    "qwen2",
    defaults=_DENSE_DEFAULTS,
    implied_fields={"qkv_bias": True},
    read_fields=_read_layer_windows,
    write_keys=_write_layer_windows,
)
QWEN3 = Architecture(
    "qwen3",
    "Qwen3ForCausalLM",
    "qwen3",
    defaults=_DENSE_DEFAULTS | {"head_dim": 128},
    stored_fields=("attention_bias",),
    implied_fields={"qk_norm": True},
    read_fields=_read_layer_windows,
    write_keys=_write_layer_windows,
)
QWEN3_MOE = Architecture(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    "qwen3moe",
    defaults={
        **_DEFAULTS,
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    stored_fields=(
        *("attention_bias", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
        *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
    ),
    implied_fields={"qk_norm": True},
    read_fields=_read_window,
    # transformers 4 and most engines read only num_experts.
    write_keys=lambda config: _write_window(config) | {"num_experts": config.num_local_experts},
)

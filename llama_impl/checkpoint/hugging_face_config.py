"""Conversion between config.json, as transformers 4.28 to 5.x writes it, and Config."""

from typing import Any

from llama_impl.architectures import ARCHITECTURES, Architecture, get_architecture
from llama_impl.architectures.base import get_layer_types
from llama_impl.config import (
    FULL_ATTENTION,
    ORIGINAL_LENGTH,
    SIZE_LIMITS,
    SLIDING_ATTENTION,
    Config,
    format_value,
    require_choice,
    require_list,
    require_size,
)
from llama_impl.errors import InputError

COMMON_FIELDS = (*SIZE_LIMITS, "rms_norm_eps", "rope_theta", "rope_scaling", "tie_word_embeddings")
PER_LAYER_FIELDS = ("sliding_window", "layer_types", "partial_rotary_factor", "decoder_sparse_step")
COMMON_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
# A null value of these keys has a meaning of its own. For other keys it selects the default.
NULLABLE_KEYS = ("num_key_value_heads", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
# Keys with which other models change the mathematics, and the values that change nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "rope_pct", "rope_ratio"), (1,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("rope_interleaved", "rope_traditional", "alibi", "qk_norm", "use_qk_norm"), (False,)),
    **dict.fromkeys(("parallel_attn", "use_parallel_residual", "qkv_bias", "bias"), (False,)),
    **dict.fromkeys(("use_bidirectional_attention", "num_local_experts", "shared_expert_intermediate_size"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "scale_emb"), ()),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_depth", "no_rope_layers"), ()),
    **dict.fromkeys(("attention_chunk_size", "per_layer_config", "rope_local_base_freq"), ()),
}


def parse_hf_config(raw_config: dict[str, Any]) -> Config:
    """The config that transformers evaluates. Quantization describes storage, and is not read here."""
    architecture, raw_config = _select_architecture(raw_config)
    values = {key: value for key, value in raw_config.items() if value is not None or key in NULLABLE_KEYS}
    if "num_experts" in values:
        values["num_local_experts"] = values["num_experts"]
    values = COMMON_DEFAULTS | dict(architecture.defaults) | values
    for key in ("hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"):
        require_size(key, values.get(key), SIZE_LIMITS[key])
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    if values.get("num_key_value_heads") is None:
        values["num_key_value_heads"] = values["num_attention_heads"]
    if "layer_types" in values:
        for layer_type in require_list("layer_types", values["layer_types"], values["num_hidden_layers"]):
            require_choice("layer_types", layer_type, (FULL_ATTENTION, SLIDING_ATTENTION))
    values |= _read_rope_keys(values, architecture)
    _require_neutral_values(values, architecture)
    arguments: dict[str, Any] = dict.fromkeys(SIZE_LIMITS) | {"model_type": architecture.model_type}
    arguments |= {name: values[name] for name in (*COMMON_FIELDS, *architecture.stored_fields) if name in values}
    config = Config(**arguments | dict(architecture.implied_fields) | architecture.read_fields(values))
    if config.sliding_window and "layer_types" in values and values["layer_types"] != get_layer_types(config):
        raise InputError(f"layer_types must be {SLIDING_ATTENTION!r} in every layer for {architecture.model_type}")
    return config


def _select_architecture(raw_config: dict[str, Any]) -> tuple[Architecture, dict[str, Any]]:
    """The family, and the keys of its text model."""
    model_type = raw_config.get("model_type", "llama")
    if model_type == "gemma3":  # multimodal
        text_config = _require_object("text_config", raw_config.get("text_config") or {})
        # transformers applies this cap to the text model alone, but not inside the multimodal model.
        require_choice("text_config.final_logit_softcapping", text_config.get("final_logit_softcapping"), (None,))
        if raw_config.get("tie_word_embeddings") is False:
            text_config["tie_word_embeddings"] = False
        return ARCHITECTURES["gemma3_text"], text_config
    architecture = ARCHITECTURES[require_choice("model_type", model_type, tuple(ARCHITECTURES))]
    # Mistral checkpoints often name LLaMA's class, and FSDP adds a prefix.
    accepted = tuple(other.class_name for other in ARCHITECTURES.values() if other.gguf_name == architecture.gguf_name)
    class_names = raw_config.get("architectures") or []
    for class_name in class_names if isinstance(class_names, list) else [class_names]:
        if str(class_name).removeprefix("FSDP").lower() not in map(str.lower, accepted):
            require_choice("architectures", class_name, (architecture.class_name,))
    return architecture, raw_config


def _read_rope_keys(values: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """The RoPE settings under transformers 4's top-level keys, with transformers 5's precedence."""
    scaling, parameters = (_require_object(key, values.get(key) or {}) for key in ("rope_scaling", "rope_parameters"))
    keys = {}
    if "rope_local_base_freq" in architecture.stored_fields:
        for layer_type in parameters:
            require_choice("rope_parameters", layer_type, (FULL_ATTENTION, SLIDING_ATTENTION))
        local = _require_object(SLIDING_ATTENTION, parameters.get(SLIDING_ATTENTION, {}))
        local_type = local.get("rope_type", local.get("type", "default"))
        require_choice(f"rope_parameters.{SLIDING_ATTENTION}.rope_type", local_type, ("default",))
        keys["rope_local_base_freq"] = local.get("rope_theta", values["rope_local_base_freq"])
        rope = _require_object(FULL_ATTENTION, parameters.get(FULL_ATTENTION, {})) | scaling
    else:
        rope = scaling or parameters
        if ORIGINAL_LENGTH in values and rope.get("rope_type", rope.get("type", "default")) != "default":
            rope[ORIGINAL_LENGTH] = values[ORIGINAL_LENGTH]
    keys |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope and not {"rope_type", "type"} & rope.keys():
        raise InputError(f"the RoPE settings have no rope_type: {format_value(rope)}")
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] == "yarn" and "long_factor" not in rope:
        # transformers treats 0 as absent for these keys, and derives an absent factor.
        zero_keys = [key for key in ("mscale", "mscale_all_dim", "beta_fast", "beta_slow") if rope.get(key) == 0]
        rope = {key: value for key, value in rope.items() if key not in zero_keys}
        length = values["max_position_embeddings"]
        rope.setdefault("factor", length / require_size(ORIGINAL_LENGTH, rope.get(ORIGINAL_LENGTH, length)))
    return keys | {"rope_scaling": rope}


def _require_object(name: str, value: Any) -> dict[str, Any]:
    """A copy of a JSON object, without null values."""
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, got {format_value(value)}")
    return {key: item for key, item in value.items() if item is not None or key in NULLABLE_KEYS}


def _require_neutral_values(values: dict[str, Any], architecture: Architecture) -> None:
    known_keys = {*architecture.stored_fields}
    if "hidden_activation" in known_keys:
        known_keys.add("hidden_act")  # Gemma's configs have both keys, and transformers reads hidden_activation
    for key, neutral_values in NEUTRAL_VALUES.items():
        if key not in known_keys and values.get(key) not in (None, architecture.implied_fields.get(key)):
            require_choice(key, values[key], neutral_values)


def build_config(model_type: str, **keys: Any) -> Config:
    """A family's config from keys of config.json, with transformers' defaults for the others."""
    return parse_hf_config({"model_type": model_type, **keys})


def build_hf_config(config: Config, transformers_version: int = 4) -> dict[str, Any]:
    """config.json with the RoPE keys of that major version. Version 5 also reads the keys of version 4."""
    require_choice("transformers_version", transformers_version, (4, 5))
    architecture = get_architecture(config)
    keys: dict[str, Any] = {"architectures": [architecture.class_name], "model_type": architecture.model_type}
    keys |= {name: getattr(config, name) for name in (*COMMON_FIELDS, *architecture.stored_fields)}
    keys |= architecture.write_keys(config)
    keys |= {"hidden_act": config.hidden_activation, "bos_token_id": 1, "eos_token_id": 2}
    if config.family_fields:
        keys["pad_token_id"] = None  # Phi-3's default lies outside a small vocabulary
    if transformers_version == 5:
        keys["rope_parameters"] = _pop_rope_parameters(keys)
    elif config.rope_scaling:
        keys["rope_scaling"] = {**config.rope_scaling, "type": config.rope_type}
        if ORIGINAL_LENGTH in keys:  # Phi-3, for which transformers 4 rejects these two keys
            del keys["rope_scaling"]["rope_type"], keys["rope_scaling"][ORIGINAL_LENGTH]
    require_same_model(config, parse_hf_config(keys), f"config.json of model_type={architecture.model_type!r}")
    return keys


def _pop_rope_parameters(keys: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", **(keys.pop("rope_scaling") or {})}
    rope |= {key: keys.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in keys}
    if "rope_local_base_freq" not in keys:
        return rope
    local = {"rope_type": "default", "rope_theta": keys.pop("rope_local_base_freq")}
    return {FULL_ATTENTION: rope, SLIDING_ATTENTION: local}


def require_same_model(expected: Config, actual: Config, format_name: str) -> None:
    """Raise if `actual`, the result of writing `expected` and reading it back, has lost a value."""
    for name, value in vars(expected).items():
        is_equivalent = name in PER_LAYER_FIELDS and actual.layers == expected.layers
        if vars(actual)[name] != value and not is_equivalent:
            raise InputError(f"{format_name} cannot represent {name}={repr(value)[:200]}")

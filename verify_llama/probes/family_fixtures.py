"""A small config of each model family, with other values than transformers' defaults, and a checkpoint for it."""

import json
from pathlib import Path
from typing import Any

from llama_impl.checkpoint import ArrayCheckpoint, write_hf
from llama_impl.checkpoint.hugging_face_config import parse_hf_config
from llama_impl.checkpoint.tensors import get_tensor_shapes
from llama_impl.config import ORIGINAL_LENGTH
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.tokenizer_fixtures import write_json_tokenizer
from verify_llama.probes.weights import round_to_all_dtypes

# The hidden size leaves room for every packed probe, and the context length bounds their cost.
_COMMON_KEYS = {
    **{"hidden_size": 384, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 1280, "head_dim": 32},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 320},
    **{"rms_norm_eps": 4e-6, "rope_theta": 70000.0, "tie_word_embeddings": False},
}
_WINDOW_KEYS = {"use_sliding_window": True, "sliding_window": 40}
_GEMMA_KEYS = {"sliding_window": 40, "query_pre_attn_scalar": 56, "tie_word_embeddings": True}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 16 for pair in range(12)],
    "long_factor": [1.25 + pair**2 / 4 for pair in range(12)],
}
FAMILY_KEYS: dict[str, dict[str, Any]] = {
    "qwen2": _WINDOW_KEYS | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": _WINDOW_KEYS | {"max_window_layers": 1},
    "phi3": {
        **{"num_attention_heads": 12, "partial_rotary_factor": 0.75, "sliding_window": 120},
        **{"rope_scaling": _LONGROPE, ORIGINAL_LENGTH: 200},
    },
    "gemma2": _GEMMA_KEYS | {"attn_logit_softcapping": 35.0, "final_logit_softcapping": 20.0},
    "gemma3_text": _GEMMA_KEYS
    | {
        **{"sliding_window_pattern": 3, "num_hidden_layers": 3, "rope_local_base_freq": 3000.0},
        **{"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    },
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 40},
    "qwen3_moe": {"num_experts": 24, "num_experts_per_tok": 4, "moe_intermediate_size": 48},
}


def get_family_keys(model_type: str, **changes: Any) -> dict[str, Any]:
    """The contents of config.json."""
    return {"model_type": model_type, **_COMMON_KEYS, **FAMILY_KEYS[model_type], **changes}


def write_family_config(model_type: str, directory: Path, **changes: Any) -> Path:
    path = directory / f"{model_type}.json"
    path.write_text(json.dumps(get_family_keys(model_type, **changes)))
    return path


def write_family_checkpoint(model_type: str, directory: Path) -> Path:
    """A Hugging Face directory with a tokenizer, and with random weights that keep every component active."""
    keys = get_family_keys(model_type, hidden_size=128, num_attention_heads=4, vocab_size=400)
    config, rng, tensors = parse_hf_config(keys), create_rng(0, model_type), {}
    for name, shape in get_tensor_shapes(config).items():
        mean = name.endswith("norm.weight") and not config.norm_unit_offset
        tensors[name] = round_to_all_dtypes(rng.normal(mean, 0.3 if len(shape) == 1 else shape[1] ** -0.5, shape))
    write_hf(ArrayCheckpoint(config, tensors), directory)
    write_json_tokenizer(directory)
    return directory

"""Phi-3, Phi-3.5 and Phi-4."""

from typing import Any

from llama_impl.architectures.base import Architecture
from llama_impl.config import ORIGINAL_LENGTH, Config, require_choice


def _read_fields(raw_config: dict[str, Any]) -> dict[str, Any]:
    scaling = raw_config["rope_scaling"]
    rope_type = require_choice("rope_type", scaling["rope_type"], ("default", "longrope", "su", "yarn"))
    if rope_type == "default":
        return {}
    # Early checkpoints call longrope "su" or "yarn".
    return {"rope_scaling": scaling | {"rope_type": "longrope"}}


def _write_keys(config: Config) -> dict[str, Any]:
    return {ORIGINAL_LENGTH: (config.rope_scaling or {}).get(ORIGINAL_LENGTH, config.max_position_embeddings)}


PHI3 = Architecture(
    "phi3",
    "Phi3ForCausalLM",
    "phi3",
    defaults={"max_position_embeddings": 4096, ORIGINAL_LENGTH: 4096, "rms_norm_eps": 1e-5},
    stored_fields=("sliding_window", "partial_rotary_factor"),
    read_fields=_read_fields,
    write_keys=_write_keys,
    tensor_renames={r"\.[qkv]_proj\.": ".qkv_proj.", r"\.(gate|up)_proj\.": ".gate_up_proj."},
    gguf_tensor_renames={r"\.attn_[qkv]\.": ".attn_qkv.", r"\.ffn_gate\.": ".ffn_up."},
)

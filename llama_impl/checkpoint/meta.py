"""Meta's format: params.json, and one consolidated.NN.pth for each rank, or Mistral's consolidated.safetensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from llama_impl.architectures import MIXTRAL
from llama_impl.checkpoint.base import Checkpoint, require_float
from llama_impl.checkpoint.files import TensorFile, open_tensor_file
from llama_impl.checkpoint.tensors import HEAD, convert_half_split_to_interleaved, get_meta_name, is_rotated
from llama_impl.config import Config, format_value, require_boolean, require_choice, require_number, require_size
from llama_impl.errors import InputError, prefix_errors_with_path, read_json

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# params.json does not hold the scaling factor. Llama 3.2 1B and 3B, known by (dim, n_layers), use 32.
FACTOR_32_MODELS = {(2048, 16), (3072, 28)}
KNOWN_KEYS = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier"),
    *("norm_eps", "rope_theta", "use_scaled_rope", "max_seq_len", "max_batch_size", "model_parallel_size"),
    *("head_dim", "hidden_dim", "sliding_window", "max_position_embeddings", "tied_embeddings", "moe"),  # Mistral
    *("use_hf_rope", "rope_scale_factor", "max_context_len", "use_kv_cache", "bos_idx", "eos_idx"),  # ExecuTorch
}
# Other keys of ExecuTorch, and the values that change nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("attention_qkv_bias", "use_qk_norm", "post_attention_norm", "post_ffn_norm"), (False,)),
    **dict.fromkeys(("partial_rotary_factor", "embedding_scale_factor"), (1,)),
    "qk_norm_before_rope": (False, True),
    "act_fn": ("silu",),
}


def compute_ffn_width(dim: int, multiple_of: int, multiplier: float | None) -> int:
    width = int(int(8 * dim / 3) * (multiplier or 1))
    return width + -width % multiple_of


def parse_meta_config(params: dict[str, Any], stored_vocab_size: int | None) -> Config:
    """Read params.json as Meta, Mistral or ExecuTorch write it."""
    params = {key: value for key, value in params.items() if value is not None}
    for key in sorted(params.keys() - KNOWN_KEYS):
        require_choice(key, params[key], NEUTRAL_VALUES.get(key, ()))
    dim, layer_count, head_count, multiple_of = (
        require_size(key, params.get(key, default))
        for key, default in (("dim", 4096), ("n_layers", 32), ("n_heads", 32), ("multiple_of", 256))
    )
    multiplier = require_number("ffn_dim_multiplier", params.get("ffn_dim_multiplier", 1))
    is_mistral = {"head_dim", "hidden_dim"} <= params.keys()
    if is_mistral and not params.keys() & {"rope_theta", "sliding_window", "moe"}:
        raise InputError("rope_theta is missing, and readers of Mistral's layout default to 1e4 or to 1e6: set it")
    theta = require_number("rope_theta", params.get("rope_theta", 1e6 if params.get("moe") else 1e4))
    eps = require_number("norm_eps", params.get("norm_eps", 1e-5))
    is_scaled = require_boolean("use_scaled_rope", params.get("use_scaled_rope", False))
    factor = params.get("rope_scale_factor", 32.0 if (dim, layer_count) in FACTOR_32_MODELS else 8.0)
    # Meta does not store the context length either. Each generation's other values determine it.
    length = 131072 if is_scaled else {500000.0: 8192, 1e6: 16384}.get(theta, 2048 if eps == 1e-6 else 4096)
    vocab_size = params.get("vocab_size", -1)
    if vocab_size == -1 and stored_vocab_size is None:
        raise InputError("vocab_size=-1 refers to the weights, which are not present: set it to the real size")
    return Config(
        hidden_size=dim,
        intermediate_size=params.get("hidden_dim", compute_ffn_width(dim, multiple_of, multiplier)),
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=require_size("n_kv_heads", params.get("n_kv_heads", head_count)),
        head_dim=params.get("head_dim", dim // head_count),
        vocab_size=stored_vocab_size if vocab_size == -1 else vocab_size,  # type: ignore[arg-type]
        max_position_embeddings=params.get(
            "max_position_embeddings", params.get("max_seq_len", 32768) if is_mistral else length
        ),
        rms_norm_eps=eps,
        rope_theta=theta,
        rope_scaling=LLAMA3_SCALING | {"factor": factor} if is_scaled else None,
        sliding_window=params.get("sliding_window"),
        tie_word_embeddings=params.get("tied_embeddings", False),
        **_read_expert_fields(params.get("moe")),
    )


def _read_expert_fields(moe: Any) -> dict[str, Any]:
    if not moe:
        return {}
    if not isinstance(moe, dict) or moe.keys() != {"num_experts", "num_experts_per_tok"}:
        raise InputError(f"moe must have exactly the keys num_experts and num_experts_per_tok, got {format_value(moe)}")
    counts = {"num_local_experts": moe["num_experts"], "num_experts_per_tok": moe["num_experts_per_tok"]}
    return {"model_type": MIXTRAL.model_type, **MIXTRAL.implied_fields, **counts}


def build_meta_config(config: Config) -> dict[str, Any]:
    """params.json. A field that it has no key for is added under Hugging Face's name."""
    dim, width = config.hidden_size, config.intermediate_size
    params: dict[str, Any] = {
        "dim": dim,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "multiple_of": width,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_theta,
    }
    if compute_ffn_width(dim, width, None) != width:
        params["ffn_dim_multiplier"] = (width + 0.5) / int(8 * dim / 3)
    if config.rope_type == "llama3":
        params["use_scaled_rope"] = True
    if config.rope_scaling not in (None, LLAMA3_SCALING):
        params["rope_scaling"] = config.rope_scaling
    if config.rope_type == "dynamic":
        params["max_position_embeddings"] = config.max_position_embeddings
    if config.head_dim * config.num_attention_heads != dim:
        params["head_dim"] = config.head_dim
    params |= {key: config[key] for key in ("sliding_window", "attention_bias", "mlp_bias") if config[key]}
    return params | config.family_fields


def iter_meta_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor under Meta's name and in interleaved row order, and a tied head."""
    config = checkpoint.config
    if config.output_norms or config.rotary_dim != config.head_dim:
        raise NotImplementedError(f"Meta's layout is not defined for model_type={config.model_type!r}")
    for name in dict.fromkeys([*checkpoint.shapes, HEAD]):
        values = checkpoint.read(name)
        if is_rotated(name):
            values = convert_half_split_to_interleaved(values, config.head_dim)
        yield get_meta_name(name), values


class MetaCheckpoint(Checkpoint):
    format = "meta"

    def __init__(self, directory: Path) -> None:
        self.path = directory
        params = read_json(directory / "params.json")
        count = max(1, len(list(directory.glob("consolidated.[0-9][0-9].pth"))))
        file_names = [f"consolidated.{rank:02d}.pth" for rank in range(count)]
        if (directory / "consolidated.safetensors").exists():
            file_names = ["consolidated.safetensors"]
        self._shards = [open_tensor_file(directory / name) for name in file_names]
        first = self._shards[0]
        names = [name for name in first.shapes if not name.endswith("rope.freqs")]
        for shard in self._shards:
            for name in sorted(first.shapes.keys() | shard.shapes.keys()):
                if shard.shapes.get(name) != first.shapes.get(name):
                    raise InputError(f"{shard.path}: {name} does not match its part in {first.path.name}")
            for name in names:
                require_float(shard.path, name, shard.dtypes[name])
        head_rows = (first.shapes.get(get_meta_name(HEAD)) or (1,))[0]
        with prefix_errors_with_path(directory / "params.json"):
            self.config = parse_meta_config(params, head_rows * len(self._shards))
            self.is_interleaved = not require_boolean("use_hf_rope", params.get("use_hf_rope") or False)
        self._parts = {name: self._find_parts(name) for name in names}
        self._require_tensors({name: self._get_joined_shape(name) for name in names}, "params.json")

    def _find_parts(self, name: str) -> tuple[list[TensorFile], int]:
        """The shards that hold distinct parts of a tensor, and the axis along which they join."""
        shape = self._shards[0].shapes[name]
        if len(shape) != 2:
            return self._shards[:1], 0
        split_embedding = name == "tok_embeddings.weight" and shape[1] < self.config.hidden_size
        if split_embedding or name.endswith(("wo.weight", "w2.weight")):
            return self._shards, 1
        copies = len(self._shards) // self.config.num_key_value_heads
        if name.endswith(("wk.weight", "wv.weight")) and copies > 1 and shape[0] == self.config.head_dim:
            # With more ranks than KV heads, adjacent ranks hold the same head.
            for rank, shard in enumerate(self._shards):
                original = self._shards[rank - rank % copies]
                if shard.read(name).tobytes() != original.read(name).tobytes():
                    raise InputError(f"{shard.path}: {name} should repeat the head in {original.path.name}")
            return self._shards[::copies], 0
        return self._shards, 0

    def _get_joined_shape(self, name: str) -> tuple[int, ...]:
        shards, axis = self._parts[name]
        return tuple(size * len(shards) if i == axis else size for i, size in enumerate(shards[0].shapes[name]))

    def get_stored_name(self, name: str) -> str:
        return get_meta_name(name)

    def _read(self, name: str, rows: slice) -> np.ndarray:
        name = get_meta_name(name)
        shards, axis = self._parts[name]
        if axis == 1:
            return np.concatenate([shard.read(name, rows) for shard in shards], axis=1)
        size = shards[0].shapes[name][0]
        parts = [
            shards[rank].read(name, slice(max(rows.start - rank * size, 0), rows.stop - rank * size))
            for rank in range(rows.start // size, (rows.stop - 1) // size + 1)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

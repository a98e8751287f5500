"""Canonical tensor names and shapes, their names in each format, and the row order of Q and K.

Canonical names are Hugging Face's, with every fused tensor split: Phi-3 has q_proj, k_proj, v_proj, gate_proj and
up_proj, and every mixture has mlp.gate (the router) and mlp.experts.N.{gate,up,down}_proj.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from llama_impl.architectures import get_architecture
from llama_impl.config import Config, LayerConfig

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.layers": "layers",
    "model.norm": "norm",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "mlp": "feed_forward",
}
EXPERT_INDEX = re.compile(r"\.experts\.(\d+)\.")


def get_tensor_shapes(config: Config) -> dict[str, Shape]:
    """Every tensor of the model under its canonical name. A tied model has no head of its own."""
    shapes: dict[str, Shape] = {EMBEDDING: (config.vocab_size, config.hidden_size)}
    for index, layer in enumerate(config.layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in _get_layer_shapes(config, layer).items()}
    shapes["model.norm.weight"] = (config.hidden_size,)
    if not config.tie_word_embeddings:
        shapes[HEAD] = (config.vocab_size, config.hidden_size)
    return shapes


def _get_layer_shapes(config: Config, layer: LayerConfig) -> dict[str, Shape]:
    hidden_size, ffn_size = config.hidden_size, layer.intermediate_size
    query_size = config.num_attention_heads * config.head_dim
    key_size = config.num_key_value_heads * config.head_dim
    # With output_norms, post_attention_layernorm normalizes the attention output instead of the FFN input.
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if config.output_norms else [])]
    shapes: dict[str, Shape] = {f"{name}_layernorm.weight": (hidden_size,) for name in norms}

    def add_projection(name: str, shape: Shape, has_bias: bool) -> None:
        shapes[f"{name}.weight"] = shape
        if has_bias:
            shapes[f"{name}.bias"] = shape[:1]

    for name, size in (("q", query_size), ("k", key_size), ("v", key_size)):
        add_projection(f"self_attn.{name}_proj", (size, hidden_size), config.attention_bias or config.qkv_bias)
    add_projection("self_attn.o_proj", (hidden_size, query_size), config.attention_bias)
    if config.qk_norm:
        shapes |= {f"self_attn.{name}_norm.weight": (config.head_dim,) for name in "qk"}
    if layer.expert_count:
        shapes["mlp.gate.weight"] = (layer.expert_count, hidden_size)
    for ffn in [f"mlp.experts.{index}" for index in range(layer.expert_count)] or ["mlp"]:
        add_projection(f"{ffn}.gate_proj", (ffn_size, hidden_size), config.mlp_bias)
        add_projection(f"{ffn}.up_proj", (ffn_size, hidden_size), config.mlp_bias)
        add_projection(f"{ffn}.down_proj", (hidden_size, ffn_size), config.mlp_bias)
    return shapes


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a file: the rows of one or more canonical tensors, concatenated."""

    row_offsets: dict[str, int]  # the first row of each canonical tensor
    shape: Shape  # stacked experts have a leading axis; their rows are counted across it


def group_tensors(shapes: Mapping[str, Shape], get_stored_name: Callable[[str], str]) -> dict[str, StoredTensor]:
    """The tensors of a format, by stored name. Canonical tensors with one stored name are fused in order."""
    groups: dict[str, list[str]] = {}
    for name in shapes:
        groups.setdefault(get_stored_name(name), []).append(name)
    stored_tensors = {}
    for stored_name, names in groups.items():
        row_offsets, row_count = {}, 0
        for name in names:
            row_offsets[name] = row_count
            row_count += shapes[name][0]
        leading_axes: Shape = (row_count,)
        if (expert := EXPERT_INDEX.search(names[-1])) and len(re.findall(r"\.\d+\.", stored_name)) == 1:
            leading_axes = (int(expert[1]) + 1, row_count // (int(expert[1]) + 1))
        stored_tensors[stored_name] = StoredTensor(row_offsets, (*leading_axes, *shapes[names[0]][1:]))
    return stored_tensors


def rename_tensor(name: str, substitutions: Mapping[str, str]) -> str:
    for pattern, replacement in substitutions.items():
        name = re.sub(pattern, replacement, name)
    return name


def get_hf_name(name: str, config: Config) -> str:
    """The tensor of the family's Hugging Face checkpoint that holds a canonical tensor."""
    return rename_tensor(name, get_architecture(config).tensor_renames)


def get_meta_name(name: str) -> str:
    return re.sub("|".join(map(re.escape, META_NAMES)), lambda match: META_NAMES[match[0]], name)


def is_rotated(name: str) -> bool:
    """Whether this tensor's rows are channels of Q or K, so that their order depends on the format."""
    return ".q_proj." in name or ".k_proj." in name or ".q_norm." in name or ".k_norm." in name


def convert_interleaved_to_half_split(rows: np.ndarray, head_dim: int) -> np.ndarray:
    """Meta's order to Hugging Face's: within a head, rows 2i and 2i+1 become rows i and i + head_dim/2."""
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def convert_half_split_to_interleaved(rows: np.ndarray, head_dim: int) -> np.ndarray:
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

"""Known faults of the features of LLaMA's relatives. Each is defined only on configs that have its feature."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from llama_impl.config import Config, LayerConfig
from oracles import Oracle, Positions
from verify_llama.diagnosis.catalog.rope_scaling import has_scaling, patch_scaling
from verify_llama.diagnosis.fault_model import FitRange, KnownFault, Methods
from verify_llama.diagnosis.oracle_patches import remap_weights, sigmoid

ROUTER_FIX = "take the softmax over all experts, keep the largest, and divide by their sum only if norm_topk_prob"
LONGROPE_FIX = "use long_factor in a call that ends past original_max_position_embeddings, and short_factor otherwise"


def patch_layer_config(transform: Any) -> Methods:
    """Each layer's config has the fields `transform(model config, layer config)`."""

    def get_layer_config(o: Oracle, original: Any, v: Any, index: int) -> LayerConfig:
        layer = original(index)
        return replace(layer, **transform(o.config, layer))

    return {"get_layer_config": get_layer_config}


def has_mixed_windows(c: Config) -> bool:
    return len({layer.sliding_window for layer in c.layers}) > 1


def has_local_rope(c: Config) -> bool:
    return bool(c.rope_local_base_freq) and any(layer.sliding_window for layer in c.layers)


def has_experts(c: Config) -> bool:
    return any(layer.expert_count for layer in c.layers)


def has_partial_rotary(c: Config) -> bool:
    return c.rotary_dim < c.head_dim


def normalize_across_heads(o: Oracle, original: Any, v: None, heads: np.ndarray, name: str) -> np.ndarray:
    rms = np.sqrt(np.mean(heads**2, (1, 3), keepdims=True) + o.config.rms_norm_eps)
    return original(heads, name) * o.compute_rms(heads) / rms


def normalize_heads_without_offset(o: Oracle, original: Any, v: None, heads: np.ndarray, name: str) -> np.ndarray:
    return o.rms_norm(heads, o.read_weight(f"{name.replace('_proj', '_norm')}.weight"))


def normalize_with_eps(o: Oracle, original: Any, eps: float, x: np.ndarray, *arguments: Any) -> np.ndarray:
    return original(x * math.sqrt(o.config.rms_norm_eps / eps), *arguments)


def cap_masked_scores(o: Oracle, original: Any, v: None, scores: np.ndarray, masked: np.ndarray) -> np.ndarray:
    return original(np.where(masked, -o.config.attn_logit_softcapping, scores), np.zeros_like(masked))


def rotate_last_channels(o: Oracle, original: Any, v: None, x: np.ndarray, p: Positions) -> np.ndarray:
    return np.roll(original(np.roll(x, o.config.rotary_dim, -1), p), -o.config.rotary_dim, -1)


def compute_head_dim_frequencies(o: Oracle, original: Any, v: None, length: int) -> np.ndarray:
    exponents = np.arange(0, o.config.rotary_dim, 2)
    return original(length) * o.layer.rope_theta ** (exponents / o.config.rotary_dim - exponents / o.config.head_dim)


def compute_sigmoid_weights(o: Oracle, original: Any, v: None, logits: np.ndarray, selected: np.ndarray) -> np.ndarray:
    weights = sigmoid(np.take_along_axis(logits, selected, -1))
    return weights / weights.sum(-1, keepdims=True) if o.config.norm_topk_prob else weights


# fmt: off
FAULTS = [
    KnownFault("embedding-scale-missing", "embedding", "embeddings are not multiplied by sqrt(hidden_size)",
        "scale the embeddings, but not a tied head", config=lambda c, v: {"scale_embeddings": False},
        applies_to=lambda c: c.scale_embeddings),
    KnownFault("logit-cap-missing", "lm_head", "final_logit_softcapping is ignored", "return cap * tanh(logits / cap)",
        config=lambda c, v: {"final_logit_softcapping": None}, applies_to=lambda c: c.final_logit_softcapping),
    KnownFault("logit-cap-value", "lm_head",
        "logits are soft-capped at {value:g} but the config says {config.final_logit_softcapping:g}",
        "read final_logit_softcapping from the config", config=lambda c, v: {"final_logit_softcapping": v},
        values=FitRange(30), applies_to=lambda c: c.final_logit_softcapping),
    KnownFault("norm-offset-missing", "norm", "norms multiply by the weight, not by 1 + weight",
        "add 1 to the weights of a Hugging Face checkpoint; GGUF files include it",
        config=lambda c, v: {"norm_unit_offset": False}, applies_to=lambda c: c.norm_unit_offset),
    KnownFault("output-norms-missing", "norm", "the outputs of attention and the FFN are not normalized",
        "apply post_attention_layernorm and post_feedforward_layernorm before each residual addition",
        {"normalize_output": lambda o, original, v, x, name, sublayer: x}, applies_to=lambda c: c.output_norms),
    KnownFault("output-norm-eps", "norm",
        "eps is {value:g} in the output norms but the config says {config.rms_norm_eps:g}",
        "give rms_norm_eps to every norm", {"normalize_output": normalize_with_eps}, values=FitRange(1e-6, 1000),
        applies_to=lambda c: c.output_norms),
    KnownFault("local-theta-ignored", "rope", "sliding layers use rope_theta",
        "use rope_local_base_freq in sliding layers", config=lambda c, v: {"rope_local_base_freq": c.rope_theta},
        applies_to=lambda c: has_local_rope(c) and c.rope_local_base_freq != c.rope_theta),
    KnownFault("local-rope-scaled", "rope", "rope_scaling is applied in sliding layers too",
        "scale RoPE only in full-attention layers",
        patch_layer_config(lambda c, layer: {"rope_type": c.rope_type, "rope_scaling": c.rope_scaling}),
        applies_to=lambda c: has_local_rope(c) and c.rope_scaling),
    KnownFault("partial-rotary-exponent", "rope", "the frequencies' exponent divides by head_dim",
        "divide by the number of rotated channels", {"compute_inverse_frequencies": compute_head_dim_frequencies},
        applies_to=has_partial_rotary),
    KnownFault("partial-rotary-last", "rope", "the last channels of each head are rotated",
        "rotate the first head_dim * partial_rotary_factor channels", {"rope": rotate_last_channels},
        applies_to=has_partial_rotary),
    KnownFault("longrope-one-list", "rope", "longrope uses {value} at every length", LONGROPE_FIX,
        config=patch_scaling(lambda c, v: dict.fromkeys(("short_factor", "long_factor"), c["rope_scaling"][v])),
        values=("short_factor", "long_factor"), applies_to=has_scaling("longrope")),
    KnownFault("longrope-switch", "rope", "longrope's switch to long_factor is off by {value:+d} tokens", LONGROPE_FIX,
        {"compute_inverse_frequencies": lambda o, original, v, length: original(length - v)}, values=(1, -1),
        applies_to=has_scaling("longrope")),
    KnownFault("longrope-no-gain", "rope", "longrope's attention factor is missing",
        "multiply cos and sin by it, at every length", config=patch_scaling(lambda c, v: {"attention_factor": 1.0}),
        applies_to=has_scaling("longrope")),
    KnownFault("qkv-bias", "attention", "the biases of Q, K and V are ignored",
        "add them: Qwen2 has them without attention_bias",
        config=lambda c, v: {"qkv_bias": False}, applies_to=lambda c: c.qkv_bias),
    KnownFault("window-every-layer", "attention", "the sliding window is applied in full-attention layers too",
        "apply it only in the layers that layer_types or max_window_layers selects",
        patch_layer_config(lambda c, layer: {"sliding_window": c.sliding_window}), applies_to=has_mixed_windows),
    KnownFault("window-pattern", "attention", "sliding and full-attention layers are exchanged",
        "follow layer_types, with layers counted from 0",
        patch_layer_config(lambda c, layer: {"sliding_window": None if layer.sliding_window else c.sliding_window}),
        applies_to=has_mixed_windows),
    KnownFault("qk-norm-missing", "attention", "Q and K are not normalized",
        "apply q_norm and k_norm to each head, before RoPE", config=lambda c, v: {"qk_norm": False},
        applies_to=lambda c: c.qk_norm),
    KnownFault("qk-norm-late", "attention", "Q and K are normalized after RoPE", "normalize, then rotate",
        {"compute_rotated_heads": lambda o, original, v, x, name, p:
            o.normalize_heads(o.rope(o.project_heads(x, name), p), name)}, applies_to=lambda c: c.qk_norm),
    KnownFault("qk-norm-all-heads", "attention", "the Q/K norms take the mean square over all heads",
        "normalize each head separately", {"normalize_heads": normalize_across_heads}, applies_to=lambda c: c.qk_norm),
    KnownFault("qk-norm-eps", "attention",
        "eps is {value:g} in the Q/K norms but the config says {config.rms_norm_eps:g}",
        "give rms_norm_eps to every norm", {"normalize_heads": normalize_with_eps}, values=FitRange(1e-6, 1000),
        applies_to=lambda c: c.qk_norm),
    KnownFault("qk-norm-shared", "attention", "K is normalized with q_norm's weight", "use k_norm for K",
        remap_weights({"k_norm": "q_norm"}), applies_to=lambda c: c.qk_norm),
    KnownFault("qk-norm-offset", "attention", "the Q/K norms multiply by the weight, not by 1 + weight",
        "add 1 in every norm", {"normalize_heads": normalize_heads_without_offset},
        applies_to=lambda c: c.qk_norm and c.norm_unit_offset),
    KnownFault("query-scalar-ignored", "attention", "the scores are divided by sqrt(head_dim)",
        "divide by sqrt(query_pre_attn_scalar)", config=lambda c, v: {"query_pre_attn_scalar": None},
        applies_to=lambda c: c.query_pre_attn_scalar not in (None, c.head_dim)),
    KnownFault("score-cap-missing", "attention", "attn_logit_softcapping is ignored",
        "apply cap * tanh(scores / cap) before the mask", config=lambda c, v: {"attn_logit_softcapping": None},
        applies_to=lambda c: c.attn_logit_softcapping),
    KnownFault("score-cap-value", "attention",
        "scaled scores are soft-capped at {value:g} but the config says {config.attn_logit_softcapping:g}",
        "scale the scores, then cap them at attn_logit_softcapping", config=lambda c, v: {"attn_logit_softcapping": v},
        values=FitRange(50, 30), applies_to=lambda c: c.attn_logit_softcapping),
    KnownFault("score-cap-after-mask", "attention", "the cap is applied after the mask, which it makes finite",
        "cap the scores, then mask them", {"softmax": cap_masked_scores},
        applies_to=lambda c: c.attn_logit_softcapping),
    KnownFault("ffn-silu", "ffn", "the activation is SiLU", "use GELU's tanh approximation, as hidden_activation says",
        config=lambda c, v: {"hidden_activation": "silu"}, applies_to=lambda c: c.hidden_activation != "silu"),
    KnownFault("router-normalization", "ffn", "expert weights do not follow norm_topk_prob={config.norm_topk_prob}",
        ROUTER_FIX, config=lambda c, v: {"norm_topk_prob": not c.norm_topk_prob},
        applies_to=lambda c: has_experts(c) and c.num_experts_per_tok != c.num_local_experts),
    KnownFault("router-logit-weights", "ffn", "experts are weighted by the router's logits", ROUTER_FIX,
        {"compute_expert_weights": lambda o, original, v, logits, selected: np.take_along_axis(logits, selected, -1)},
        applies_to=has_experts),
    KnownFault("router-sigmoid", "ffn", "the router uses a sigmoid, not a softmax", ROUTER_FIX,
        {"compute_expert_weights": compute_sigmoid_weights}, applies_to=has_experts),
    KnownFault("router-top-k", "ffn", "the number of experts for each token is off by {value:+d}",
        "select num_experts_per_tok experts",
        config=lambda c, v: {"num_experts_per_tok": int(np.clip(c["num_experts_per_tok"] + v, 1, c.num_local_experts))},
        values=(-1, 1), applies_to=has_experts),
]
# fmt: on

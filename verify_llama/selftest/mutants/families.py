"""Mutants of the features of LLaMA's relatives. Each is checked with packed probes at its family's small config."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.selftest.family_model import FamilyModel as M
from verify_llama.selftest.family_model import apply_cap
from verify_llama.selftest.model import Model
from verify_llama.selftest.mutants.base import Mutant
from verify_llama.selftest.mutants.sizes import is_decode_step


@dataclass(frozen=True)
class FamilyMutant(Mutant):
    family: str = ""  # the model_type whose config it is checked at


def build_mutant(
    name: str, family: str, component: str, cause: str | None, /, layer: int | None = None, **methods: Any
) -> FamilyMutant:
    """`layer` is the one layer of the family's config in which the fault has an effect, if there is only one."""
    if unknown := sorted(method for method in methods if not hasattr(M, method)):
        raise ValueError(f"mutant {name!r} replaces {unknown}, but FamilyModel has no such method")
    return FamilyMutant(name, component, cause, type(name, (M,), methods), layer, (), family=family)


def normalize_after_rope(m: M, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return m.normalize_heads(m.rotate(q), "q"), m.normalize_heads(m.rotate(k), "k"), v


def normalize_all_heads_together(m: M, x: Tensor, part: str) -> Tensor:
    normed = m.normalize(x.transpose(1, 2).flatten(2)).unflatten(2, (x.shape[1], -1)).transpose(1, 2)
    return normed.to(x.dtype) * m.weights[f"model.layers.{m.layer}.self_attn.{part}_norm.weight"]


def normalize_heads_with_default_eps(m: M, x: Tensor, part: str) -> Tensor:
    weight = m.weights[f"model.layers.{m.layer}.self_attn.{part}_norm.weight"]
    return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-5).to(x.dtype)


def apply_output_norm_with_small_eps(m: M, x: Tensor, sublayer: str) -> Tensor:
    weight = m.weights[f"model.layers.{m.layer}.post_{sublayer}_layernorm.weight"]
    return F.rms_norm(x.float(), weight.shape, 1 + weight.float(), 1e-8).to(x.dtype)


def rotate_last_channels(m: M, x: Tensor) -> Tensor:
    size = m.get_rotary_dim()
    return torch.cat([x[..., :-size], Model.rotate(m, x[..., -size:])], -1)


def split_qkv_by_group(m: M, fused: Tensor) -> tuple[Tensor, ...]:
    """As in checkpoints that store each KV head after its query heads."""
    size = m.config.head_dim
    groups = fused.unflatten(-1, (m.config.num_key_value_heads, -1))
    return tuple(part.flatten(-2) for part in groups.split([groups.shape[-1] - 2 * size, size, size], -1))


def route_with(m: M, scores: Tensor, is_normalized: bool, top_k_offset: int = 0) -> tuple[Tensor, Tensor]:
    weights, experts = scores.topk(m.config.num_experts_per_tok + top_k_offset)
    return weights / weights.sum(-1, keepdim=True) if is_normalized else weights, experts


def route_with_sorted_experts(m: M, logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, experts = M.route(m, logits)
    return weights, experts.sort().values


def run_expert_with_capacity(m: M, x: Tensor, weights: Tensor, expert: int) -> Tensor:
    return M.run_expert(m, x, weights * (torch.arange(len(x), device=x.device) < 256)[:, None], expert)


# fmt: off
_MUTANTS = [
    build_mutant("qkv-bias-dropped", "qwen2", "attention", "qkv-bias",
        load=lambda m, case: {name: w for name, w in M.load(m, case).items() if not name.endswith("bias")}),
    build_mutant("window-in-every-layer", "qwen2", "attention", "window-every-layer", 0,
        get_window=lambda m: m.config.sliding_window),
    build_mutant("qk-norm-skipped", "qwen3", "attention", "qk-norm-missing", normalize_heads=lambda m, x, part: x),
    build_mutant("qk-norm-after-rope", "qwen3", "attention", "qk-norm-late", rotate_qkv=normalize_after_rope),
    build_mutant("qk-norm-over-all-heads", "qwen3", "attention", "qk-norm-all-heads",
        normalize_heads=normalize_all_heads_together),
    build_mutant("qk-norm-eps-fixed", "qwen3", "attention", "qk-norm-eps",
        normalize_heads=normalize_heads_with_default_eps),
    build_mutant("k-norm-uses-q-weight", "qwen3", "attention", "qk-norm-shared",
        normalize_heads=lambda m, x, part: M.normalize_heads(m, x, "q")),
    build_mutant("qk-norm-without-offset", "gemma3_text", "attention", "qk-norm-offset",
        get_norm_offset=lambda m, name: "self_attn" not in name),
    build_mutant("local-theta-ignored", "gemma3_text", "rope", "local-theta-ignored",
        get_theta=lambda m: m.config.rope_theta),
    build_mutant("sliding-layers-scaled", "gemma3_text", "rope", "local-rope-scaled", get_scaling=Model.get_scaling),
    build_mutant("sliding-layers-alternate-wrongly", "gemma2", "attention", "window-pattern",
        is_sliding=lambda m: m.layer % 2 == 1),
    build_mutant("score-cap-dropped", "gemma2", "attention", "score-cap-missing", get_score_cap=lambda m: None),
    build_mutant("score-cap-dropped-in-decode", "gemma2", "kv_cache", None,
        get_score_cap=lambda m: None if is_decode_step(m) else M.get_score_cap(m)),
    build_mutant("score-cap-after-mask", "gemma2", "attention", "score-cap-after-mask", get_score_cap=lambda m: None,
        apply_mask=lambda m, scores: apply_cap(M.apply_mask(m, scores), M.get_score_cap(m))),
    build_mutant("score-cap-before-scale", "gemma2", "attention", "score-cap-value",
        get_score_cap=lambda m: m.config.attn_logit_softcapping * m.get_scale()),
    build_mutant("logit-cap-dropped", "gemma2", "lm_head", "logit-cap-missing", get_logit_cap=lambda m: None),
    build_mutant("logit-cap-fixed-30", "gemma2", "lm_head", "logit-cap-value", get_logit_cap=lambda m: 30),
    build_mutant("query-scalar-ignored", "gemma2", "attention", "query-scalar-ignored", get_scale=Model.get_scale),
    build_mutant("norm-offset-dropped", "gemma2", "norm", "norm-offset-missing", get_norm_offset=lambda m, name: 0),
    build_mutant("norm-offset-twice", "gemma2", "norm", "norm-one-plus", get_norm_offset=lambda m, name: 2),
    build_mutant("output-norms-skipped", "gemma2", "norm", "output-norms-missing",
        apply_output_norm=lambda m, x, sublayer: x),
    build_mutant("output-norm-eps-fixed", "gemma2", "norm", "output-norm-eps",
        apply_output_norm=apply_output_norm_with_small_eps),
    build_mutant("embedding-scale-dropped", "gemma2", "embedding", "embedding-scale-missing",
        get_embedding_scale=lambda m: 1),
    build_mutant("silu-in-gemma", "gemma2", "ffn", "ffn-silu", apply_activation=Model.apply_activation),
    build_mutant("partial-rotary-exponent", "phi3", "rope", "partial-rotary-exponent",
        get_exponent_divisor=lambda m: m.config.head_dim),
    build_mutant("partial-rotary-at-the-end", "phi3", "rope", "partial-rotary-last", rotate=rotate_last_channels),
    build_mutant("long-factor-always", "phi3", "rope", "longrope-one-list", uses_long_factor=lambda m: True),
    build_mutant("long-factor-never", "phi3", "rope", "longrope-one-list", uses_long_factor=lambda m: False),
    build_mutant("long-factor-one-token-early", "phi3", "rope", "longrope-switch",
        uses_long_factor=lambda m: m.get_length() >= m.get_scaling()["original_max_position_embeddings"]),
    build_mutant("longrope-attention-factor-dropped", "phi3", "rope", "longrope-no-gain",
        compute_attention_factor=lambda m: 1),
    build_mutant("fused-qkv-split-by-group", "phi3", "attention", None, split_qkv=split_qkv_by_group),
    build_mutant("expert-weights-not-normalized", "mixtral", "ffn", "router-normalization",
        route=lambda m, logits: route_with(m, logits.softmax(-1), False)),
    build_mutant("expert-weights-always-normalized", "qwen3_moe", "ffn", "router-normalization",
        route=lambda m, logits: route_with(m, logits.softmax(-1), True)),
    build_mutant("expert-weights-are-logits", "qwen3_moe", "ffn", "router-logit-weights",
        route=lambda m, logits: route_with(m, logits, False)),
    build_mutant("router-sigmoid", "mixtral", "ffn", "router-sigmoid",
        route=lambda m, logits: route_with(m, logits.sigmoid(), True)),
    build_mutant("one-expert-too-few", "mixtral", "ffn", "router-top-k",
        route=lambda m, logits: route_with(m, logits.softmax(-1), True, -1)),
    build_mutant("expert-indices-sorted", "mixtral", "ffn", None, route=route_with_sorted_experts),
    build_mutant("expert-weight-on-input", "mixtral", "ffn", None,
        run_expert=lambda m, x, weights, expert: M.run_expert(m, x * weights, torch.ones_like(weights), expert)),
    build_mutant("last-expert-not-loaded", "qwen3_moe", "ffn", None,
        run_expert=lambda m, x, w, expert: M.run_expert(m, x, w * (expert < m.config.num_local_experts - 1), expert)),
    build_mutant("expert-capacity-256", "mixtral", "ffn", None, run_expert=run_expert_with_capacity),
]
# fmt: on
FAMILY_MUTANTS = {mutant.name: mutant for mutant in _MUTANTS}
# The correct subjects, named SUBJECT@FAMILY.
FAMILY_VARIANTS: dict[str, Any] = {
    f"{name}@{family}": load
    for name, load in (("transformers", "transformers"), ("plain", M))
    for family in dict.fromkeys(mutant.family for mutant in _MUTANTS)
}


def get_family(name: str) -> str:
    """The model_type at whose config a selftest subject is checked; empty for the subjects of LLaMA."""
    if name in FAMILY_MUTANTS:
        return FAMILY_MUTANTS[name].family
    return name.partition("@")[2] if name in FAMILY_VARIANTS else ""

"""Adapts a slot's weights, which are those of a narrow LLaMA, to Q/K norms, partial rotary and experts."""

import math
from dataclasses import dataclass

import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint
from llama_impl.checkpoint.tensors import EMBEDDING
from llama_impl.config import Config
from oracles.moe import compute_routing_margin, select_top_experts
from verify_llama.probes.weights import WeightSpec

MAX_NORMALIZED_SCORE = 128.0  # under Q/K norms, of a query and a key that use only their last channel
ROUTER_LOGIT_STD = 1.5
CANDIDATE_COUNT = 96  # channel orders tried for each token's embedding
# A routing margin of this fraction of the largest logit is 13 times bfloat16's rounding error.
ADEQUATE_MARGIN = 0.05
_LAYER = "model.layers.0"


@dataclass(frozen=True)
class TinyHeadsSpec(WeightSpec):
    """Queries and keys have an RMS near sqrt(eps) before their norms."""


def generate_qk_norm_weights(head_dim: int, rng: np.random.Generator) -> np.ndarray:
    """[2, head_dim], for Q and K. Scores have a standard deviation of about 2 if all channels are in use."""
    weights = math.sqrt(2) * 2 ** rng.uniform(-0.75, 0.75, (2, head_dim))
    weights[:, -1] = math.sqrt(MAX_NORMALIZED_SCORE / math.sqrt(head_dim)) * np.array([1.25, 0.8])
    return weights


def get_score_compensation(config: Config) -> float:
    """The factor on Q or K that undoes the effect of query_pre_attn_scalar on the scores."""
    return math.sqrt((config.query_pre_attn_scalar or config.head_dim) / config.head_dim)


def adapt_attention(
    narrow: ArrayCheckpoint, spec: WeightSpec, config: Config, norm_weights: np.ndarray, rng: np.random.Generator
) -> None:
    """Change Q and K of `narrow` in place, so that under `config` the scores are about those that `spec` asks for."""
    size, width = config.head_dim, narrow.config.hidden_size
    q, k = (narrow.read(f"{_LAYER}.self_attn.{part}_proj.weight").reshape(-1, size, width) for part in "qk")
    if spec.rope_pairs == "slow" and config.rotary_dim < size:
        pair_count = config.rotary_dim // 2
        slow_channels = np.flatnonzero(np.arange(config.rotary_dim) % pair_count >= pair_count // 2)
        std = math.sqrt((spec.score_std or 0) * math.sqrt(size / len(slow_channels)) / width)
        for heads in (q, k):
            heads[:] = 0
            heads[:, slow_channels] = rng.normal(0, std, heads[:, slow_channels].shape)
    if not config.qk_norm:
        q *= get_score_compensation(config)
    elif q.any():
        q /= norm_weights[0, :, None]
        k /= norm_weights[1, :, None]
        if spec.rope_pairs == "none":
            _pad_to_unit_rms(q, k, narrow.read(EMBEDDING), bool(spec.score_offset or spec.gate_offsets), rng)
        rms = math.sqrt(narrow.config.rms_norm_eps) if isinstance(spec, TinyHeadsSpec) else 1
        for heads in (q, k):  # only a norm over each single head removes these factors
            heads *= rms * 2 ** rng.uniform(-1.5, 1.5, (len(heads), 1, 1))


def _pad_to_unit_rms(
    q: np.ndarray, k: np.ndarray, embedding: np.ndarray, has_constant_channel: bool, rng: np.random.Generator
) -> None:
    """Fill channels of Q that are zero in K, and the reverse, until a norm leaves the other channels unchanged.

    Without them, a norm would reduce a head that uses one channel to that channel's sign.
    """
    size = q.shape[1]
    groups = np.arange(size) % (size // 2) // 2  # RoPE stays within a group, in either layout
    padding = [groups // max(size // 16, 1) == index for index in range(2)]
    if padding[1][-1] or not padding[1].any():
        return
    used = ~(padding[0] | padding[1])
    if q[:, ~used].any():
        q /= used.mean()
    q[:, ~used], k[:, ~used] = 0, 0
    q_square, k_square = (np.mean((heads @ embedding.T) ** 2) for heads in (q, k))
    balance, remainder = (k_square / q_square) ** 0.25, max(1 - math.sqrt(q_square * k_square), 0.1)
    input_count = 1 if has_constant_channel else q.shape[2]
    for heads, factor, channels in zip((q, k), (balance, 1 / balance), padding, strict=True):
        heads *= factor
        signs = rng.choice([-1, 1], (len(heads), channels.sum(), input_count))
        heads[:, channels, :input_count] = signs * math.sqrt(remainder / channels.mean() / input_count)


def build_router(
    narrow: ArrayCheckpoint, config: Config, expert_count: int, rng: np.random.Generator, flips_signs: bool
) -> np.ndarray:
    """The router's weight [experts, width]. Also reorders the channels of each embedding of `narrow`, in place.

    Each token takes the order that selects the most experts that no earlier token did, with a margin from ties.
    An order keeps the row's sum, so without `flips_signs` a narrow slot misses the experts that respond to that sum.
    """
    embedding, norm_weight = narrow.read(EMBEDDING), narrow.read(f"{_LAYER}.post_attention_layernorm.weight")
    width, top_k = embedding.shape[1], config["num_experts_per_tok"]
    router = rng.standard_normal((expert_count, width))
    router[:, 0] = 0  # this channel may be constant, so it stays in place and favors no expert
    router *= ROUTER_LOGIT_STD / np.linalg.norm(router, axis=-1, keepdims=True)
    orders = np.pad(rng.permuted(np.tile(np.arange(1, width), (CANDIDATE_COUNT, 1)), axis=1), ((0, 0), (1, 0)))
    signs = np.ones(orders.shape, np.float32)
    if flips_signs:
        signs[:, 1:] = rng.choice([-1, 1], signs[:, 1:].shape)
    is_unused = np.ones(expert_count, bool)
    for row in embedding:
        if not row[1:].any():
            continue
        candidates = row[orders] * signs
        logits = candidates * norm_weight @ router.T
        margins = compute_routing_margin(logits, top_k) / np.abs(logits).max(-1)
        selected = select_top_experts(logits, top_k)
        ranks = np.minimum(margins / ADEQUATE_MARGIN, 1) + (margins >= ADEQUATE_MARGIN) * is_unused[selected].sum(-1)
        best = ranks.argmax()
        row[:], is_unused[selected[best]] = candidates[best], False
    return router

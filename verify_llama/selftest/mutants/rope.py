"""Mutants of RoPE and its scaling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_mutant, patch_weights


def override_scaling(kind: str, transform: Callable[[M], dict[str, Any]]) -> Any:
    return lambda m: M.get_scaling(m) | transform(m) if M.get_scaling(m)["rope_type"] == kind else M.get_scaling(m)


def rotate_interleaved(m: M, x: Tensor) -> Tensor:
    (cos, sin), a, b = m.compute_cos_sin(), x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def permute_keys_by_query_heads(m: M, name: str, weights: dict[str, Tensor]) -> Tensor | None:
    w, heads = weights[name], m.config.num_attention_heads
    if not name.endswith("k_proj.weight") or len(w) % (2 * heads):
        return None
    to_meta = w.view(heads, 2, -1, w.shape[1]).transpose(1, 2).reshape(w.shape)
    return to_meta.view(m.config.num_key_value_heads, -1, 2, w.shape[1]).transpose(1, 2).reshape(w.shape)


def get_longest_length(m: Any) -> int:
    m.longest = max(getattr(m, "longest", 0), M.get_length(m))
    return m.longest


def rotate_keys_one_position_late(m: M, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    angles = (m.get_positions() + 1)[:, None] * m.compute_inverse_frequencies()
    rotated = torch.complex(*k.float().chunk(2, -1)) * torch.exp(1j * angles) * m.compute_attention_factor()
    return m.rotate(q), torch.cat([rotated.real, rotated.imag], -1).to(k.dtype), v


# fmt: off
MUTANTS = [
    build_mutant("no-rope", "rope", "rope-missing", rotate=lambda m, x: x),
    build_mutant("rope-neighbouring-channels", "rope", "rope-layout", rotate=rotate_interleaved),
    build_mutant("keys-permuted-by-query-heads", "rope", "rope-key-blocks",
        load=patch_weights(permute_keys_by_query_heads)),
    build_mutant("theta-fixed-10000", "rope", "rope-theta", get_theta=lambda m: 10000.0),
    build_mutant("theta-fixed-500000", "rope", "rope-theta", get_theta=lambda m: 500000.0),
    build_mutant("theta-1-percent-off", "rope", "rope-theta-ratio", get_theta=lambda m: M.get_theta(m) * 1.01),
    build_mutant("rope-backwards", "rope", "rope-direction", compute_angles=lambda m: -M.compute_angles(m)),
    build_mutant("keys-not-rotated", "rope", "rope-one-side", rotate_qkv=lambda m, q, k, v: (m.rotate(q), k, v)),
    build_mutant("values-rotated", "rope", "rope-on-values", rotate_qkv=lambda m, *qkv: tuple(map(m.rotate, qkv))),
    build_mutant("slowest-pair-still", "rope", None,
        compute_inverse_frequencies=lambda m: F.pad(M.compute_inverse_frequencies(m)[:-1], (0, 1))),
    build_mutant("decode-at-position-0", "rope", "rope-restart",
        get_positions=lambda m: M.get_positions(m) - m.start_pos),
    build_mutant("decode-one-position-late", "rope", "rope-cached-offset",
        get_positions=lambda m: M.get_positions(m) + (m.start_pos > 0)),
    build_mutant("table-of-2048", "rope", "rope-wrap", get_positions=lambda m: M.get_positions(m) % 2048),
    build_mutant("table-ends-at-max-positions", "rope", None,
        get_positions=lambda m: M.get_positions(m).clamp(max=math.inf
            if m.get_scaling()["rope_type"] == "dynamic" else m.config.max_position_embeddings - 1)),
    build_mutant("angles-in-bfloat16", "rope", "rope-half-precision",
        compute_angles=lambda m:
            (m.get_positions().bfloat16()[:, None] * m.compute_inverse_frequencies().bfloat16()).float()),
    build_mutant("frequencies-in-bfloat16", "rope", "rope-rounded-frequencies",
        compute_inverse_frequencies=lambda m: M.compute_inverse_frequencies(m).bfloat16().float()),
    build_mutant("positions-in-tf32", "rope", "rope-rounded-positions",
        get_positions=lambda m: M.get_positions(m).half().float()),
    build_mutant("scaling-ignored", "rope", "scaling-ignored", get_scaling=lambda m: {"rope_type": None}),
    build_mutant("llama3-factor-fixed-8", "rope", "llama3-factor",
        get_scaling=override_scaling("llama3", lambda m: {"factor": 8})),
    build_mutant("llama3-band-from-context", "rope", "scaling-length",
        get_scaling=override_scaling("llama3", lambda m:
            {"original_max_position_embeddings": m.config.max_position_embeddings})),
    build_mutant("linear-divides-exponent", "rope", "linear-on-exponent",
        compute_inverse_frequencies=lambda m:
            ((M.compute_inverse_frequencies(m) * m.get_scaling()["factor"]) ** (1 / m.get_scaling()["factor"])
                if m.get_scaling()["rope_type"] == "linear" else M.compute_inverse_frequencies(m))),
    build_mutant("prefill-ignores-scaling", "rope", "scaling-skipped",
        get_scaling=lambda m: {"rope_type": None} if m.token_count > 1 else M.get_scaling(m)),
    build_mutant("dynamic-keeps-grown-table", "rope", "dynamic-stateful", get_length=get_longest_length),
    build_mutant("dynamic-from-call-length", "rope", "dynamic-call-length", get_length=lambda m: m.token_count),
    build_mutant("regrown-table-unscaled", "rope", None,
        get_scaling=lambda m: {"rope_type": None} if m.start_pos > 2048 else M.get_scaling(m)),
    build_mutant("yarn-without-gain", "rope", "yarn-no-gain", compute_attention_factor=lambda m: 1),
    build_mutant("yarn-default-betas", "rope", "yarn-key-ignored",
        get_scaling=override_scaling("yarn", lambda m: {"beta_fast": 32, "beta_slow": 1})),
    build_mutant("no-rope-in-layer-3", "rope", "rope-missing", 3, rotate=lambda m, x: x),
    build_mutant("rope-halves-on-interleaved-rows", "rope", "rope-layout-halves",
        rotate=lambda m, x: M.rotate(m, x.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2))),
    build_mutant("exponent-halved", "rope", "rope-exponent", get_theta=lambda m: math.sqrt(M.get_theta(m))),
    build_mutant("exponent-over-hidden-size", "rope", "rope-exponent-hidden",
        get_theta=lambda m: M.get_theta(m) ** (m.config.head_dim / m.config.hidden_size)),
    build_mutant("pairs-counted-from-1", "rope", "rope-exponent-from-one",
        compute_inverse_frequencies=lambda m:
            M.compute_inverse_frequencies(m) / m.get_theta() ** (2 / m.config.head_dim)),
    build_mutant("half-of-pairs-rotated", "rope", "rope-partial",
        compute_angles=lambda m:
            M.compute_angles(m) * (torch.arange(m.config.head_dim // 2, device=m.device) < m.config.head_dim // 4)),
    build_mutant("positions-halved", "rope", "rope-speed", get_positions=lambda m: M.get_positions(m) / 2),
    build_mutant("keys-one-position-late", "rope", "rope-key-offset", rotate_qkv=rotate_keys_one_position_late),
    build_mutant("positions-clamped-below-1024", "rope", "rope-clamp",
        get_positions=lambda m: M.get_positions(m).clamp(max=1023)),
    build_mutant("angles-stored-in-bfloat16", "rope", "rope-rounded-angles",
        compute_angles=lambda m: M.compute_angles(m).bfloat16().float()),
    build_mutant("yarn-ignored", "rope", "scaling-kind-ignored",
        get_scaling=override_scaling("yarn", lambda m: {"rope_type": None})),
    build_mutant("llama3-constants-fixed", "rope", "llama3-constants",
        get_scaling=override_scaling("llama3", lambda m:
            {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192})),
    build_mutant("linear-multiplies-positions", "rope", "linear-inverted",
        get_scaling=override_scaling("linear", lambda m: {"factor": 1 / M.get_scaling(m)["factor"]})),
    build_mutant("yarn-factor-on-scores-once", "rope", "yarn-gain-once",
        compute_attention_factor=lambda m: math.sqrt(M.compute_attention_factor(m))),
]
# fmt: on

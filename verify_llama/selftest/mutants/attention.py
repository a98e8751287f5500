"""Mutants of attention."""

import torch
from torch import Tensor

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_full_mask, build_mutant, patch_weights


def compute_tiled_softmax(m: M, scores: Tensor) -> Tensor:
    tiles = [(tile - tile.amax(-1, keepdim=True).clamp(min=-1e4)).exp() for tile in scores.float().split(64, -1)]
    weights = torch.cat(tiles, -1)
    return (weights / weights.sum(-1, keepdim=True)).to(m.dtype)


def attend_with_bfloat16_sum(m: M, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights, total = m.softmax(m.apply_mask(m.compute_scores(q, k))), torch.zeros_like(q, dtype=torch.bfloat16)
    for start in range(0, k.shape[2], 8):
        total += weights[..., start : start + 8] @ v[:, :, start : start + 8]
    return total.to(m.dtype)


def merge_first_heads_of_groups(m: M, heads: Tensor) -> Tensor:
    index_in_group = torch.arange(heads.shape[1], device=m.device) % (
        m.config.num_attention_heads // m.config.num_key_value_heads
    )
    return M.merge_heads(m, heads * (index_in_group < 8)[:, None, None] if m.start_pos else heads)


def build_mask_without_first_tile(m: M, key_count: int) -> Tensor:
    oldest = min(m.start_pos - (m.get_window() or key_count) + 2, m.start_pos)
    return M.build_mask(m, key_count) & (torch.arange(key_count, device=m.device) >= oldest // 64 * 64)


def build_mask_without_diagonal(m: M, key_count: int) -> Tensor:
    mask = M.build_mask(m, key_count).tril(key_count - m.token_count - 1)
    mask[0, 0] |= m.start_pos == 0  # the first query has no other key
    return mask


def swap_interleaved_keys_and_values(m: M, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """wk and wv are swapped in Meta's layout, where the rows of wk are interleaved."""
    interleaved_keys = torch.stack(k.chunk(2, -1), -1).flatten(-2)
    return M.rotate_qkv(m, q, torch.cat([v[..., 0::2], v[..., 1::2]], -1), interleaved_keys)


# fmt: off
MUTANTS = [
    build_mutant("no-causal-mask", "attention", "mask-absent", build_mask=build_full_mask),
    build_mutant("mask-leaks-next-token", "attention", "mask-future",
        build_mask=lambda m, n:
            M.build_mask(m, n) | build_full_mask(m, n).tril(n - m.token_count + 1).triu(n - m.token_count + 1)),
    build_mutant("mask-is-minus-10000", "attention", None,
        apply_mask=lambda m, s: s - 1e4 * ~m.build_mask(s.shape[-1])),
    build_mutant("kv-heads-cycled", "attention", "gqa-cycled",
        repeat_kv=lambda m, x: x.repeat(1, m.config.num_attention_heads // x.shape[1], 1, 1)),
    build_mutant("kv-heads-not-expanded", "attention", None, repeat_kv=lambda m, x: x),
    build_mutant("scores-unscaled", "attention", "scale-missing", get_scale=lambda m: 1.0),
    build_mutant("scale-from-hidden-size", "attention", "scale-hidden", get_scale=lambda m: m.config.hidden_size**-0.5),
    build_mutant("scale-ignores-head-dim", "attention", "scale-derived",
        get_scale=lambda m: (m.config.hidden_size / m.config.num_attention_heads) ** -0.5),
    build_mutant("scale-5-percent-off", "attention", "scale-ratio", get_scale=lambda m: M.get_scale(m) * 1.05),
    build_mutant("scores-softcap-50", "attention", "score-softcap",
        compute_scores=lambda m, q, k: 50 * torch.tanh(M.compute_scores(m, q, k).float() / 50)),
    build_mutant("scores-clamped-at-60", "attention", "score-clamp",
        compute_scores=lambda m, q, k: M.compute_scores(m, q, k).clamp(-60, 60)),
    build_mutant("scores-in-float16", "attention", None, hidden_in=("float16",),
        compute_scores=lambda m, q, k: (q.float() @ k.float().transpose(2, 3)).half().float() * m.get_scale()),
    build_mutant("softmax-without-maximum", "attention", None,
        softmax=lambda m, s: (s.float().exp() / s.float().exp().sum(-1, keepdim=True)).to(m.dtype)),
    build_mutant("softmax-tiles-not-rescaled", "attention", None, softmax=compute_tiled_softmax),
    build_mutant("values-summed-in-bfloat16", "attention", None, attend=attend_with_bfloat16_sum),
    build_mutant("heads-merged-in-place", "attention", None,
        merge_heads=lambda m, h: h.reshape(len(h), m.token_count, -1)),
    build_mutant("window-ignored", "attention", "window-ignored", get_window=lambda m: None),
    build_mutant("window-one-too-wide", "attention", "window-size",
        get_window=lambda m: (window := M.get_window(m)) and window + 1),
    build_mutant("window-of-1024-by-default", "attention", "window-imposed",
        get_window=lambda m: M.get_window(m) or 1024),
    build_mutant("window-skips-tile-with-one-key", "attention", None, build_mask=build_mask_without_first_tile),
    build_mutant("output-bias-dropped", "attention", "attention-one-bias",
        load=patch_weights(lambda m, n, w: w[n] * 0 if n.endswith("o_proj.bias") else None)),
    build_mutant("step-serves-8-heads-of-a-group", "attention", None, merge_heads=merge_first_heads_of_groups),
    build_mutant("rows-share-first-keys", "attention", None,
        compute_scores=lambda m, q, k: M.compute_scores(m, q, k[:1])),
    build_mutant("scale-wrong-in-last-layer", "attention", "scale-ratio", -1, get_scale=lambda m: M.get_scale(m) * 1.2),
    build_mutant("window-without-causal-mask", "attention", "mask-missing",
        build_mask=lambda m, n: M.build_mask(m, n) | build_full_mask(m, n).triu(n - m.token_count)),
    build_mutant("mask-hides-diagonal", "attention", "mask-self", build_mask=build_mask_without_diagonal),
    build_mutant("mask-is-minus-10", "attention", "mask-finite",
        apply_mask=lambda m, s: s.float() - 10 * ~m.build_mask(s.shape[-1])),
    build_mutant("scores-scaled-twice", "attention", "scale-twice", get_scale=lambda m: 1 / m.config.head_dim),
    build_mutant("scale-fixed-for-128", "attention", "scale-fixed", get_scale=lambda m: 128**-0.5),
    build_mutant("softmax-with-zero-key", "attention", "softmax-plus-one",
        softmax=lambda m, s: M.softmax(m, torch.nn.functional.pad(s, (0, 1)))[..., :-1]),
    build_mutant("first-kv-head-for-all-groups", "attention", "gqa-first",
        repeat_kv=lambda m, x: M.repeat_kv(m, x if x.shape[1] == m.config.num_attention_heads else x[:, :1])),
    build_mutant("k-and-v-swapped", "attention", "keys-values-swapped",
        rotate_qkv=lambda m, q, k, v: M.rotate_qkv(m, q, v, k)),
    build_mutant("wk-and-wv-swapped", "attention", "keys-values-swapped-meta",
        rotate_qkv=swap_interleaved_keys_and_values),
    build_mutant("attention-biases-dropped", "attention", "attention-bias",
        load=patch_weights(lambda m, n, w: w[n] * 0 if "self_attn" in n and n.endswith(".bias") else None)),
    build_mutant("attention-output-halved", "attention", "attention-scale",
        attention=lambda m, x: M.attention(m, x) / 2),
]
# fmt: on

"""Mutants of the KV cache."""

from typing import Any

import torch
from torch import Tensor

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_full_mask, build_mutant


def update_ring_cache(m: M, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk is written into a ring of `window` slots before it is read, so it overwrites what it needs."""
    k, v = M.update_cache(m, k, v)
    window, total = m.get_window(), k.shape[2]
    if not window or m.start_pos == 0 or total <= window:
        return k, v
    latest = torch.arange(total, device=k.device)
    latest += (total - 1 - latest) // window * window
    return k[:, :, latest], v[:, :, latest]


def run_with_stale_prompt_cache(m: Any, tokens: Any, start_pos: int) -> Tensor:
    """Identifies a prompt by its shape and its last four tokens."""
    key = (tokens.shape, tokens[:, -4:].tobytes(), start_pos)
    if start_pos or key != getattr(m, "last_key", None):
        m.last_key, m.last_logits = key, M.__call__(m, tokens, start_pos)
    return m.last_logits


def drop_cache_slot(slot: int) -> Any:
    def remember(m: M, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return M.update_cache(m, k, v * (m.start_pos != slot or m.token_count > 1))

    return remember


# fmt: off
MUTANTS = [
    build_mutant("mask-top-left-in-chunks", "kv_cache", "mask-top-left",
        build_mask=lambda m, n:
            build_full_mask(m, n).tril() if m.token_count > 1 and m.start_pos else M.build_mask(m, n)),
    build_mutant("chunk-not-masked", "kv_cache", "chunk-unmasked",
        build_mask=lambda m, n: M.build_mask(m, n) | build_full_mask(m, n).triu(n - m.token_count) & (m.start_pos > 0)),
    build_mutant("cache-never-read", "kv_cache", "cache-unused", update_cache=lambda m, k, v: (k, v)),
    build_mutant("cache-never-reset", "kv_cache", None, reset=lambda m: None),
    build_mutant("ring-overwritten-by-chunk", "kv_cache", None, update_cache=update_ring_cache),
    build_mutant("window-shifts-early", "kv_cache", None,
        get_window=lambda m: M.get_window(m) and M.get_window(m) - (m.token_count == 1)),
    build_mutant("page-boundary-slot-lost", "kv_cache", None, update_cache=drop_cache_slot(256)),
    build_mutant("prompt-cache-false-hit", "kv_cache", None, __call__=run_with_stale_prompt_cache),
    build_mutant("cache-in-float8", "kv_cache", None,
        update_cache=lambda m, k, v: (tuple(x.clamp(-448, 448).to(torch.float8_e4m3fn).to(
            x.dtype) for x in M.update_cache(m, k, v)) if m.start_pos else M.update_cache(m, k, v))),
    build_mutant("cache-lost-in-layer-1", "kv_cache", "cache-unused", 1, update_cache=lambda m, k, v: (k, v)),
    build_mutant("step-reads-cache-before-writing", "kv_cache", "step-misses-itself",
        build_mask=lambda m, n:
            M.build_mask(m, n).tril(n - 2) if m.token_count == 1 and m.start_pos else M.build_mask(m, n)),
    build_mutant("step-ignores-window", "kv_cache", "step-unmasked",
        get_window=lambda m: None if m.token_count == 1 else M.get_window(m)),
]
# fmt: on

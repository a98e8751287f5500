"""Mutants that are wrong on one path only: in decoding, on long inputs, or in large batches."""

import torch
from torch import Tensor

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.model import matmul
from verify_llama.selftest.mutants.base import build_mutant


def is_decode_step(m: M) -> bool:
    return m.token_count == 1 and m.start_pos > 0


def round_to_float8(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)


def run_head_with_float8_weights(m: M, x: Tensor) -> Tensor:
    return matmul(x, round_to_float8(m.weights["lm_head.weight"]).T) if is_decode_step(m) else M.run_head(m, x)


def read_cache_with_16_bit_slots(m: M, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """All sequences share one pool of slots, and the slot index wraps."""
    k, v = M.update_cache(m, k, v)
    batch, _, length, _ = k.shape
    if not is_decode_step(m) or batch * length <= 2**16:
        return k, v
    slots = torch.arange(batch * length, device=k.device).view(batch, length) % 2**16
    k, v = (x.transpose(1, 2).flatten(0, 1)[slots].transpose(1, 2) for x in (k, v))
    return k, v


def drop_partial_tile(output: Tensor) -> Tensor:
    """A kernel for large batches of long chunks computes only whole tiles of 128 rows."""
    batch, length, _ = output.shape
    if batch >= 16 and length >= 128:
        output.flatten(0, 1)[batch * length // 128 * 128 :] = 0
    return output


# fmt: off
MUTANTS = [
    build_mutant("head-float8-in-decode", "lm_head", None, run_head=run_head_with_float8_weights),
    build_mutant("logits-scaled-in-decode", "lm_head", None,
        run_head=lambda m, x: M.run_head(m, x) * (0.9 if is_decode_step(m) else 1)),
    build_mutant("attention-float8-on-long-inputs", "attention", None,
        attend=lambda m, *qkv: M.attend(m, *(map(round_to_float8, qkv) if m.get_length() > 512 else qkv))),
    build_mutant("decode-reads-16384-keys", "kv_cache", None,
        build_mask=lambda m, n:
            M.build_mask(m, n) & (torch.arange(n, device=m.device) < (16384 if is_decode_step(m) else n))),
    build_mutant("cache-slots-wrap-at-65536", "kv_cache", None, update_cache=read_cache_with_16_bit_slots),
    build_mutant("ffn-partial-tile-dropped", "ffn", None, ffn=lambda m, x: drop_partial_tile(M.ffn(m, x))),
    build_mutant("attention-partial-tile-dropped", "attention", None,
        attention=lambda m, x: drop_partial_tile(M.attention(m, x))),
]
# fmt: on

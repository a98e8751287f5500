"""Known faults of RoPE."""

from dataclasses import replace
from typing import Any

import numpy as np

from llama_impl.checkpoint.tensors import convert_half_split_to_interleaved, convert_interleaved_to_half_split
from oracles import Oracle, Positions
from verify_llama.diagnosis.fault_model import FitRange, KnownFault
from verify_llama.diagnosis.oracle_patches import OFFSETS, POWERS_OF_TWO, patch_positions, patch_result, patch_weight

HALF_DTYPES = ("bfloat16", "float16")


def round_to_dtype(x: np.ndarray, dtype: str) -> np.ndarray:
    return x.astype(np.float32).astype(dtype).astype(np.float64)


def compute_rounded_angles(o: Oracle, dtype: str, p: Positions, round_inputs: bool) -> np.ndarray:
    index, frequencies = p.index[:, None], o.compute_inverse_frequencies(p.call_end.max())
    if round_inputs:
        index, frequencies = round_to_dtype(index, dtype), round_to_dtype(frequencies, dtype)
    return round_to_dtype(index.astype(np.float32) * frequencies.astype(np.float32), dtype)


def rotate_interleaved(o: Oracle, original: Any, v: None, x: np.ndarray, p: Positions) -> np.ndarray:
    return convert_half_split_to_interleaved(
        original(convert_interleaved_to_half_split(x.T, x.shape[-1]).T, p).T, x.shape[-1]
    ).T


def rotate_after_extra_permutation(o: Oracle, original: Any, v: None, x: np.ndarray, p: Positions) -> np.ndarray:
    return convert_interleaved_to_half_split(
        original(convert_half_split_to_interleaved(x.T, x.shape[-1]).T, p).T, x.shape[-1]
    ).T


def permute_keys_by_query_heads(o: Oracle, w: np.ndarray) -> np.ndarray:
    heads = o.config.num_attention_heads
    return (
        w
        if len(w) % (2 * heads)
        else convert_interleaved_to_half_split(convert_half_split_to_interleaved(w, len(w) // heads), o.config.head_dim)
    )


def zero_slow_frequencies(o: Oracle, original: Any, fraction: float, length: int) -> np.ndarray:
    pair_count = int(o.config.rotary_dim // 2 * fraction)
    return np.where(np.arange(o.config.rotary_dim // 2) < pair_count, original(length), 0)


# fmt: off
FAULTS = [
    KnownFault("rope-missing", "rope", "RoPE is not applied", "rotate queries and keys",
        {"rope": lambda o, original, v, x, p: x}),
    KnownFault("rope-one-side", "rope", "the output of {value} is not rotated", "rotate both queries and keys",
        {"compute_rotated_heads": lambda o, original, v, x, name, p:
            o.normalize_heads(o.project_heads(x, name), name) if v in name else original(x, name, p)},
        values=("q_proj", "k_proj")),
    KnownFault("rope-on-values", "rope", "the values are rotated too", "rotate only queries and keys",
        {"attend": lambda o, original, _, q, k, v, queries, keys: original(q, k, o.rope(v, keys), queries, keys)}),
    KnownFault("rope-theta", "rope", "theta is {value:.7g} but the config says {config.rope_theta:.7g}",
        "read rope_theta from the config", config=lambda c, v: {"rope_theta": v}, values=FitRange(1e4, 5000)),
    KnownFault("rope-theta-ratio", "rope", "theta is {value:g} times the config's", "use rope_theta unscaled",
        config=lambda c, v: {"rope_theta": v * c.rope_theta}, values=FitRange(span=100),
        applies_to=lambda c: c.rope_theta > 101),
    KnownFault("rope-layout", "rope", "it pairs interleaved channels, but the weights pair i with i + d/2",
        'reorder the rows of Q and K, as case.weights("meta") does', {"rope": rotate_interleaved}),
    KnownFault("rope-layout-halves", "rope", "it pairs channel i with i + d/2, but the weights are interleaved",
        'reorder the rows of Q and K, as case.weights("hf") does', {"rope": rotate_after_extra_permutation}),
    KnownFault("rope-key-blocks", "rope", "the rows of K are reordered with the number of query heads",
        "reorder K in num_key_value_heads blocks", patch_weight("k_proj.weight", permute_keys_by_query_heads)),
    KnownFault("rope-direction", "rope", "it rotates in the wrong direction", "flip the sign of the sine",
        patch_result("compute_rotation", lambda z, v: z.conj())),
    KnownFault("rope-exponent", "rope", "frequencies are theta^(-{value:g}i/d), not theta^(-2i/d)",
        "use the exponent -2i/head_dim", config=lambda c, v: {"rope_theta": c.rope_theta ** (v / 2)}, values=(1, 4)),
    KnownFault("rope-exponent-hidden", "rope", "the exponent divides by the hidden size", "divide by head_dim",
        config=lambda c, v: {"rope_theta": c.rope_theta ** (c.head_dim / c.hidden_size)}),
    KnownFault("rope-exponent-from-one", "rope", "pairs are counted from 1", "the first pair's frequency is 1",
        {"compute_inverse_frequencies": lambda o, original, v, n:
            original(n) * o.config.rope_theta ** (-2 / o.config.head_dim)}),
    KnownFault("rope-partial", "rope", "only the first {value:.0%} of the pairs are rotated", "rotate the whole head",
        {"compute_inverse_frequencies": zero_slow_frequencies}, values=(0.25, 0.5, 0.75)),
    KnownFault("rope-speed", "rope", "positions are multiplied by {value:g}", "scale positions only as the config says",
        patch_result("compute_inverse_frequencies", np.multiply), values=FitRange()),
    KnownFault("rope-restart", "rope", "every call counts positions from 0", "add start_pos to the positions",
        patch_positions(lambda p, v: p.index - p.call_start)),
    KnownFault("rope-cached-offset", "rope", "positions are off by {value:+d} on a warm cache",
        "the first new token's position is start_pos", patch_positions(lambda p, v: p.index + v * (p.call_start > 0)),
        values=OFFSETS),
    KnownFault("rope-key-offset", "rope", "keys' positions are off by {value:+d} from queries'",
        "give queries and keys the same positions",
        {"compute_rotated_heads": lambda o, original, v, x, name, p:
            original(x, name, replace(p, index=p.index + v * ("k_proj" in name)))},
        values=OFFSETS),
    KnownFault("rope-wrap", "rope", "positions wrap around at {value}", "size the table for the whole context",
        patch_positions(lambda p, v: p.index % v), values=POWERS_OF_TWO),
    KnownFault("rope-clamp", "rope", "positions stop growing below {value}", "size the table for the whole context",
        patch_positions(lambda p, v: np.minimum(p.index, v - 1)), values=POWERS_OF_TWO),
    KnownFault("rope-rounded-positions", "rope", "positions are rounded as in {value} or TF32",
        "compute angles in true float32", patch_positions(lambda p, v: round_to_dtype(p.index, v)), values=HALF_DTYPES),
    KnownFault("rope-rounded-frequencies", "rope", "the frequencies are rounded to {value}",
        "keep the frequencies in float32 when casting the model",
        patch_result("compute_inverse_frequencies", round_to_dtype), values=HALF_DTYPES),
    KnownFault("rope-rounded-angles", "rope", "the angles are rounded to {value}", "take cos and sin in float32",
        {"compute_angles": lambda o, original, v, p: compute_rounded_angles(o, v, p, False)}, values=HALF_DTYPES),
    KnownFault("rope-half-precision", "rope", "the angles are computed in {value}",
        "compute angles in float32, outside autocast",
        {"compute_angles": lambda o, original, v, p: compute_rounded_angles(o, v, p, True)}, values=HALF_DTYPES),
]
# fmt: on

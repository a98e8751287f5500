"""Known faults of attention."""

import math
from typing import Any

import numpy as np

from llama_impl.checkpoint.tensors import convert_half_split_to_interleaved, convert_interleaved_to_half_split
from llama_impl.config import Config
from oracles import Oracle
from oracles.blocks import QUERY_TILE_SIZE
from oracles.parallel import split_range
from verify_llama.diagnosis.fault_model import FitRange, KnownFault
from verify_llama.diagnosis.oracle_patches import (
    OFFSETS,
    POWERS_OF_TWO,
    patch_mask,
    patch_result,
    sigmoid,
    swap_weights,
)

SCALE_FIX = "divide the scores by sqrt(head_dim)"


def swap_kv_in_meta_layout(o: Oracle, original: Any, v: None, name: str, rows: slice = slice(None)) -> np.ndarray:
    if "k_proj" in name:
        return convert_interleaved_to_half_split(original(name.replace("k_proj", "v_proj")), o.config.head_dim)[rows]
    if "v_proj" in name:
        return convert_half_split_to_interleaved(original(name.replace("v_proj", "k_proj")), o.config.head_dim)[rows]
    return original(name, rows)


def has_kv_groups(c: Config) -> bool:
    return 1 < c.num_key_value_heads < c.num_attention_heads


def attend_with_finite_mask(o: Oracle, original: Any, v: float, *arguments: Any) -> np.ndarray:
    """Every key up to the end of a query's call takes part, including those that the oracle's tiles skip."""
    (q, k, values), (queries, keys) = map(o.rounding.round_cache, arguments[:3]), arguments[3:]
    output = np.empty_like(q)
    for rows in split_range(q.shape[2], QUERY_TILE_SIZE):
        penalties = v * ~o.build_attention_mask(queries[rows], keys)
        is_absent = keys.index >= queries.call_end[rows, None]
        for head in range(q.shape[1]):
            scores = o.cap_scores(o.compute_scores(q[:, head, rows], k[:, o.get_kv_head(head)]))
            output[:, head, rows] = o.softmax(scores - penalties, is_absent) @ values[:, o.get_kv_head(head)]
    return o.round_activation(output, k.shape[2])


def add_zero_score_key(o: Oracle, original: Any, v: None, scores: np.ndarray, masked: np.ndarray) -> np.ndarray:
    total = np.logaddexp.reduce(np.where(masked, -np.inf, scores), -1, keepdims=True)
    return original(scores, masked) * sigmoid(total)


# fmt: off
FAULTS = [
    KnownFault("mask-missing", "attention", "there is no causal mask", "mask keys that come after the query",
        patch_mask(lambda mask, q, k, v: mask | (k > q.index))),
    KnownFault("mask-absent", "attention", "there is no causal mask, and no window",
        "mask keys that come after the query", patch_mask(lambda mask, q, k, v: mask | True)),
    KnownFault("mask-future", "attention", "each query sees the next token", "the mask's diagonal is off by one",
        patch_mask(lambda mask, q, k, v: mask | (k == q.index + 1))),
    KnownFault("mask-self", "attention", "a query does not see itself", "the mask's diagonal is off by one",
        patch_mask(lambda mask, q, k, v: mask & ((k < q.index) | (q.index == 0)))),
    KnownFault("mask-finite", "attention", "the mask subtracts only {value:g}", "mask with minus infinity",
        {"attend": attend_with_finite_mask}, values=FitRange(20)),
    KnownFault("scale-missing", "attention", "the scores are not scaled", SCALE_FIX,
        {"compute_scores": lambda o, original, v, q, k: original(q, k) * math.sqrt(q.shape[-1])}),
    KnownFault("scale-twice", "attention", "the scores are divided by head_dim", SCALE_FIX,
        {"compute_scores": lambda o, original, v, q, k: original(q, k) / math.sqrt(q.shape[-1])}),
    KnownFault("scale-hidden", "attention", "the scores are divided by sqrt(hidden_size)", SCALE_FIX,
        {"compute_scores": lambda o, original, v, q, k:
            original(q, k) * math.sqrt(q.shape[-1] / o.config.hidden_size)}),
    KnownFault("scale-derived", "attention", "the scores are divided by sqrt(hidden_size / heads)", SCALE_FIX,
        {"compute_scores": lambda o, original, v, q, k:
            original(q, k) * math.sqrt(q.shape[-1] * o.config.num_attention_heads / o.config.hidden_size)}),
    KnownFault("scale-fixed", "attention", "the scores are divided by sqrt({value}), whatever the head size", SCALE_FIX,
        {"compute_scores": lambda o, original, v, q, k: original(q, k) * math.sqrt(q.shape[-1] / v)}, values=(64, 128)),
    KnownFault("scale-ratio", "attention", "the scores are {value:g} times what they should be", SCALE_FIX,
        patch_result("compute_scores", np.multiply), values=FitRange()),
    KnownFault("score-softcap", "attention", "the scores are soft-capped at {value:g}", "remove the tanh on the scores",
        patch_result("compute_scores", lambda x, v: v * np.tanh(x / v)), values=FitRange(50, 30),
        applies_to=lambda c: not c.attn_logit_softcapping),
    KnownFault("score-clamp", "attention", "the scores are clamped at {value:g}", "remove the clamp on the scores",
        patch_result("compute_scores", lambda x, v: x.clip(-v, v)), values=FitRange(50, 100)),
    KnownFault("softmax-plus-one", "attention", "the softmax's denominator has an extra key of score 0",
        "sum over the visible keys alone", {"softmax": add_zero_score_key}),
    KnownFault("gqa-cycled", "attention", "KV heads are cycled (0, 1, 0, 1), not repeated (0, 0, 1, 1)",
        "use repeat_interleave, not repeat or tile",
        {"get_kv_head": lambda o, original, v, head: head % o.config.num_key_value_heads}, applies_to=has_kv_groups),
    KnownFault("gqa-first", "attention", "every query head uses KV head 0", "head h uses KV head h // (heads / kv)",
        {"get_kv_head": lambda o, original, v, head: 0}, applies_to=has_kv_groups),
    KnownFault("keys-values-swapped", "attention", "k_proj and v_proj are swapped", "swap them back",
        swap_weights("k_proj", "v_proj")),
    KnownFault("keys-values-swapped-meta", "attention", "wk and wv are swapped", "swap them back",
        {"read_weight": swap_kv_in_meta_layout}),
    KnownFault("window-ignored", "attention", "the sliding window is ignored",
        'apply it, or set LIMITS = Limits(unsupported=["window"])', config=lambda c, v: {"sliding_window": None},
        applies_to=lambda c: c.sliding_window),
    KnownFault("window-size", "attention", "the window is off by {value:+d} keys",
        "a query sees sliding_window keys, itself included",
        config=lambda c, v: {"sliding_window": max(c.sliding_window + v, 1)}, values=OFFSETS,
        applies_to=lambda c: c.sliding_window),
    KnownFault("window-imposed", "attention", "a query sees only the last {value} keys",
        "use a window only if the config has one", config=lambda c, v: {"sliding_window": c.sliding_window or v},
        values=POWERS_OF_TWO),
    KnownFault("attention-bias", "attention", "attention's biases are ignored",
        'add them, or set LIMITS = Limits(unsupported=["attention_bias"])',
        config=lambda c, v: {"attention_bias": False}, applies_to=lambda c: c.attention_bias),
    KnownFault("attention-one-bias", "attention", "the bias of {value} has no effect",
        "add a bias to each of q, k, v and o, before RoPE",
        {"linear": lambda o, original, v, x, name, biased=False: original(x, name, biased and v not in name)},
        values=("q_proj", "k_proj", "v_proj", "o_proj"), applies_to=lambda c: c.attention_bias),
    KnownFault("attention-scale", "attention", "attention's output is multiplied by {value:g}",
        "add it to the residual stream unscaled", patch_result("attention", np.multiply), values=FitRange()),
]
# fmt: on

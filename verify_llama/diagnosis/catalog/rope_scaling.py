"""Known faults of RoPE scaling."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from llama_impl.checkpoint.meta import LLAMA3_SCALING
from llama_impl.config import Config
from oracles import Oracle, Positions
from oracles.frequencies import compute_attention_factor, compute_inverse_frequencies
from verify_llama.diagnosis.fault_model import FitRange, KnownFault


def patch_scaling(transform: Callable[[Config, Any], dict[str, Any]]) -> Callable[[Config, Any], dict[str, Any]]:
    return lambda c, v: {"rope_scaling": {**(c.rope_scaling or {}), **transform(c, v)}}


def has_scaling(*rope_types: str) -> Callable[[Config], bool]:
    return lambda c: c.rope_type in rope_types


def compute_stateful_frequencies(o: Any, original: Any, resets: str, length: int) -> np.ndarray:
    short = resets.startswith("until") and length < o.config.max_position_embeddings
    o.longest = length if short else max(length, getattr(o, "longest", 0))
    return original(o.longest)


def compute_unscaled_angles(o: Oracle, original: Any, calls: str, p: Positions) -> np.ndarray:
    unscaled = p.index[:, None] * compute_inverse_frequencies(replace(o.config, rope_scaling=None))
    return np.where(((p.call_end - p.call_start > 1) == (calls == "prefill"))[:, None], unscaled, original(p))


# fmt: off
FAULTS = [
    KnownFault("scaling-ignored", "rope", "rope_scaling is ignored",
        'apply it, or set LIMITS = Limits(unsupported=["scaling"])', config=lambda c, v: {"rope_scaling": None},
        applies_to=lambda c: c.rope_scaling),
    KnownFault("scaling-kind-ignored", "rope", "{value} scaling is ignored",
        "apply it, or set LIMITS = Limits(unsupported=...)",
        config=lambda c, v: {"rope_scaling": None} if c.rope_type == v else {},
        values=("linear", "dynamic", "llama3", "yarn"), applies_to=lambda c: c.rope_scaling),
    KnownFault("scaling-skipped", "rope", "{value} ignores rope_scaling", "use the same frequencies in every call",
        {"compute_angles": compute_unscaled_angles}, values=("prefill", "decoding"),
        applies_to=lambda c: c.rope_scaling),
    KnownFault("llama3-factor", "rope",
        "the llama3 factor is {value:g} but the config says {config.rope_scaling[factor]:g}",
        "read factor from rope_scaling", config=patch_scaling(lambda c, v: {"factor": v}), values=FitRange(8),
        applies_to=has_scaling("llama3")),
    KnownFault("llama3-constants", "rope", "llama3 scaling always uses Llama 3.1's constants",
        "read all four from rope_scaling", config=lambda c, v: {"rope_scaling": LLAMA3_SCALING},
        applies_to=has_scaling("llama3")),
    KnownFault("scaling-length", "rope", "{value} scaling takes max_position_embeddings for the original length",
        "use original_max_position_embeddings",
        config=lambda c, v: patch_scaling(lambda c, v:
            {"original_max_position_embeddings": c.max_position_embeddings})(c, v) if c.rope_type in v else {},
        values=("llama3", "yarn", "llama3 and yarn"), applies_to=has_scaling("llama3", "yarn")),
    KnownFault("linear-on-exponent", "rope", "the linear factor divides the exponent", "divide the positions by it",
        config=lambda c, v: {"rope_scaling": None, "rope_theta": c.rope_theta ** (1 / c["rope_scaling"]["factor"])},
        applies_to=has_scaling("linear")),
    KnownFault("linear-inverted", "rope", "the linear factor multiplies the positions", "divide the positions by it",
        config=patch_scaling(lambda c, v: {"factor": 1 / c["rope_scaling"]["factor"]}),
        applies_to=has_scaling("linear")),
    KnownFault("dynamic-stateful", "rope", "dynamic scaling keeps a long input's frequencies {value}",
        "derive them from each call's length, or set LIMITS = Limits(stateful_dynamic_rope=True)",
        {"compute_inverse_frequencies": compute_stateful_frequencies}, values=("for good", "until a short one comes"),
        applies_to=has_scaling("dynamic")),
    KnownFault("dynamic-call-length", "rope", "dynamic scaling takes the call's length for the sequence's",
        "use start_pos + n", applies_to=has_scaling("dynamic"),
        methods={"compute_angles": lambda o, original, v, p: original(replace(p, call_end=p.call_end - p.call_start))}),
    KnownFault("yarn-no-gain", "rope", "YaRN's attention factor is missing", "multiply cos and sin by it",
        config=patch_scaling(lambda c, v: {"attention_factor": 1.0}), applies_to=has_scaling("yarn")),
    KnownFault("yarn-gain-once", "rope", "YaRN's attention factor scales the scores only once",
        "multiply both queries and keys by it",
        config=patch_scaling(lambda c, v: {"attention_factor": math.sqrt(compute_attention_factor(c))}),
        applies_to=has_scaling("yarn")),
    KnownFault("yarn-key-ignored", "rope", "YaRN ignores {value}", "read it from rope_scaling",
        config=patch_scaling(lambda c, v: dict.fromkeys(v.split(" and "))),
        values=("beta_fast and beta_slow", "truncate", "attention_factor", "mscale and mscale_all_dim"),
        applies_to=has_scaling("yarn")),
]
# fmt: on

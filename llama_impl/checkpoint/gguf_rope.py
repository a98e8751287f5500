"""RoPE scaling as GGUF metadata and tensors, and back, as llama.cpp evaluates them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from llama_impl.checkpoint.meta import LLAMA3_SCALING
from llama_impl.config import ORIGINAL_LENGTH, Config, require_choice, require_number
from llama_impl.errors import InputError

ROPE_FREQS = "rope_freqs.weight"
LONGROPE_TENSORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
ROPE_TENSORS = (ROPE_FREQS, *LONGROPE_TENSORS.values())
# Keys are given without the architecture's prefix.
SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    ORIGINAL_LENGTH: "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
ATTENTION_MULTIPLIER = "rope.scaling.attn_factor"  # multiplies cos and sin, in addition to YaRN's own factor
EXTRAPOLATION_FACTOR = "rope.scaling.yarn_ext_factor"
YARN_ATTENTION_FACTOR = "rope.scaling.yarn_attn_factor"  # under YaRN, llama.cpp replaces it with the default
ROPE_KEYS = (
    *SCALING_KEYS.values(),
    *(ATTENTION_MULTIPLIER, EXTRAPOLATION_FACTOR, YARN_ATTENTION_FACTOR, "rope.scale_linear"),
)


def encode_rope_scaling(config: Config) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metadata and the tensors that describe `config.rope_scaling`."""
    scaling = dict(config.rope_scaling or {})
    if config.rope_type == "dynamic":
        raise InputError("GGUF cannot represent dynamic RoPE scaling")
    if config.rope_type == "llama3":
        return {}, {ROPE_FREQS: compute_rope_divisors(config).astype(np.float32)}
    metadata, tensors = {}, {}
    if config.rope_type == "longrope":
        metadata[ATTENTION_MULTIPLIER] = scaling.pop("attention_factor", _compute_longrope_factor(config))
        tensors = {name: np.array(scaling.pop(field), np.float32) for field, name in LONGROPE_TENSORS.items()}
        scaling.pop("factor", None)  # llama.cpp would divide every frequency by it
    if "attention_factor" in scaling:
        metadata[ATTENTION_MULTIPLIER] = scaling.pop("attention_factor") / _compute_yarn_factor(scaling["factor"])
    for field, value in scaling.items():
        if field in SCALING_KEYS:
            metadata[SCALING_KEYS[field]] = value
        elif (field, value) != ("truncate", True):
            raise InputError(f"GGUF cannot represent rope_scaling.{field}={value}")
    return metadata, tensors


def apply_rope_scaling(config: Config, metadata: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Config:
    """`config`, which is unscaled, with the scaling that a file's metadata and RoPE tensors describe."""
    scaling = {"rope_type": "linear", "factor": metadata.get("rope.scale_linear", 0)}  # llama.cpp's defaults
    scaling |= {field: metadata[key] for field, key in SCALING_KEYS.items() if key in metadata}
    rope_type = require_choice("rope.scaling.type", scaling["rope_type"], ("none", "linear", "yarn", "longrope"))
    is_yarn, is_unscaled = rope_type == "yarn", rope_type == "none" or scaling["factor"] in (0, 1)
    multiplier = require_number(ATTENTION_MULTIPLIER, metadata.get(ATTENTION_MULTIPLIER, 1))
    require_choice(EXTRAPOLATION_FACTOR, metadata.get(EXTRAPOLATION_FACTOR, -1), (-1, int(is_yarn)))  # -1: not set
    if not is_yarn:
        require_choice(YARN_ATTENTION_FACTOR, metadata.get(YARN_ATTENTION_FACTOR, 1), (1,))
    if tensors.keys() & LONGROPE_TENSORS.values():
        if not is_unscaled or ROPE_FREQS in tensors:
            raise InputError("rope_factors tensors together with another RoPE scaling are not supported")
        scaling = {"rope_type": "longrope", ORIGINAL_LENGTH: scaling.get(ORIGINAL_LENGTH)}
        scaling |= {field: tensors[name].tolist() for field, name in LONGROPE_TENSORS.items() if name in tensors}
        config = replace(config, rope_scaling=scaling)
        if math.isclose(multiplier, _compute_longrope_factor(config), rel_tol=2e-7):
            return config
        return replace(config, rope_scaling=scaling | {"attention_factor": multiplier})
    if is_yarn and multiplier != 1:
        factor = require_number("rope.scaling.factor", scaling["factor"] or 1)
        scaling |= {"factor": factor, "attention_factor": multiplier * _compute_yarn_factor(factor)}
    else:
        require_choice(ATTENTION_MULTIPLIER, multiplier, (1,))
        if not is_yarn:
            scaling = {"rope_type": "linear", "factor": scaling["factor"]}
        if is_unscaled:
            scaling = {}
    config = replace(config, rope_scaling=scaling)
    return _apply_divisors(config, tensors[ROPE_FREQS]) if ROPE_FREQS in tensors else config


def _compute_yarn_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _compute_longrope_factor(config: Config) -> float:
    """The attention factor that applies when the config stores none."""
    scaling = config.rope_scaling or {}
    factor = scaling.get("factor", config.max_position_embeddings / scaling[ORIGINAL_LENGTH])
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(scaling[ORIGINAL_LENGTH], 2)))


def compute_rope_divisors(config: Config) -> np.ndarray:
    """llama3 scaling as the tensor rope_freqs holds it: the divisor of each pair's frequency."""
    scaling = config.rope_scaling or {}
    band = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return 1 / np.interp(scaling[ORIGINAL_LENGTH] * _compute_frequencies(config), band, (1 / scaling["factor"], 1))


def _apply_divisors(config: Config, divisors: np.ndarray) -> Config:
    """The config with the llama3 scaling that gives `divisors`. The file does not store its parameters."""
    if divisors.shape != (config.rotary_dim // 2,):
        raise InputError(f"rope_freqs has shape {list(divisors.shape)}, but heads have {config.rotary_dim // 2} pairs")
    if (divisors == 1).all():
        return config
    if config.rope_scaling is None and np.isfinite(divisors).all() and divisors.min() >= 1:
        for scaling in _iter_llama3_candidates(_compute_frequencies(config)[::-1], divisors.astype(np.float64)[::-1]):
            scaled_config = replace(config, rope_scaling=scaling)
            if np.allclose(compute_rope_divisors(scaled_config), divisors, rtol=2e-5, atol=0):
                return scaled_config
    raise InputError("rope_freqs is supported only if it describes llama3 scaling, with no other scaling")


def _iter_llama3_candidates(frequencies: np.ndarray, divisors: np.ndarray) -> Iterator[dict[str, Any]]:
    """Meta's band, then the band fitted to the ramp, rounded and unrounded. Frequencies ascend."""
    default = LLAMA3_SCALING | {"factor": require_number("rope_freqs", float(f"{divisors.max():.7g}"))}
    yield default
    min_scale = 1 / divisors.max()
    # One more, unscaled, pair bounds the band even if every real pair is scaled.
    frequencies, ramp = np.append(frequencies, 1), np.append((1 / divisors - min_scale) / (1 - min_scale), 1)
    slopes = np.diff(ramp) / np.diff(frequencies)
    index = slopes.argmax()
    low = float(frequencies[index] - ramp[index] / slopes[index]) if slopes[index] > 0 else 0
    if low > 1e-9:
        high = low + 1 / float(slopes[index])
        if round(high / low, 3) > 1:
            yield default | {ORIGINAL_LENGTH: max(round(1 / low), 1), "high_freq_factor": round(high / low, 3)}
        yield default | {"low_freq_factor": low * 8192, "high_freq_factor": high * 8192}


def _compute_frequencies(config: Config) -> np.ndarray:
    """Unscaled, in cycles per position."""
    return config.rope_theta ** (-np.arange(0, config.rotary_dim, 2) / config.rotary_dim) / (2 * math.pi)

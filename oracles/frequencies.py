"""RoPE's inverse frequencies, computed one channel pair at a time from the papers' wavelengths."""

import math
from typing import Any

import numpy as np

LENGTH_DEPENDENT_TYPES = ("dynamic", "longrope")


def compute_inverse_frequencies(config: Any, length: int = 0) -> np.ndarray:
    """Radians per position, for a model's or a layer's config. `length` is the sequence length."""
    rotary_dim, theta, scaling = config.rotary_dim, config.rope_theta, config.rope_scaling
    if config.rope_type == "dynamic" and length > config.max_position_embeddings:
        length_scale = scaling["factor"] * length / config.max_position_embeddings - scaling["factor"] + 1
        theta *= length_scale ** (rotary_dim / (rotary_dim - 2))
    wavelengths = [2 * math.pi * math.exp(math.log(theta) * 2 * pair / rotary_dim) for pair in range(rotary_dim // 2)]
    return np.array(
        [2 * math.pi / w * _compute_frequency_scale(config, pair, w, length) for pair, w in enumerate(wavelengths)]
    )


def _compute_frequency_scale(config: Any, pair: int, wavelength: float, length: int) -> float:
    """The ratio of a pair's scaled frequency to its unscaled frequency."""
    scaling = config.rope_scaling
    if config.rope_type in ("default", "dynamic"):
        return 1.0
    if config.rope_type == "longrope":
        is_long = length > scaling["original_max_position_embeddings"]
        return 1 / scaling["long_factor" if is_long else "short_factor"][pair]
    min_scale = 1 / scaling["factor"]
    if config.rope_type == "linear":
        return min_scale
    original_length = scaling["original_max_position_embeddings"]
    if config.rope_type == "llama3":
        band = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
        return float(np.interp(original_length / wavelength, band, [min_scale, 1]))
    ramp_start, ramp_end = (
        config.rotary_dim
        * math.log(original_length / (2 * math.pi * rotation_count))
        / (2 * math.log(config.rope_theta))
        for rotation_count in (scaling["beta_fast"], scaling["beta_slow"])
    )
    if scaling["truncate"]:
        ramp_start, ramp_end = math.floor(ramp_start), math.ceil(ramp_end)
    ramp_start, ramp_end = max(ramp_start, 0), min(ramp_end, config.rotary_dim - 1)
    ramp = (pair - ramp_start) / (0.001 if ramp_start == ramp_end else ramp_end - ramp_start)
    return float(np.interp(ramp, [0, 1], [1, min_scale]))


def compute_attention_factor(config: Any) -> float:
    """The modulus of RoPE's complex factor: 1, except under YaRN and longrope."""
    if config.rope_type not in ("yarn", "longrope"):
        return 1.0
    scaling = config.rope_scaling

    def compute_mscale(weight: float) -> float:
        return 1 + weight * math.log(scaling["factor"]) / 10 if scaling["factor"] > 1 else 1.0

    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    if config.rope_type == "longrope":
        original_length = scaling["original_max_position_embeddings"]
        factor = scaling.get("factor", config.max_position_embeddings / original_length)
        return math.sqrt(1 + math.log(factor) / math.log(original_length)) if factor > 1 else 1.0
    if {"mscale", "mscale_all_dim"} <= scaling.keys():
        return compute_mscale(scaling["mscale"]) / compute_mscale(scaling["mscale_all_dim"])
    return compute_mscale(1)

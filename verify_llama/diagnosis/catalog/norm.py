"""Known faults of RMSNorm."""

import math
from functools import partial
from typing import Any

import numpy as np

from oracles import Oracle
from verify_llama.diagnosis.fault_model import FitRange, KnownFault
from verify_llama.diagnosis.oracle_patches import (
    remap_weights,
    swap_weights,
)


def compute_mean_square(x: np.ndarray) -> np.ndarray:
    return np.mean(x * x, -1, keepdims=True)


def normalize_with_eps(suffix: str, o: Oracle, original: Any, eps: float, x: np.ndarray, name: str) -> np.ndarray:
    """Scaling a norm's input is the same as changing its eps."""
    return original(x * math.sqrt(o.config.rms_norm_eps / eps) if name.endswith(suffix) else x, name)


# fmt: off
FAULTS = [
    KnownFault("norm-eps", "norm", "eps is {value:g} but the config says {config.rms_norm_eps:g}",
        "read rms_norm_eps from the config", config=lambda c, v: {"rms_norm_eps": v}, values=FitRange(1e-5, 1e7)),
    *(
        KnownFault(f"norm-eps-{location}", "norm",
            f"eps is {{value:g}} in the {location} norm but the config says {{config.rms_norm_eps:g}}",
            "give rms_norm_eps to every norm", {"norm": partial(normalize_with_eps, name)}, values=FitRange(1e-6, 100))
        for location, name in
        (("attention", "input_layernorm"), ("ffn", "attention_layernorm"), ("final", "model.norm"))
    ),
    KnownFault("norm-eps-ratio", "norm", "eps is {value:g} times the config's", "add rms_norm_eps once, unscaled",
        config=lambda c, v: {"rms_norm_eps": v * c.rms_norm_eps}, values=FitRange(span=1000)),
    KnownFault("norm-eps-in-sum", "norm", "eps is added to the sum of squares, not to their mean",
        "divide by the width before adding eps", config=lambda c, v: {"rms_norm_eps": c.rms_norm_eps / c.hidden_size}),
    KnownFault("norm-eps-outside", "norm", "eps is added outside the square root", "use sqrt(mean(x^2) + eps)",
        {"compute_rms": lambda o, original, v, x: np.sqrt(compute_mean_square(x)) + o.config.rms_norm_eps}),
    KnownFault("norm-eps-floor", "norm", "eps is a floor on the mean square, not added to it",
        "use sqrt(mean(x^2) + eps)",
        {"compute_rms": lambda o, original, v, x: np.sqrt(np.maximum(compute_mean_square(x), o.config.rms_norm_eps))}),
    KnownFault("norm-centred", "norm", "it subtracts the mean, as LayerNorm does", "do not subtract the mean",
        {"rms_norm": lambda o, original, v, x, w: original(x - x.mean(-1, keepdims=True), w)}),
    KnownFault("norm-variance", "norm", "it divides by the standard deviation", "use the mean square, not the variance",
        {"compute_rms": lambda o, original, v, x: original(x - x.mean(-1, keepdims=True))}),
    KnownFault("norm-unbiased", "norm", "the mean square divides by n - 1", "divide by the width",
        {"compute_rms": lambda o, original, v, x: original(x * math.sqrt(x.shape[-1] / (x.shape[-1] - 1)))}),
    KnownFault("norm-sum", "norm", "it sums the squares without dividing by the width", "take their mean",
        {"compute_rms": lambda o, original, v, x: original(x * math.sqrt(x.shape[-1]))}),
    KnownFault("norm-overflow", "norm", "the squares overflow float16", "upcast to float32 before squaring",
        {"compute_rms": lambda o, original, v, x:
            np.where((x * x > 65519).any(-1, keepdims=True), np.inf, original(x))}),
    KnownFault("norm-no-weight", "norm", "the norm's weight is ignored", "multiply by the weight",
        {"rms_norm": lambda o, original, v, x, w: original(x, np.ones_like(w))}),
    KnownFault("norm-one-plus", "norm", "it multiplies by 1 + weight, as Gemma does", "multiply by the weight alone",
        {"rms_norm": lambda o, original, v, x, w: original(x, 1 + w)}),
    KnownFault("norm-weight-first", "norm", "the weight is applied before normalizing", "normalize, then multiply",
        {"rms_norm": lambda o, original, v, x, w: original(x * w, np.ones_like(w))}),
    KnownFault("norms-swapped", "norm", "a layer's two norms have each other's weights",
        "input_layernorm comes before attention", swap_weights("input_layernorm", "post_attention_layernorm")),
    KnownFault("norm-reused", "norm", "the FFN uses the attention norm's weight",
        "use post_attention_layernorm before the FFN", remap_weights({"post_attention_layernorm": "input_layernorm"})),
    KnownFault("norm-missing", "norm", "{value} is not applied", "normalize before attention, the FFN and the head",
        {"norm": lambda o, original, v, x, name: x if name.endswith(v) else original(x, name)},
        values=("model.norm", "input_layernorm", "post_attention_layernorm")),
]
# fmt: on

"""Known faults of the FFN."""

import math

import numpy as np

from verify_llama.diagnosis.fault_model import FitRange, KnownFault
from verify_llama.diagnosis.oracle_patches import (
    patch_result,
    sigmoid,
)

ACTIVATION_FIX = "use silu(gate) * up"


def gelu(x: np.ndarray, form: str) -> np.ndarray:
    from scipy.special import ndtr

    return x * (ndtr(x) if form == "erf" else sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


# fmt: off
FAULTS = [
    KnownFault("ffn-swapped", "ffn", "SiLU is applied to up, not to gate", "swap gate_proj (w1) and up_proj (w3)",
        {"apply_gate": lambda o, original, v, gate, up: original(up, gate)}),
    KnownFault("ffn-gelu", "ffn", "the activation is GELU", ACTIVATION_FIX,
        {"apply_activation": lambda o, original, v, x: gelu(x, v)}, values=("erf", "tanh")),
    KnownFault("ffn-relu", "ffn", "the activation is ReLU", ACTIVATION_FIX,
        {"apply_activation": lambda o, original, v, x: np.maximum(x, 0)}),
    KnownFault("ffn-sigmoid", "ffn", "the activation is a plain sigmoid", ACTIVATION_FIX,
        {"apply_activation": lambda o, original, v, x: sigmoid(x)}),
    KnownFault("ffn-linear", "ffn", "there is no activation", ACTIVATION_FIX,
        {"apply_activation": lambda o, original, v, x: x}),
    KnownFault("ffn-beta", "ffn", "the activation is x * sigmoid({value:g} x)", ACTIVATION_FIX,
        {"apply_activation": lambda o, original, v, x: x * sigmoid(v * x)}, values=FitRange(span=3)),
    KnownFault("ffn-late-activation", "ffn", "SiLU is applied to the product", ACTIVATION_FIX,
        {"apply_gate": lambda o, original, v, gate, up: o.apply_activation(gate * up)}),
    KnownFault("ffn-both-activated", "ffn", "SiLU is applied to both branches", ACTIVATION_FIX,
        {"apply_gate": lambda o, original, v, gate, up: original(gate, o.apply_activation(up))}),
    KnownFault("ffn-sum", "ffn", "the branches are added", ACTIVATION_FIX,
        {"apply_gate": lambda o, original, v, gate, up: o.apply_activation(gate) + up}),
    KnownFault("ffn-clamp", "ffn", "the gate is clamped at {value:g}", "remove the clamp",
        {"apply_activation": lambda o, original, v, x: original(x.clip(-v, v))}, values=FitRange(20)),
    KnownFault("ffn-bias", "ffn", "the FFN's biases are ignored",
        'add them, or set LIMITS = Limits(unsupported=["mlp_bias"])', config=lambda c, v: {"mlp_bias": False},
        applies_to=lambda c: c.mlp_bias),
    KnownFault("ffn-scale", "ffn", "the FFN's output is multiplied by {value:g}",
        "add it to the residual stream unscaled", patch_result("ffn", np.multiply), values=FitRange()),
]
# fmt: on

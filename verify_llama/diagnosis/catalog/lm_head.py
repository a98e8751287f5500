"""Known faults of the output head."""

import numpy as np

from verify_llama.diagnosis.fault_model import FitRange, KnownFault
from verify_llama.diagnosis.oracle_patches import patch_result, remap_weights


def log_softmax(x: np.ndarray) -> np.ndarray:
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


# fmt: off
FAULTS = [
    KnownFault("head-tied", "lm_head", "the head uses the embedding matrix, but the config does not tie them",
        "load lm_head.weight unless tie_word_embeddings is set", remap_weights({"lm_head": "model.embed_tokens"})),
    KnownFault("logit-scale", "lm_head", "logits are multiplied by {value:g}", "return the head's output unscaled",
        patch_result("run_head", np.multiply), values=FitRange(span=100)),
    KnownFault("logit-softcap", "lm_head", "logits are soft-capped at {value:g}", "remove the tanh on the logits",
        patch_result("run_head", lambda x, v: v * np.tanh(x / v)), values=FitRange(50, 100),
        applies_to=lambda c: not c.final_logit_softcapping),
    KnownFault("logit-clamp", "lm_head", "logits are clamped at {value:g}", "remove the clamp on the logits",
        patch_result("run_head", lambda x, v: x.clip(-v, v)), values=FitRange(50)),
    KnownFault("log-probabilities", "lm_head", "it returns log-probabilities", "return logits, before any softmax",
        patch_result("run_head", lambda x, v: log_softmax(x))),
    KnownFault("probabilities", "lm_head", "it returns probabilities", "return logits, before any softmax",
        patch_result("run_head", lambda x, v: np.exp(log_softmax(x)))),
]
# fmt: on

"""Known faults of a sampler. Each maps (logits, temperature, top_p, top_k) to the token probabilities."""

import numpy as np

from oracles.sampling import compute_token_distribution
from verify_llama.diagnosis.fault_model import OutputFault


def drop_crossing_token(logits: np.ndarray, temperature: float, top_p: float, top_k: int | None) -> np.ndarray:
    probabilities = compute_token_distribution(logits, temperature, top_p, top_k)
    if top_p < 1 and np.count_nonzero(probabilities) > 1:
        probabilities[np.where(probabilities > 0, probabilities, 2).argmin()] = 0
    return probabilities / probabilities.sum()


def truncate_before_temperature(logits: np.ndarray, temperature: float, top_p: float, top_k: int | None) -> np.ndarray:
    kept = compute_token_distribution(logits, 1, top_p, top_k) > 0
    return compute_token_distribution(np.where(kept, logits, -np.inf), temperature, 1)


# fmt: off
SAMPLER_FAULTS = [
    OutputFault("top-p-drops-crossing-token", "top-p drops the token that crosses p",
        "keep a token if the mass before it is below p", drop_crossing_token),
    OutputFault("top-p-before-temperature", "top-p is applied before the temperature",
        "divide by the temperature first", truncate_before_temperature),
    OutputFault("temperature-inverted", "logits are multiplied by the temperature", "divide by it",
        lambda logits, temperature, p, k: compute_token_distribution(logits, 1 / temperature, p, k)),
    OutputFault("top-p-ignored", "top-p is ignored", "drop the tokens past a cumulative probability of p",
        lambda logits, temperature, p, k: compute_token_distribution(logits, temperature, 1, k)),
]
# fmt: on

"""The distribution that a sampler should draw the next token from."""

import numpy as np


def compute_token_distribution(
    logits: np.ndarray, temperature: float, top_p: float, top_k: int | None = None
) -> np.ndarray:
    """For one row: temperature, then the `top_k` most probable, then their smallest prefix with mass `top_p`."""
    weights = np.exp((logits - logits.max()) / temperature)
    candidates = np.argsort(-weights)[:top_k]
    kept = np.zeros_like(weights)
    for token in candidates:
        kept[token] = weights[token]
        if kept.sum() >= top_p * weights[candidates].sum() and top_p < 1:
            break
    return kept / kept.sum()

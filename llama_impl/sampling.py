"""Temperature and top-p sampling."""

import torch
from torch import Tensor

SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def compute_token_probabilities(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """Softmax at `temperature`, restricted to the smallest set of most likely tokens whose mass reaches `top_p`."""
    probabilities, tokens = _select_candidates(logits, temperature, top_p)
    normalized = probabilities / probabilities.sum(-1, keepdim=True)
    return normalized.new_zeros(logits.shape).scatter_(-1, tokens, normalized)


def sample(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator | None) -> Tensor:
    """One token [B, 1] for each row of logits [B, vocab]."""
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    probabilities, tokens = _select_candidates(logits, temperature, top_p)
    return tokens.gather(-1, torch.multinomial(probabilities, 1, generator=generator))


def _select_candidates(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """The probabilities and ids of a superset of the top-p tokens. Tokens outside the top-p set have probability 0."""
    logits, vocab_size = logits.float(), logits.shape[-1]
    max_logit, greedy_token = logits.max(-1, keepdim=True)
    if temperature == 0:
        return torch.ones_like(max_logit), greedy_token
    # Outside float32's range these would round to 0 or infinity, and the probabilities would be NaN.
    temperature, top_p = min(max(temperature, SMALLEST_NORMAL), 1 / SMALLEST_NORMAL), max(top_p, SMALLEST_NORMAL)
    probabilities = ((logits - max_logit) / temperature).softmax(-1)
    if top_p == 1:
        return probabilities, torch.arange(vocab_size, device=logits.device).expand(logits.shape)
    if logits.is_cpu:
        # The tokens below this threshold have a total mass under 1 - top_p, so they need no sorting.
        candidate_count = (probabilities >= (1 - top_p) / vocab_size).sum(-1).max()
        ranked, tokens = probabilities.topk(max(int(candidate_count), 1))
    else:  # reading the count would synchronize the host with the device
        ranked, tokens = probabilities.sort(-1, descending=True)
    mass_before = ranked.cumsum(-1) - ranked  # exclusive, so that the token that crosses top_p is kept
    return ranked * (mass_before < top_p), tokens

"""A completion request to a server, and its reply, independent of the server's protocol."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class CompletionRequest:
    prompt: np.ndarray  # token ids
    token_count: int = 1  # the number of tokens to generate
    scores_prompt: bool = False  # also return the log-probabilities of each prompt position
    reads_cache: bool = False  # the server may reuse the keys and values of an earlier request's prefix
    allowed_ids: np.ndarray | None = None  # sample only these, if the server can do so and keep its log-probabilities


@dataclass(frozen=True, eq=False)
class Completion:
    """Row i has the top k log-probabilities after `tokens[: first_position + i + 1]`."""

    tokens: np.ndarray  # the model's input: the prompt, and each generated token except the last
    ids: np.ndarray  # [row_count, k]
    values: np.ndarray  # [row_count, k]
    cached_count: int | None  # the number of prompt tokens that were read from the prefix cache, if reported

    @property
    def first_position(self) -> int:
        return len(self.tokens) - len(self.ids)

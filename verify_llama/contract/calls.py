"""A sequence of calls to a subject's `forward`, and its adaptation to the subject's limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from verify_llama.contract.limits import Limits

MIN_LOGPROB = -80.0  # the logarithm of a float32 probability underflows a little below this
PREFIX_COUNT = 6  # the number of prefix lengths sampled for a subject that returns only the last token's logits
MIN_SEQUENCE_COUNT = 4  # kept from a batch that exceeds Limits.max_batch; further ones would repeat the same calls


@dataclass(frozen=True, eq=False)
class Logprobs:
    """What a subject reports in place of logits, for each checked row."""

    ids: np.ndarray  # [row_count, k]
    values: np.ndarray  # [row_count, k], natural logarithms
    is_top_k: bool  # the subject chose `ids` as the most probable tokens

    @staticmethod
    def from_rows(values: np.ndarray, ids: np.ndarray | None = None) -> "Logprobs":
        """Every row has the log-probabilities of `ids`, or of the whole vocabulary."""
        return Logprobs(
            np.broadcast_to(np.arange(values.shape[-1]) if ids is None else ids, values.shape), values, False
        )


@dataclass(frozen=True, eq=False)
class CallSequence:
    tokens: np.ndarray  # [batch, n], starting at position 0
    chunk_sizes: tuple[int, ...]  # the number of tokens in each call
    checked_positions: np.ndarray  # the positions whose logits are compared
    padding: tuple[int, ...] | None = None  # the number of left-padding tokens in each sequence
    checked_ids: np.ndarray | None = None  # the vocabulary ids whose logits are compared; all if None
    masked_token: int | None = None  # an id that no query attends to, so that the oracle can omit it
    logprobs: Logprobs | None = None  # the subject's output, whose ids select the oracle's values
    draft_length: int = 0  # before each later call, this many wrong tokens are delivered and then rolled back
    is_ragged: bool = False  # `padding` holds earlier sequences, after which each row restarts at position 0

    @staticmethod
    def from_tokens(
        tokens: np.ndarray,
        chunk_sizes: Sequence[int] = (),
        checked_positions: np.ndarray | None = None,
        padding: tuple[int, ...] | None = None,
    ) -> "CallSequence":
        """Tokens beyond `chunk_sizes` go in one last call. The last position is always checked."""
        length = tokens.shape[1]
        ends = sorted({0, length, *(min(end, length) for end in accumulate(chunk_sizes))})
        positions = np.arange(length) if checked_positions is None else checked_positions
        positions = np.union1d(positions[positions < length], [length - 1])
        sizes = tuple(int(end - start) for start, end in pairwise(ends))
        return CallSequence(np.ascontiguousarray(tokens, np.int64), sizes, positions, padding)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(self.chunk_sizes, initial=0)))

    def truncate_tokens(self, length: int) -> "CallSequence":
        length = max(length, max(self.padding or [0]) + 1)
        prefix = CallSequence.from_tokens(
            self.tokens[:, :length], self.chunk_sizes, self.checked_positions, self.padding
        )
        if self.masked_token is not None and prefix.tokens[0, -1] == self.masked_token:
            return self.truncate_tokens(int(np.flatnonzero(prefix.tokens[0] != self.masked_token)[-1]) + 1)
        positions = prefix.checked_positions
        return replace(
            self, tokens=prefix.tokens, chunk_sizes=prefix.chunk_sizes, checked_positions=positions, logprobs=None
        )

    def get_row_indices(self) -> np.ndarray:
        """(sequence, position) of each checked row."""
        is_checked = np.zeros(self.tokens.shape, bool)
        is_checked[:, self.checked_positions] = True
        return np.argwhere(is_checked & self._get_token_mask())

    def get_axes(self) -> dict[str, np.ndarray]:
        return {"position": self.get_row_indices()[:, 1]}

    def adapt_to_limits(self, limits: Limits, whole_batch: bool = False) -> list["CallSequence"]:
        """The nearest call sequences that a subject with these limits can run."""
        adapted = self.truncate_tokens(limits.max_len) if limits.max_len else self
        if limits.max_batch and not whole_batch:
            adapted = replace(adapted, tokens=adapted.tokens[: max(limits.max_batch, MIN_SEQUENCE_COUNT)])
        sizes: list[int] = []
        for size in (adapted.length,) if "cache" in limits.unsupported else adapted.chunk_sizes:
            while size:
                max_size = 1 if sizes and "chunks" in limits.unsupported else limits.max_chunk or size
                sizes.append(min(size, max_size))
                size -= sizes[-1]
        adapted = replace(adapted, chunk_sizes=tuple(sizes))
        if not limits.last_token_only:
            return [adapted]
        omitted = np.setdiff1d(adapted.checked_positions, np.cumsum(sizes) - 1)
        counts = np.unique(np.geomspace(1, len(omitted), PREFIX_COUNT).astype(int)) if len(omitted) else omitted
        prefixes = [adapted.truncate_tokens(int(omitted[count - 1]) + 1) for count in counts]
        return [
            replace(one, checked_positions=np.intersect1d(one.checked_positions, np.cumsum(one.chunk_sizes) - 1))
            for one in [adapted, *prefixes]
        ]

    def _get_token_mask(self) -> np.ndarray:
        """[batch, n], false on padding."""
        padding = np.array(self.padding or [0] * len(self.tokens))
        return np.arange(self.length) >= padding[:, None]

"""Expert selection, which is discontinuous in the router's logits, and what keeps it equal between oracle runs."""

from collections.abc import Callable
from itertools import count

import numpy as np

# Receives router logits [tokens, experts] and the number of experts to select; returns the logits to select by.
RouterHook = Callable[[np.ndarray, int], np.ndarray]


def select_top_experts(logits: np.ndarray, top_k: int) -> np.ndarray:
    """Expert indices [tokens, top_k], by decreasing logit."""
    return np.argsort(-logits, axis=-1, kind="stable")[:, :top_k]


def compute_routing_margin(logits: np.ndarray, top_k: int) -> np.ndarray:
    """Each token's gap between the lowest selected logit and the highest other one; infinite if all are selected."""
    ranked = np.pad(-np.sort(-logits, axis=-1), ((0, 0), (0, 1)), constant_values=-np.inf)
    return ranked[:, top_k - 1] - ranked[:, top_k]


class RoutingRecord:
    """The router logits of one computation's exact run. Each dictionary's key counts the run's router calls."""

    def __init__(self) -> None:
        self.logits: dict[int, np.ndarray] = {}
        self.margins: dict[int, np.ndarray] = {}
        self.errors: dict[int, np.ndarray] = {}  # each token's largest logit error in any replayed run

    def create_recording_hook(self) -> RouterHook:
        indices = count()

        def record(logits: np.ndarray, top_k: int) -> np.ndarray:
            index = next(indices)
            self.logits[index], self.margins[index] = logits, compute_routing_margin(logits, top_k)
            return logits

        return record

    def create_replay_hook(self, run_exact: Callable[[], object]) -> RouterHook:
        """Selects as the exact run did, which `run_exact` records if it has not run yet."""
        indices = count()

        def replay(logits: np.ndarray, top_k: int) -> np.ndarray:
            if (index := next(indices)) not in self.logits:
                run_exact()
            error = np.abs(logits - self.logits[index]).max(-1)
            self.errors[index] = np.maximum(self.errors.get(index, np.finfo(np.float32).tiny), error)
            return self.logits[index]

        return replay

    def has_ties(self, error_factor: float) -> bool:
        """Whether any margin is at most `error_factor` times its token's logit error."""
        return any((self.margins[index] <= error_factor * error).any() for index, error in self.errors.items())

    def create_tie_flipping_hook(self, error_factor: float, seed: int) -> RouterHook:
        """Resolves ties the other way: all of them with seed 0, and a random subset with any other seed."""
        indices, rng = count(), np.random.default_rng(seed)

        def flip(logits: np.ndarray, top_k: int) -> np.ndarray:
            penalty = np.zeros_like(logits)
            np.put_along_axis(penalty, select_top_experts(logits, top_k), 1, -1)
            if seed:
                penalty *= rng.random(logits.shape) < 0.5
            return logits - penalty * error_factor * self.errors[next(indices)][:, None]

        return flip

"""Slots whose queries and keys are large enough to expose faults that a config's own sizes would hide."""

import math
from dataclasses import dataclass

import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint
from llama_impl.checkpoint.tensors import EMBEDDING
from llama_impl.config import Config
from oracles.frequencies import compute_attention_factor, compute_inverse_frequencies
from verify_llama.probes.weights import WeightSpec

AMPLIFIED_CHANNEL_COUNT = 2  # a slot's first channels, which are the only ones that its Q and K read
SCORE_LEVELS = (-1, -1 / 3, 1 / 3, 1)  # so far apart that no rounding or quantizer changes their order
MAX_PRODUCT = 80000.0  # of a query and a key; past float16's range
SLOW_ROTATION = 0.5  # radians over the probe's length, below which a pair counts as slow
SCORE_CHANGE = 2.0  # that each slow pair adds over the probe's length
MAX_AMPLIFICATION = 2048.0  # keeps a fast sine's absolute error, about 2^-21, below float16's rounding
_PROJECTION = "model.layers.0.self_attn.{}_proj.weight"


@dataclass(frozen=True)
class AmplifierSpec(WeightSpec):
    score_std: float | None = 0

    def fill_queries_and_keys(self, narrow: ArrayCheckpoint, config: Config, layer: int) -> None:
        """Change `narrow`, the slot's own model, in place."""
        raise NotImplementedError


@dataclass(frozen=True)
class ScoreLevelsSpec(AmplifierSpec):
    """Token i gives every query the score of level `i % len(SCORE_LEVELS)`. Tokens of one level are identical."""

    def fill_queries_and_keys(self, narrow: ArrayCheckpoint, config: Config, layer: int) -> None:
        embedding, (q, k) = narrow.read(EMBEDDING), _get_heads(narrow)
        rows, width = embedding[: len(SCORE_LEVELS)], embedding.shape[1]
        amplitude = math.sqrt(width / 3)
        rows[:, 0], rows[:, 1] = amplitude, amplitude * np.array(SCORE_LEVELS)
        remainder = width - np.sum(rows[:, :2] ** 2, -1, keepdims=True)
        rows[:, 2:] *= np.sqrt(remainder / np.sum(rows[:, 2:] ** 2, -1, keepdims=True))
        embedding[:] = np.resize(rows, embedding.shape)
        # The slowest pair's other channel than in the probes of scores, so that they share no row's quantization scale.
        channel = config.rotary_dim // 2 - 1
        q[:, channel, 0] = k[:, channel, 1] = math.sqrt(MAX_PRODUCT) / amplitude


@dataclass(frozen=True)
class SlowPairsSpec(AmplifierSpec):
    """In each slow pair the query is orthogonal to the key, so the score is the sine of the angle between them.

    The score and its rounding error are then both proportional to the frequency, however low that is.
    """

    gate_offsets: tuple[float, ...] = (0,)  # makes channel 0 constant
    length: int = 0

    def fill_queries_and_keys(self, narrow: ArrayCheckpoint, config: Config, layer: int) -> None:
        layer_config, (q, k) = config.get_layer(layer), _get_heads(narrow)
        distance = min(self.length, layer_config.sliding_window or self.length)
        rotations = distance * compute_inverse_frequencies(layer_config, 1)
        pairs = np.flatnonzero(rotations <= max(SLOW_ROTATION, rotations.min()))
        amplifications = np.minimum(SCORE_CHANGE / rotations[pairs].clip(max=1), MAX_AMPLIFICATION)
        amplitudes = np.sqrt(amplifications * math.sqrt(config.head_dim)) / compute_attention_factor(layer_config)
        q[:, pairs, 0] = amplitudes
        k[:, pairs + len(rotations), 0] = amplitudes * (-1) ** pairs  # the changes cancel, so attention stays broad


def _get_heads(narrow: ArrayCheckpoint) -> list[np.ndarray]:
    """Views [heads, head_dim, width] of Q and K."""
    shape = -1, narrow.config.head_dim, narrow.config.hidden_size
    return [narrow.read(_PROJECTION.format(part)).reshape(shape) for part in "qk"]

"""The emulated error of a float16 sum of values, against a sum that is really rounded after each key."""

import numpy as np
import pytest

from oracles.rounding import Emulated, Precision


@pytest.mark.parametrize(
    ("key_count", "distinct_count", "score_std"),
    [(24, 12, 2), (300, 3, 0), (300, 12, 2), (2100, 12, 0), (2100, 12, 2), (2100, 190, 1), (2100, 2100, 0)],
)
def test_emulated_error_has_the_size_of_the_real_one(key_count, distinct_count, score_std):
    rng = np.random.default_rng(0)
    tokens = rng.integers(distinct_count, size=key_count)
    values = rng.standard_normal((distinct_count, 64), np.float32)[tokens]
    scores = score_std * rng.standard_normal((32, distinct_count), np.float32)[:, tokens]
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    running_sum = np.zeros((32, 64), np.float16)
    for weight, value in zip(weights.T, values, strict=True):
        running_sum = (running_sum + weight[:, None] * value).astype(np.float16)
    total = weights.sum(-1, keepdims=True)
    expected = weights / total @ values
    rounding = Emulated(Precision("float32", accumulator_dtype="float16"), 0)
    emulated = rounding.round_value_sum(expected, weights / total, values)
    assert 0.4 < np.linalg.norm(running_sum / total - expected) / np.linalg.norm(emulated - expected) < 1.5

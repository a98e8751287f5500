"""The rounding error of a conforming implementation.

The oracle marks every value that a real implementation may store. An exact run ignores the marks. An
emulated run computes in float32 and rounds at each, and its error is where tolerances come from.
"""

import math
import random
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from oracles.moe import RouterHook
from oracles.parallel import map_rows, run_tasks
from oracles.quantization import round_to_integers

# float32 has 24 significant bits. Four are reserved for unspecified behavior: the order of a short sum,
# and the last bits of exp, rsqrt and sin. An angle is one power and one product, so it reserves three.
FLOAT32_BITS = 20
ANGLE_BITS = 21
ACCUMULATOR_DRIFT = 0.25  # roundings for each key; a test compares it with a sequential float16 sum
MIN_VECTORIZED_SIZE = 4096

_task_rng: ContextVar[random.Random | None] = ContextVar("task_rng", default=None)


@dataclass(frozen=True)
class Precision:
    dtype: str = "float32"
    cache_dtype: str | None = None
    weight_bits: int | None = None
    accumulator_dtype: str | None = None  # of attention's running sum of values, if it is narrower than float32
    activation_bits: int | None = None  # of the integers that a weight matrix is multiplied with
    activation_group_size: int | None = None  # the channels that share a scale; by default, all of a token's

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -(FLOAT32_BITS if self.dtype == "float32" else ml_dtypes.finfo(self.dtype).nmant + 1)


class Rounding:
    """No rounding: float64 throughout."""

    compute_dtype: type[np.floating] = np.float64
    seed: int | None = None  # identifies the run among those of one computation
    router_hook: RouterHook | None = None
    has_deterministic_weights = True

    def round_activation(self, x: np.ndarray, term_count: int = 1) -> np.ndarray:
        """A value that an implementation may keep in its dtype, and that is a sum of `term_count` terms."""
        return x

    def round_sigmoid(self, x: np.ndarray) -> np.ndarray:
        return x

    def round_cache(self, x: np.ndarray) -> np.ndarray:
        """A query, key or value."""
        return x

    def round_probabilities(self, x: np.ndarray) -> np.ndarray:
        """Attention's probabilities, which are multiplied with the cached values."""
        return x

    def round_linear_input(self, x: np.ndarray) -> np.ndarray:
        """The rows that a weight matrix multiplies."""
        return x

    def round_value_sum(self, x: np.ndarray, probabilities: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`x` is `probabilities` [..., queries, keys] times `values` [..., keys, head_dim]."""
        return x

    def round_angle(self, x: np.ndarray) -> np.ndarray:
        return x

    def round_float32(self, x: np.ndarray) -> np.ndarray:
        """A value that is kept in float32 whatever the dtype, such as the log-sum-exp of a row of logits."""
        return x

    def round_weight(self, w: np.ndarray) -> np.ndarray:
        return w.astype(self.compute_dtype)

    def is_lossless(self, stored_dtype: np.dtype) -> bool:
        """Whether `round_weight` only converts a matrix of this dtype to `compute_dtype`."""
        return True

    def run_tasks(self, function: Callable[[Any], None], items: Sequence[Any]) -> None:
        """Call `function`, which may round, on each item in parallel."""
        run_tasks(function, items)


class Unrounded32(Rounding):
    """float32 throughout, with no further rounding. Twice as fast, and exact beside a 16-bit dtype's error."""

    compute_dtype = np.float32


class Emulated(Rounding):
    """Emulates the rounding of a conforming implementation. Each seed gives an independent error sample."""

    compute_dtype = np.float32

    def __init__(self, precision: Precision, seed: int) -> None:
        self.precision, self.seed = precision, seed
        self.has_deterministic_weights = not precision.weight_bits
        self._rng = np.random.default_rng(seed)

    def round_activation(self, x: np.ndarray, term_count: int = 1) -> np.ndarray:
        # Adding n terms one after another, as a plain C loop does, errs by about sqrt(n) roundings.
        bits = min(FLOAT32_BITS, 24 - math.ceil(math.log2(term_count) / 2 + 0.5))
        return self._round(x, self.precision.dtype, bits)

    def round_sigmoid(self, x: np.ndarray) -> np.ndarray:
        # onnxruntime and Eigen add 1/2 to an odd rational function, so a small sigmoid has an absolute error.
        return self.round_activation((x + np.float32(1)) - np.float32(1))

    def round_cache(self, x: np.ndarray) -> np.ndarray:
        if self.precision.cache_dtype == "int8":
            return self._round_to_integers(x, 8)
        return self._round(x, self.precision.cache_dtype) if self.precision.cache_dtype else x

    def round_probabilities(self, x: np.ndarray) -> np.ndarray:
        # Most probabilities of a long input are below int8's step, so engines keep them in floating point.
        return self._round(x, "float16") if self.precision.cache_dtype == "int8" else self.round_cache(x)

    def round_linear_input(self, x: np.ndarray) -> np.ndarray:
        bits = self.precision.activation_bits
        return self._round_to_integers(x, bits, self.precision.activation_group_size) if bits else x

    def round_value_sum(self, x: np.ndarray, probabilities: np.ndarray, values: np.ndarray) -> np.ndarray:
        if not (dtype := self.precision.accumulator_dtype):
            return x
        # llama.cpp's flash attention rounds the running sum after every key. The errors add as a random walk, on
        # partial sums with half of the final variance on average. A negligible key adds no error.
        threshold = probabilities.max(-1, keepdims=True) * float(ml_dtypes.finfo(dtype).eps)
        key_count = (probabilities > threshold).sum(-1, keepdims=True, dtype=np.float32)
        # Where the values share a mean, the sum outgrows its terms, which are then rounded alike or lost. That error
        # grows linearly with the number of keys, the negligible ones included.
        mean_square = np.square(values.mean(-2, keepdims=True)).mean(-1, keepdims=True)
        mean_fraction = np.sqrt(mean_square / np.square(values).mean((-2, -1), keepdims=True).clip(1e-30))
        drift = ACCUMULATOR_DRIFT * mean_fraction * (probabilities > 0).sum(-1, keepdims=True, dtype=np.float32)
        return x + (self._round(x, dtype) - x) * np.sqrt((key_count + 1) / 2 + drift**2)

    def round_angle(self, x: np.ndarray) -> np.ndarray:
        return self._round(x, "float32", ANGLE_BITS)

    def round_float32(self, x: np.ndarray) -> np.ndarray:
        return self._round(x, "float32")

    def round_weight(self, w: np.ndarray) -> np.ndarray:
        values = w.astype(np.float32)
        if self.precision.weight_bits and w.ndim == 2:
            # The coarsest conforming scheme has one scale for each row, and errs by up to half a step.
            step = np.abs(values).max(-1, keepdims=True) / (2 ** (self.precision.weight_bits - 1) - 1)
            values += step * (self._rng.random(w.shape, np.float32) - 0.5)
        if self.precision.dtype in ("float32", w.dtype.name):
            return values
        return values.astype(self.precision.dtype).astype(np.float32)

    def is_lossless(self, stored_dtype: np.dtype) -> bool:
        # Beside the error of 8-bit inputs, that of rounding the weights to the dtype is negligible.
        is_negligible = (self.precision.activation_bits or 16) <= 8
        is_exact = self.precision.dtype in ("float32", stored_dtype.name)
        return not self.precision.weight_bits and (is_exact or is_negligible)

    def run_tasks(self, function: Callable[[Any], None], items: Sequence[Any]) -> None:
        # Each task has its own generator, so the result does not depend on the thread count or the schedule.
        def run_task(task: tuple[Any, float]) -> None:
            _task_rng.set(random.Random(task[1]))
            function(task[0])

        run_tasks(run_task, [(item, self._draw_uniform()) for item in items])

    def _draw_uniform(self) -> float:
        return (_task_rng.get() or self._rng).random()

    def _round_to_integers(self, x: np.ndarray, bits: int, group_size: int | None = None) -> np.ndarray:
        # As in `_round`, each run has its own grid. The largest value moves by at most 12 levels, and zero stays exact.
        return round_to_integers(x, bits, group_size, 1 + self._draw_uniform() / 10)

    def _round(self, x: np.ndarray, dtype: str, float32_bits: int = FLOAT32_BITS) -> np.ndarray:
        # Rounding a multiple of x shifts the grid, so that errors are independent between runs and never exactly 0.
        shift = np.float32(2 ** -self._draw_uniform())

        def round_tile(tile: np.ndarray) -> np.ndarray:
            shifted = (tile * shift).astype(np.float32, copy=False)
            if dtype == "float32":
                split = shifted * np.float32(2 ** (24 - float32_bits) + 1)  # Veltkamp's splitting
                return (split - (split - shifted)) / shift
            return round_to_dtype(shifted, dtype) / shift

        return round_tile(x) if _task_rng.get() else map_rows(round_tile, x)


def round_to_dtype(x: np.ndarray, dtype: str) -> np.ndarray:
    """The float32 array `x` rounded to `dtype`, as float32. Unlike a cast, the arithmetic here is vectorized."""
    if x.size >= MIN_VECTORIZED_SIZE:
        info = ml_dtypes.finfo(dtype)
        powers = (x.view(np.uint32) & np.uint32(0x7F80_0000)).view(np.float32)  # the exponent bits
        if powers.max() < min(float(info.max) / 2, 2.0**100):  # nothing overflows
            # A sum with this offset has the spacing that `dtype` has at x.
            offsets = np.maximum(powers, np.float32(info.tiny), out=powers)
            offsets *= np.float32(1.5 * 2 ** (23 - info.nmant))
            return np.subtract(x + offsets, offsets, out=offsets)
    return x.astype(dtype).astype(np.float32)

"""Integer quantization: the rounding of activations, and the error that a conforming weight quantizer may have."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

FLOAT16_MAX = 65504.0
# Errors are measured in steps of the coarsest conforming grid: symmetric, with one scale for each row.
ROW_STEPS = 0.75  # a row's root mean square. Uniform levels give 0.29; FP4's uneven ones give more on short rows
VALUE_STEPS, MAX_CLIPPED_FRACTION = 2.0, 0.6  # one value may err by the larger: steps, or this much of its row's range
CROSSING_BLOCK_SIZE = 128  # a block of the flattened matrix may cross rows, as in bitsandbytes
MAX_SCALE_RATIO = 16  # scales may themselves be quantized, so a row counts as at least this fraction of the largest
UNDERFLOW_ERROR = 2.0**-14  # the float16 scale of a K-quant's superblock is zero for weights of this size
FLOAT8_ERROR = 2.0**-4 + 2.0**-7  # relative: 3 mantissa bits, and a rounded scale
SCALE_ERROR = 2.0**-8  # a scale may be rounded to bfloat16 after use
MAX_GAIN_ERROR = 0.5
MIN_DISTINCT_VALUES = 256
STANDARD_ERRORS = 5.0

Statistic = Literal["bias", "gain", "row", "value"]


def round_to_integers(x: np.ndarray, bits: int, group_size: int | None = None, headroom: float = 1.0) -> np.ndarray:
    """Symmetric quantization along the last axis, with a float16 scale for each group, or else for each row.

    The grid spans `headroom` times the largest magnitude of a group.
    """
    width = x.shape[-1]
    starts = np.arange(0, width, group_size or width)
    scales = np.maximum.reduceat(np.abs(x), starts, axis=-1) * np.float32(headroom / (2 ** (bits - 1) - 1))
    # llama.cpp divides by the float32 scale and stores it as float16, which is inexact for values below 0.008.
    stored = np.where(scales < FLOAT16_MAX, scales.clip(max=FLOAT16_MAX).astype(np.float16), scales)
    divisors = np.where(scales > 0, scales, 1)
    if len(starts) > 1:
        divisors, stored = (values.repeat(starts[1], -1)[..., :width] for values in (divisors, stored))
    return np.rint(x / divisors) * stored


@dataclass(frozen=True)
class QuantizerError:
    statistic: Statistic
    observed: float
    allowed: float

    @property
    def ratio(self) -> float:
        return abs(self.observed) / self.allowed


def measure_quantizer_errors(
    original: np.ndarray, quantized: np.ndarray, bits: int, is_calibrated: bool = False
) -> list[QuantizerError]:
    """The errors of consecutive rows of a matrix, systematic ones first.

    A calibrated quantizer, such as GPTQ, may clip single values and move their error to others.
    """
    original = original.astype(np.float32)
    error, magnitudes = quantized.astype(np.float32) - original, np.abs(original)
    ranges = _compute_row_ranges(magnitudes)
    steps = ranges / max(2 ** (bits - 1) - 1, 1)
    systematic = _measure_systematic_errors(original, error, magnitudes.max(-1, keepdims=True))
    if bits == 8 and (np.abs(error) <= FLOAT8_ERROR * magnitudes + ranges.max() * 2.0**-12).all():
        return systematic  # a floating-point format, whose error is relative to each value
    row_limits = np.maximum(steps * ROW_STEPS * (1 + is_calibrated), ranges * SCALE_ERROR)
    bounds: list[tuple[Statistic, np.ndarray, np.ndarray]] = [("row", np.sqrt(np.mean(error**2, -1)), row_limits)]
    if not is_calibrated:
        value_limits = np.maximum(steps * VALUE_STEPS, ranges * MAX_CLIPPED_FRACTION)
        bounds.append(("value", np.abs(error).max(-1), value_limits))
    for statistic, observed, limits in bounds:
        limits = np.maximum(limits, UNDERFLOW_ERROR * (4 if statistic == "value" else 1))
        worst = np.argmax(observed / limits)
        systematic.append(QuantizerError(statistic, float(observed[worst]), float(limits[worst])))
    return systematic


def _compute_row_ranges(magnitudes: np.ndarray) -> np.ndarray:
    """The largest magnitude that can determine a scale of each row."""
    maxima, width = magnitudes.max(-1), magnitudes.shape[-1]
    if width % CROSSING_BLOCK_SIZE:
        reach = math.ceil(CROSSING_BLOCK_SIZE / width)
        maxima = np.lib.stride_tricks.sliding_window_view(np.pad(maxima, reach), 2 * reach + 1).max(-1)
    return np.maximum(maxima, maxima.max() / MAX_SCALE_RATIO)


def _measure_systematic_errors(original: np.ndarray, error: np.ndarray, maxima: np.ndarray) -> list[QuantizerError]:
    """The mean error and the gain error, relative to the weights' root mean square.

    Rounding errors average out, so these show a wrong zero point or scale that is smaller than one step. That holds
    only for many distinct values of similar size; any other matrix has no such result.
    """
    is_counted = (original != 0) & (maxima > max(maxima.max() / MAX_SCALE_RATIO, 32 * UNDERFLOW_ERROR))
    divisors = np.broadcast_to(maxima, original.shape)[is_counted]
    values, errors = original[is_counted] / divisors, error[is_counted] / divisors
    if len(np.unique(original[is_counted][:4096])) < MIN_DISTINCT_VALUES:
        return []
    squares = values**2
    mean_square = float(squares.mean())
    effective_count = len(values) * mean_square**2 / float(np.mean(squares**2))  # a third, for normal values
    if effective_count < len(values) / 10:
        return []
    relative_error = math.sqrt(float(np.mean(errors**2)) / mean_square)
    sampling_error = STANDARD_ERRORS * relative_error / math.sqrt(min(effective_count, 4096))
    bias, gain = float(errors.mean()) / math.sqrt(mean_square), float(np.mean(errors * values)) / mean_square
    # An optimal quantizer shrinks its input by its squared error, and one that clips by up to three times that.
    max_gain = min(SCALE_ERROR + 3 * relative_error**2 + sampling_error, MAX_GAIN_ERROR)
    max_bias = SCALE_ERROR + 0.25 * relative_error + sampling_error
    return [QuantizerError("bias", bias, max_bias), QuantizerError("gain", gain, max_gain)]

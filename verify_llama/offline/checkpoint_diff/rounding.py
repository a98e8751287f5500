"""Whether two arrays can be roundings or quantizations of the same values."""

import math
from enum import IntEnum

import ml_dtypes
import numpy as np

from llama_impl.checkpoint.base import Quantization

MAX_SQUARED_ERROR = 0.75  # relative. Zeros give 1, and unrelated values give 2
MAX_CLIPPED_FRACTION = 0.05  # a scale that is too small moves more values than this
SUPERBLOCK_SIZE = 256  # the scales of groups may themselves be quantized, across this many values


class Match(IntEnum):
    DIFFERENT = 0
    WITHIN_ERROR = 1  # as close as the quantizer's error, which could hide a smaller change
    ROUNDED = 2
    EQUAL = 3


def match_values(
    first: np.ndarray, second: np.ndarray, quantizations: tuple[Quantization | None, Quantization | None]
) -> Match:
    if first.dtype == second.dtype and first.tobytes() == second.tobytes():
        return Match.EQUAL
    if np.array_equal(first.astype(np.float64), second.astype(np.float64)):
        return Match.EQUAL
    first, second = np.atleast_2d(first.astype(np.float32), second.astype(np.float32))
    error = second - first
    magnitudes = np.maximum(np.abs(first), np.abs(second))
    bounds = [_compute_error_bound(x, magnitudes, q) for x, q in zip((first, second), quantizations, strict=True)]
    schemes = [quantization for quantization in quantizations if quantization]
    roundings = {quantization.rounding for quantization in schemes}
    clipping_error = 0.0  # the part of the gain that is due to clipped values
    if roundings <= {"nearest"}:
        is_close = (np.abs(error) <= sum(bounds)).all()
    elif "joint" not in roundings:  # clipping an unimportant value costs the same at every bit width
        is_close = (np.square(error).sum(-1) <= MAX_SQUARED_ERROR * np.square(magnitudes).sum(-1)).all()
        is_clipped = (np.abs(error) > sum(bounds) / 2) & (first * error < 0)
        if is_clipped.mean() < MAX_CLIPPED_FRACTION:
            clipping_error = float((first * error)[is_clipped].sum())
    else:  # single values may carry the error of others
        is_close = (np.square(error).sum(-1) <= np.square(sum(bounds)).sum(-1) / 2).all()
    # A coarse grid could hide a wrong scale. Rounding changes the scale by at most its squared error.
    energy = float(np.vdot(first, first)) or np.inf
    gain, squared_error = (np.vdot(first, error) - clipping_error) / energy, np.vdot(error, error) / energy
    max_gain = 2**-8 + 2 * squared_error + 4 * np.sqrt(squared_error / first.size)
    if not is_close or abs(gain) > max_gain or (schemes and squared_error > MAX_SQUARED_ERROR):
        return Match.DIFFERENT
    if not schemes:
        # Two tensors in one dtype may be adjacent everywhere, but neither is the other's rounding.
        dtypes = {find_narrowest_dtype(first), find_narrowest_dtype(second)}
        return Match.ROUNDED if len(dtypes) == 2 or "float32" in dtypes else Match.DIFFERENT
    # Rounding to any grid keeps the order of the values that share it. A change well below the quantization
    # error, such as a lost fine-tune, still swaps values that lie near a boundary between two levels.
    group_size = math.gcd(first.shape[-1], 128, *(quantization.group_size for quantization in schemes))
    if not has_inversion(first.reshape(-1, group_size), second.reshape(-1, group_size)):
        return Match.ROUNDED
    return Match.WITHIN_ERROR if "joint" in roundings else Match.DIFFERENT


def has_inversion(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether some row has two elements in one strict order in `first`, and in the opposite order in `second`."""
    keys = (_to_sort_keys(first).astype(np.int64) << 32) + _to_sort_keys(second)
    keys.sort(axis=-1)
    second_keys = keys.astype(np.int32)
    return bool((second_keys[..., 1:] < second_keys[..., :-1]).any())


def _to_sort_keys(values: np.ndarray) -> np.ndarray:
    """int32 values in the order of the float32 `values`."""
    bits = (values.astype(np.float32, copy=False) + np.float32(0)).view(np.int32)  # the sum turns -0 into 0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _compute_error_bound(values: np.ndarray, magnitudes: np.ndarray, quantization: Quantization | None) -> np.ndarray:
    if quantization is None:
        limits = ml_dtypes.finfo(find_narrowest_dtype(values))
        return np.maximum(np.abs(values) * float(limits.eps), float(limits.smallest_subnormal)) / 2
    if quantization.scheme.endswith("fp8"):  # 3 mantissa bits; the second term covers subnormals
        return magnitudes * (2**-4 + 2**-7) + magnitudes.max() * 2**-12
    block_size = 32 if quantization.scheme == "Q8_0" else math.lcm(SUPERBLOCK_SIZE, quantization.group_size)
    blocks = magnitudes.reshape(-1, values.shape[-1] if values.shape[-1] % block_size else block_size)
    maxima = blocks.max(-1, keepdims=True)
    if not quantization.scheme[0].isupper():  # outside GGUF, a scale may depend on other rows
        maxima = np.maximum(maxima, magnitudes.max() / 4)
    # Q8_0 rounds to the nearest level, and rounds its scale. The others may clip, or have uneven levels.
    step_count = 0.6 if quantization.scheme == "Q8_0" else 2
    return np.broadcast_to(maxima * step_count / 2 ** (quantization.bits - 1), blocks.shape).reshape(values.shape)


def find_narrowest_dtype(values: np.ndarray) -> str:
    """The narrowest dtype that holds `values` exactly: files are often widened after rounding."""
    with np.errstate(over="ignore"):
        exact_dtypes = (n for n in ("bfloat16", "float16") if (values.astype(n).astype(np.float32) == values).all())
        return next(exact_dtypes, "float32")

"""Converts a subject's output to a float32 NumPy array of the expected shape."""

from typing import Any

import numpy as np

from verify_llama.subjects.errors import InvalidOutputError


def to_numpy_float32(output: Any) -> np.ndarray:
    """Copy any array type from any device."""
    if hasattr(output, "detach"):
        output = output.detach().float().cpu().numpy()
    elif hasattr(output, "__cuda_array_interface__") and hasattr(output, "get"):
        output = output.get()
    elif hasattr(output, "numpy"):
        output = output.numpy()
    if not hasattr(output, "__array__") and not hasattr(output, "shape") and not isinstance(output, list):
        raise InvalidOutputError(f"returned {type(output).__name__}, not an array")
    return np.array(output, np.float32)


def convert_output(output: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = to_numpy_float32(output)
    if values.shape != shape:
        is_last_token = len(shape) == 3 and values.shape in ((shape[0], shape[2]), (shape[0], 1, shape[2]))
        hint = "; if it returns only the last token, declare Limits(last_token_only=True)" if is_last_token else ""
        axes = "[batch, n, width] = " * (len(shape) == 3)
        raise InvalidOutputError(f"returned shape {list(values.shape)}, expected {axes}{list(shape)}{hint}")
    return values


def select_positions(output: Any, shape: tuple[int, ...], positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `output[:, positions]`, and for every row of `output` [batch, n, width] whether it is finite."""
    if hasattr(output, "amax") and tuple(output.shape) == shape:
        # A torch tensor can hold gigabytes, of which only a few rows need to leave its device.
        minima, maxima = to_numpy_float32(output.amin(-1)), to_numpy_float32(output.amax(-1))
        return to_numpy_float32(output[:, positions.tolist()]), np.isfinite(minima) & np.isfinite(maxima)
    values = convert_output(output, shape)
    return values[:, positions], np.isfinite(values).all(-1)


def join_top_k(output: Any, vocab_size: int) -> np.ndarray:
    """From a pair of ids and log-probabilities [..., k] to one array [..., 2k]. float32 holds every id exactly."""
    ids, values = map(to_numpy_float32, output)
    if ids.shape != values.shape or not ids.size:
        raise InvalidOutputError(f"returned ids of shape {list(ids.shape)} and values of shape {list(values.shape)}")
    if (ids % 1).any() or ids.min() < 0 or ids.max() >= vocab_size or not np.diff(np.sort(ids)).all():
        expected = f"distinct integers from 0 to {vocab_size - 1} in each row, as the pair (ids, logprobs)"
        raise InvalidOutputError(f"returned invalid top-k ids; expected {expected}")
    return np.concatenate([ids, values], -1)


def select_last_token(output: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return [batch, vocab], where `shape` is [batch, n, vocab] and `output` may hold the last token alone."""
    values = to_numpy_float32(output)
    if values.ndim == 3 and values.shape[1] in (1, shape[1]):
        values = values[:, -1]
    return convert_output(values, (shape[0], shape[2]))

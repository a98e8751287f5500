"""Reads the tensors and token ids that a program in any language wrote."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.base import FLOAT_DTYPES
from llama_impl.checkpoint.files import SafetensorsFile
from llama_impl.errors import InputError, read_json, translate_read_errors

FORMAT, FORMAT_VERSION = "verify-llama reference", "1"
MAX_OUTPUT_BYTES = 16 << 30


def read_tensors(path: Path, only: str | None = None) -> dict[str, np.ndarray]:
    if path.suffix == ".npz":
        with translate_read_errors(path, "an .npz file of numbers"), np.load(path, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files if only in (None, name)}
    file = SafetensorsFile(path)
    if file.metadata.get("format") == FORMAT and file.metadata.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path}: written by a later verify-llama; upgrade to read it")
    return {name: file.read(name) for name, shape in file.shapes.items() if shape and only in (None, name)}


def read_tokens(path: Path) -> np.ndarray:
    if path.suffix in (".safetensors", ".npz"):
        return get_tokens(read_tensors(path, only="tokens"), path)
    ids = read_json(path, list)
    with translate_read_errors(path, "a list of token ids, or of lists of equal length"):
        return get_tokens({"tokens": np.array(ids)}, path)


def get_tokens(tensors: Mapping[str, np.ndarray], path: Path) -> np.ndarray:
    if "tokens" not in tensors:
        raise InputError(f"{path}: has no tensor named tokens")
    tokens = tensors["tokens"]
    if tokens.size == 0 or tokens.ndim not in (1, 2) or tokens.dtype.kind not in "iu":
        actual = f"{tokens.dtype} of shape {list(tokens.shape)}" if tokens.size else "an empty tensor"
        raise InputError(f"{path}: tokens must be integers of shape [n] or [batch, n], got {actual}")
    return np.atleast_2d(tokens)


def require_storage_dtype(path: Path, name: str, values: np.ndarray, dtype: str) -> None:
    """The rounding of a storage dtype that is coarser than `dtype` would be reported as a fault of the model."""
    stored = values.dtype.name
    if stored not in FLOAT_DTYPES:
        raise InputError(f"{path}: {name} is {stored}, not floating point")
    if ml_dtypes.finfo(stored).nmant < ml_dtypes.finfo(dtype).nmant:
        advice = f"store it as {dtype}, or pass --dtype {stored} if the model computes in that"
        raise InputError(f"{path}: {name} is stored as {stored}, which is coarser than --dtype {dtype}; {advice}")


def require_output_size(checkpoint: Checkpoint, tokens: np.ndarray, activation_count: int) -> None:
    config = checkpoint.config
    byte_count = 8 * tokens.size * (config.vocab_size + max(activation_count, 8) * config.hidden_size)
    if byte_count > MAX_OUTPUT_BYTES:
        limit = f"above the limit of {MAX_OUTPUT_BYTES >> 30} GiB"
        raise InputError(f"{tokens.size} tokens would take {byte_count / 2**30:.0f} GiB, {limit}; use fewer")

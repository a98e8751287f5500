"""What the quantized formats share: a layer's stored tensors, bit unpacking and scaling."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.files import SafetensorsFile, TensorFile
from llama_impl.config import require_choice
from llama_impl.errors import InputError

SCALE_DTYPES = ("float32", "float16", "bfloat16")


class QuantizedLayer(TensorFile):
    """The stored tensors of one linear layer, presented as a file with one tensor, PREFIX.weight."""

    expected = "a quantized checkpoint"
    marker_pattern: str  # matches the suffix of one tensor of each quantized layer
    supported_values: Mapping[str, tuple[Any, ...]] = {}  # for keys of quantization_config; None if it may be absent
    quantization: Quantization

    def __init__(self, prefix: str, files: Mapping[str, TensorFile], settings: dict[str, Any], path: Path) -> None:
        self.prefix, self.settings = prefix, settings
        self.used_names: set[str] = set()
        self._files = files
        super().__init__(path)

    @classmethod
    def validate_settings(cls, settings: dict[str, Any]) -> None:
        require_values("quantization_config", settings, cls.supported_values)

    @abstractmethod
    def _open_layer(self) -> tuple[int, int]:
        """Validate the stored tensors, set `quantization`, and return the shape of the weight."""

    @abstractmethod
    def _dequantize_rows(self, rows: slice) -> np.ndarray: ...

    def _describe(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        self.row_count, self.column_count = self._open_layer()
        return {f"{self.prefix}.weight": (self.row_count, self.column_count)}, {f"{self.prefix}.weight": "float32"}

    def _read(self, name: str, rows: Any) -> np.ndarray:
        with np.errstate(all="ignore"):  # a corrupt scale gives NaN, which the callers report
            return np.ascontiguousarray(self._dequantize_rows(rows))

    def _has_tensor(self, suffix: str) -> bool:
        return f"{self.prefix}.{suffix}" in self._files

    def _map_tensor(self, suffix: str) -> np.ndarray:
        name = f"{self.prefix}.{suffix}"
        file = self._files.get(name)
        if file is None:
            raise InputError(f"{self.path}: tensor {name} is missing, but quantization_config requires it")
        if not isinstance(file, SafetensorsFile):
            raise InputError(f"{file.path}: quantized tensors are read only from safetensors files")
        self.used_names.add(name)
        return file.map_tensor(name)

    def _require_tensor(self, suffix: str, dtypes: Collection[str], *shape: int | None) -> np.ndarray:
        """Map a tensor that has one of `dtypes` and `shape`. None allows any size, and (1, 1) any single value."""
        values, location = self._map_tensor(suffix), f"{self.path}: {self.prefix}.{suffix}"
        if values.dtype.name not in dtypes:
            raise InputError(f"{location} is stored as {values.dtype.name}; supported dtypes: {', '.join(dtypes)}")
        if values.size == 1 and set(shape) == {1}:
            return values.reshape([1] * len(shape))
        if values.ndim != len(shape) or any(size not in (None, values.shape[axis]) for axis, size in enumerate(shape)):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(f"{location} has shape {list(values.shape)}, but quantization_config implies [{expected}]")
        return values


def require_object(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{key} must be an object, got {str(value)[:60]!r}")
    return value


def require_values(key: str, settings: Any, supported_values: Mapping[str, tuple[Any, ...]]) -> None:
    for name, choices in supported_values.items():
        require_choice(f"{key}.{name}", require_object(key, settings).get(name), choices)


def count_blocks(size: int, block_size: int) -> int:
    return -(-size // block_size)


def unpack_fields(words: np.ndarray, bits: int, field_count: int) -> np.ndarray:
    """Read each row of `words` as a stream of unsigned fields of up to 8 bits, least significant bit first."""
    packed_bytes = np.ascontiguousarray(words).view(np.uint8)
    byte_pairs = packed_bytes.astype(np.uint16)
    byte_pairs[:, :-1] |= byte_pairs[:, 1:] << 8  # a field may continue in the next byte
    byte_indices, shifts = np.divmod(np.arange(field_count) * bits, 8)
    return (byte_pairs.take(byte_indices, axis=1) >> shifts.astype(np.uint16)) & ((1 << bits) - 1)


def expand_blocks(values: np.ndarray, block_shape: tuple[int, int], rows: slice, column_count: int) -> np.ndarray:
    """Expand one value for each block of a weight to a float32 value for each element of `rows`."""
    block_rows = np.atleast_2d(values)[np.arange(rows.start, rows.stop) // block_shape[0]]
    return block_rows.astype(np.float32).repeat(min(block_shape[1], column_count), axis=1)[:, :column_count]

"""The interface of every checkpoint format: a config, and tensors under canonical names in half-split row order."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import ml_dtypes
import numpy as np
from tqdm import tqdm

from llama_impl.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    StoredTensor,
    convert_interleaved_to_half_split,
    get_tensor_shapes,
    group_tensors,
    is_rotated,
)
from llama_impl.config import Config
from llama_impl.errors import InputError, translate_read_errors
from llama_impl.tokenizer import find_tokenizer, load_tokenizer
from llama_impl.tokenizer.vocabulary import Vocabulary

FLOAT_DTYPES = ("float64", "float32", "float16", "bfloat16")
CHUNK_ELEMENT_COUNT = 1 << 20


@dataclass(frozen=True)
class Quantization:
    """How one tensor is quantized."""

    scheme: str  # such as "Q4_K", "gptq", "fp8", "compressed-tensors int4" or "bitsandbytes nf4"
    bits: int
    group_size: int  # the number of values in a row that share a scale
    activation_bits: int | None = None  # set if the format's engines also quantize the inputs of this matrix
    # "nearest": each value becomes the nearest level of a grid that spans its group.
    # "weighted": likewise, but an importance matrix chose the grid, which may clip unimportant values.
    # "joint": values may have been chosen together, by error compensation or from a vector codebook.
    rounding: Literal["nearest", "weighted", "joint"] = "nearest"


class Checkpoint(ABC):
    config: Config
    path: Path
    format: str
    is_interleaved = False  # whether Q and K are stored in Meta's row order
    eos_ids: frozenset[int] = frozenset()

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return get_tensor_shapes(self.config)

    @cached_property
    def stored_tensors(self) -> dict[str, StoredTensor]:
        """The tensors that the files must hold, by stored name."""
        return group_tensors(self.shapes, self.get_stored_name)

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Consecutive rows of a tensor, in the stored dtype. A tied head reads as the embedding."""
        if name == HEAD and self.config.tie_word_embeddings:
            name = EMBEDDING
        start, stop, _ = rows.indices(self.shapes[name][0])
        if not (self.is_interleaved and is_rotated(name)):
            return self._read(name, slice(start, stop))
        head_dim = self.config.head_dim
        whole_heads = slice(start - start % head_dim, stop + -stop % head_dim)
        values = convert_interleaved_to_half_split(self._read(name, whole_heads), head_dim)
        return values[start - whole_heads.start : stop - whole_heads.start]

    def iter_row_chunks(self, name: str) -> Iterator[slice]:
        """Row ranges that cover a tensor, each of about CHUNK_ELEMENT_COUNT elements."""
        shape = self.shapes[EMBEDDING if name == HEAD else name]
        step = max(1, CHUNK_ELEMENT_COUNT // shape[-1]) if len(shape) == 2 else shape[0]
        return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))

    def require_finite(self) -> None:
        for name in tqdm(self.shapes, desc="scanning weights", delay=2, leave=False, disable=None):
            if not all(is_all_finite(self.read(name, rows)) for rows in self.iter_row_chunks(name)):
                raise InputError(f"{self.describe_location(name)} holds NaN or infinity")

    def get_quantization(self, name: str) -> Quantization | None:
        """How a tensor is quantized, or None if it is stored in floating point. `read` dequantizes it."""
        return self._get_quantization(EMBEDDING if name == HEAD and self.config.tie_word_embeddings else name)

    def _get_quantization(self, name: str) -> Quantization | None:
        return None

    def read_vocabulary(self) -> Vocabulary | None:
        """The checkpoint's tokenizer as data, or None if it has none."""
        if (path := find_tokenizer(self.path)) is None:
            return None
        with translate_read_errors(path, "a tokenizer"):
            return load_tokenizer(path).build_vocabulary()

    def get_stored_name(self, name: str) -> str:
        return name

    def describe_location(self, name: str) -> str:
        """The file and the tensor's name in it, for messages."""
        return f"{self.path}: {self.get_stored_name(name)}"

    @abstractmethod
    def _read(self, name: str, rows: slice) -> np.ndarray: ...

    def _get_stored_rows(self, name: str, rows: slice) -> tuple[str, slice]:
        """The stored tensor that holds `rows` of a canonical tensor, and their range in it."""
        stored_name = self.get_stored_name(name)
        offset = self.stored_tensors[stored_name].row_offsets[name] if name != HEAD else 0
        return stored_name, slice(offset + rows.start, offset + rows.stop)

    def _require_tensors(self, actual_shapes: Mapping[str, tuple[int, ...]], config_name: str) -> None:
        """Validate the stored names and shapes against the config."""
        expected = self.stored_tensors
        for problem, names in (
            (f"missing, but {config_name} requires it", [name for name in expected if name not in actual_shapes]),
            (f"unexpected: {config_name} does not define it", [name for name in actual_shapes if name not in expected]),
        ):
            if names:
                others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                raise InputError(f"{self.path}: tensor {names[0]}{others} is {problem}")
        for stored_name, tensor in expected.items():
            if actual_shapes[stored_name] != tensor.shape:
                location = self.describe_location(next(iter(tensor.row_offsets)))
                raise InputError(
                    f"{location} has shape {list(actual_shapes[stored_name])}, "
                    f"but {config_name} implies {list(tensor.shape)}"
                )


class ArrayCheckpoint(Checkpoint):
    """A checkpoint that exists only in memory."""

    format = "arrays"
    path = Path("<memory>")

    def __init__(self, config: Config, tensors: Mapping[str, np.ndarray]) -> None:
        self.config, self.tensors = config, tensors

    def _read(self, name: str, rows: slice) -> np.ndarray:
        return self.tensors[name][rows]


def require_float(file: Path, name: str, dtype: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise InputError(f"{file}: {name} is stored as {dtype}; supported dtypes: {', '.join(FLOAT_DTYPES)}")


def is_all_finite(values: np.ndarray) -> bool:
    if values.itemsize != 2:
        return bool(np.isfinite(values).all())
    # NumPy has no fast 16-bit float loops. As integers, infinity and NaN sort above every finite value.
    infinity = 0x7F80 if values.dtype == ml_dtypes.bfloat16 else 0x7C00
    return bool(values.view(np.int16).max() < infinity and values.view(np.uint16).max() < infinity | 0x8000)

"""One file of tensors, read a few rows at a time as NumPy arrays."""

import json
import math
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # also registers bfloat16 for safetensors' NumPy reader
import numpy as np
from safetensors import safe_open

from llama_impl.errors import InputError, translate_read_errors

# Pages of a mapped file stay resident while it is open, so it is reopened after this much has been read.
MAPPED_BYTES = 48 << 20
SAFETENSORS_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
QUANTIZED_DTYPES = {"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8"}
QUANTIZED_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing insert into state_dict keys.
WRAPPER_NAMES = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class TensorFile(ABC):
    """`shapes` and `dtypes` describe each tensor, under its name without WRAPPER_NAMES."""

    expected: str

    def __init__(self, path: Path) -> None:
        self.path = path
        self._bytes_read = 0
        with translate_read_errors(path, self.expected):
            shapes, dtypes = self._describe()
        self.release()
        self._keys = {WRAPPER_NAMES.sub("", key): key for key in shapes}
        if len(self._keys) < len(shapes):
            key = next(key for key in shapes if self._keys[WRAPPER_NAMES.sub("", key)] != key)
            raise InputError(f"{path}: {key} is also stored as {self._keys[WRAPPER_NAMES.sub('', key)]}")
        self.shapes = {name: shapes[key] for name, key in self._keys.items()}
        self.dtypes = {name: dtypes[key] for name, key in self._keys.items()}

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        return self._read_counted(name, slice(*rows.indices(self.shapes[name][0])[:2]))

    def read_matrix_rows(self, name: str, rows: slice) -> np.ndarray:
        """Like `read`, but the rows of a stack of matrices are counted across it. `rows` lies in one matrix."""
        if len(self.shapes[name]) < 3:
            return self.read(name, rows)
        index, start = divmod(rows.start, self.shapes[name][1])
        return self._read_counted(name, (index, slice(start, start + rows.stop - rows.start)))

    def _read_counted(self, name: str, rows: Any) -> np.ndarray:
        with translate_read_errors(self.path, self.expected):
            values = self._read(self._keys[name], rows)
        self._bytes_read += values.nbytes
        if self._bytes_read > MAPPED_BYTES:
            self.release()
        return values

    def release(self) -> None:
        vars(self).pop("_memory_map", None)
        self._bytes_read = 0

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_memory_map"}

    @abstractmethod
    def _describe(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        """The shape and the dtype's name for each tensor."""

    @abstractmethod
    def _read(self, name: str, rows: Any) -> np.ndarray:
        """`rows` is a slice, or for a stack of matrices an index and a slice."""


class SafetensorsFile(TensorFile):
    expected = "a safetensors file"

    @cached_property
    def _memory_map(self) -> Any:
        return safe_open(self.path, framework="numpy")

    def _describe(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        self.metadata: dict[str, str] = self._memory_map.metadata() or {}
        views = {name: self._memory_map.get_slice(name) for name in self._memory_map.keys()}  # noqa: SIM118
        return (
            {name: tuple(view.get_shape()) for name, view in views.items()},
            {name: SAFETENSORS_DTYPES.get(view.get_dtype(), view.get_dtype()) for name, view in views.items()},
        )

    def _read(self, name: str, rows: Any) -> np.ndarray:
        view = self._memory_map.get_slice(name)
        return self._memory_map.get_tensor(name) if rows == slice(0, view.get_shape()[0]) else view[rows]

    @cached_property
    def _data_offsets(self) -> dict[str, int]:
        with self.path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {name: file.tell() + header[key]["data_offsets"][0] for name, key in self._keys.items()}

    def map_tensor(self, name: str) -> np.ndarray:
        """A read-only mapping of one tensor. The library's NumPy reader has no float8 dtypes."""
        dtype = QUANTIZED_DTYPES.get(self.dtypes[name], self.dtypes[name])
        if dtype.isupper():
            raise InputError(f"{self.path}: {name} is stored as {dtype}, which is not supported")
        size = math.prod(self.shapes[name])
        return np.asarray(np.memmap(self.path, dtype, "r", self._data_offsets[name], size)).reshape(self.shapes[name])


class PickleFile(TensorFile):
    """A .pth or .bin file. torch's restricted unpickler builds tensors and runs nothing."""

    expected = "a PyTorch checkpoint"

    @cached_property
    def _memory_map(self) -> dict[str, Any]:
        import torch

        try:
            tensors = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            # torch's own text suggests turning the protection off, so it is not passed on.
            match = re.search(r"GLOBAL ([\w.]+)", str(error))
            content = match[1] if match else "objects"
            raise InputError(f"{self.path}: holds {content}, and only tensors are ever unpickled") from None
        if not isinstance(tensors, dict):
            raise InputError(f"{self.path}: holds a {type(tensors).__name__}, not a dictionary of tensors")
        for name, value in tensors.items():
            if not isinstance(name, str) or not isinstance(value, torch.Tensor):
                raise InputError(f"{self.path}: {name!r} is a {type(value).__name__}, not a named tensor")
        return tensors

    def _describe(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        return (
            {name: tuple(tensor.shape) for name, tensor in self._memory_map.items()},
            {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self._memory_map.items()},
        )

    def _read(self, name: str, rows: Any) -> np.ndarray:
        return to_numpy(self._memory_map[name][rows])


def open_tensor_file(path: Path) -> TensorFile:
    return SafetensorsFile(path) if path.suffix == ".safetensors" else PickleFile(path)


def write_safetensors(
    path: Path,
    tensors: Mapping[str, tuple[np.dtype, tuple[int, ...]]],
    iter_chunks: Callable[[str], Iterable[np.ndarray]],
) -> None:
    """Stream tensors of the given dtypes and shapes. The library's writer needs them all in memory."""
    dtype_codes = {name: code for code, name in SAFETENSORS_DTYPES.items()}
    names = sorted(tensors, key=lambda name: -tensors[name][0].itemsize)  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = tensors[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": dtype_codes[dtype.name], "shape": shape, "data_offsets": [start, end]}
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    path.unlink(missing_ok=True)  # a reader may have the old file mapped
    with path.open("wb") as file:
        file.write(len(encoded_header).to_bytes(8, "little") + encoded_header)
        for name in names:
            for chunk in iter_chunks(name):
                file.write(np.ascontiguousarray(chunk, tensors[name][0]).view(np.uint8).data)


def to_numpy(tensor: Any) -> np.ndarray:
    """A copy of a torch tensor, in the same dtype."""
    import torch

    tensor = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_torch(array: np.ndarray) -> Any:
    """A torch tensor in the same dtype, sharing the array's memory."""
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)

"""One GGUF file: its metadata, and its tensors, dequantized a few rows at a time."""

import math
import re
import struct
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Encoding
from gguf import GGUFValueType

from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.files import TensorFile
from llama_impl.config import SIZE_LIMITS
from llama_impl.errors import InputError, translate_read_errors

FLOATS: dict[Encoding, Any] = {
    Encoding.F64: np.float64,
    Encoding.F32: np.float32,
    Encoding.F16: np.float16,
    Encoding.BF16: ml_dtypes.bfloat16,
}


class _Header(gguf.GGUFReader):
    """Skips long arrays. The library spends seconds on a vocabulary, and does not terminate on a corrupt array."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = struct.unpack_from("<IQ", data, orig_offs)
        end = orig_offs + 12
        if item_type == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            dtype = np.dtype(self.gguf_scalar_to_np[item_type])
            end += count * dtype.itemsize
            if count <= SIZE_LIMITS["num_hidden_layers"]:  # may hold one value for each layer
                values = np.frombuffer(data, dtype, count, orig_offs + 12)
                return end - orig_offs, [values], [0], [GGUFValueType.ARRAY, GGUFValueType(item_type)]
        return end - orig_offs, [], [], []

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            if (type_id := int(field.parts[4][0])) not in list(Encoding):
                raise InputError(
                    f"{self.data.filename}: {field.name} has ggml type {type_id}, "
                    "which the installed gguf package does not support"
                )
        super()._build_tensors(start_offs, fields)


def _read_value(field: gguf.ReaderField) -> Any:
    value = field.contents() if field.types else []
    # The shortest decimal that rounds to the stored float32: 1e-05, not 9.99999974e-06.
    return float(str(np.float32(value))) if field.types == [GGUFValueType.FLOAT32] else value


class GGUFFile(TensorFile):
    expected = "a GGUF file"

    def _describe(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        header = _Header(self.path)
        if header.endianess != gguf.GGUFEndian.LITTLE:
            raise InputError(f"{self.path}: big-endian GGUF files are not supported")
        self.settings: dict[str, Any] = {key: _read_value(field) for key, field in header.fields.items()}
        self._field_offsets = {key: field.offset for key, field in header.fields.items()}
        self._encodings = {tensor.name: tensor.tensor_type for tensor in header.tensors}
        self._offsets = {tensor.name: tensor.data_offset for tensor in header.tensors}
        return (
            {tensor.name: tuple(tensor.shape.tolist()[::-1]) for tensor in header.tensors},
            {tensor.name: tensor.tensor_type.name for tensor in header.tensors},
        )

    def _read(self, name: str, rows: Any) -> np.ndarray:
        encoding, shape, first_row = self._encodings[name], self.shapes[name], 0
        if isinstance(rows, tuple):
            first_row, rows, shape = rows[0] * shape[1], rows[1], shape[1:]
        shape = (rows.stop - rows.start, *shape[1:])
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[encoding]
        row_bytes = math.prod(shape[1:]) * block_bytes // block_size
        start = self._offsets[name] + (first_row + rows.start) * row_bytes
        stored = np.fromfile(self.path, np.uint8, shape[0] * row_bytes, offset=start)
        if encoding in FLOATS:
            return stored.view(FLOATS[encoding]).reshape(shape)
        try:
            with np.errstate(all="ignore"):  # a corrupt scale gives NaN, which the callers report
                return gguf.dequantize(stored.reshape(shape[0], -1), encoding).reshape(shape)
        except NotImplementedError:
            raise InputError(f"{self.path}: {name} is stored as {encoding.name}, which gguf cannot decode") from None

    def read_array(self, key: str) -> list[Any] | None:
        """Decode a metadata array that `settings` omits for its length, or return None if `key` has no array."""
        if not isinstance(self.settings.get(key), list):
            return None
        with translate_read_errors(self.path, self.expected), self.path.open("rb") as file:
            file.seek(self._field_offsets[key] + 8 + len(key.encode()) + 4)
            item_type, count = struct.unpack("<IQ", file.read(12))
            if item_type != GGUFValueType.STRING:
                return np.fromfile(file, _Header.gguf_scalar_to_np[item_type], count).tolist()
            return [file.read(int.from_bytes(file.read(8), "little")).decode(errors="replace") for _ in range(count)]

    def get_quantization(self, name: str, has_importance_matrix: bool) -> Quantization | None:
        """llama.cpp multiplies a quantized matrix by activations that it quantizes to 8 bits."""
        encoding = self._encodings[name]
        if encoding in FLOATS:
            return None
        digit = re.search(r"\d", encoding.name)  # Q4_K, IQ3_S, MXFP4
        bits = int(digit[0]) if digit else 1
        group_size = 16 if re.fullmatch(r"Q[236]_K|IQ2_X?S|IQ1_M|NVFP4", encoding.name) else 32
        if encoding.name.startswith("IQ") and bits < 4:
            return Quantization(encoding.name, bits, group_size, 8, "joint")
        is_weighted = has_importance_matrix and encoding != Encoding.Q8_0
        return Quantization(encoding.name, bits, group_size, 8, "weighted" if is_weighted else "nearest")

"""quant_method bitsandbytes: NF4 or FP4 in blocks of the flattened matrix, or int8 with a scale for each row."""

import json
import math

import numpy as np

from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.quantized.layer import SCALE_DTYPES, QuantizedLayer, count_blocks
from llama_impl.config import require_choice, require_size
from llama_impl.errors import InputError, prefix_errors_with_path


class BitsAndBytesLayer(QuantizedLayer):
    marker_pattern = r"SCB|weight\.quant_state\.bitsandbytes__(nf4|fp4)"
    supported_values = {"bnb_4bit_quant_type": (None, "nf4", "fp4")}  # noqa: RUF012

    def _open_layer(self) -> tuple[int, int]:
        return self._open_int8() if self._has_tensor("SCB") else self._open_4bit()

    def _open_int8(self) -> tuple[int, int]:
        row_count, column_count = self._require_tensor("weight", ["int8"], None, None).shape
        self._require_tensor("SCB", SCALE_DTYPES, row_count)
        if self._has_tensor("weight_format") and self._map_tensor("weight_format").any():
            raise InputError(f"{self.path}: {self.prefix}.weight_format is a tiled layout; only 0 (rows) is supported")
        self.quantization = Quantization("bitsandbytes int8", 8, column_count, activation_bits=8)
        return row_count, column_count

    def _open_4bit(self) -> tuple[int, int]:
        quant_type = "nf4" if self._has_tensor("weight.quant_state.bitsandbytes__nf4") else "fp4"
        suffix = f"weight.quant_state.bitsandbytes__{quant_type}"
        self._state = state = json.loads(self._require_tensor(suffix, ["uint8"], None).tobytes())
        self._is_nested = "nested_blocksize" in state
        with prefix_errors_with_path(self.path):
            require_choice(f"{self.prefix}.{suffix}.dtype", state["dtype"], SCALE_DTYPES)
            for key in ("blocksize", "nested_blocksize")[: 1 + self._is_nested]:
                require_size(f"{self.prefix}.{suffix}.{key}", state[key], 1 << 20)
        row_count, column_count = state["shape"]
        if self._map_tensor("weight").nbytes != count_blocks(row_count * column_count, 2):
            raise InputError(
                f"{self.path}: {self.prefix}.weight does not hold {row_count} x {column_count} 4-bit codes"
            )
        block_count = count_blocks(row_count * column_count, state["blocksize"])
        self._require_tensor("weight.quant_map", ["float32"], 16)
        self._require_tensor("weight.absmax", ["uint8" if self._is_nested else "float32"], block_count)
        if self._is_nested:
            self._require_tensor("weight.nested_quant_map", ["float32"], 256)
            nested_count = count_blocks(block_count, state["nested_blocksize"])
            self._require_tensor("weight.nested_absmax", ["float32"], nested_count)
        # A block may continue in the next row.
        self.quantization = Quantization(f"bitsandbytes {quant_type}", 4, math.gcd(state["blocksize"], column_count))
        return row_count, column_count

    def _dequantize_rows(self, rows: slice) -> np.ndarray:
        if self.quantization.bits == 8:
            scales = self._map_tensor("SCB")[rows, None].astype(np.float32)
            return self._map_tensor("weight")[rows] * scales / 127
        start, stop, block_size = (
            rows.start * self.column_count,
            rows.stop * self.column_count,
            self._state["blocksize"],
        )
        packed_bytes = self._map_tensor("weight").reshape(-1).view(np.uint8)[start // 2 : count_blocks(stop, 2)]
        levels_by_byte = self._map_tensor("weight.quant_map")[np.stack(np.divmod(np.arange(256), 16), axis=1)]
        levels = levels_by_byte.take(packed_bytes, axis=0).reshape(-1)[start % 2 :][: stop - start]
        block_indices = np.arange(start // block_size, count_blocks(stop, block_size))
        scales = self._map_tensor("weight.absmax")[block_indices]
        if self._is_nested:
            nested_scales = self._map_tensor("weight.nested_absmax")[block_indices // self._state["nested_blocksize"]]
            scales = self._map_tensor("weight.nested_quant_map")[scales.view(np.uint8)] * nested_scales
            scales += np.float32(self._state["nested_offset"])
        values = levels * scales.repeat(block_size)[start % block_size :][: stop - start]
        # The library rounds to this dtype before every product, whatever the dtype of the activations.
        return values.astype(self._state["dtype"]).astype(np.float32).reshape(-1, self.column_count)

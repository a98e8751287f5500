"""quant_method fp8: float8 weights, with one scale for each tensor or for each block."""

from typing import Any

import ml_dtypes
import numpy as np

from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.quantized.layer import SCALE_DTYPES, QuantizedLayer, count_blocks, expand_blocks
from llama_impl.errors import InputError

FLOAT8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def decode_float8(codes: np.ndarray) -> np.ndarray:
    return FLOAT8_VALUES.take(codes.view(np.uint8))  # several times as fast as astype


def require_block_shape(key: str, value: Any) -> None:
    if not (isinstance(value, list) and len(value) == 2 and all(type(size) is int and size > 0 for size in value)):
        raise InputError(f"{key} must be two positive integers, got {str(value)[:60]}")


class FP8Layer(QuantizedLayer):
    marker_pattern = "weight_scale(_inv)?"
    supported_values = {"activation_scheme": (None, "dynamic", "static"), "fmt": (None, "e4m3")}  # noqa: RUF012

    @classmethod
    def validate_settings(cls, settings: dict[str, Any]) -> None:
        super().validate_settings(settings)
        if settings.get("weight_block_size") is not None:
            require_block_shape("quantization_config.weight_block_size", settings["weight_block_size"])

    def _open_layer(self) -> tuple[int, int]:
        shape = self._require_tensor("weight", ["float8_e4m3fn"], None, None).shape
        self._block_shape = tuple(self.settings.get("weight_block_size") or shape)
        self._scale_suffix = "weight_scale" if self._has_tensor("weight_scale") else "weight_scale_inv"
        scale_dtypes = [*SCALE_DTYPES, "float8_e8m0fnu"]
        self._require_tensor(self._scale_suffix, scale_dtypes, *map(count_blocks, shape, self._block_shape))
        self.quantization = Quantization("fp8", 8, min(self._block_shape[1], shape[1]), activation_bits=8)
        return shape

    def _dequantize_rows(self, rows: slice) -> np.ndarray:
        scales = expand_blocks(self._map_tensor(self._scale_suffix), self._block_shape, rows, self.column_count)
        return decode_float8(self._map_tensor("weight")[rows]) * scales  # weight_scale_inv also multiplies

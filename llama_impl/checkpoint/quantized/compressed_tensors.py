"""quant_method compressed-tensors: packed integers, int8 or float8, with scales by tensor, channel, group or block."""

import re
from typing import Any

import numpy as np

from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.quantized.fp8 import decode_float8, require_block_shape
from llama_impl.checkpoint.quantized.layer import (
    SCALE_DTYPES,
    QuantizedLayer,
    count_blocks,
    expand_blocks,
    require_object,
    require_values,
    unpack_fields,
)
from llama_impl.config import require_choice, require_size
from llama_impl.errors import InputError

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
WEIGHT_VALUES: dict[str, tuple[Any, ...]] = {
    "type": (None, "int", "float"),
    "strategy": ("tensor", "channel", "group", "block"),
    "num_bits": tuple(range(2, 9)),
}


class CompressedTensorsLayer(QuantizedLayer):
    marker_pattern = "weight_scale"
    supported_values = {  # noqa: RUF012
        "format": (*FORMATS, "mixed-precision"),
        "quantization_status": (None, "compressed", "frozen"),
        "transform_config": (None, {}),  # rotates the activations at run time
    }

    @classmethod
    def validate_settings(cls, settings: dict[str, Any]) -> None:
        super().validate_settings(settings)
        sparsity = settings.get("sparsity_config") or {}
        require_values("quantization_config.sparsity_config", sparsity, {"format": (None, "dense")})
        for name, group in require_object("quantization_config.config_groups", settings.get("config_groups")).items():
            key = f"quantization_config.config_groups.{name}"
            require_values(key, group, {"format": (None, *FORMATS)})
            if (weights := group.get("weights")) is None:
                continue
            require_values(f"{key}.weights", weights, WEIGHT_VALUES)
            if weights.get("type") == "float":
                require_choice(f"{key}.weights.num_bits", weights["num_bits"], (8,))
            if weights["strategy"] == "group":
                require_size(f"{key}.weights.group_size", weights.get("group_size"), 1 << 20)
            if weights["strategy"] == "block":
                require_block_shape(f"{key}.weights.block_structure", weights.get("block_structure"))

    def _find_config_group(self) -> dict[str, Any]:
        """An exact name has priority over a regular expression, and that over a class name."""
        groups = {target: group for group in self.settings["config_groups"].values() for target in group["targets"]}
        patterns = sorted(target for target in groups if target.startswith("re:") and re.match(target[3:], self.prefix))
        for target in (self.prefix, *patterns, "Embedding" if self.prefix.endswith("embed_tokens") else "Linear"):
            if groups.get(target, {}).get("weights"):
                return groups[target]
        raise InputError(f"{self.path}: {self.prefix} is quantized, but no entry of config_groups targets it")

    def _open_layer(self) -> tuple[int, int]:
        group = self._find_config_group()
        weights, activations = group["weights"], group.get("input_activations") or {}
        bits, is_float = weights["num_bits"], weights.get("type") == "float"
        self._is_packed = self._has_tensor("weight_packed")
        if self._is_packed:
            row_count, column_count = self._require_tensor("weight_shape", ["int64", "int32"], 2).tolist()
            self._require_tensor("weight_packed", ["int32"], row_count, count_blocks(column_count * bits, 32))
        else:
            dtype = "float8_e4m3fn" if is_float else "int8"
            row_count, column_count = self._require_tensor("weight", [dtype], None, None).shape
        self._block_shape = {
            "tensor": (row_count, column_count),
            "channel": (1, column_count),
            "group": (1, weights.get("group_size")),
            "block": weights.get("block_structure"),
        }[weights["strategy"]]
        self._scale_shape = tuple(map(count_blocks, (row_count, column_count), self._block_shape))
        self._require_tensor("weight_scale", SCALE_DTYPES, *self._scale_shape)
        if self._has_tensor("weight_g_idx"):
            raise InputError(f"{self.path}: {self.prefix}.weight_g_idx (actorder 'group') is not supported")
        self._is_symmetric = weights.get("symmetric") is not False
        if self._is_symmetric:
            if self._has_tensor("weight_zero_point") and self._map_tensor("weight_zero_point").astype(bool).any():
                raise InputError(f"{self.path}: {self.prefix}.weight_zero_point is not zero, but symmetric is true")
        elif self._is_packed:
            word_count = count_blocks(self._scale_shape[0] * bits, 32)
            self._require_tensor("weight_zero_point", ["int32"], word_count, self._scale_shape[1])
        else:
            self._require_tensor("weight_zero_point", ["int8"], *self._scale_shape)
        scheme = f"compressed-tensors {'fp' if is_float else 'int'}{bits}"
        group_size = min(self._block_shape[1], column_count)
        # The config does not say whether GPTQ chose the values.
        self.quantization = Quantization(scheme, bits, group_size, activations.get("num_bits"), rounding="joint")
        return row_count, column_count

    def _dequantize_rows(self, rows: slice) -> np.ndarray:
        bits = self.quantization.bits
        if self._is_packed:
            values = unpack_fields(self._map_tensor("weight_packed")[rows], bits, self.column_count).astype(np.float32)
        else:
            codes = self._map_tensor("weight")[rows]
            values = codes.astype(np.float32) if codes.dtype == np.int8 else decode_float8(codes)
        if not self._is_symmetric:
            zero_points = self._map_tensor("weight_zero_point")
            if self._is_packed:
                zero_points = unpack_fields(zero_points.T, bits, self._scale_shape[0]).T
            values -= expand_blocks(zero_points, self._block_shape, rows, self.column_count)
        elif self._is_packed:
            values -= 1 << (bits - 1)  # the offset of every packed field, which a packed zero point cancels
        return values * expand_blocks(self._map_tensor("weight_scale"), self._block_shape, rows, self.column_count)

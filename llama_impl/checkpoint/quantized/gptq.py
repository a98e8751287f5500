"""quant_method gptq and awq: packed integers in a transposed matrix, with a scale and a zero point for each group."""

from typing import Any

import numpy as np

from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.quantized.layer import SCALE_DTYPES, QuantizedLayer, count_blocks, unpack_fields
from llama_impl.config import require_size
from llama_impl.errors import InputError

AWQ_FIELD_INDICES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of the 8 consecutive outputs in a word


class _GroupedLayer(QuantizedLayer):
    marker_pattern = "qweight"

    @classmethod
    def validate_settings(cls, settings: dict[str, Any]) -> None:
        super().validate_settings(settings)
        if settings.get("group_size") != -1:
            require_size("quantization_config.group_size", settings.get("group_size"), 1 << 20)

    def _open_groups(self, row_count: int, column_count: int) -> None:
        bits, group_size = self.settings["bits"], self.settings["group_size"]
        group_size = column_count if group_size == -1 else min(group_size, column_count)
        self._group_count = count_blocks(column_count, group_size)
        self._require_tensor("scales", SCALE_DTYPES, self._group_count, row_count)
        self._require_tensor("qzeros", ["int32"], self._group_count, count_blocks(row_count * bits, 32))
        self._group_indices = np.arange(column_count) // group_size
        self.quantization = Quantization(self.settings["quant_method"], bits, group_size, rounding="joint")

    def _apply_scales(self, codes: np.ndarray, zero_points: np.ndarray, rows: slice) -> np.ndarray:
        """`codes` is [row, column], and `zero_points` is [group, row]."""
        scales = self._map_tensor("scales")[:, rows]
        zero_points, scales = (x.T.astype(np.float32).take(self._group_indices, 1) for x in (zero_points, scales))
        return (codes - zero_points) * scales


class GPTQLayer(_GroupedLayer):
    supported_values = {  # noqa: RUF012
        "bits": (2, 3, 4, 8),
        "checkpoint_format": (None, "gptq", "gptq_v2"),
        "format": (None, "gptq", "gptq_v2"),
        "is_marlin_format": (None, False),
        "pack_dtype": (None, "int32"),
        "dynamic": (None, {}),  # other settings for some layers
    }

    def _open_layer(self) -> tuple[int, int]:
        word_count, row_count = self._require_tensor("qweight", ["int32"], None, None).shape
        column_count = word_count * 32 // self.settings["bits"]
        self._open_groups(row_count, column_count)
        if self._has_tensor("g_idx") or self.settings.get("desc_act"):
            self._group_indices = np.array(self._require_tensor("g_idx", ["int32", "int64"], column_count))
            if not 0 <= self._group_indices.min() <= self._group_indices.max() < self._group_count:
                raise InputError(f"{self.path}: {self.prefix}.g_idx has values outside 0 to {self._group_count - 1}")
        return row_count, column_count

    def _dequantize_rows(self, rows: slice) -> np.ndarray:
        bits = self.quantization.bits
        codes = unpack_fields(self._map_tensor("qweight")[:, rows].T, bits, self.column_count)
        zero_points = unpack_fields(self._map_tensor("qzeros"), bits, self.row_count)[:, rows]
        is_version_2 = (self.settings.get("checkpoint_format") or self.settings.get("format")) == "gptq_v2"
        return self._apply_scales(codes, zero_points if is_version_2 else zero_points + 1, rows)


class AWQLayer(_GroupedLayer):
    supported_values = {  # noqa: RUF012
        "bits": (4,),
        "version": (None, "gemm", "GEMM"),
        "format": (None, "gemm"),
        "zero_point": (None, True),
        "backend": (None, "autoawq", "auto"),
    }

    def _open_layer(self) -> tuple[int, int]:
        column_count, word_count = self._require_tensor("qweight", ["int32"], None, None).shape
        self._open_groups(word_count * 8, column_count)
        return word_count * 8, column_count

    def _dequantize_rows(self, rows: slice) -> np.ndarray:
        return self._apply_scales(self._unpack_outputs("qweight", rows).T, self._unpack_outputs("qzeros", rows), rows)

    def _unpack_outputs(self, suffix: str, rows: slice) -> np.ndarray:
        words = self._map_tensor(suffix)[:, rows.start // 8 : count_blocks(rows.stop, 8)]
        indices = np.arange(rows.stop - rows.start) + rows.start % 8
        return unpack_fields(words, 4, words.shape[1] * 8).take(indices // 8 * 8 + AWQ_FIELD_INDICES[indices % 8], 1)

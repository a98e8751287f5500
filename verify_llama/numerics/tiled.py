"""A checkpoint whose matrices are a few dense tiles, and an oracle that multiplies only by those."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import EMBEDDING, HEAD
from llama_impl.config import Config
from oracles import Oracle, Positions
from oracles.model import Rows

STORAGE_DTYPE = ml_dtypes.bfloat16


@dataclass(eq=False)
class Tile:
    """`matrix[rows, columns] = values`, or `values[row_map]` if rows repeat. Every dtype holds the values exactly."""

    rows: slice | np.ndarray  # an array is sorted
    columns: slice
    values: np.ndarray
    row_map: np.ndarray | None = None
    _upcast_values: dict[type, np.ndarray] = field(default_factory=dict, repr=False)

    def multiply(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.type not in self._upcast_values:
            self._upcast_values[x.dtype.type] = self.values.astype(x.dtype)
        product = np.ascontiguousarray(x[:, self.columns]) @ self._upcast_values[x.dtype.type].T
        return product if self.row_map is None else product.take(self.row_map, axis=1)

    def copy_rows(self, row_indices: np.ndarray, output: np.ndarray) -> None:
        """Write the tile's part of the matrix's `row_indices` into `output`."""
        if isinstance(self.rows, slice):
            is_inside = (self.rows.start <= row_indices) & (row_indices < self.rows.stop)
            offsets = row_indices[is_inside] - self.rows.start
        else:
            offsets = np.searchsorted(self.rows, row_indices).clip(max=len(self.rows) - 1)
            is_inside = self.rows[offsets] == row_indices
            offsets = offsets[is_inside]
        output[is_inside, self.columns] = self.values[offsets if self.row_map is None else self.row_map[offsets]]


class TiledCheckpoint(Checkpoint):
    """Matrices are zero outside their tiles. Where tiles overlap, the earlier ones hold zeros."""

    format = "tiles"
    path = Path("<probe checkpoint>")

    def __init__(self, config: Config, tiles: Mapping[str, Sequence[Tile]], vectors: Mapping[str, np.ndarray]) -> None:
        self.config, self.tiles, self.vectors = config, tiles, vectors

    def get_tiles(self, name: str) -> Sequence[Tile]:
        return self.tiles.get(EMBEDDING if name == HEAD and self.config.tie_word_embeddings else name, ())

    def gather_rows(self, name: str, row_indices: np.ndarray) -> np.ndarray:
        output = np.zeros((len(row_indices), self.shapes[name][1]), STORAGE_DTYPE)
        for tile in self.get_tiles(name):
            tile.copy_rows(row_indices, output)
        return output

    def _read(self, name: str, rows: slice) -> np.ndarray:
        if name in self.vectors:
            return self.vectors[name][rows]
        return self.gather_rows(name, np.arange(rows.start, rows.stop))


class SparseOracle(Oracle, ABC):
    """Skips the sublayers whose output is zero."""

    def attention(self, x: np.ndarray, name: str, positions: Positions, rows: Rows) -> np.ndarray:
        if self._is_output_zero(x, f"{name}.v_proj", f"{name}.o_proj"):
            return np.zeros_like(x[:, rows])
        return super().attention(x, name, positions, rows)

    def ffn(self, x: np.ndarray, name: str) -> np.ndarray:
        return (
            np.zeros_like(x)
            if self._is_output_zero(x, f"{name}.up_proj", f"{name}.down_proj")
            else super().ffn(x, name)
        )

    @abstractmethod
    def _is_output_zero(self, x: np.ndarray, input_projection: str, output_projection: str) -> bool: ...

    def _is_weight_patched(self, name: str) -> bool:
        """Whether a fault hypothesis reads other values than the checkpoint holds."""
        if "read_weight" not in vars(self):
            return False
        first_head = slice(0, self.config.head_dim)
        return not np.array_equal(self.read_weight(name, first_head), Oracle.read_weight(self, name, first_head))


class TiledOracle(SparseOracle):
    """The same results as `Oracle`, without the products whose input or weights are zero."""

    weights: TiledCheckpoint

    def gather_embeddings(self, tokens: np.ndarray) -> np.ndarray:
        unique_tokens, inverse = np.unique(tokens, return_inverse=True)
        rows = self.weights.gather_rows(EMBEDDING, unique_tokens).astype(self.rounding.compute_dtype)
        return rows[inverse.reshape(tokens.shape)]

    def multiply(self, x: np.ndarray, name: str) -> np.ndarray:
        if self._is_weight_patched(name):
            return super().multiply(x, name)
        y = np.zeros((len(x), self.weights.shapes[EMBEDDING if name == HEAD else name][0]), x.dtype)
        for tile in self._select_tiles(x.any(0), name):
            y[:, tile.rows] += tile.multiply(x)
        return y

    def _select_tiles(self, is_nonzero: np.ndarray, name: str) -> list[Tile]:
        return [tile for tile in self.weights.get_tiles(name) if is_nonzero[tile.columns].any()]

    def _is_output_zero(self, x: np.ndarray, input_projection: str, output_projection: str) -> bool:
        if f"{input_projection}.weight" not in self.weights.tiles:
            return False
        biases = (self.weights.vectors.get(f"{name}.bias", 0) for name in (input_projection, output_projection))
        return not self._select_tiles(x.any((0, 1)), f"{input_projection}.weight") and not any(map(np.any, biases))

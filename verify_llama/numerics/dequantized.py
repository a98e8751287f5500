"""A checkpoint that holds the dequantized values of another, and an oracle that skips the zeros of a probe's."""

import io
import tempfile
from collections.abc import Iterable
from functools import cache

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.tensors import EMBEDDING, HEAD
from oracles import Oracle
from verify_llama.contract.calls import CallSequence
from verify_llama.io import translate_write_errors
from verify_llama.numerics.tiled import SparseOracle

_SUBLAYER_PROJECTIONS = {"attention": ("self_attn.v_proj", "self_attn.o_proj"), "ffn": ("mlp.up_proj", "mlp.down_proj")}


class DequantizedCheckpoint(Checkpoint):
    """`source`, with the `matrices` given as row chunks. A tied head may have values of its own.

    They are kept as float32 in an unnamed temporary file, so memory does not depend on the model's size.
    `is_sparse` marks a probe checkpoint, most of whose products have a zero operand.
    """

    def __init__(
        self, source: Checkpoint, matrices: Iterable[tuple[str, Iterable[np.ndarray]]], is_sparse: bool = False
    ) -> None:
        self.source, self.is_sparse = source, is_sparse
        self.config, self.path, self.format, self.eos_ids = source.config, source.path, source.format, source.eos_ids
        self.get_support = cache(self._find_support)
        spans = {}
        with (
            translate_write_errors("the temporary directory"),
            io.BytesIO() if source.format == "arrays" else tempfile.TemporaryFile() as file,
        ):
            for name, chunks in matrices:
                start = file.tell()
                file.writelines(np.ascontiguousarray(chunk, np.float32).data for chunk in chunks)
                spans[name] = slice(start // 4, file.tell() // 4)
            if isinstance(file, io.BytesIO):
                values = np.frombuffer(file.getvalue(), np.float32)
            else:
                file.flush()
                values = np.asarray(np.memmap(file, np.float32, "r")) if spans else np.empty(0, np.float32)
        self.matrices = {name: values[span].reshape(self.get_shape(name)) for name, span in spans.items()}

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self.shapes[EMBEDDING if name == HEAD else name]

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        return self._read(name, rows)

    def _read(self, name: str, rows: slice) -> np.ndarray:
        return self.matrices[name][rows] if name in self.matrices else self.source.read(name, rows)

    def get_quantization(self, name: str) -> Quantization | None:
        return self.source.get_quantization(name)

    def find_active_components(self, sequences: Iterable[CallSequence]) -> set[str]:
        """Which of attention, RoPE and the FFN `sequences` can reach. An asymmetric quantizer makes zeros nonzero."""
        tokens = np.unique(np.concatenate([sequence.tokens.ravel() for sequence in sequences]))
        components, is_nonzero = set(), self.read(EMBEDDING)[tokens].any(0)
        for index in range(self.config.num_hidden_layers):
            prefix = f"model.layers.{index}"
            for sublayer, projections in _SUBLAYER_PROJECTIONS.items():
                first, last = (f"{prefix}.{projection}" for projection in projections)
                if f"{first}.weight" not in self.shapes:  # a mixture of experts
                    components.add(sublayer)
                    is_nonzero = np.ones_like(is_nonzero)
                    continue
                is_written = self.get_support(f"{last}.weight")[0]
                if not (is_written.any() and self.has_nonzero_output(is_nonzero, first, last)):
                    continue
                components.add(sublayer)
                # A probe without RoPE uses only the last channel of each head.
                q_rows = self.read(f"{prefix}.self_attn.q_proj.weight", slice(0, self.config.head_dim - 1))
                components |= {"rope"} if sublayer == "attention" and q_rows[:, is_nonzero].any() else set()
                is_nonzero = is_nonzero | is_written
        return components

    def has_nonzero_output(self, is_nonzero: np.ndarray, input_projection: str, output_projection: str) -> bool:
        """Whether a sublayer can change an input that is zero outside the channels `is_nonzero`."""
        biases = (f"{name}.bias" for name in (input_projection, output_projection))
        has_bias = any(self.read(name).any() for name in biases if name in self.shapes)
        return has_bias or bool((self.get_support(f"{input_projection}.weight")[1] & is_nonzero).any())

    def _find_support(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Which rows and which columns have a nonzero value."""
        rows, columns = (np.zeros(size, bool) for size in self.get_shape(name))
        for chunk in self.iter_row_chunks(name):
            is_nonzero = self.read(name, chunk) != 0
            rows[chunk], columns = is_nonzero.any(1), columns | is_nonzero.any(0)
        return rows, columns


def cache_probe_checkpoint(checkpoint: Checkpoint) -> DequantizedCheckpoint:
    """Dequantize a probe checkpoint once, since every probe and every fault hypothesis reads all of it."""
    names = [name for name, shape in checkpoint.shapes.items() if len(shape) == 2]
    matrices = ((name, (checkpoint.read(name, rows) for rows in checkpoint.iter_row_chunks(name))) for name in names)
    cached = DequantizedCheckpoint(checkpoint, matrices, is_sparse=True)
    cached.matrices.setdefault(HEAD, cached.matrices[EMBEDDING])
    return cached


class DequantizedOracle(SparseOracle):
    """The same results as `Oracle` at `checked_ids`, without the rows and columns that contribute nothing."""

    weights: DequantizedCheckpoint
    checked_ids: np.ndarray | None = None  # if set, the other logits are 0

    def multiply(self, x: np.ndarray, name: str) -> np.ndarray:
        if self._is_weight_patched(name):
            return Oracle.multiply(self, x, name)
        is_row_nonzero, is_column_nonzero = self.weights.get_support(name)
        matrix, columns = self.weights.read(name), np.flatnonzero(is_column_nonzero & x.any(0))
        rows = self.checked_ids if name == HEAD and self.checked_ids is not None else np.flatnonzero(is_row_nonzero)
        y = np.zeros((len(x), len(matrix)), x.dtype)
        if not (len(rows) and len(columns)):
            return y
        span = slice(columns[0], columns[-1] + 1)
        for indices in np.array_split(rows, len(rows) * (span.stop - span.start) // (1 << 20) + 1):
            is_contiguous = indices[-1] - indices[0] == len(indices) - 1
            chunk = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
            w = matrix[chunk, span]
            w = w.astype(x.dtype, copy=False) if self.rounding.is_lossless(w.dtype) else self.rounding.round_weight(w)
            y[:, chunk] = x[:, span] @ w.T
        return y

    def _is_output_zero(self, x: np.ndarray, input_projection: str, output_projection: str) -> bool:
        is_dense = f"{input_projection}.weight" in self.weights.shapes
        return is_dense and not self.weights.has_nonzero_output(x.any((0, 1)), input_projection, output_projection)

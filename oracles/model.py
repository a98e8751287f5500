"""The whole model. Weights are read in row chunks, so memory does not depend on the model's size."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from oracles.blocks import Blocks, Positions
from oracles.parallel import run_tasks, split_range
from oracles.products import multiply_weight
from oracles.rounding import Rounding

# Receives an activation's name and value, and returns the value that the next operation reads.
ActivationHook = Callable[[str, np.ndarray], np.ndarray]
Rows = slice | np.ndarray
ALL = slice(None)
PRODUCT_TILE_ROWS = 256


def identity_hook(name: str, value: np.ndarray) -> np.ndarray:
    return value


class Weights(Protocol):
    """Tensors under Hugging Face's names and row order."""

    @property
    def config(self) -> Any: ...

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def iter_row_chunks(self, name: str) -> Iterator[slice]: ...

    def read(self, name: str, rows: slice = ALL) -> np.ndarray: ...


def parse_layer_index(name: str) -> int:
    """The N of "model.layers.N.mlp"."""
    return int(name.split(".")[2])


class Oracle(Blocks):
    inactive_sublayers: Container[str] = ()  # "attention" or "ffn", if its weights are zero: it is then not computed

    def __init__(self, weights: Weights, rounding: Rounding | None = None) -> None:
        super().__init__(weights.config, rounding)
        self.weights = weights
        self.progress: Callable[[range], Iterable[int]] = iter  # wraps the loop over layers

    def read_weight(self, name: str, rows: slice = ALL) -> np.ndarray:
        return self.rounding.round_weight(self.weights.read(name, rows))

    def multiply(self, x: np.ndarray, name: str) -> np.ndarray:
        """x [rows, inputs] times the transpose of the tensor `name`."""
        row_chunks = list(self.weights.iter_row_chunks(name))
        if len(row_chunks) > 1 and getattr(self.read_weight, "__func__", None) is Oracle.read_weight:
            return multiply_weight(x, self.weights, name, self.rounding)
        # A small matrix is not worth sharing between runs, and one that a fault hypothesis replaces cannot be.
        y = np.empty((len(x), row_chunks[-1].stop), self.rounding.compute_dtype)
        for rows in row_chunks:
            _multiply_in_tiles(x, self.read_weight(name, rows).T, y[:, rows])
        return y

    def linear(self, x: np.ndarray, name: str, biased: bool = False) -> np.ndarray:
        y = self.multiply(self.rounding.round_linear_input(x.reshape(-1, x.shape[-1])), f"{name}.weight")
        y = self.round_activation(y.reshape(*x.shape[:-1], -1), x.shape[-1])
        return self.round_activation(y + self.read_weight(f"{name}.bias")) if biased else y

    def gather_embeddings(self, tokens: np.ndarray) -> np.ndarray:
        name = "model.embed_tokens.weight"
        x = np.zeros((*tokens.shape, self.config.hidden_size), self.rounding.compute_dtype)
        for rows in self.weights.iter_row_chunks(name):
            in_chunk = (rows.start <= tokens) & (tokens < rows.stop)
            if in_chunk.any():
                x[in_chunk] = self.rounding.round_weight(self.weights.read(name, rows)[tokens[in_chunk] - rows.start])
        return x

    def scale_embeddings(self, x: np.ndarray) -> np.ndarray:
        if not self.config.scale_embeddings:
            return x
        # transformers rounds the factor itself to the dtype.
        return self.round_activation(x * self.round_activation(np.sqrt([self.config.hidden_size], dtype=x.dtype)))

    def embed(self, tokens: np.ndarray) -> np.ndarray:
        return self.scale_embeddings(self.gather_embeddings(tokens))

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        scale = self.compute_norm_scale(self.read_weight(f"{name}.weight"))
        return self.map_rows(lambda tile: self.rms_norm(tile, scale), x)

    def project_heads(self, x: np.ndarray, name: str) -> np.ndarray:
        projected = self.linear(x, name, self.config.attention_bias or self.config.qkv_bias)
        return projected.reshape(*x.shape[:2], -1, self.config.head_dim).swapaxes(1, 2)

    def normalize_heads(self, heads: np.ndarray, name: str) -> np.ndarray:
        """The Q/K norm that follows the projection `name`."""
        return self.norm(heads, name.replace("_proj", "_norm")) if self.config.qk_norm else heads

    def compute_rotated_heads(self, x: np.ndarray, name: str, positions: Positions) -> np.ndarray:
        return self.rope(self.normalize_heads(self.project_heads(x, name), name), positions)

    def attention(self, x: np.ndarray, name: str, positions: Positions, rows: Rows) -> np.ndarray:
        self.layer_index = parse_layer_index(name)
        q = self.compute_rotated_heads(x[:, rows], f"{name}.q_proj", positions[rows])
        k = self.compute_rotated_heads(x, f"{name}.k_proj", positions)
        heads = self.attend(q, k, self.project_heads(x, f"{name}.v_proj"), positions[rows], positions)
        concatenated = heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], -1)
        return self.linear(concatenated, f"{name}.o_proj", self.config.attention_bias)

    def run_gated_ffn(self, x: np.ndarray, name: str) -> np.ndarray:
        """A dense FFN, or one expert."""
        gate, up = (self.linear(x, f"{name}.{branch}_proj", self.config.mlp_bias) for branch in ("gate", "up"))
        return self.linear(self.map_rows(self.apply_gate, gate, up), f"{name}.down_proj", self.config.mlp_bias)

    def compute_router_logits(self, x: np.ndarray, name: str) -> np.ndarray:
        return self.linear(x, f"{name}.gate")

    def run_experts(self, x: np.ndarray, name: str) -> np.ndarray:
        rows = x.reshape(-1, x.shape[-1])
        logits, hook = self.compute_router_logits(rows, name), self.rounding.router_hook
        selected = self.select_experts(hook(logits, self.config.num_experts_per_tok) if hook else logits)
        weights, output = self.compute_expert_weights(logits, selected), np.zeros_like(rows)
        for expert in np.unique(selected):
            indices, ranks = np.nonzero(selected == expert)
            update = self.run_gated_ffn(rows[indices], f"{name}.experts.{expert}") * weights[indices, ranks, None]
            output[indices] = self.round_activation(output[indices] + self.round_activation(update))
        return output.reshape(x.shape)

    def ffn(self, x: np.ndarray, name: str) -> np.ndarray:
        self.layer_index = parse_layer_index(name)
        return self.run_experts(x, name) if self.layer.expert_count else self.run_gated_ffn(x, name)

    def normalize_input(self, x: np.ndarray, name: str, sublayer: str) -> np.ndarray:
        """The norm before a sublayer, "attention" or "ffn", of the layer `name`."""
        ffn_norm = "pre_feedforward" if self.config.output_norms else "post_attention"
        return self.norm(x, f"{name}.{'input' if sublayer == 'attention' else ffn_norm}_layernorm")

    def normalize_output(self, x: np.ndarray, name: str, sublayer: str) -> np.ndarray:
        if not self.config.output_norms:
            return x
        return self.norm(x, f"{name}.post_{'attention' if sublayer == 'attention' else 'feedforward'}_layernorm")

    def add_residual(self, residual: np.ndarray, update: np.ndarray, sublayer: str) -> np.ndarray:
        """The residual connection around one sublayer: "attention" or "ffn"."""
        # Adding zero never rounds.
        return self.map_rows(lambda x, y: np.where(y == 0, x, self.round_activation(x + y)), residual, update)

    def run_layer(
        self, index: int, x: np.ndarray, positions: Positions, rows: Rows, hook: ActivationHook
    ) -> np.ndarray:
        """The layer's output at `rows`, which attend to all of x. A sublayer's activation includes its output norm."""
        name, prefix = f"model.layers.{index}", f"layers.{index}"
        for sublayer, output_name in (("attention", "middle"), ("ffn", "output")):
            normed = hook(f"{prefix}.{sublayer}_norm", self.normalize_input(x, name, sublayer))
            x = x[:, rows] if sublayer == "attention" else x
            if sublayer in self.inactive_sublayers:
                update = np.zeros_like(x)
            elif sublayer == "attention":
                update = self.attention(normed, f"{name}.self_attn", positions, rows)
            else:
                update = self.ffn(normed, f"{name}.mlp")
            update = hook(f"{prefix}.{sublayer}", self.normalize_output(update, name, sublayer))
            x = hook(f"{prefix}.{output_name}", self.add_residual(x, update, sublayer))
        return x

    def run_head(self, x: np.ndarray, hook: ActivationHook = identity_hook) -> np.ndarray:
        return hook("logits", self.cap_logits(self.linear(hook("norm", self.norm(x, "model.norm")), "lm_head")))

    def compute_logits(
        self,
        tokens: np.ndarray,
        positions: Positions | None = None,
        rows: Rows = ALL,
        hook: ActivationHook = identity_hook,
    ) -> np.ndarray:
        """[batch, rows, vocab] for tokens [batch, n]. The last layer computes only the rows asked for."""
        positions = positions or Positions.from_chunk_sizes([tokens.shape[1]])
        layer_count = self.config.num_hidden_layers
        x = hook("embedding", self.embed(tokens))
        for index in self.progress(range(layer_count)):
            x = self.run_layer(index, x, positions, rows if index == layer_count - 1 else ALL, hook)
        return self.run_head(x, hook)


def _multiply_in_tiles(x: np.ndarray, w: np.ndarray, output: np.ndarray) -> None:
    def multiply_tile(tile: slice) -> None:
        np.matmul(x[tile], w, out=output[tile])

    if len(x) < 2 * PRODUCT_TILE_ROWS or w.size < 1 << 16:
        multiply_tile(ALL)
    else:  # BLAS's own threads would keep spinning during the element-wise work that follows
        run_tasks(multiply_tile, split_range(len(x), PRODUCT_TILE_ROWS))

"""The cross-entropy loss, and the vector-Jacobian product of each LLaMA component, with rounding marks.

A `backward_*` method takes the gradient of the output of the forward method that it is named after. It returns the
gradient of the input, and stores those of the weights in `gradients`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oracles.blocks import Positions
from oracles.model import Oracle, Weights
from oracles.rounding import Rounding

IGNORE_INDEX = -100
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Qwen2 and Qwen3 add only a bias and a norm. Every other family has a component without a backward pass here.
MODEL_TYPES = ("llama", "qwen2", "qwen3")
FAMILY_FIELDS = ("model_type", "layer_types", "qkv_bias", "qk_norm")


def list_unsupported_fields(config: Any) -> list[str]:
    """The config's fields whose mathematics has no backward pass here."""
    supported = FAMILY_FIELDS if config.model_type in MODEL_TYPES else ()
    return [f"{name}={value!r}" for name, value in config.family_fields.items() if name not in supported]


class BackwardOracle(Oracle):
    """A batch is flattened to one sequence, in which `Positions.call_start` is the start of a token's document."""

    def __init__(self, weights: Weights, rounding: Rounding | None = None) -> None:
        super().__init__(weights, rounding)
        self.saved: dict[str, Any] = {}  # what the forward pass keeps for the backward pass
        self.gradients: dict[str, np.ndarray] = {}
        # A linear map of the last axis. It is applied to the gradient of each matrix, which is then never stored whole.
        self.project: Callable[[np.ndarray], np.ndarray] = lambda x: x

    def linear(self, x: np.ndarray, name: str, biased: bool = False) -> np.ndarray:
        y = super().linear(x, name, biased)
        self.saved[name], self.saved[f"{name}.output"] = x, y
        return y

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        self.saved[name] = x
        return super().norm(x, name)

    def attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, queries: Positions, keys: Positions) -> np.ndarray:
        output = super().attend(q, k, v, queries, keys)
        self.saved[f"attend.{self.layer_index}"] = q, k, v, output, queries, keys
        return output

    def build_attention_mask(self, queries: Positions, keys: Positions) -> np.ndarray:
        mask = super().build_attention_mask(queries, keys)
        return mask & (queries.call_start[:, None] == keys.call_start) if "tokens" in self.saved else mask

    def run_forward(self, tokens: np.ndarray, position_ids: np.ndarray) -> None:
        """Saves the logits [batch * n, vocab]. In each document, `position_ids` count up from 0."""
        index = position_ids.ravel()
        positions = Positions(index, np.arange(index.size) - index, np.full(index.size, index.max() + 1))
        self.saved |= {"tokens": tokens, "positions": positions}
        self.saved["logits"] = self.compute_logits(tokens.reshape(1, -1), positions)[0]

    def shift_labels(self, labels: np.ndarray) -> np.ndarray:
        """The label that each position predicts, for unshifted `labels` [batch, n]."""
        return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX)

    def count_labels(self, labels: np.ndarray) -> int:
        return max(1, int(np.sum(labels != IGNORE_INDEX)))

    def compute_logprobs(self, logits: np.ndarray) -> np.ndarray:
        maximum = logits.max(-1, keepdims=True)
        # Once a running sum holds the largest term, tiny terms are lost. Those errors all have one sign, so they grow
        # faster with the term count than the random walk that `round_activation` assumes.
        total = self.round_activation(np.exp(logits - maximum).sum(-1, keepdims=True), round(logits.shape[-1] ** 1.5))
        return self.round_activation(logits - self.rounding.round_float32(maximum + np.log(total)))

    def cross_entropy(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The mean over the labels that are not ignored, as [1]; 0 if there are none."""
        rows = np.flatnonzero(labels != IGNORE_INDEX)
        losses = -self.compute_logprobs(logits[rows])[np.arange(len(rows)), labels[rows]]
        return self.round_activation(losses.sum(keepdims=True) / self.count_labels(labels), len(labels))

    def compute_loss(self, labels: np.ndarray) -> np.ndarray:
        """The loss of the last `run_forward`."""
        return self.cross_entropy(self.saved["logits"], self.shift_labels(labels).ravel())

    def backward_cross_entropy(self, gradient: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rows, result = np.flatnonzero(labels != IGNORE_INDEX), np.zeros_like(logits)
        result[rows] = self.round_activation(np.exp(self.compute_logprobs(logits[rows])))
        result[rows, labels[rows]] -= 1
        # Fused kernels store the gradient in the forward pass, and scale it in the backward pass.
        return self.round_activation(self.round_activation(result / self.count_labels(labels)) * gradient)

    def sum_rows(self, x: np.ndarray) -> np.ndarray:
        rows = x.reshape(-1, x.shape[-1])
        return self.round_activation(rows.sum(0), len(rows))

    def backward_linear(self, gradient: np.ndarray, name: str) -> np.ndarray:
        x, weight_name = self.saved[name], f"{name}.weight"
        inputs, rows = x.reshape(-1, x.shape[-1]), gradient.reshape(-1, gradient.shape[-1])
        # Two roundings: chunked kernels add partial products in the weight's dtype.
        product = self.round_activation(rows.T @ self.project(inputs), len(rows))
        self.gradients[weight_name] = self.round_activation(product)
        if f"{name}.bias" in self.weights.shapes:
            self.gradients[f"{name}.bias"] = self.sum_rows(rows)
        result = np.zeros_like(inputs)
        for chunk in self.weights.iter_row_chunks(weight_name):
            result += rows[:, chunk] @ self.read_weight(weight_name, chunk)
        return self.round_activation(result, rows.shape[-1]).reshape(x.shape)

    def backward_variance(self, gradient: np.ndarray, normalized: np.ndarray) -> np.ndarray:
        """The component of `gradient` along `normalized`, which normalization removes."""
        mean = self.round_activation(gradient * normalized).mean(-1, keepdims=True)
        return self.round_activation(normalized * self.round_activation(mean, gradient.shape[-1]))

    def backward_norm(self, gradient: np.ndarray, name: str) -> np.ndarray:
        x = self.saved[name]
        rms = self.round_activation(self.compute_rms(x), x.shape[-1])
        normalized = self.round_activation(x / rms)
        self.gradients[f"{name}.weight"] = self.sum_rows(self.round_activation(gradient * normalized))
        scaled = self.round_activation(gradient * self.read_weight(f"{name}.weight"))
        terms = self.round_activation(scaled / rms), self.backward_variance(scaled, normalized) / rms
        return self.round_activation(terms[0] - self.round_activation(terms[1]))

    def backward_rope(self, gradient: np.ndarray, positions: Positions) -> np.ndarray:
        return self.rotate(gradient, self.compute_rotation(positions).conj())

    def backward_softmax(self, gradient: np.ndarray, probabilities: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """`mean` is that of `gradient`, weighted by `probabilities`."""
        return self.round_activation(probabilities * self.round_activation(gradient - mean))

    def backward_repeat_kv(self, gradient: np.ndarray) -> np.ndarray:
        groups = gradient.reshape(len(gradient), self.config.num_key_value_heads, -1, *gradient.shape[2:])
        return self.round_activation(groups.sum(2))

    def backward_attend(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradients of q, k and v. As in flash attention, the probabilities are recomputed."""
        q, k, v, output, queries, keys = self.saved[f"attend.{self.layer_index}"]
        kv_heads, (key_count, head_dim) = list(map(self.get_kv_head, range(q.shape[1]))), k.shape[2:]
        k, v = k[:, kv_heads], v[:, kv_heads]
        probabilities = self.softmax(self.compute_scores(q, k), ~self.build_attention_mask(queries, keys))
        mean = self.round_activation(np.sum(gradient * output, -1, keepdims=True), head_dim)
        d_probabilities = self.round_activation(gradient @ v.swapaxes(-1, -2), head_dim)
        d_scores = self.backward_softmax(d_probabilities, probabilities, mean)
        d_products = self.round_activation(d_scores / math.sqrt(head_dim))
        d_k, d_v = (
            self.backward_repeat_kv(self.round_activation(left.swapaxes(-1, -2) @ right, key_count))
            for left, right in ((d_products, q), (probabilities, gradient))
        )
        return self.round_activation(d_products @ k, key_count), d_k, d_v

    def backward_attention(self, gradient: np.ndarray, name: str) -> np.ndarray:
        d_output = self.backward_linear(gradient, f"{name}.o_proj")
        d_heads = self.backward_attend(d_output.reshape(*gradient.shape[:2], -1, self.config.head_dim).swapaxes(1, 2))
        result = np.zeros_like(gradient)
        for part, heads in reversed(list(zip("qkv", d_heads, strict=True))):
            if part != "v":
                heads = self.backward_rope(heads, self.saved["positions"])
                heads = self.backward_norm(heads, f"{name}.{part}_norm") if self.config.qk_norm else heads
            d_input = self.backward_linear(heads.swapaxes(1, 2).reshape(*result.shape[:2], -1), f"{name}.{part}_proj")
            result = self.round_activation(result + d_input)
        return result

    def compute_silu_derivative(self, x: np.ndarray, sigmoid: np.ndarray) -> np.ndarray:
        return self.round_activation(sigmoid * self.round_activation(1 + self.round_activation(x * (1 - sigmoid))))

    def backward_ffn(self, gradient: np.ndarray, name: str) -> np.ndarray:
        gate, up = (self.saved[f"{name}.{branch}_proj.output"] for branch in ("gate", "up"))
        d_product = self.backward_linear(gradient, f"{name}.down_proj")
        derivative = self.compute_silu_derivative(gate, self.compute_sigmoid(gate))
        d_gate = self.round_activation(self.round_activation(d_product * up) * derivative)
        d_up = self.round_activation(d_product * self.apply_activation(gate))
        return self.round_activation(
            self.backward_linear(d_gate, f"{name}.gate_proj") + self.backward_linear(d_up, f"{name}.up_proj")
        )

    def backward_embed(self, gradient: np.ndarray, head_gradient: np.ndarray | None) -> np.ndarray:
        """The gradient of the embedding matrix. `head_gradient` is that of a tied head."""
        tokens, rows = self.saved["tokens"].ravel(), self.project(gradient[0])
        result = np.zeros((self.config.vocab_size, rows.shape[-1]), rows.dtype)
        np.add.at(result, tokens, rows)
        result[tokens] = self.round_activation(result[tokens], len(tokens))
        return result if head_gradient is None else self.round_activation(result + head_gradient)

    def iter_gradients(self, labels: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each parameter's gradient of `compute_loss(labels)`, lazily and in the order of the backward pass."""
        logits, shifted = self.saved["logits"], self.shift_labels(labels).ravel()
        gradient = self.backward_cross_entropy(np.ones(1, logits.dtype), logits, shifted)
        gradient = self.backward_norm(self.backward_linear(gradient, "lm_head"), "model.norm")
        head_gradient = self.gradients.pop(HEAD) if self.config.tie_word_embeddings else None
        for index in reversed(range(self.config.num_hidden_layers)):
            self.layer_index, name = index, f"model.layers.{index}"
            for backward, sublayer, norm in (
                (self.backward_ffn, "mlp", "post_attention_layernorm"),
                (self.backward_attention, "self_attn", "input_layernorm"),
            ):
                update = self.backward_norm(backward(gradient, f"{name}.{sublayer}"), f"{name}.{norm}")
                gradient = self.add_residual(gradient, update, sublayer)
            completed, self.gradients = self.gradients, {}
            yield from completed.items()
        yield EMBEDDING, self.backward_embed(gradient, head_gradient)

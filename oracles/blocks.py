"""LLaMA's weight-free operations. Each step is a method, so that a fault hypothesis can override it alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oracles.frequencies import LENGTH_DEPENDENT_TYPES, compute_attention_factor, compute_inverse_frequencies
from oracles.moe import select_top_experts
from oracles.parallel import MIN_PARALLEL_ELEMENT_COUNT, map_rows, split_range
from oracles.rounding import Rounding

QUERY_TILE_SIZE = 128
ATTENTION_TASK_COUNT = 32


@dataclass(frozen=True)
class Positions:
    """Each token's position, and the span of the forward call that contained it.

    The oracle has no KV cache, so the span affects only length-dependent RoPE, whose frequencies are a
    function of `call_end`.
    """

    index: np.ndarray
    call_start: np.ndarray
    call_end: np.ndarray

    @staticmethod
    def from_chunk_sizes(sizes: Sequence[int]) -> "Positions":
        ends = np.cumsum(sizes)
        return Positions(np.arange(ends[-1]), np.repeat(ends - sizes, sizes), np.repeat(ends, sizes))

    def __getitem__(self, key: Any) -> "Positions":
        return Positions(self.index[key], self.call_start[key], self.call_end[key])


class Blocks:
    """`config` has Hugging Face's field names. Heads are [batch, heads, tokens, head_dim]."""

    def __init__(self, config: Any, rounding: Rounding | None = None) -> None:
        self.config = config
        self.rounding = rounding or Rounding()
        self.round_activation = self.rounding.round_activation
        self.layer_index = 0  # selects the sliding window and the RoPE parameters

    def get_layer_config(self, index: int) -> Any:
        return self.config.get_layer(index)

    @property
    def layer(self) -> Any:
        return self.get_layer_config(self.layer_index)

    def map_rows(self, function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        return map_rows(function, *arrays, run=self.rounding.run_tasks)

    def compute_rms(self, x: np.ndarray) -> np.ndarray:
        norm = np.linalg.norm(x, axis=-1, keepdims=True)
        return np.hypot(norm / math.sqrt(x.shape[-1]), math.sqrt(self.config.rms_norm_eps))

    def compute_norm_scale(self, weight: np.ndarray) -> np.ndarray:
        return self.round_activation(1 + weight) if self.config.norm_unit_offset else weight

    def rms_norm(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """`weight` is the multiplier, from `compute_norm_scale`."""
        return self.round_activation(
            weight * self.round_activation(x / self.round_activation(self.compute_rms(x), x.shape[-1]))
        )

    def compute_inverse_frequencies(self, length: int) -> np.ndarray:
        return compute_inverse_frequencies(self.layer, length)

    def compute_attention_factor(self) -> float:
        return compute_attention_factor(self.layer)

    def compute_angles(self, positions: Positions) -> np.ndarray:
        """[tokens, rotary_dim / 2]"""
        if self.layer.rope_type in LENGTH_DEPENDENT_TYPES:
            lengths, indices = np.unique(positions.call_end, return_inverse=True)
            frequencies = np.stack([self.compute_inverse_frequencies(length) for length in lengths])[indices]
        else:
            frequencies = self.compute_inverse_frequencies(0)
        return self.rounding.round_angle(positions.index[:, None] * self.rounding.round_angle(frequencies))

    def compute_rotation(self, positions: Positions) -> np.ndarray:
        rotation = self.compute_attention_factor() * np.exp(1j * self.compute_angles(positions))
        return self.round_activation(rotation.real) + 1j * self.round_activation(rotation.imag)

    def rotate(self, x: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """The halves of a head's leading channels are the real and imaginary parts of complex numbers."""
        pair_count = rotation.shape[-1]
        rotated = (x[..., :pair_count] + 1j * x[..., pair_count : 2 * pair_count]) * rotation
        # Two roundings: in real arithmetic, the products and then their sum.
        output = self.round_activation(self.round_activation(np.concatenate([rotated.real, rotated.imag], axis=-1)))
        return output if output.shape == x.shape else np.concatenate([output, x[..., 2 * pair_count :]], axis=-1)

    def rope(self, x: np.ndarray, positions: Positions) -> np.ndarray:
        return self.map_rows(self.rotate, x, self.compute_rotation(positions))

    def get_kv_head(self, head: int) -> int:
        return head * self.config.num_key_value_heads // self.config.num_attention_heads

    def build_attention_mask(self, queries: Positions, keys: Positions) -> np.ndarray:
        """[queries, keys]"""
        mask = keys.index <= queries.index[:, None]
        window = self.layer.sliding_window
        return mask & (queries.index[:, None] - window < keys.index) if window else mask

    def compute_scores(self, q: np.ndarray, k: np.ndarray) -> np.ndarray:
        divisor = math.sqrt(self.config.query_pre_attn_scalar or q.shape[-1])
        # Two roundings: the product, and then the scaled product.
        return self.round_activation(self.round_activation(q / divisor @ k.swapaxes(-1, -2)))

    def apply_soft_cap(self, x: np.ndarray, cap: float | None) -> np.ndarray:
        if cap is None:
            return x
        return self.round_activation(cap * self.round_activation(np.tanh(self.round_activation(x / cap))))

    def cap_scores(self, scores: np.ndarray) -> np.ndarray:
        return self.apply_soft_cap(scores, self.config.attn_logit_softcapping)

    def cap_logits(self, logits: np.ndarray) -> np.ndarray:
        cap = self.config.final_logit_softcapping
        return self.map_rows(lambda tile: self.apply_soft_cap(tile, cap), logits) if cap else logits

    def softmax(self, scores: np.ndarray, masked: np.ndarray) -> np.ndarray:
        """Overwrites `scores`, which are the largest arrays of a long input."""
        np.copyto(scores, -np.inf, where=masked)
        scores -= scores.max(-1, keepdims=True)
        probabilities = np.exp(scores, out=scores)
        probabilities *= 1 / probabilities.sum(-1, keepdims=True)
        return self.rounding.round_probabilities(self.round_activation(probabilities))

    def attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, queries: Positions, keys: Positions) -> np.ndarray:
        """Processes one head and QUERY_TILE_SIZE queries at a time, so that memory is linear in the length."""
        q, k, v = map(self.rounding.round_cache, (q, k, v))
        output, head_count, tiles = np.empty_like(q), q.shape[1], split_range(q.shape[2], QUERY_TILE_SIZE)

        def attend_tile(task: tuple[slice, slice]) -> None:
            tile, heads = task
            mask = self.build_attention_mask(queries[tile], keys)
            key_indices = np.flatnonzero(mask.any(0))
            span = slice(key_indices[0], key_indices[-1] + 1) if len(key_indices) else slice(None)
            masked = ~mask[:, span]
            for head in range(head_count)[heads]:
                kv_head = self.get_kv_head(head)
                scores = self.cap_scores(self.compute_scores(q[:, head, tile], k[:, kv_head, span]))
                probabilities = self.softmax(scores, masked)
                values = v[:, kv_head, span]
                output[:, head, tile] = self.rounding.round_value_sum(probabilities @ values, probabilities, values)

        if q.size < MIN_PARALLEL_ELEMENT_COUNT:
            for tile in tiles:
                attend_tile((tile, slice(None)))
        else:
            head_groups = split_range(head_count, math.ceil(head_count * len(tiles) / ATTENTION_TASK_COUNT))
            # Late queries have the most keys, so they start first.
            self.rounding.run_tasks(attend_tile, [(tile, heads) for tile in tiles[::-1] for heads in head_groups])
        return self.round_activation(output, k.shape[2])

    def compute_sigmoid(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # where exp overflows, the sigmoid is 0, which is its limit
            return self.rounding.round_sigmoid(1 / (1 + np.exp(-x)))

    def apply_activation(self, x: np.ndarray) -> np.ndarray:
        """SiLU, or GELU's tanh approximation, in which (1 + tanh(u)) / 2 is the sigmoid of 2u."""
        with np.errstate(over="ignore"):
            argument = x
            if self.config.hidden_activation != "silu":
                argument = self.round_activation(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
            return self.round_activation(x * self.compute_sigmoid(argument))

    def apply_gate(self, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        return self.round_activation(self.apply_activation(gate) * up)

    def select_experts(self, logits: np.ndarray) -> np.ndarray:
        """Expert indices [tokens, num_experts_per_tok], for router logits [tokens, experts]."""
        return select_top_experts(logits, self.config.num_experts_per_tok)

    def compute_expert_weights(self, logits: np.ndarray, selected: np.ndarray) -> np.ndarray:
        """The selected experts' softmax probabilities, over only themselves if `norm_topk_prob`."""
        exponentials = np.exp(logits - logits.max(-1, keepdims=True))
        weights = self.round_activation(np.take_along_axis(exponentials, selected, -1))
        total = (weights if self.config.norm_topk_prob else exponentials).sum(-1, keepdims=True)
        return self.round_activation(weights / self.round_activation(total))

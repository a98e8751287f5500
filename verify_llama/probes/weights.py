"""Weights chosen so that a model's logits depend on one component, in one numerical regime."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint
from llama_impl.checkpoint.tensors import EMBEDDING, HEAD, get_tensor_shapes
from llama_impl.config import Config
from oracles.frequencies import compute_attention_factor

DOMINANT_OUTPUT_SCALE = 16.0
LEVEL_COUNT = 40
SINK_SCORE = -3.0  # exp() of it is still a normal number in float8
MASKED_TOKEN, ZERO_TOKEN, FIRST_TOKEN = 0, 1, 2  # see `_mask_token`; ids from FIRST_TOKEN on are ordinary


@dataclass(frozen=True)
class WeightSpec:
    """A sublayer whose `score_std` or `gate_std` is None has zero weights and adds nothing to the residual."""

    embedding_distribution: str = "unit"  # see `generate_embedding_rows`
    varied_norms: bool = False  # norm weights far from 1, of either sign
    score_std: float | None = None  # of attention scores; 0 makes attention uniform, which isolates mask and values
    score_offset: float = 0.0
    max_score_product: float | None = None  # see `_set_score_levels`
    masks_token: bool = False  # see `_mask_token`; needs the constant channel that an offset creates
    constant_score: float | None = None  # see `_set_constant_score`; needs the constant channel too
    rope_pairs: str = "none"  # the RoPE pairs that Q and K use: "none", "slow" or "all"
    gate_std: float | None = None
    gate_offsets: tuple[float, ...] = ()  # cycled over the FFN's units
    up_std: float = 1.0
    gain: float = DOMINANT_OUTPUT_SCALE  # the RMS of a sublayer's output; the embedding's is 1
    disjoint_channels: bool = False  # sublayers write, and the head reads, channels that are zero in the embedding
    isolates_layers: bool = False  # layer i reads and writes only the channels of tokens with id % layers == i
    logit_std: float = 2.0
    varied_row_scales: bool = False  # matrix rows of unequal scale, some of one sign, which stress quantizers
    exact: bool = True  # weights that every dtype represents exactly, which keeps their rounding out of the error

    def build_checkpoint(self, config: Config, rng: np.random.Generator) -> ArrayCheckpoint:
        tensors = _WeightBuilder(self, config, rng).build()
        if self.exact:
            tensors = {name: round_to_all_dtypes(values) for name, values in tensors.items()}
        checkpoint = ArrayCheckpoint(config, tensors)
        if self.max_score_product:
            _set_score_levels(checkpoint, self.max_score_product)
        if self.masks_token:
            _mask_token(checkpoint)
        if self.constant_score:
            _set_constant_score(checkpoint, self.constant_score, rng)
        return checkpoint


HEAD_ONLY = WeightSpec()
FFN = WeightSpec(gate_std=1.5)
VALUES = WeightSpec(score_std=0)
SCORES = WeightSpec(score_std=1.5)
ROPE = WeightSpec(score_std=2.0, rope_pairs="all")
SLOW_ROPE = WeightSpec(score_std=2.0, rope_pairs="slow")
MASKED_ROPE = WeightSpec(score_std=2.0, rope_pairs="all", masks_token=True, gate_offsets=(0,), gain=1.0)
# Nearly uniform attention with no residual in the logits: dropping one key of n changes them by 1 / sqrt(n).
EVERY_KEY = WeightSpec(score_std=0.5, disjoint_channels=True, gain=0.5)
# A token attends to itself with a probability of exp(score), so an error in the score's scale is amplified.
SCORE_SCALE = WeightSpec(score_std=0, constant_score=SINK_SCORE, gate_offsets=(0,), disjoint_channels=True, gain=2.0)
WHOLE = WeightSpec("varied", varied_norms=True, score_std=1.5, rope_pairs="all", gate_std=1.0, gain=1.0)


def round_to_all_dtypes(values: np.ndarray) -> np.ndarray:
    """The nearest values that bfloat16 and float16 both represent, as float32."""
    if not values.any():
        return values.astype(np.float32, copy=False)
    on_float16_grid = np.rint(values.astype(np.float32) * 2**24) / 2**24
    return on_float16_grid.astype(ml_dtypes.bfloat16).astype(np.float32)


def generate_norm_weights(size: int, rng: np.random.Generator) -> np.ndarray:
    weights = 2 ** rng.uniform(-3, 2, size) * rng.choice([1, 1, 1, -1], size)
    return (weights / math.sqrt(np.mean(weights**2))).astype(np.float32)


def generate_embedding_rows(
    distribution: str, count: int, size: int, eps: float, rng: np.random.Generator
) -> np.ndarray:
    """Inputs for a norm. "unit" rows have zero mean and an RMS of 1, so normalization leaves them unchanged."""
    rows: np.ndarray = rng.standard_normal((count, size), np.float32)
    if size > 2:
        rows -= rows.mean(-1, keepdims=True)
    rows /= np.sqrt(np.mean(rows**2, -1, keepdims=True))
    outlier_indices = np.arange(count), np.arange(count) % size  # every channel is an outlier in some row
    if distribution == "varied":
        rows = (rows + rng.normal(0, 1, (count, 1))) * 2 ** rng.uniform(-2, 2, (count, 1))
    elif distribution == "tiny":  # around sqrt(eps), where eps matters; a few rows are zero
        rows *= math.sqrt(eps) * 2 ** rng.uniform(-3, 2, (count, 1))
        rows[5::16] = 0
    elif distribution == "outliers":  # squares that overflow float16: one outlier, or every channel
        rows[::4] *= 256
        rows[outlier_indices] = rng.choice([-1, 1], count) * 2 ** rng.uniform(9, 12, count)
    elif distribution == "zero_token":
        rows[0] = 0
    elif distribution == "mixed":
        rows *= math.sqrt(eps) * 2 ** rng.uniform(-2, 2, (count, 1))
        rows[outlier_indices[0][::3], outlier_indices[1][::3]] = 8
    return rows.astype(np.float32)


class _WeightBuilder:
    def __init__(self, weight_spec: WeightSpec, config: Config, rng: np.random.Generator) -> None:
        self.weight_spec, self.config, self.rng = weight_spec, config, rng
        self.tensors = {name: np.zeros(shape, np.float32) for name, shape in get_tensor_shapes(config).items()}
        # With an offset, channel 0 holds the same value in every token and so acts as a bias.
        self.has_constant_channel = bool(weight_spec.score_offset or weight_spec.gate_offsets)

    def build(self) -> dict[str, np.ndarray]:
        weight_spec, config = self.weight_spec, self.config
        hidden, depth = config.hidden_size, config.num_hidden_layers
        reads = writes = head_channels = slice(0, hidden)
        if weight_spec.disjoint_channels:
            reads, writes = slice(0, hidden // 2), slice(hidden // 2, hidden)
            head_channels = writes
        for index in range(depth):
            if weight_spec.isolates_layers:
                reads = writes = slice(index * hidden // depth, (index + 1) * hidden // depth)
                self._fill_embedding(slice(index, None, depth), reads)
            if weight_spec.score_std is not None:
                self._fill_attention(f"model.layers.{index}.self_attn", reads, writes)
            if weight_spec.gate_std is not None:
                self._fill_ffn(f"model.layers.{index}.mlp", reads, writes)
        if not weight_spec.isolates_layers:
            self._fill_embedding(slice(None), reads)
        for name, tensor in self.tensors.items():
            if name.endswith("norm.weight"):
                tensor[:] = generate_norm_weights(hidden, self.rng) if weight_spec.varied_norms else 1
        if not config.tie_word_embeddings:
            self._fill(
                self.tensors[HEAD][:, head_channels],
                weight_spec.logit_std / math.sqrt(head_channels.stop - head_channels.start),
            )
        return self.tensors

    def _fill_embedding(self, tokens: slice, channels: slice) -> None:
        config = self.config
        table = self.tensors[EMBEDDING][tokens, channels]
        distribution = self.weight_spec.embedding_distribution
        rows = generate_embedding_rows(distribution, len(table), table.shape[1], config.rms_norm_eps, self.rng)
        if self.has_constant_channel:
            rows[:, 0] = 0
            rows *= np.sqrt((rows.shape[1] - 1) / np.sum(rows**2, -1, keepdims=True))
            rows[:, 0] = 1
        table[:] = rows * math.sqrt(config.hidden_size / table.shape[1])

    def _fill(self, target: np.ndarray, std: float) -> None:
        values = self.rng.standard_normal(target.shape, np.float32) * np.float32(std)
        if self.weight_spec.varied_row_scales and values.ndim == 2:
            values[::8] = np.abs(values[::8]) / 4
            values *= 2 ** self.rng.uniform(-1.5, 1, (len(values), 1))
        target[...] = values

    def _fill_input_projection(self, name: str, rows: Any, channels: slice, std: float) -> None:
        """Rows of a projection whose outputs, for a normalized input, have this standard deviation."""
        weight = self.tensors[f"{name}.weight"]
        values = np.empty_like(weight[rows, channels])
        self._fill(values, std / math.sqrt(self.config.hidden_size))
        if self.has_constant_channel:
            values[:, 0] = 0
        weight[rows, channels] = values
        if (bias := self.tensors.get(f"{name}.bias")) is not None:
            bias[rows] = self.rng.normal(0, std, len(values))

    def _fill_output_projection(self, name: str, channels: slice, input_rms: float) -> None:
        weight, gain = self.tensors[f"{name}.weight"], self.weight_spec.gain
        gain *= math.sqrt(self.config.hidden_size / (channels.stop - channels.start))
        self._fill(weight[channels], gain / input_rms / math.sqrt(weight.shape[1]))
        if (bias := self.tensors.get(f"{name}.bias")) is not None:
            self._fill(bias[channels], gain / 2)

    def _fill_attention(self, name: str, reads: slice, writes: slice) -> None:
        weight_spec, size = self.weight_spec, self.config.head_dim
        channel = np.arange(size)
        # The last channel belongs to the slowest pair in either layout, so it barely rotates over a few tokens.
        used = {"none": channel == size - 1, "slow": channel % (size // 2) >= size // 4, "all": channel >= 0}
        fraction = np.sum(used[weight_spec.rope_pairs]) / size
        std = math.sqrt((weight_spec.score_std or 0) / math.sqrt(fraction))
        q, k = (self.tensors[f"{name}.{part}_proj.weight"] for part in "qk")
        values = reads
        if weight_spec.disjoint_channels and std:
            # Values read other channels than keys do; otherwise the weighting would give them a common mean.
            middle = (reads.start + reads.stop) // 2
            reads, values, std = (slice(reads.start, middle), slice(middle, reads.stop), std * math.sqrt(2))
        for part, weight in (("q", q), ("k", k)):
            rows = np.flatnonzero(np.resize(used[weight_spec.rope_pairs], len(weight)))
            self._fill_input_projection(f"{name}.{part}_proj", rows, reads, std)
        if weight_spec.score_offset:  # every query is the same, and the keys carry both the offset and the variance
            q[:] = 0
            q[size - 1 :: size, 0] = math.sqrt(size)
            k *= math.sqrt((weight_spec.score_std or 0) * math.sqrt(fraction))
            k[size - 1 :: size, 0] = weight_spec.score_offset
        self._fill_input_projection(f"{name}.v_proj", slice(None), values, 1.0)
        self._fill_output_projection(f"{name}.o_proj", writes, 0.5)

    def _fill_ffn(self, name: str, reads: slice, writes: slice) -> None:
        weight_spec = self.weight_spec
        assert weight_spec.gate_std is not None
        self._fill_input_projection(f"{name}.gate_proj", slice(None), reads, weight_spec.gate_std)
        self._fill_input_projection(f"{name}.up_proj", slice(None), reads, weight_spec.up_std)
        offsets = np.resize(weight_spec.gate_offsets or 0.0, self.config.intermediate_size)
        self.tensors[f"{name}.gate_proj.weight"][:, 0] += offsets
        gates = offsets + self.rng.normal(0, weight_spec.gate_std, len(offsets))
        silu = gates * (1 + np.tanh(gates / 2)) / 2
        self._fill_output_projection(f"{name}.down_proj", writes, weight_spec.up_std * math.sqrt(np.mean(silu**2)))


def _mask_token(checkpoint: ArrayCheckpoint) -> None:
    """In layer 0 no other token attends to MASKED_TOKEN, so a prefix of those only shifts positions."""
    config, embedding = checkpoint.config, checkpoint.read(EMBEDDING)
    size = config.head_dim
    embedding[[MASKED_TOKEN, ZERO_TOKEN]] = 0
    embedding[MASKED_TOKEN, 0] = -1  # channel 0 is +1 in every other token, and normalizes to -sqrt(hidden) here
    strength = math.sqrt(80 * math.sqrt(size / config.hidden_size)) / compute_attention_factor(config)
    for projection in "qk":
        weight = checkpoint.read(f"model.layers.0.self_attn.{projection}_proj.weight")
        weight[size // 2 - 1 :: size // 2] = 0
        weight[size - 1 :: size, 0] = round_to_all_dtypes(np.array(strength))


def generate_aligned_vectors(shape: tuple[int, ...], score: float, rng: np.random.Generator) -> np.ndarray:
    """Vectors whose scaled products with themselves are within 15% of `abs(score)`, so that each rounds differently."""
    vectors, scores = rng.uniform(1, 2, shape), abs(score) * rng.uniform(0.85, 1.15, (*shape[:-1], 1))
    return vectors * np.sqrt(scores * math.sqrt(shape[-1]) / np.sum(vectors**2, -1, keepdims=True))


def _set_constant_score(checkpoint: ArrayCheckpoint, score: float, rng: np.random.Generator) -> None:
    """In layer 0 every token has about this score with itself. ZERO_TOKEN has a zero key and value, so it is a sink."""
    config, embedding = checkpoint.config, checkpoint.read(EMBEDDING)
    vectors = (
        generate_aligned_vectors((config.num_key_value_heads, config.head_dim), score, rng) / embedding[FIRST_TOKEN, 0]
    )
    embedding[ZERO_TOKEN] = 0
    for projection, sign in (("q", 1), ("k", np.sign(score))):
        weight = checkpoint.read(f"model.layers.0.self_attn.{projection}_proj.weight")
        weight[:, 0] = round_to_all_dtypes(sign * vectors.repeat(len(weight) // vectors.size, 0).ravel())


def _set_score_levels(checkpoint: ArrayCheckpoint, max_product: float) -> None:
    """Token i's key gives every query the i-th of some rising scores, whose product q k reaches `max_product`.

    Scores this large can be tested only because no two are close: rounding cannot change which is largest.
    """
    config = checkpoint.config
    embedding, size = checkpoint.read(EMBEDDING), config.head_dim
    amplitude = math.sqrt(config.hidden_size / 2)  # of a token's two channels, after normalization
    embedding[:LEVEL_COUNT] = 0
    embedding[:LEVEL_COUNT, 0] = embedding[np.arange(LEVEL_COUNT), 1 + np.arange(LEVEL_COUNT)] = round_to_all_dtypes(
        np.array(amplitude)
    )
    rising = np.geomspace(max_product / 300, max_product, LEVEL_COUNT)
    patterns = [rising, -rising[::-1], np.concatenate([-rising[::-2], rising[1::2]])]
    q, k = (checkpoint.read(f"model.layers.0.self_attn.{part}_proj.weight")[size - 1 :: size] for part in "qk")
    q[:, 0] = round_to_all_dtypes(np.array(math.sqrt(max_product) / amplitude))
    k[:, 1 : 1 + LEVEL_COUNT] = round_to_all_dtypes(
        np.resize(patterns, (len(k), LEVEL_COUNT)) / math.sqrt(max_product) / amplitude
    )

"""Metamorphic properties: two computations that must agree, whatever the correct output is.

Each function makes one instance from a config and some sizes. `check` operands a fixed instance of each, and the
suite in properties/ lets Hypothesis choose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint
from llama_impl.config import Config
from oracles import Precision, Rounding
from oracles.frequencies import compute_attention_factor, compute_inverse_frequencies
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.limits import Limits
from verify_llama.contract.ops import NORM, OpCall
from verify_llama.numerics.tolerance import Comparison, ReferenceOutput
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.ops import sample_normal
from verify_llama.probes.probe import Probe
from verify_llama.probes.weights import (
    FIRST_TOKEN,
    MASKED_ROPE,
    MASKED_TOKEN,
    WHOLE,
    ZERO_TOKEN,
    generate_norm_weights,
    round_to_all_dtypes,
)

SelectOperands = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
Random = np.random.Generator


@dataclass(frozen=True)
class Property:
    name: str
    statement: str
    component: str
    probes: tuple[Probe, Probe]
    select_operands: SelectOperands  # maps the two probes' outputs to the two arrays that must be equal

    def compute_difference(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        left, right = self.select_operands(first, second)
        return np.subtract(left, right, dtype=np.float64)

    def compare_output(self, first: np.ndarray, second: np.ndarray, precision: Precision) -> Comparison:
        """The operands may differ by as much as rounding makes the oracle's operands differ."""
        size = self.select_operands(*(probe.get_reference(precision).expected for probe in self.probes))[0]

        def compute_rounded(rounding: Rounding) -> np.ndarray:
            return size + self.compute_difference(*(probe.compute(rounding) for probe in self.probes))

        return ReferenceOutput(compute_rounded, precision, size).compare_output(
            size + self.compute_difference(first, second)
        )


def _build_model_property(
    name: str,
    statement: str,
    component: str,
    limits: Limits,
    first: tuple[ArrayCheckpoint, CallSequence],
    second: tuple[ArrayCheckpoint, CallSequence],
    shift: tuple[int, int] = (0, 0),
    requires: Sequence[str] = (),
) -> Property:
    """Logits must agree wherever both are checked; `shift` maps (sequence, position) from second to first."""
    build_probe = partial(Probe, required_features=frozenset(requires), kind="property")
    a, b = (
        build_probe(f"law-{name}-{side}", statement, None, checkpoint, [sequence]).adapt_to_limits(limits)
        for side, (checkpoint, sequence) in zip("ab", (first, second), strict=True)
    )
    _, in_a, in_b = np.intersect1d(
        a.get_row_indices() @ [1 << 32, 1], (b.get_row_indices() + shift) @ [1 << 32, 1], return_indices=True
    )
    return Property(name, statement, component, (a, b), lambda x, y: (x[in_a], y[in_b]))


def _sample_tokens(config: Config, rng: Random, batch: int, length: int) -> np.ndarray:
    return rng.integers(FIRST_TOKEN, config.vocab_size, (batch, length))


def build_cache_property(
    config: Config, limits: Limits, rng: Random, batch: int, chunk_sizes: Sequence[int]
) -> Property:
    """Holds except under dynamic scaling past max_position_embeddings, where cached keys keep old frequencies."""
    model, tokens = WHOLE.build_checkpoint(config, rng), _sample_tokens(config, rng, batch, sum(chunk_sizes))
    statement = "cached decoding in any chunks equals full recomputation"
    operands = (model, CallSequence.from_tokens(tokens, chunk_sizes)), (model, CallSequence.from_tokens(tokens))
    return _build_model_property("cache", statement, "kv_cache", limits, *operands, requires=["cache"])


def build_causality_property(config: Config, limits: Limits, rng: Random, past: int, future: int) -> Property:
    """Holds except under dynamic scaling past max_position_embeddings, where a longer input lowers the frequencies."""
    model, tokens = WHOLE.build_checkpoint(config, rng), _sample_tokens(config, rng, 2, past + future)
    operands = (model, CallSequence.from_tokens(tokens)), (model, CallSequence.from_tokens(tokens[:, :past]))
    if limits.last_token_only:  # it never shows a token's logits after seeing later ones
        operands = (model, CallSequence.from_tokens(tokens, [past])), operands[1]
    return _build_model_property(
        "causality", "later tokens do not change earlier logits", "attention", limits, *operands
    )


def build_batch_property(config: Config, limits: Limits, rng: Random, batch: int, row: int, length: int) -> Property:
    """Holds always."""
    model, tokens = WHOLE.build_checkpoint(config, rng), _sample_tokens(config, rng, batch, length)
    operands = (model, CallSequence.from_tokens(tokens)), (model, CallSequence.from_tokens(tokens[row : row + 1]))
    statement = "a sequence gives the same logits alone and in a batch"
    return _build_model_property("batch", statement, "attention", limits, *operands, shift=(row, 0))


def build_grouping_property(config: Config, limits: Limits, rng: Random, length: int) -> Property:
    """Holds always."""
    grouped, sequence = (
        WHOLE.build_checkpoint(config, rng),
        CallSequence.from_tokens(_sample_tokens(config, rng, 2, length)),
    )
    heads = np.arange(config.num_attention_heads) // (config.num_attention_heads // config.num_key_value_heads)
    tensors = {
        name: w.reshape(-1, config.head_dim, *w.shape[1:])[heads].reshape(-1, *w.shape[1:])
        for name, w in grouped.tensors.items()
        if ".k_proj." in name or ".v_proj." in name
    }
    ungrouped = replace(config, num_key_value_heads=config.num_attention_heads)
    copied = ArrayCheckpoint(ungrouped, {**grouped.tensors, **tensors})
    statement = "grouped attention equals multi-head attention with copied heads"
    return _build_model_property("grouping", statement, "attention", limits, (grouped, sequence), (copied, sequence))


def build_scale_property(config: Config, limits: Limits, rng: Random, doublings: int) -> Property:
    """Holds where the mean square is far above eps, so the smaller residual is scaled by 32. Takes an untied head."""
    model, sequence = WHOLE.build_checkpoint(config, rng), CallSequence.from_tokens(_sample_tokens(config, rng, 2, 6))
    writers = ("embed_tokens", "o_proj", "down_proj")

    def scale_residual(factor: int) -> tuple[ArrayCheckpoint, CallSequence]:
        tensors = {n: w * factor if n.split(".")[-2] in writers else w for n, w in model.tensors.items()}
        return ArrayCheckpoint(config, tensors), sequence

    first, second = scale_residual(32), scale_residual(32 << doublings)
    return _build_model_property("scale", "RMSNorm ignores the scale of its input", "norm", limits, first, second)


def get_max_shift(config: Config) -> int:
    """The largest shift for MASKED_ROPE: its slowest pair rotates by half a radian."""
    return int(0.5 / compute_inverse_frequencies(config)[-1])


def _prefix_masked_tokens(tokens: np.ndarray, shift: int) -> CallSequence:
    return CallSequence.from_tokens(
        np.pad(tokens, [(0, 0), (shift, 0)], constant_values=MASKED_TOKEN),
        (),
        np.arange(tokens.shape[1]) + shift,
    )


def build_position_property(config: Config, limits: Limits, rng: Random, length: int, shift: int) -> Property:
    """Holds except under dynamic scaling past max_position_embeddings. Takes one layer without biases."""
    model, tokens = MASKED_ROPE.build_checkpoint(config, rng), _sample_tokens(config, rng, 2, length)
    operands = (model, _prefix_masked_tokens(tokens, shift)), (model, CallSequence.from_tokens(tokens))
    statement = "RoPE scores depend only on relative position"
    return _build_model_property("position", statement, "rope", limits, *operands, shift=(0, shift))


def build_length_property(config: Config, limits: Limits, rng: Random, shift: int) -> Property:
    """A token's score with itself is a product of lengths, so neither position nor pair may change it.

    Holds always, since YaRN scales every length alike. Takes one layer without biases.
    """
    model, tokens = MASKED_ROPE.build_checkpoint(config, rng), _sample_tokens(config, rng, 8, 2)
    tokens[:, 0] = ZERO_TOKEN  # a zero key, whose score of 0 is the softmax's reference
    pairs = config.head_dim // 2
    order = [*np.roll(np.arange(pairs - 1), 1), pairs - 1]
    moved = {
        name: w.reshape(-1, pairs, w.shape[-1])[:, order].reshape(w.shape)
        for name, w in model.tensors.items()
        if ".q_proj." in name or ".k_proj." in name
    }
    first = model, CallSequence.from_tokens(_prefix_masked_tokens(tokens, shift).tokens, (), np.array([shift + 1]))
    second = ArrayCheckpoint(config, {**model.tensors, **moved}), CallSequence.from_tokens(tokens)
    return _build_model_property("length", "RoPE keeps lengths", "rope", limits, first, second, shift=(0, shift))


def _build_op_property(
    name: str, statement: str, model: ArrayCheckpoint, calls: Sequence[OpCall], select_operands: SelectOperands
) -> Property:
    part = calls[0].op
    a, b = (Probe(f"law-{name}", statement, part, model, [call], part=part, kind="property") for call in calls)
    return Property(name, statement, part, (a, b), select_operands)


def build_op_position_property(config: Config, rng: Random, length: int, shift: int) -> Property:
    """Holds except under dynamic scaling past max_position_embeddings."""
    x = sample_normal(rng, 2, 4, length, config.head_dim)

    def compute_scores(rotated: np.ndarray) -> np.ndarray:
        """Each token against every token of every head, itself included."""
        vectors = rotated.astype(np.float64).reshape(2, -1, config.head_dim)
        return (vectors @ vectors.swapaxes(1, 2)).reshape(-1, 4 * length)

    calls = OpCall("rope", (x,), shift), OpCall("rope", (x,))
    statement = "RoPE scores depend only on relative position"
    return _build_op_property(
        "position", statement, ArrayCheckpoint(config, {}), calls, lambda a, b: (compute_scores(a), compute_scores(b))
    )


def build_op_length_property(config: Config, rng: Random, start: int) -> Property:
    """Holds as it stands except under YaRN, which multiplies every length by its attention factor."""
    x = sample_normal(rng, 2, 2, 5, config.head_dim)

    def compute_lengths(rows: np.ndarray) -> np.ndarray:
        return np.hypot(*np.split(rows.astype(np.float64).reshape(-1, config.head_dim), 2, axis=-1))

    calls, before = [OpCall("rope", (x,), start)] * 2, compute_attention_factor(config) * compute_lengths(x)
    return _build_op_property(
        "length", "RoPE keeps lengths", ArrayCheckpoint(config, {}), calls, lambda a, _: (compute_lengths(a), before)
    )


def build_op_scale_property(config: Config, rng: Random, doublings: int) -> Property:
    """Holds where the mean square is far above eps."""
    x = sample_normal(rng, 2, 5, config.hidden_size, std=32)
    model = ArrayCheckpoint(
        config, {f"{NORM}.weight": round_to_all_dtypes(generate_norm_weights(config.hidden_size, rng))}
    )
    calls = OpCall("norm", (x,)), OpCall("norm", (x * 2**doublings,))
    return _build_op_property("scale", "RMSNorm ignores the scale of its input", model, calls, lambda a, b: (a, b))


def build_seeded_properties(seed: int, limits: Limits) -> list[Property]:
    deep, single = (ConfigSpec(kv_heads=2, head_dim=8, layers=n).build_config(limits) for n in (2, 1))
    if "gqa" in limits.unsupported:
        deep, single = (replace(config, num_key_value_heads=config.num_attention_heads) for config in (deep, single))
    rng, shift = create_rng(seed, "laws"), min(101, (limits.max_len or 1 << 30) // 2)
    return [
        build_cache_property(deep, limits, rng, 2, [3, 1, 4, 1]),
        build_causality_property(deep, limits, rng, 5, 4),
        build_batch_property(deep, limits, rng, 3, 2, 7),
        build_grouping_property(deep, limits, rng, 7),
        build_scale_property(deep, limits, rng, 3),
        build_position_property(single, limits, rng, 8, shift),
        build_length_property(single, limits, rng, shift),
    ]

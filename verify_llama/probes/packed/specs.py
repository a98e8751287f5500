"""The registry's probes, selected and resized for one checkpoint. The order is the registry's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from llama_impl.config import Config
from verify_llama.contract.calls import CallSequence
from verify_llama.probes.inputs import InputGenerator, generate_sink_pairs, make_calls, make_segmented_calls, make_steps
from verify_llama.probes.packed.amplifiers import SCORE_LEVELS, ScoreLevelsSpec, SlowPairsSpec
from verify_llama.probes.plan import PROBE_SPECS
from verify_llama.probes.spec import CACHE, CHUNKS, ProbeSpec
from verify_llama.probes.weights import (
    FFN,
    FIRST_TOKEN,
    HEAD_ONLY,
    MASKED_ROPE,
    MASKED_TOKEN,
    ROPE,
    SCORES,
    VALUES,
    ZERO_TOKEN,
    WeightSpec,
)

DEFAULT_MAX_LEN = 2100
WINDOW_MARGIN = 24  # the tokens that a probe needs beyond a sliding window
MAX_CHUNK = 260  # the logits of one call have MAX_CHUNK * vocab_size values
# The head also reads the embedding's channels, so the mean of thousands of values needs a large gain to dominate.
EVERY_KEY = replace(VALUES, gain=256.0)
TINY_FFN = replace(FFN, embedding_distribution="tiny")
# Each layer before the last has its own channels for these. The rest are in the last layer alone.
EARLY_LAYER_WEIGHTS = (ROPE, FFN, EVERY_KEY, TINY_FFN)
SHORT = make_calls([16])
# A compiling subject pays for each batch size, so all probes share these five.
_SHAPES = ([1, 1, 2], [3, 1, 4, 1], [2, 1, 1], [2, 1], [33, 1, 64, 1])
SMALL_CALL_SHAPES = make_calls(*_SHAPES, batch=[1, 3, 7, 33, 1])
LARGE_CALL_SHAPES = make_calls(*_SHAPES, [129], batch=[1, 3, 7, 33, 1, 17])  # 2,193 rows: no multiple of a tile


def _select(name: str, inputs: InputGenerator | None = None, /, **changes: Any) -> ProbeSpec:
    """A registry probe. `changes` are fields of its ProbeSpec or of its WeightSpec."""
    spec = PROBE_SPECS[name]
    assert isinstance(spec, ProbeSpec)
    weight_changes = {key: changes.pop(key) for key in list(changes) if hasattr(spec.weight_spec, key)}
    weights = replace(changes.pop("weight_spec", spec.weight_spec), **weight_changes)
    return replace(spec, inputs=inputs or spec.inputs, weight_spec=weights, **changes)


def split_chunks(length: int, step_count: int = 0) -> list[int]:
    """Prefill `length` tokens in bounded chunks, the last `step_count` of them in single steps."""
    full_count, remainder = divmod(length - step_count, MAX_CHUNK)
    return [*[MAX_CHUNK] * full_count, *[remainder] * bool(remainder), *make_steps(step_count)]


def _generate_repeated_tokens(length: int) -> InputGenerator:
    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        (sequence,) = make_calls(split_chunks(length, 1), batch=1)(config, rng)
        return [replace(sequence, tokens=FIRST_TOKEN + sequence.tokens % 3)]

    return generate_inputs


def _generate_zero_tokens(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    return [CallSequence.from_tokens(np.full((3, 4), ZERO_TOKEN), [2, 1, 1])]


def _generate_sink_pairs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    return [replace(sequence, tokens=sequence.tokens[:7]) for sequence in generate_sink_pairs(config, rng)]


def _generate_ascending_levels(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    return [CallSequence.from_tokens(np.arange(len(SCORE_LEVELS)).repeat(3)[None])]


def _cross_window(window: int, last_chunks: Sequence[int]) -> InputGenerator:
    """A few tokens leave the window one by one. All later ones are zero, so each departure changes much."""

    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        prefix_length = max(window - 4, 1)
        tokens = np.full((1, prefix_length + sum(last_chunks)), ZERO_TOKEN)
        count = min(sum(last_chunks), tokens.shape[1])
        tokens[0, :count] = rng.integers(FIRST_TOKEN, config.vocab_size, count)
        chunk_sizes = [*split_chunks(prefix_length), *last_chunks] if len(last_chunks) > 1 else ()
        return [CallSequence.from_tokens(tokens, chunk_sizes, np.arange(prefix_length, tokens.shape[1]))]

    return generate_inputs


def _scatter_tokens(length: int) -> InputGenerator:
    """Tokens spread over the context between masked ones, which the oracle need not compute."""

    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        late_positions = np.arange(length - 12, length)
        positions = np.union1d(rng.integers(0, length, 160), [0, *late_positions])
        tokens = np.full((1, length), MASKED_TOKEN)
        tokens[0, positions] = rng.integers(FIRST_TOKEN, config.vocab_size, len(positions))
        sequence = CallSequence.from_tokens(tokens, split_chunks(length, 4), np.union1d(positions[::8], late_positions))
        return [replace(sequence, masked_token=MASKED_TOKEN)]

    return generate_inputs


def list_window_specs(window: int, name: str = "window", **changes: Any) -> list[ProbeSpec]:
    return [
        ProbeSpec(f"{name}{suffix}", component, f"{description} across a window of {window:,}", EVERY_KEY,
                  inputs=_cross_window(window, chunks), requires=requires, **changes)
        for suffix, component, description, chunks, requires in (
            ("", "attention", "a prefill", [WINDOW_MARGIN], ()),
            ("-steps", "kv_cache", "single steps", make_steps(WINDOW_MARGIN), CACHE),
            ("-chunks", "kv_cache", "chunks", [3, 2, 7, 1, 11], CHUNKS),
        )
    ]  # fmt: skip


def list_specs(config: Config, max_len: int = DEFAULT_MAX_LEN) -> list[ProbeSpec]:
    """The probes for sequences of up to `max_len` tokens. Their weights depend on neither argument."""
    length = min(max_len, DEFAULT_MAX_LEN)
    long_calls = make_calls(split_chunks(length, 6), batch=1)
    window = config.layers[-1].sliding_window
    has_biases = config.attention_bias or config.qkv_bias
    has_unbounded_scores = not (config.qk_norm or config.attn_logit_softcapping)
    # fmt: off
    return [
        _select("head", SHORT),
        _select("head-hot", SHORT, logit_std=8.0, description="logits near 30"),
        _select("head-shapes", SMALL_CALL_SHAPES),
        *[_select("values-bias", _generate_zero_tokens, weight_spec=EVERY_KEY)] * has_biases,
        *[_select("ffn-bias", _generate_zero_tokens, weight_spec=EVERY_KEY)] * config.mlp_bias,
        *(_select(name, SHORT) for name in ("norm", "norm-tiny", "norm-spiky")),
        *(_select(name, SHORT) for name in ("ffn", "ffn-cold", "ffn-warm", "ffn-hot")),
        _select("ffn-size", SHORT, disjoint_channels=False, gain=1.0),
        _select("ffn-shapes", LARGE_CALL_SHAPES),
        _select("values", SHORT),
        _select("values-size", SHORT, disjoint_channels=False, gain=2.0),
        *(_select(name, SHORT) for name in ("scores", "scores-sharp", "scores-high", "scores-low")),
        _select("scores-scale", _generate_sink_pairs, disjoint_channels=False, gain=64.0),
        _select("scores-high", SHORT, name="scores-overflow", score_offset=96, description="every score near 96"),
        *(_select(name, SHORT) for name in ("norm-ffn", "norm-ffn-tiny", "norm-attention", "norm-attention-tiny")),
        _select("residual", SHORT),
        _select("rope"),
        *[_select("scores-range", _generate_ascending_levels, weight_spec=ScoreLevelsSpec())] * has_unbounded_scores,
        _select("history", make_calls([min(530, length)], batch=1), weight_spec=EVERY_KEY),
        _select("history-sharp", make_calls([min(300, length)], batch=1), weight_spec=SCORES),
        *(_select(name) for name in ("cache-steps", "cache-from-one", "cache-chunks")),
        _select("cache-reuse", make_calls([20, 1, 1], [4, 1, 1], [9, 1, 1], [9, 1, 1], batch=[3, 1, 3, 3])),
        _select("cache-prefix", weight_spec=VALUES),
        _select("cache-sharp"),
        *(list_window_specs(window) if window and window + WINDOW_MARGIN <= max_len else ()),
        _select("rope-steps"),
        _select("rope-reuse"),
        _select("cache-pages", weight_spec=EVERY_KEY),
        _select("values-shapes", LARGE_CALL_SHAPES),
        _select("rope-shapes", SMALL_CALL_SHAPES),
        _select("cache-long", long_calls, weight_spec=EVERY_KEY, description=f"every key of {length:,}"),
        _select("history-sum", _generate_repeated_tokens(length), description=f"{length:,} values that do not cancel"),
        _select("rope-long", long_calls, description=f"positions up to {length - 1:,}"),
        _select("rope-slow", long_calls, description=f"the slow pairs, over {length:,} tokens"),
        # float32 needs no amplification, and would show the absolute error of a fast sine.
        *[ProbeSpec("rope-slowest", "rope", f"the slowest pairs, amplified, over {length:,} tokens",
                    SlowPairsSpec(gain=64.0, length=DEFAULT_MAX_LEN), dtypes=("bfloat16", "float16"),
                    inputs=make_segmented_calls(split_chunks(length, 6)),
                    requires=("wide_accumulator",))] * has_unbounded_scores,
        *[ProbeSpec("rope-context", "rope", f"positions up to {max_len - 1:,}", MASKED_ROPE,
                    inputs=_scatter_tokens(max_len))] * (max_len > length),
        *_list_layer_specs(config, max_len),
        *map(_select, ("cache-rollback", "rope-rollback", "cache-ragged", "rope-ragged")),
        _select("padded-values"),
        _select("padded-rope"),
        _select("whole", make_calls([16, 1, 1, 5, 1]), weight_spec=HEAD_ONLY,
                description="tokens from the whole vocabulary, with every weight active"),
    ]
    # fmt: on


def _list_layer_specs(config: Config, max_len: int) -> list[ProbeSpec]:
    """One sequence for each layer. `plan.py` maps it to that layer's tokens."""
    layer_count = config.num_hidden_layers

    def select(name: str, weights: WeightSpec, chunk_sizes: Sequence[int]) -> ProbeSpec:
        inputs, description = make_calls(chunk_sizes, batch=1), f"each of {layer_count} layers alone"
        return _select(name, inputs, weight_spec=weights, isolates_layers=True, description=description)

    windows = {layer.sliding_window for layer in config.layers[:-1]} - {None}
    specs = [
        select("layers-ffn", FFN, [12, 1, 1]),
        select("layers-attention", EVERY_KEY, [20]),
        select("layers-norm", TINY_FFN, [16]),
        select("layers-rope", ROPE, [min(200, max_len)]),
        select("layers-cache", ROPE, [4, 1, 1, 3, 1]),
        *(
            replace(spec, weight_spec=replace(EVERY_KEY, isolates_layers=True))
            for window in windows
            if window and window + WINDOW_MARGIN <= max_len
            for spec in list_window_specs(window, "layers-window")[:2]
        ),
    ]
    return specs if layer_count > 1 else []

"""The packed probes of features beyond plain LLaMA. A config gets only those of the features that it has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from llama_impl.config import ORIGINAL_LENGTH, SIZE_LIMITS, Config
from verify_llama.contract.calls import CallSequence
from verify_llama.probes.inputs import InputGenerator, make_calls, make_steps
from verify_llama.probes.packed.family_weights import TinyHeadsSpec
from verify_llama.probes.packed.specs import (
    MAX_CHUNK,
    SHORT,
    WINDOW_MARGIN,
    list_specs,
    list_window_specs,
    split_chunks,
)
from verify_llama.probes.spec import CACHE, ProbeSpec
from verify_llama.probes.weights import FFN, ROPE, VALUES, WeightSpec

EXTENSION_LENGTH = 96  # the tokens that a probe needs beyond the length at which RoPE's frequencies change
EXPERT_TOKEN_COUNT = 120  # a slot's first tokens, which together select every expert
# Thousands of zero keys take most of the attention, so the gain is large.
ROPE_AFTER_ZEROS = replace(ROPE, embedding_distribution="zero_token", gain=256.0)
STEPS = make_calls([6, *make_steps(8)])

Insertion = tuple[str, ProbeSpec]  # the name of the probe that it follows, and a spec


def get_switch_length(config: Config) -> int | None:
    """The length past which RoPE's frequencies change, under longrope and dynamic scaling."""
    if config.rope_type == "longrope":
        return config["rope_scaling"][ORIGINAL_LENGTH]
    return config.max_position_embeddings if config.rope_type == "dynamic" else None


def list_all_specs(config: Config, max_len: int) -> list[ProbeSpec]:
    """LLaMA's probes and those of the config's other features, most isolated first."""
    specs = {spec.name: spec for spec in list_specs(config, max_len)}
    # Implementations differ in what happens to cached keys at the switch, so LLaMA's probes end before it.
    specs |= {spec.name: spec for spec in list_specs(config, min(max_len, get_switch_length(config) or max_len))}
    ordered = list(specs.values())
    for predecessor, spec in reversed(list(_iter_insertions(config, max_len))):
        if spec.name not in specs:
            ordered.insert(ordered.index(specs[predecessor]) + 1, spec)
    return ordered


def list_family_weight_specs(config: Config) -> list[WeightSpec]:
    insertions = _iter_insertions(config, SIZE_LIMITS["max_position_embeddings"])
    return [replace(spec.weight_spec, isolates_layers=False) for _, spec in insertions]


def _iter_insertions(config: Config, max_len: int) -> Iterator[Insertion]:
    # fmt: off
    if cap := config.final_logit_softcapping:
        yield "head-hot", ProbeSpec("head-softcap", "lm_head", f"logits around the cap of {cap:g}",
                                    WeightSpec(logit_std=cap), inputs=STEPS, role="large_logits")
    if cap := config.attn_logit_softcapping:
        high, low = WeightSpec(score_std=6.0, score_offset=1.25 * cap), WeightSpec(score_std=2.0, score_offset=-3 * cap)
        yield "scores-low", ProbeSpec("scores-softcap", "attention", f"scores past the cap of {cap:g}", high,
                                      inputs=SHORT)
        yield "scores-low", ProbeSpec("scores-softcap-low", "attention", "the mask, with scores at the negative cap",
                                      low, inputs=SHORT)
        yield "cache-sharp", ProbeSpec("cache-softcap", "kv_cache", "the cap on scores, in single steps", high,
                                       inputs=STEPS, requires=CACHE)
    if config.qk_norm:
        yield "scores-low", ProbeSpec("scores-tiny-heads", "attention", "Q/K norms of heads near sqrt(eps)",
                                      TinyHeadsSpec(score_std=4.0), inputs=SHORT)
    if config.output_norms:
        gain = math.sqrt(float(f"{config.rms_norm_eps:.4g}"))
        for sublayer, weights in (("ffn", FFN), ("attention", VALUES)):
            yield "norm-attention-tiny", ProbeSpec(f"norm-{sublayer}-output", "norm",
                                                   f"the norm after {sublayer}: rows near sqrt(eps)",
                                                   replace(weights, gain=gain), inputs=SHORT)
    if config.layers[-1].expert_count:
        yield "ffn-size", ProbeSpec("ffn-experts", "ffn", "every expert", FFN, inputs=_generate_expert_tokens)
        yield "ffn-size", ProbeSpec("ffn-experts-skewed", "ffn", "a call whose tokens all select the same experts",
                                    FFN, inputs=_generate_one_token)
    if config.num_hidden_layers > 1:
        if any(layer.expert_count for layer in config.layers[:-1]):
            yield "layers-ffn", ProbeSpec("layers-experts", "ffn", "every expert of each layer",
                                          replace(FFN, isolates_layers=True), inputs=_generate_expert_tokens)
        has_mixed_windows = len({layer.sliding_window for layer in config.layers}) > 1
        if has_mixed_windows and config["sliding_window"] + WINDOW_MARGIN <= max_len:
            for spec in list_window_specs(config["sliding_window"], "layers-window"):
                weights = replace(spec.weight_spec, isolates_layers=True)
                yield "layers-cache", replace(spec, weight_spec=weights)
    # fmt: on
    if (length := get_switch_length(config)) and length + EXTENSION_LENGTH <= max_len:
        yield from (("rope-slow", spec) for spec in _list_switch_specs(config.rope_type, length, max_len))


def _list_switch_specs(rope_type: str, switch_length: int, max_len: int) -> Iterator[ProbeSpec]:
    def create_spec(name: str, description: str, *calls: tuple[int, Sequence[int]]) -> ProbeSpec:
        return ProbeSpec(name, "rope", description, ROPE_AFTER_ZEROS, inputs=_make_calls_after_zeros(calls))

    if rope_type == "dynamic":  # the frequencies change with each call, so only the last may have nonzero keys
        description = f"dynamic scaling at {max_len:,} tokens"
        yield create_spec("rope-dynamic", description, (max_len, [EXTENSION_LENGTH]))
        yield create_spec("rope-dynamic-step", f"{description}, in a single step", (max_len, [1]))
        return
    chunk_sizes = [EXTENSION_LENGTH - 6, *make_steps(6)]
    yield create_spec("rope-long-factor", f"longrope past {switch_length:,} tokens", (max_len, chunk_sizes))
    chunk_sizes = [min(EXTENSION_LENGTH, switch_length - 1)]
    description = f"longrope in calls that end at {switch_length:,} and at {switch_length + 1:,} tokens"
    yield create_spec("rope-switch", description, (switch_length, chunk_sizes), (switch_length + 1, chunk_sizes))


def _make_calls_after_zeros(calls: Sequence[tuple[int, Sequence[int]]]) -> InputGenerator:
    """For each (length, last chunk sizes): one token, tokens with a zero embedding, and then those chunks.

    Rotation changes neither a key at position 0 nor a zero key, so it does not matter how earlier keys were rotated.
    """

    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        sequences = []
        for length, last_chunks in calls:
            start = length - sum(last_chunks)
            tokens = rng.integers(1, config.vocab_size, (1, length))
            tokens[:, 1:start] = 0
            # A short first call resets an implementation that keeps the frequencies of the longest input.
            chunk_sizes = [1, *split_chunks(start - 1), *last_chunks]
            sequences.append(CallSequence.from_tokens(tokens, chunk_sizes, np.arange(start, length)))
        return sequences

    return generate_inputs


def _generate_expert_tokens(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    return [CallSequence.from_tokens(np.arange(min(config.vocab_size, EXPERT_TOKEN_COUNT))[None])]


def _generate_one_token(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    return [CallSequence.from_tokens(np.full((1, MAX_CHUNK), rng.integers(config.vocab_size)))]

"""Probes of attention, RoPE and the cache at the batch, chunk and context sizes that select other kernels."""

from dataclasses import replace

from verify_llama.probes.configs import (
    DEFAULT,
    MANY_TOKENS,
    ODD,
    ONE_HEAD,
    SMALL,
    SMALL_GROUPED,
    TINY,
    UNROTATED_THETA,
    with_options,
)
from verify_llama.probes.inputs import (
    EVERY_CALL_SHAPE,
    EVERY_ROW_COUNT,
    IRREGULAR_CHUNKS,
    generate_batch_with_shared_prefix,
    generate_few_distinct_tokens,
    generate_many_rows,
    make_calls,
    make_segmented_calls,
    make_steps,
    make_tiled_calls,
)
from verify_llama.probes.spec import CACHE, CHUNKS, ProbeSpec
from verify_llama.probes.weights import EVERY_KEY, ROPE, SCORES, SLOW_ROPE, VALUES, WeightSpec

LONG = [1022, *make_steps(4), 1020, *make_steps(4), 1040, 1000, *make_steps(6)]

# fmt: off
CALL_SHAPES = [
    *(
        ProbeSpec(f"{name}-shapes", component, f"{description}, in calls of many shapes", weight_spec, config_spec,
                  EVERY_CALL_SHAPE)
        for name, component, description, weight_spec, config_spec in (
            ("values", "attention", "uniform attention", VALUES, SMALL_GROUPED),
            ("rope", "rope", "RoPE", ROPE, SMALL),
            ("bias", "attention", "attention with biases", ROPE, with_options(SMALL, attention_bias=True)),
        )
    ),
    ProbeSpec("norm-spiky-steps", "norm", "outliers, in single steps",
              WeightSpec("outliers", score_std=0, gate_std=1.5, gain=200.0), DEFAULT, make_calls([1, 1, 1], batch=8)),
    ProbeSpec("norm-eps-steps", "norm", "a large eps, in single steps",
              WeightSpec("tiny", score_std=0, gate_std=1.5, gain=0.05), with_options(rms_norm_eps=2e-3),
              make_calls([1, 1, 1], batch=8)),
    ProbeSpec("norm-ffn-rows", "norm", "the norm before the FFN, in a large batch and in a long sequence",
              WeightSpec("varied", varied_norms=True, gate_std=1.5), TINY, generate_many_rows),
    ProbeSpec("values-row-counts", "attention", "uniform attention, at every small row count and batch size", VALUES,
              ODD, EVERY_ROW_COUNT),
    ProbeSpec("scores-shared-prefix", "attention", "decoding a batch whose rows share a prefix", SCORES, SMALL,
              generate_batch_with_shared_prefix, requires=CACHE),
    ProbeSpec("window-tiles", "attention", "unaligned chunks across a window of 100", replace(EVERY_KEY, score_std=0),
              with_options(MANY_TOKENS, sliding_window=100), make_calls([130, 37, 53, 21, 70, 1], batch=1),
              requires=CHUNKS),
    *(
        ProbeSpec(f"{name}-irregular", component, "long runs of steps, recurring chunk sizes and unaligned chunks",
                  weight_spec, SMALL, make_calls(IRREGULAR_CHUNKS, batch=1), requires=CACHE)
        for name, component, weight_spec in (("cache", "kv_cache", VALUES), ("rope", "rope", ROPE))
    ),
    ProbeSpec("scores-rows", "attention", "a batch of 67 with 259 tokens each", SCORES,
              with_options(TINY, rope_theta=UNROTATED_THETA), make_tiled_calls(67, [259])),
    ProbeSpec("rope-rows", "rope", "a batch of 67 with 259 tokens each", ROPE, TINY, make_tiled_calls(67, [259])),
    ProbeSpec("cache-many-tokens", "kv_cache", "67,860 cached tokens in a batch of 261", SCORES,
              with_options(TINY, rope_theta=UNROTATED_THETA), make_tiled_calls(261, [131, 127, 1, 1]), requires=CACHE),
]

LONG_CONTEXT = [
    ProbeSpec("history-long", "attention", "every key of 4,096", replace(EVERY_KEY, score_std=0),
              replace(MANY_TOKENS, heads=1), make_calls([4096], batch=1)),
    ProbeSpec("history-sum", "attention", "4,096 values that do not cancel", VALUES, ONE_HEAD,
              generate_few_distinct_tokens, dtypes=("bfloat16", "float16"), requires=("wide_accumulator",)),
    ProbeSpec("cache-long", "kv_cache", "decoding up to position 4,095", replace(EVERY_KEY, score_std=0),
              replace(MANY_TOKENS, heads=1), make_calls(LONG, batch=1), requires=CACHE),
    ProbeSpec("scores-longer", "attention", "scores over 4,096 keys, without RoPE", SCORES,
              with_options(TINY, rope_theta=UNROTATED_THETA), make_calls(LONG, batch=1)),
    ProbeSpec("rope-long", "rope", "positions up to 4,095", ROPE, ONE_HEAD, make_calls(LONG, batch=2)),
    ProbeSpec("rope-longer", "rope", "positions past 8,192", ROPE,
              with_options(ONE_HEAD, max_position_embeddings=16384), make_calls([*[1040] * 8, 1, 1], batch=1)),
    ProbeSpec("cache-longest", "kv_cache", "decoding over 16,900 keys", replace(SLOW_ROPE, gain=64.0),
              with_options(ONE_HEAD, max_position_embeddings=32768),
              make_segmented_calls([*[260] * 65, *make_steps(8)]), requires=CACHE),
]
# fmt: on

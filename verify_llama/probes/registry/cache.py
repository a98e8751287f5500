"""Probes of cached decoding."""

from dataclasses import replace

from verify_llama.probes.configs import (
    CUSTOM_HEAD_DIM,
    GROUPED,
    LARGE_GROUP,
    MANY_TOKENS,
    ODD,
    ONE_HEAD,
    SMALL,
    SMALL_GROUPED,
    WINDOW,
    ConfigSpec,
    with_options,
)
from verify_llama.probes.inputs import (
    generate_ragged_calls,
    generate_shared_prefixes,
    make_ascending_levels,
    make_calls,
    make_rollback_calls,
    make_steps,
)
from verify_llama.probes.spec import CACHE, CHUNKS, ProbeSpec
from verify_llama.probes.weights import EVERY_KEY, ROPE, SCORES, VALUES, WeightSpec

PAGES = [size for chunk in (14, 12, 28, 60, 124, 252) for size in (chunk, *make_steps(4))]

# fmt: off
DECODE = [
    ProbeSpec("cache-steps", "kv_cache", "a prefill, then single steps", SCORES,
              inputs=make_calls([5, *make_steps(19)]), requires=CACHE),
    ProbeSpec("cache-from-one", "kv_cache", "single steps from the first token", SCORES, GROUPED,
              make_calls(make_steps(12), batch=1), requires=CACHE),
    ProbeSpec("cache-chunks", "kv_cache", "chunks on a non-empty cache", SCORES, GROUPED,
              make_calls([3, 2, 7, 1, 1, 5, 5]), requires=CHUNKS),
    ProbeSpec("cache-reuse", "kv_cache", "new sequences of other lengths and batch sizes", SCORES,
              inputs=make_calls([20, 1, 1], [4, 1, 1], [1, 1, 1], [9, 1, 1], [9, 1, 1], [23],
                  batch=[3, 1, 2, 5, 5, 2])),
    ProbeSpec("cache-prefix", "kv_cache", "new sequences that repeat parts of earlier ones",
              WeightSpec(score_std=0, gain=2.0), ConfigSpec(heads=2, layers=2, ffn=32, vocab=64),
                  generate_shared_prefixes),
    ProbeSpec("cache-many-steps", "kv_cache", "140 steps in a row", EVERY_KEY, MANY_TOKENS,
              make_calls([3, *make_steps(140)], batch=2), requires=CACHE),
    ProbeSpec("cache-huge", "kv_cache", "scores from -6,000 to 6,000 in single steps",
              WeightSpec(score_std=0, max_score_product=24000.0),
                  inputs=make_ascending_levels([1, 1, 1, 9, 1, 1, 12, *make_steps(14)]), requires=CACHE),
    ProbeSpec("cache-sharp", "kv_cache", "large keys", WeightSpec(score_std=2.0, score_offset=25), SMALL,
              make_calls([8, *make_steps(8)]), requires=CACHE),
    ProbeSpec("window-steps", "kv_cache", "single steps past a window of 7", SCORES, WINDOW,
              make_calls([5, *make_steps(19)], [3, 1, 1]), requires=CACHE),
    ProbeSpec("window-chunks", "kv_cache", "chunks across a window of 7", SCORES, WINDOW,
              make_calls([6, 2, 3, 1, 5, 7], [7, 1, 4, 4]), requires=CHUNKS),
    ProbeSpec("window-overflow", "kv_cache", "calls longer than the window", SCORES, WINDOW,
              make_calls([10, 1, 1, 9, 1, 1]), requires=CACHE),
    ProbeSpec("rope-steps", "rope", "positions in cached decoding", ROPE, GROUPED,
              make_calls([5, *make_steps(6), 4, 6, 1, 1]), requires=CACHE),
    *(
        ProbeSpec(f"steps-{name}", "attention", f"cached decoding with {description}", ROPE, config_spec,
                  make_calls([9, 1, 1, 4, 1], [1, 1, 1], batch=[2, 1]), requires=CACHE)
        for name, description, config_spec in (
            ("large-group", "34 query heads over 2", LARGE_GROUP),
            ("many-groups", "33 query heads over 11", replace(LARGE_GROUP, heads=33, kv_heads=11)),
            ("one-group", "multi-query attention", ConfigSpec(heads=12, kv_heads=1, head_dim=8, ffn=32)),
            ("odd", "heads of 14", ODD),
            ("80", "heads of 80", ConfigSpec(heads=2, head_dim=80, ffn=32)),
            ("256", "heads of 256", ConfigSpec(heads=1, head_dim=256, ffn=32)),
            ("own-size", "a custom head_dim", CUSTOM_HEAD_DIM),
        )
    ),
    ProbeSpec("rope-reuse", "rope", "positions after a cache reset", ROPE, SMALL,
              make_calls([12, 1, 1], [5, 1, 1], [17])),
    ProbeSpec("rope-window", "rope", "positions past a window", ROPE, WINDOW, make_calls([5, *make_steps(15)]),
              requires=CACHE),
    ProbeSpec("cache-pages", "kv_cache", "steps across each power of two", EVERY_KEY, MANY_TOKENS,
              make_calls(PAGES, batch=1), requires=CACHE),
    ProbeSpec("cache-split", "kv_cache", "steps over many keys with peaked scores", WeightSpec(score_std=3.0), SMALL,
              make_calls([130, 1, 1, 390, 1, 1, 520, 1, 1, 1], batch=2), requires=CACHE),
    ProbeSpec("cache-split-grouped", "kv_cache", "grouped heads over many keys", WeightSpec(score_std=3.0),
              SMALL_GROUPED, make_calls([300, 1, 1, 260, 1, 1], batch=2), requires=CACHE),
    ProbeSpec("cache-split-128", "kv_cache", "heads of 128 over many keys", WeightSpec(score_std=3.0),
              ConfigSpec(heads=2, kv_heads=1, head_dim=128, ffn=32), make_calls([270, 1, 1, 17, 1], batch=1),
                  requires=CACHE),
    ProbeSpec("window-unreached", "kv_cache", "a window longer than the sequence", SCORES,
              with_options(SMALL, sliding_window=4096), make_calls([9, 1, 1, 4, 1]), requires=CACHE),
    ProbeSpec("window-pages", "kv_cache", "a window of 32, wrapped many times", EVERY_KEY,
              with_options(MANY_TOKENS, sliding_window=32),
                  make_calls([30, *make_steps(4), 28, *make_steps(4), 16, 16, 28, *make_steps(4)], batch=2),
                      requires=CACHE),
    ProbeSpec("window-offsets", "kv_cache", "the window's edge at every offset in a tile", VALUES,
              with_options(ONE_HEAD, sliding_window=21), make_calls([20, *make_steps(130)], [3] * 72, batch=1),
                  requires=CACHE),
    *(
        ProbeSpec(f"window-{size}", "attention", "a window that ends at the edge of a tile",
                  replace(EVERY_KEY, score_std=0), with_options(replace(MANY_TOKENS, heads=1), sliding_window=size),
                      make_calls([400], batch=1))
        for size in (127, 128, 129, 130)
    ),
    ProbeSpec("window-long", "attention", "a window of 1,030", EVERY_KEY,
              with_options(MANY_TOKENS, sliding_window=1030), make_calls([1028, *make_steps(4), 600, 1, 1], batch=1)),
]
ROLLBACK, RAGGED = (*CACHE, "rollback"), (*CACHE, "ragged_batches")
ENGINE_CALLS = [
    ProbeSpec("cache-rollback", "kv_cache", "rejected draft tokens", SCORES, GROUPED,
              make_rollback_calls([5, 1, 1, 3, 1, 2, 1, 1, 9], 4), requires=ROLLBACK),
    ProbeSpec("rope-rollback", "rope", "positions after a rollback", ROPE, GROUPED,
              make_rollback_calls([14, 1, 1, 1, 13, 1, 1, 1, 6], 5), requires=ROLLBACK),
    ProbeSpec("window-rollback", "kv_cache", "draft tokens that pass a window of 7", SCORES, WINDOW,
              make_rollback_calls([5, 1, 1, 3, 1, 2, 1, 1, 9], 4), requires=ROLLBACK),
    ProbeSpec("cache-ragged", "kv_cache", "sequences of different lengths in one batch", SCORES, GROUPED,
              generate_ragged_calls, requires=RAGGED),
    ProbeSpec("rope-ragged", "rope", "sequences at different positions in one batch", ROPE, GROUPED,
              generate_ragged_calls, requires=RAGGED),
    ProbeSpec("window-ragged", "kv_cache", "a window of 7 at different positions in one batch", SCORES, WINDOW,
              generate_ragged_calls, requires=RAGGED),
]
# fmt: on

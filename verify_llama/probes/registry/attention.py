"""Probes of attention in prefill: mask, values and scores."""

from dataclasses import replace

from verify_llama.probes.configs import (
    ALIGNED,
    CUSTOM_HEAD_DIM,
    GROUPED,
    LARGE_GROUP,
    MANY_TOKENS,
    ODD,
    SMALL,
    UNROTATED_THETA,
    WINDOW,
    ConfigSpec,
    with_options,
)
from verify_llama.probes.inputs import (
    generate_sink_pairs,
    make_ascending_levels,
    make_calls,
    make_padded_calls,
    make_steps,
)
from verify_llama.probes.spec import WIDE_EXPONENT_DTYPES, ProbeSpec
from verify_llama.probes.weights import EVERY_KEY, ROPE, SCORE_SCALE, SCORES, VALUES, WeightSpec

# fmt: off
UNROTATED = [
    ProbeSpec("values", "attention", "uniform attention: the mask and the values", VALUES, role="basic"),
    ProbeSpec("values-size", "attention", "the scale of its output",
              WeightSpec(score_std=0, disjoint_channels=True, gain=0.125), role="output_scale"),
    ProbeSpec("values-grouped", "attention", "6 query heads over 2", VALUES, GROUPED),
    ProbeSpec("values-bias", "attention", "value and output biases", VALUES, with_options(attention_bias=True)),
    ProbeSpec("values-bias-grouped", "attention", "biases of grouped heads", VALUES,
              with_options(GROUPED, attention_bias=True)),
    ProbeSpec("scores", "attention", "scores that barely depend on RoPE", SCORES, role="basic"),
    ProbeSpec("scores-sharp", "attention", "peaked attention", WeightSpec(score_std=8.0)),
    ProbeSpec("scores-high", "attention", "every score near 25", WeightSpec(score_std=2.0, score_offset=25)),
    ProbeSpec("scores-low", "attention", "every score near -25", WeightSpec(score_std=2.0, score_offset=-25)),
    ProbeSpec("scores-huge", "attention", "scores from -6,000 to 6,000",
              WeightSpec(score_std=0, max_score_product=24000.0), inputs=make_ascending_levels()),
    ProbeSpec("scores-range", "attention", "products past float16's range",
              WeightSpec(score_std=0, max_score_product=80000.0), inputs=make_ascending_levels(),
              dtypes=WIDE_EXPONENT_DTYPES),
    ProbeSpec("scores-grouped", "attention", "6 query heads over 2", SCORES, GROUPED),
    ProbeSpec("scores-many-groups", "attention", "36 query heads over 4", SCORES,
              ConfigSpec(heads=36, kv_heads=4, head_dim=8, ffn=64), make_calls([12], batch=2)),
    ProbeSpec("scores-large-group", "attention", "34 query heads over 2", SCORES, LARGE_GROUP,
              make_calls([12], batch=2)),
    ProbeSpec("scores-one-group", "attention", "multi-query attention", SCORES, ConfigSpec(kv_heads=1)),
    ProbeSpec("scores-odd", "attention", "unaligned sizes", SCORES, ODD),
    ProbeSpec("scores-aligned", "attention", "heads of 128", SCORES, ALIGNED, make_calls([16], batch=4)),
    ProbeSpec("scores-own-size", "attention", "a custom head_dim", SCORES, CUSTOM_HEAD_DIM),
    ProbeSpec("scores-batch", "attention", "a batch of 17", SCORES, SMALL, make_calls([6], batch=17)),
    ProbeSpec("window", "attention", "a window of 7", VALUES, WINDOW),
]

# These precede RoPE's probes of the same lengths and head sizes, and do not depend on RoPE.
LONG_UNROTATED = [
    ProbeSpec(f"scores-long{suffix}", "attention", f"scores over {length:,} keys with heads of {size}, without RoPE",
              SCORES, with_options(ConfigSpec(heads=heads, head_dim=size, ffn=32), rope_theta=UNROTATED_THETA),
              make_calls([length], batch=1))
    for suffix, heads, size, length in (("", 2, 16, 1100), ("-128", 1, 128, 700))
] + [
    # With a single channel, the rounding of the two largest keys would decide every row's error.
    ProbeSpec("scores-long-sharp", "attention", "a running maximum that jumps between tiles of keys, without RoPE",
              WeightSpec(score_std=12.0, rope_pairs="slow"), with_options(SMALL, rope_theta=1e14),
              make_calls([400], batch=1)),
]

ROTATED = [
    ProbeSpec("scores-scale", "attention", "the scale of the scores, against an attention sink", SCORE_SCALE,
              ConfigSpec(heads=8, head_dim=64, ffn=32), generate_sink_pairs),
    ProbeSpec("scores-bias", "attention", "query and key biases", ROPE, with_options(attention_bias=True)),
    ProbeSpec("history", "attention", "every key of 530", EVERY_KEY, MANY_TOKENS, make_calls([530], batch=1)),
    ProbeSpec("history-sharp", "attention", "a running maximum over 300 keys", WeightSpec(score_std=3.0), SMALL,
              make_calls([300], batch=1)),
    ProbeSpec("window-wide", "attention", "a window of 70", EVERY_KEY, with_options(MANY_TOKENS, sliding_window=70),
              make_calls([200], batch=1)),
]

PADDED = [
    ProbeSpec("padded-values", "attention", "left padding", VALUES, inputs=make_padded_calls([14, 1, 1]),
              part="padded"),
    ProbeSpec("padded-layers", "attention", "left padding through 2 layers", replace(SCORES, gain=1.0),
              ConfigSpec(layers=2), make_padded_calls([16]), part="padded"),
    ProbeSpec("padded-window", "attention", "left padding in a window", VALUES, WINDOW,
              make_padded_calls([14, *make_steps(6)]), part="padded"),
    ProbeSpec("padded-rope", "rope", "positions under left padding", ROPE, GROUPED, make_padded_calls([14, 1, 1, 3, 1]),
              part="padded"),
]
# fmt: on

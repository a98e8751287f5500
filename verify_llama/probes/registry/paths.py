"""Probes of the head, the norm and the FFN on each path for which implementations select another kernel.

They precede all probes of attention, so a fault on one path (decode, large batch, long chunk) is located as well as a
fault in prefill.
"""

from verify_llama.probes.configs import ALIGNED, DEFAULT, ODD, SMALL, TINY, ConfigSpec, with_options
from verify_llama.probes.inputs import (
    EVERY_CALL_SHAPE,
    EVERY_ROW_COUNT,
    generate_many_rows,
    generate_recurring_tokens,
    make_calls,
    make_steps,
)
from verify_llama.probes.spec import ProbeSpec
from verify_llama.probes.weights import FFN, HEAD_ONLY, WeightSpec

# The suffix of a probe's name, the end of its description, and its inputs.
DECODE = "steps", "in a prefill and then single steps", make_calls([5, *make_steps(19)], [1, 1, 1], batch=[3, 1])
BATCHED_STEPS = "steps", "in single steps", make_calls([1, 1, 1], batch=8)
SINGLE_STEPS = "steps", "one token at a time", make_calls(make_steps(6), batch=1)
SHAPES = "shapes", "in calls of many shapes", EVERY_CALL_SHAPE
ROWS = "rows", "in a large batch and in a long sequence", generate_many_rows
ROW_COUNTS = "row-counts", "at every small row count and batch size", EVERY_ROW_COUNT
RECURRING = "recurring", "in calls that repeat earlier ones", generate_recurring_tokens
TINY_ROWS = WeightSpec("tiny", varied_norms=True)

PROBES = [
    ProbeSpec(f"{name}-{suffix}", component, f"{subject}, {path}", weight_spec, config_spec, inputs, role="path")
    for name, component, subject, weight_spec, config_spec, (suffix, path, inputs) in (
        ("head", "lm_head", "the head", HEAD_ONLY, DEFAULT, DECODE),
        ("head-hot", "lm_head", "logits in the hundreds", WeightSpec(logit_std=60), DEFAULT, BATCHED_STEPS),
        ("head-odd", "lm_head", "unaligned sizes", HEAD_ONLY, ODD, SINGLE_STEPS),
        ("head-aligned", "lm_head", "aligned widths", HEAD_ONLY, ALIGNED, SINGLE_STEPS),
        ("head-tied", "lm_head", "tied embeddings", HEAD_ONLY, with_options(tie_word_embeddings=True), SINGLE_STEPS),
        ("head", "lm_head", "the head", HEAD_ONLY, SMALL, SHAPES),
        ("head", "lm_head", "the head", HEAD_ONLY, TINY, ROWS),
        ("head", "lm_head", "the head", HEAD_ONLY, ODD, ROW_COUNTS),
        ("embedding", "embedding", "the embedding", HEAD_ONLY, TINY, RECURRING),
        ("norm", "norm", "rows of any scale and mean", WeightSpec("varied", True), DEFAULT, DECODE),
        ("norm-outliers", "norm", "outliers", WeightSpec("outliers"), DEFAULT, BATCHED_STEPS),
        ("norm-odd", "norm", "42 channels", WeightSpec("varied", True), ODD, SINGLE_STEPS),
        ("norm", "norm", "norms near sqrt(eps)", TINY_ROWS, SMALL, SHAPES),
        ("norm", "norm", "norms near sqrt(eps)", TINY_ROWS, TINY, ROWS),
        ("ffn", "ffn", "the FFN", FFN, DEFAULT, DECODE),
        ("ffn-hot", "ffn", "gates past 100", WeightSpec(gate_std=40.0, up_std=10.0), DEFAULT, BATCHED_STEPS),
        ("ffn-odd", "ffn", "unaligned sizes", FFN, ODD, SINGLE_STEPS),
        ("ffn-wide", "ffn", "4,352 units", FFN, ConfigSpec(heads=2, ffn=4352), SINGLE_STEPS),
        ("ffn-aligned", "ffn", "aligned widths", FFN, ALIGNED, SINGLE_STEPS),
        ("ffn", "ffn", "the FFN", FFN, SMALL, SHAPES),
        ("ffn-bias", "ffn", "the FFN with biases", FFN, with_options(SMALL, mlp_bias=True), SHAPES),
        ("ffn", "ffn", "the FFN", FFN, TINY, ROWS),
        ("ffn", "ffn", "the FFN", FFN, ODD, ROW_COUNTS),
        ("ffn-hot", "ffn", "gates past 100", WeightSpec(gate_std=40.0, up_std=10.0), TINY, SHAPES),
    )
]

"""Probes of residual connections, of each layer alone, and of whole models."""

from dataclasses import replace

from llama_impl.config import ORIGINAL_LENGTH
from verify_llama.probes.configs import CUSTOM_HEAD_DIM, DEEP, GROUPED, SHALLOW, TINY, ConfigSpec, with_options
from verify_llama.probes.inputs import make_calls, make_calls_by_layer, make_tiled_calls
from verify_llama.probes.spec import CACHE, ProbeSpec
from verify_llama.probes.weights import FFN, ROPE, SCORES, VALUES, WHOLE, WeightSpec


def with_isolation(weight_spec: WeightSpec) -> WeightSpec:
    return replace(weight_spec, isolates_layers=True, gain=4.0)


# fmt: off
RESIDUAL = [
    ProbeSpec("residual", "residual", "attention followed by the FFN", WeightSpec(score_std=0, gate_std=1.5, gain=1.0)),
    ProbeSpec("residual-large", "residual", "a residual in the thousands",
              WeightSpec(score_std=0, gate_std=1.5, gain=1500.0)),
]

EACH_LAYER = [
    ProbeSpec("layers-ffn", "ffn", "each of 12 layers alone", with_isolation(FFN), DEEP, make_calls_by_layer([12])),
    ProbeSpec("layers-ffn-hot", "ffn", "large gates in each of 4 layers",
              with_isolation(WeightSpec(gate_std=12.0, up_std=4.0)), SHALLOW, make_calls_by_layer([12])),
    ProbeSpec("layers-attention", "attention", "each of 12 layers alone", with_isolation(SCORES),
              replace(DEEP, kv_heads=2), make_calls_by_layer([20])),
    ProbeSpec("layers-norm", "norm", "each of 12 layers alone",
              with_isolation(WeightSpec("tiny", True, score_std=0, gate_std=1.5)), DEEP, make_calls_by_layer([12])),
    ProbeSpec("layers-norm-ffn", "norm", "the norm before the FFN in each of 12 layers",
              with_isolation(WeightSpec("tiny", True, gate_std=1.5)), replace(DEEP, ffn=64), make_calls_by_layer([12])),
    ProbeSpec("layers-rope", "rope", "each of 12 layers alone", with_isolation(ROPE), replace(DEEP, kv_heads=2),
              make_calls_by_layer([24])),
    ProbeSpec("layers-cache", "kv_cache", "each of 12 layers alone", with_isolation(SCORES), replace(DEEP, kv_heads=2),
              make_calls_by_layer([4, 1, 1, 3, 1]), requires=CACHE),
    ProbeSpec("layers-window", "attention", "a window in each of 4 layers", with_isolation(VALUES),
              with_options(SHALLOW, sliding_window=7), make_calls_by_layer([16])),
    ProbeSpec("layers-theta", "rope", "another theta in each of 4 layers, with the cache", with_isolation(ROPE),
              with_options(SHALLOW, rope_theta=310000.0), make_calls_by_layer([90, 1, 1])),
    ProbeSpec("layers-scaling", "rope", "linear scaling in each of 4 layers", with_isolation(ROPE),
              with_options(SHALLOW, rope_scaling={"rope_type": "linear", "factor": 2.5}), make_calls_by_layer([16])),
    ProbeSpec("layers-eps", "norm", "a large eps in each of 4 layers",
              with_isolation(WeightSpec("tiny", score_std=0, gate_std=1.5)), with_options(SHALLOW, rms_norm_eps=2e-3),
                  make_calls_by_layer([12])),

    ProbeSpec("layers-deep", None, "each of 40 layers alone", with_isolation(WeightSpec(score_std=0, gate_std=1.5)),
              ConfigSpec(heads=2, kv_heads=1, head_dim=80, ffn=32, layers=40), make_calls_by_layer([3, 1])),
]

WHOLE_MODEL = [
    ProbeSpec("whole", None, "3 layers with every component active", WHOLE, ConfigSpec(kv_heads=2, layers=3),
              make_calls([16, 1, 1, 5, 1], [1])),
    ProbeSpec("whole-deep", None, "34 layers", replace(WHOLE, gain=0.3), ConfigSpec(heads=2, layers=34),
              make_calls([7, 1], batch=2)),
    ProbeSpec("whole-production", None, "a layer of 1,152 channels with heads of 128", WHOLE,
              ConfigSpec(heads=9, kv_heads=3, head_dim=128, ffn=256, vocab=256), make_calls([32, 1, 1], batch=1)),
    ProbeSpec("whole-rows", None, "66,421 rows in one call: a batch of 523 with 127 tokens each", WHOLE, TINY,
              make_tiled_calls(523, [127, 1])),
    ProbeSpec("whole-uneven", None, "rows of unequal scale, some of one sign", replace(WHOLE, varied_row_scales=True),
              GROUPED),
    ProbeSpec("whole-fine", None, "weights that need all of float32", replace(WHOLE, exact=False), GROUPED,
              dtypes=("float32",)),
    ProbeSpec("whole-options", None, "biases, tying and a custom head_dim in 3 layers", WHOLE,
              with_options(replace(CUSTOM_HEAD_DIM, kv_heads=3, layers=3), attention_bias=True, mlp_bias=True,
                  tie_word_embeddings=True), make_calls([12, 1, 1])),
    ProbeSpec("whole-mistral", None, "a window with grouped heads and a custom head_dim, in 3 layers", WHOLE,
              with_options(replace(CUSTOM_HEAD_DIM, kv_heads=2, layers=3), sliding_window=8),
                  make_calls([6, 1, 1, 1, 4, 1, 5, 1])),
    ProbeSpec("whole-stretched", None, "a window, YaRN and multi-query attention together", WHOLE,
              with_options(ConfigSpec(heads=4, kv_heads=1, layers=2), sliding_window=12, tie_word_embeddings=True,
                  rope_scaling={"rope_type": "yarn", "factor": 3.0, ORIGINAL_LENGTH: 64}),
                      make_calls([10, 1, 1, 1, 9, 1, 1])),
]
# fmt: on

"""Probes of RoPE, without and with scaling."""

from dataclasses import replace
from typing import Any

from llama_impl.checkpoint.meta import LLAMA3_SCALING
from llama_impl.config import ORIGINAL_LENGTH
from verify_llama.contract.features import RopeParametersConfig
from verify_llama.probes.configs import (
    ALIGNED,
    CUSTOM_HEAD_DIM,
    GROUPED,
    ODD,
    ONE_HEAD,
    SMALL,
    ConfigSpec,
    with_options,
    with_scaling,
)
from verify_llama.probes.inputs import make_calls, make_calls_after_zero_tokens, make_steps
from verify_llama.probes.spec import CACHE, CHUNKS, ProbeSpec
from verify_llama.probes.weights import ROPE, SLOW_ROPE

DECODED = make_calls([250, 30, *make_steps(4)], batch=1)

# fmt: off
SHORT = [
    ProbeSpec("rope", "rope", "every pair of channels", ROPE, role="basic"),
    ProbeSpec("rope-theta", "rope", "a theta of 310,000", ROPE, with_options(rope_theta=310000.0),
              make_calls([48], batch=2)),
    ProbeSpec("rope-small-theta", "rope", "a theta of 730.5", ROPE, with_options(rope_theta=730.5)),
    ProbeSpec("rope-groups-of-4", "rope", "8 query heads over 2", ROPE, ConfigSpec(heads=8, kv_heads=2, ffn=64)),
    ProbeSpec("rope-grouped", "rope", "6 query heads over 2", ROPE, GROUPED),
    ProbeSpec("rope-odd", "rope", "heads of 14", ROPE, ODD),
    ProbeSpec("rope-own-size", "rope", "a custom head_dim", ROPE, CUSTOM_HEAD_DIM),
]

LONG = [
    ProbeSpec("rope-64", "rope", "heads of 64", ROPE, ConfigSpec(heads=3, kv_heads=1, head_dim=64, ffn=64),
              make_calls([64], batch=2)),
    ProbeSpec("rope-128", "rope", "heads of 128", ROPE, ALIGNED, make_calls([160], batch=1)),
    ProbeSpec("rope-80", "rope", "heads of 80", ROPE, ConfigSpec(heads=2, head_dim=80, ffn=64),
              make_calls([90], batch=1)),
    ProbeSpec("rope-256", "rope", "heads of 256", SLOW_ROPE, ConfigSpec(heads=1, head_dim=256, hidden=64),
              make_calls([700], batch=1)),
    ProbeSpec("rope-slow", "rope", "the low-frequency pairs, over 1,100 tokens", SLOW_ROPE, SMALL,
              make_calls([1100], batch=1)),
]

SCALED = [
    ProbeSpec("rope-linear", "rope", "linear scaling", ROPE, with_scaling("linear", factor=2.5), DECODED,
              checks_op=True),
    ProbeSpec("rope-dynamic-short", "rope", "dynamic scaling within max_position_embeddings", ROPE,
              with_scaling("dynamic", 40, factor=3.0), make_calls([30, *make_steps(10)])),
    ProbeSpec("rope-dynamic", "rope", "dynamic scaling past max_position_embeddings", ROPE,
              with_scaling("dynamic", 40, factor=3.5), make_calls([41], [100], batch=2), checks_op=True),
    *(
        ProbeSpec(f"rope-dynamic-{name}", "rope", f"dynamic scaling in a {name} past max_position_embeddings",
                  replace(ROPE, embedding_distribution="zero_token", gain=64.0),
                      with_scaling("dynamic", 16, factor=3.5), make_calls_after_zero_tokens(count), requires=features)
        for name, count, features in (("step", 1, CACHE), ("chunk", 6, CHUNKS))
    ),
    ProbeSpec("rope-dynamic-reuse", "rope", "dynamic scaling on shorter inputs after a long one", ROPE,
              with_scaling("dynamic", 40, factor=3.0), make_calls([120], [60], [30], batch=1), requires=("stateless",)),
    ProbeSpec("rope-llama3.1", "rope", "Llama 3.1's scaling", SLOW_ROPE,
              with_scaling("llama3", 131072, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
                  **{ORIGINAL_LENGTH: 8192}), make_calls([1200, 1, 1], batch=1), checks_op=True),
    ProbeSpec("rope-llama3", "rope", "llama3 scaling with other constants", ROPE,
              with_scaling("llama3", 2000, factor=5.5, low_freq_factor=1.5, high_freq_factor=6.5,
                  **{ORIGINAL_LENGTH: 300}), DECODED, checks_op=True),
    ProbeSpec("rope-yarn", "rope", "YaRN", ROPE, with_scaling("yarn", 1400, factor=3.5, **{ORIGINAL_LENGTH: 400}),
              DECODED, checks_op=True),
    ProbeSpec("rope-yarn-betas", "rope", "YaRN with its own betas, and a context that the factor does not give", ROPE,
              with_scaling("yarn", 3000, factor=5.0, beta_fast=11.0, beta_slow=3.0, **{ORIGINAL_LENGTH: 500}), DECODED,
                  checks_op=True),
    ProbeSpec("rope-yarn-unrounded", "rope", "YaRN without truncation", ROPE,
              with_scaling("yarn", 1400, factor=3.5, truncate=False, **{ORIGINAL_LENGTH: 400}), DECODED,
                  checks_op=True),
    ProbeSpec("rope-yarn-gain", "rope", "YaRN with an attention_factor", ROPE,
              with_scaling("yarn", 1400, factor=3.5, attention_factor=0.8, **{ORIGINAL_LENGTH: 400}), checks_op=True),
    ProbeSpec("rope-yarn-mscale", "rope", "YaRN with mscale", ROPE,
              with_scaling("yarn", 1400, factor=3.5, mscale=0.6, mscale_all_dim=1.9, **{ORIGINAL_LENGTH: 400}),
                  checks_op=True),
    ProbeSpec("rope-yarn-both", "rope", "YaRN with an attention_factor, which overrides mscale", ROPE,
              with_scaling("yarn", 1400, factor=3.5, attention_factor=1.4, mscale=0.6, mscale_all_dim=1.9,
                  **{ORIGINAL_LENGTH: 400}), checks_op=True),
    *(
        ProbeSpec(f"rope-own-size-{config_spec.options['rope_scaling']['rope_type']}", "rope",
                  "scaling with a custom head_dim", ROPE, replace(config_spec, hidden=32), make_calls([100], batch=2))
        for config_spec in (with_scaling("dynamic", 40, factor=3.5),
            with_scaling("yarn", 1400, factor=3.5, **{ORIGINAL_LENGTH: 400}))
    ),
    ProbeSpec("rope-yarn-far", "rope", "YaRN whose ramp ends past the last pair", SLOW_ROPE,
              with_options(SMALL, rope_scaling={"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH: 12000},
                  rope_theta=730.5, max_position_embeddings=48000), make_calls([500], batch=1), checks_op=True),
    *(
        ProbeSpec(f"rope-stretched-{rope_type}", "rope",
                  f"the context that {rope_type} scaling adds to max_position_embeddings", ROPE,
                      with_scaling(rope_type, 48, factor=2.5), make_calls([46, 1, 1, 1, 60, 1], batch=1))
        for rope_type in ("linear", "yarn")
    ),

    *(
        ProbeSpec(f"rope-far-{name}", "rope", f"{name} at positions past 4,096", ROPE,
                  with_options(ONE_HEAD, max_position_embeddings=9000, **options),
                      make_calls([1040] * 4 + [1, 1], batch=1))
        for name, options in dict[str, Any](
            theta={"rope_theta": 1.3e6},
            linear={"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
            llama3={"rope_scaling": LLAMA3_SCALING | {"factor": 32.0, ORIGINAL_LENGTH: 2000}, "rope_theta": 310000.0},
            yarn={"rope_scaling": {"rope_type": "yarn", "factor": 4.5, ORIGINAL_LENGTH: 2000}, "rope_theta": 310000.0},
        ).items()
    ),
    ProbeSpec("rope-far-dynamic", "rope", "dynamic scaling with another theta, over 1,300 tokens", ROPE,
              with_options(ONE_HEAD, rope_scaling={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=512,
                  rope_theta=310000.0), make_calls([1300], batch=1)),
]

# These follow the probes of the same settings under transformers 4's keys, so only the file's format is new.
ROPE_PARAMETERS = [
    ProbeSpec(f"rope-parameters{suffix}", "rope",
              f"config.json has {setting} only in rope_parameters, as transformers 5 saves it; read that key, or "
              'declare unsupported=["rope_parameters"]', ROPE, replace(config_spec, config_class=RopeParametersConfig))
    for suffix, setting, config_spec in (
        ("", "theta", with_options(rope_theta=310000.0)),
        ("-linear", "linear scaling", with_scaling("linear", factor=2.5)),
        ("-llama3", "llama3 scaling",
         with_scaling("llama3", 2000, factor=5.5, low_freq_factor=1.5, high_freq_factor=6.5, **{ORIGINAL_LENGTH: 100})),
    )
]
# fmt: on

"""Probes of single ops, for subjects that offer them in PARTS."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint
from llama_impl.config import DTYPES, Config
from verify_llama.contract.limits import Limits
from verify_llama.contract.ops import NORM, OP_SPECS, OpCall
from verify_llama.probes.configs import (
    ALIGNED,
    DEFAULT,
    GROUPED,
    LARGE_GROUP,
    ODD,
    SMALL,
    WINDOW,
    ConfigSpec,
    with_options,
)
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.probe import Probe
from verify_llama.probes.registry.rope import SCALED
from verify_llama.probes.spec import CACHE, CHUNKS, WIDE_EXPONENT_DTYPES
from verify_llama.probes.weights import (
    SINK_SCORE,
    WeightSpec,
    generate_aligned_vectors,
    generate_embedding_rows,
    generate_norm_weights,
    round_to_all_dtypes,
)

CallGenerator = Callable[[Config, np.random.Generator], tuple[ArrayCheckpoint, list[OpCall]]]


def sample_normal(rng: np.random.Generator, *shape: int, std: float = 1) -> np.ndarray:
    return round_to_all_dtypes(rng.normal(0, std, shape))


def make_norm_calls(distribution: str) -> CallGenerator:
    def build(config: Config, rng: np.random.Generator) -> tuple[ArrayCheckpoint, list[OpCall]]:
        size = config.hidden_size
        x = round_to_all_dtypes(generate_embedding_rows(distribution, 66, size, config.rms_norm_eps, rng))
        x = x.reshape(2, 33, size)
        weights = {f"{NORM}.weight": round_to_all_dtypes(generate_norm_weights(size, rng))}
        return ArrayCheckpoint(config, weights), [OpCall("norm", (x,)), OpCall("norm", (x[:1, :1],))]

    return build


def make_swiglu_calls(weight_spec: WeightSpec) -> CallGenerator:
    def build(config: Config, rng: np.random.Generator) -> tuple[ArrayCheckpoint, list[OpCall]]:
        checkpoint = weight_spec.build_checkpoint(config, rng)
        x = checkpoint.read("model.embed_tokens.weight")[:66].reshape(2, -1, config.hidden_size)
        return checkpoint, [OpCall("swiglu", (x,)), OpCall("swiglu", (x[:1, :1],))]

    return build


def make_rope_calls(*spans: tuple[int, int]) -> CallGenerator:
    return lambda config, rng: (
        ArrayCheckpoint(config, {}),
        [OpCall("rope", (sample_normal(rng, 2, 3, count, config.head_dim),), start) for start, count in spans],
    )


def make_attention_calls(query_count: int, key_count: int, query_std: float = 1.5, offset: float = 0) -> CallGenerator:
    def build(config: Config, rng: np.random.Generator) -> tuple[ArrayCheckpoint, list[OpCall]]:
        batch, size = 2 if query_count > 1 else 8, config.head_dim
        q = sample_normal(rng, batch, config.num_attention_heads, query_count, size, std=query_std)
        k, v = (sample_normal(rng, batch, config.num_key_value_heads, key_count, size) for _ in "kv")
        if offset:
            q[..., 0], k[..., 0] = round_to_all_dtypes(np.array(size**0.5)), offset
        return ArrayCheckpoint(config, {}), [OpCall("attention", (q, k, v))]

    return build


def generate_sink_call(config: Config, rng: np.random.Generator) -> tuple[ArrayCheckpoint, list[OpCall]]:
    """Two tokens: a sink with a zero key and value, and one whose probability is about exp(SINK_SCORE)."""
    v = sample_normal(rng, 8, config.num_attention_heads, 2, config.head_dim)
    q = round_to_all_dtypes(generate_aligned_vectors((*v.shape[:2], 1, config.head_dim), SINK_SCORE, rng)).repeat(2, 2)
    k = -q
    k[:, :, 0] = v[:, :, 0] = 0
    return ArrayCheckpoint(config, {}), [OpCall("attention", (q, k, v))]


@dataclass(frozen=True)
class OpProbeSpec:
    part: str
    suffix: str
    description: str
    generate_calls: CallGenerator
    config_spec: ConfigSpec = GROUPED
    dtypes: tuple[str, ...] = DTYPES
    requires: tuple[str, ...] = ()  # features

    @property
    def name(self) -> str:
        return f"part-{self.part}-{self.suffix}"

    def build_probe(self, seed: int, limits: Limits) -> Probe:
        config_spec = self.config_spec if self.part == "attention" else replace(self.config_spec, kv_heads=None)
        return Probe(
            self.name,
            self.description,
            OP_SPECS[self.part].component,
            *self.generate_calls(config_spec.build_config(limits), create_rng(seed, self.name)),
            part=self.part,
            dtypes=self.dtypes,
            required_features=frozenset(self.requires),
            kind="op",
        )


# fmt: off
OP_PROBES = [
    OpProbeSpec("norm", "ordinary", "rows of any scale and mean", make_norm_calls("varied")),
    OpProbeSpec("norm", "tiny", "rows near sqrt(eps), and zero rows", make_norm_calls("tiny")),
    OpProbeSpec("norm", "spiky", "outliers whose squares overflow float16", make_norm_calls("outliers")),
    OpProbeSpec("norm", "eps", "a large eps", make_norm_calls("mixed"), with_options(rms_norm_eps=2e-3)),
    OpProbeSpec("norm", "narrow", "8 channels", make_norm_calls("varied"), ConfigSpec(heads=1, head_dim=8)),
    OpProbeSpec("norm", "odd", "42 channels", make_norm_calls("varied"), ODD),
    OpProbeSpec("norm", "wide", "5,120 channels", make_norm_calls("outliers"), ConfigSpec(heads=40, head_dim=128)),

    OpProbeSpec("rope", "ordinary", "the first positions", make_rope_calls((0, 24)), DEFAULT),
    OpProbeSpec("rope", "offset", "positions that follow a cache", make_rope_calls((7, 1), (30, 9))),
    OpProbeSpec("rope", "long", "positions up to 131,071", make_rope_calls((4080, 16), (131056, 16)),
              with_options(max_position_embeddings=131072)),
    OpProbeSpec("rope", "theta", "a theta of 310,000", make_rope_calls((0, 24), (900, 8)),
              with_options(rope_theta=310000.0)),
    OpProbeSpec("rope", "odd", "heads of 14", make_rope_calls((0, 23)), ODD),
    OpProbeSpec("rope", "aligned", "heads of 128", make_rope_calls((0, 32), (2048, 16)), ALIGNED),
    *(
        OpProbeSpec("rope", spec.name.removeprefix("rope-"), spec.description, make_rope_calls((0, 30), (1300, 16)),
                  spec.config_spec)
        for spec in SCALED if spec.checks_op
    ),

    OpProbeSpec("attention", "flat", "the mask and the values", make_attention_calls(24, 24, query_std=0), DEFAULT),
    OpProbeSpec("attention", "ordinary", "multi-head attention", make_attention_calls(24, 24), DEFAULT),
    OpProbeSpec("attention", "grouped", "6 query heads over 2", make_attention_calls(24, 24)),
    OpProbeSpec("attention", "one-group", "multi-query attention", make_attention_calls(24, 24),
              ConfigSpec(kv_heads=1)),
    OpProbeSpec("attention", "sharp", "peaked attention", make_attention_calls(24, 24, query_std=8), DEFAULT),
    OpProbeSpec("attention", "sink", "the scale of the scores, against an attention sink", generate_sink_call,
        ConfigSpec(heads=2, head_dim=64)),
    OpProbeSpec("attention", "high", "every score near 25", make_attention_calls(24, 24, 2, offset=25), DEFAULT),
    OpProbeSpec("attention", "low", "every score near -25", make_attention_calls(24, 24, 2, offset=-25), DEFAULT),
    OpProbeSpec("attention", "overflow", "scores past the range of exp", make_attention_calls(24, 24, 0, 128), DEFAULT),
    OpProbeSpec("attention", "underflow", "scores below the range of exp", make_attention_calls(24, 24, 0, -128),
              DEFAULT),
    OpProbeSpec("attention", "step", "one query on a cache", make_attention_calls(1, 37), DEFAULT, requires=CACHE),
    OpProbeSpec("attention", "chunk", "a chunk on a cache", make_attention_calls(5, 19), DEFAULT, requires=CHUNKS),
    OpProbeSpec("attention", "step-grouped", "one query for each of 34 heads over 2", make_attention_calls(1, 37),
              LARGE_GROUP, requires=CACHE),
    OpProbeSpec("attention", "long", "4,100 keys", make_attention_calls(1, 4100, query_std=0.5), SMALL, requires=CACHE),
    OpProbeSpec("attention", "odd", "heads of 14", make_attention_calls(23, 23), ODD),
    OpProbeSpec("attention", "aligned", "heads of 128, 272 tokens", make_attention_calls(272, 272), ALIGNED),
    OpProbeSpec("attention", "window", "a window of 7", make_attention_calls(24, 24), WINDOW),
    OpProbeSpec("attention", "window-chunk", "a window of 7 on a cache", make_attention_calls(4, 13), WINDOW,
              requires=CHUNKS),

    OpProbeSpec("swiglu", "ordinary", "gates near zero", make_swiglu_calls(WeightSpec(gate_std=1.5))),
    OpProbeSpec("swiglu", "cold", "gates near -4", make_swiglu_calls(WeightSpec(gate_std=1.0, gate_offsets=(-4,)))),
    OpProbeSpec("swiglu", "hot", "gates past 100", make_swiglu_calls(WeightSpec(gate_std=40.0, up_std=10.0))),
    OpProbeSpec("swiglu", "range", "products past float16's range",
              make_swiglu_calls(WeightSpec(gate_std=400.0, up_std=400.0)), dtypes=WIDE_EXPONENT_DTYPES),
    OpProbeSpec("swiglu", "odd", "unaligned sizes", make_swiglu_calls(WeightSpec(gate_std=1.5)), ODD),
    OpProbeSpec("swiglu", "aligned", "aligned widths", make_swiglu_calls(WeightSpec(gate_std=1.5)), ALIGNED),
]
# fmt: on

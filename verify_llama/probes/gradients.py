"""Probes of backward passes: of single ops, and of the training step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint, Checkpoint
from llama_impl.checkpoint.tensors import HEAD
from llama_impl.config import ORIGINAL_LENGTH, Config
from oracles import Precision
from verify_llama.contract.gradients import IGNORE_INDEX, BackwardCall, Batch, Layout
from verify_llama.contract.limits import Limits
from verify_llama.contract.ops import OpCall
from verify_llama.numerics.gradients import GradientReference
from verify_llama.probes import configs, weights
from verify_llama.probes.configs import ConfigSpec, with_options
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.ops import OP_PROBES, OpProbeSpec, sample_normal
from verify_llama.probes.weights import WHOLE, WeightSpec, round_to_all_dtypes

LOSS_SCALE = 24.0  # the upstream gradient of a loss. Kernels special-case 1, and float16 training scales the loss
LARGE_VOCABULARY = ConfigSpec(heads=1, head_dim=8, ffn=32, vocab=65_601)
CHECKPOINT_PROBE = "train-checkpoint"
# The probes that diagnosis reads: the first has no active sublayer, and the second a theta too large to rotate.
HEAD_PROBE, UNROTATED_PROBE, ROTATED_PROBE, WHOLE_PROBE = "train-head", "train-attention", "train-rope", "train-whole"


@dataclass(frozen=True, eq=False)
class GradientProbe:
    name: str
    description: str
    component: str | None  # what a failure points to if the preceding probes pass
    checkpoint: Checkpoint
    call: BackwardCall | Batch
    # If set, the subject runs these in place of `call`, and their results are averaged by label count.
    micro_batches: Sequence[Batch] = ()
    _references: dict[Precision, GradientReference] = field(default_factory=dict, repr=False)

    @property
    def part(self) -> str:
        return "train" if isinstance(self.call, Batch) else self.call.forward.op

    def get_reference(self, precision: Precision) -> GradientReference:
        if precision not in self._references:
            self._references[precision] = GradientReference(self.checkpoint, self.call, precision)
        return self._references[precision]


@dataclass(frozen=True)
class BackwardSpec:
    """The first call of an op's forward probe, with an upstream gradient."""

    forward: OpProbeSpec
    layout: Layout = "contiguous"
    frozen_weights: bool = False
    loss_scale: float = LOSS_SCALE

    @property
    def part(self) -> str:
        return self.forward.part

    @property
    def name(self) -> str:
        suffix = self.forward.suffix if self.layout == "contiguous" else self.layout
        return f"grad-{self.part.replace('_', '-')}-{'frozen' if self.frozen_weights else suffix}"

    def build_probe(self, seed: int, limits: Limits) -> GradientProbe:
        config_spec, rng = self.forward.config_spec, create_rng(seed, self.name)
        checkpoint, (call, *_) = self.forward.generate_calls(config_spec.build_config(limits), rng)
        upstream = (
            np.array(self.loss_scale) if call.spec.component == "loss" else sample_normal(rng, *call.inputs[0].shape)
        )
        if self.layout in ("broadcast", "constant"):
            first = upstream[(0,) * (upstream.ndim - 1)] if self.layout == "broadcast" else np.float32(-0.75)
            upstream = np.broadcast_to(first, upstream.shape)
        description = self.forward.description if self.layout == "contiguous" else f"a {self.layout} upstream gradient"
        backward = BackwardCall(call, upstream, self.layout, self.frozen_weights)
        description = "weights that require no gradient" if self.frozen_weights else description
        return GradientProbe(self.name, description, call.spec.component, checkpoint, backward)


def _build_loss_spec(
    op: str, suffix: str, description: str, row_count: int, config_spec: ConfigSpec, ignored: slice, offset: float = 0
) -> BackwardSpec:
    def generate_calls(config: Config, rng: np.random.Generator) -> tuple[ArrayCheckpoint, list[OpCall]]:
        x = sample_normal(rng, row_count, config.hidden_size)
        weight = sample_normal(rng, config.vocab_size, config.hidden_size, std=2 * config.hidden_size**-0.5)
        weight[-1] *= 4  # the last id often has much of the probability, so a kernel's final tile matters
        x[:, 0], weight[:, 0] = 1, offset
        labels = rng.integers(0, config.vocab_size, row_count)
        labels[[1, -1]] = 0, config.vocab_size - 1
        labels[ignored] = IGNORE_INDEX
        inputs = round_to_all_dtypes(x @ weight.T) if op == "cross_entropy" else x
        return ArrayCheckpoint(config, {HEAD: weight}), [OpCall(op, (inputs, labels))]

    return BackwardSpec(OpProbeSpec(op, suffix, description, generate_calls, config_spec))


def _build_op_specs() -> list[BackwardSpec]:
    forward = {(spec.part, spec.suffix): spec for spec in OP_PROBES}
    layouts: tuple[Layout, ...] = ("strided", "transposed", "broadcast", "constant")
    specs = []
    for op, suffixes in {
        "norm": ("ordinary", "tiny", "eps", "narrow", "odd", "wide"),
        "rope": ("ordinary", "theta", "odd", "aligned", "yarn"),
        "attention": ("ordinary", "grouped", "one-group", "odd", "aligned", "window"),
        "swiglu": ("ordinary", "cold", "hot", "odd"),
    }.items():
        specs += [BackwardSpec(forward[op, suffix]) for suffix in suffixes]
        specs += [BackwardSpec(forward[op, "odd"], layout) for layout in layouts]
        specs += [BackwardSpec(forward[op, "odd"], frozen_weights=True)] * (op in ("norm", "swiglu"))
    none, every_third = slice(0), slice(0, None, 3)
    for op in ("cross_entropy", "linear_cross_entropy"):
        specs += [
            _build_loss_spec(op, "ordinary", "no ignored label", 32, configs.SMALL, none),
            ignored := _build_loss_spec(op, "ignored", "a third of the labels ignored", 47, configs.ODD, every_third),
            _build_loss_spec(op, "prompt", "the first 40 labels ignored", 56, configs.SMALL, slice(40)),
            _build_loss_spec(op, "all-ignored", "every label ignored", 8, configs.SMALL, slice(None)),
            replace(_build_loss_spec(op, "vocabulary", "65,601 ids", 8, LARGE_VOCABULARY, slice(1)), loss_scale=1.0),
        ]
    overflow = _build_loss_spec("cross_entropy", "overflow", "logits near 100", 32, configs.SMALL, none, offset=100)
    return [*specs, replace(ignored, frozen_weights=True), overflow]


def build_batch(tokens: np.ndarray, documents: Sequence[Sequence[int]], label_counts: Sequence[int] = ()) -> Batch:
    """Each row has documents of the given lengths. Labels after the row's entry in `label_counts` are padding."""
    position_ids = np.array([np.concatenate([np.arange(length) for length in row]) for row in documents])
    position_ids = position_ids[:, : tokens.shape[1]]
    labels = tokens.copy()
    labels[:, 1:][position_ids[:, 1:] == 0] = IGNORE_INDEX  # no document predicts the next one's first token
    for row, count in enumerate(label_counts):
        labels[row, count:] = IGNORE_INDEX
    return Batch(tokens, labels, position_ids)


@dataclass(frozen=True)
class TrainingSpec:
    name: str
    component: str | None
    description: str
    weight_spec: WeightSpec
    config_spec: ConfigSpec = configs.SMALL_GROUPED
    documents: Sequence[Sequence[int]] = ((17,),) * 3
    label_counts: Sequence[int] = ()
    part: str = "train"

    def build_probe(self, seed: int, limits: Limits) -> GradientProbe:
        config, rng = self.config_spec.build_config(limits), create_rng(seed, self.name)
        tokens = rng.integers(0, config.vocab_size, (len(self.documents), sum(self.documents[0])))
        tokens[0, 1:4] = config.vocab_size - 1, 0, 0
        batch = build_batch(tokens, self.documents, self.label_counts)
        if self.label_counts:
            batch.labels[0, :3] = IGNORE_INDEX  # a prompt
        checkpoint = self.weight_spec.build_checkpoint(config, rng)
        batch = batch[: limits.max_batch, : limits.max_len]
        return GradientProbe(self.name, self.description, self.component, checkpoint, batch)


@dataclass(frozen=True)
class TrainingPropertySpec:
    """The subject runs the batch of the probe `base` in parts, which must add up to the same loss and gradients."""

    name: str
    component: str
    description: str
    base: str
    split: Callable[[Batch], list[Batch]]
    part: str = "train"

    def build_probe(self, seed: int, limits: Limits) -> GradientProbe:
        base = get_probe_builder(seed, limits)(self.base)
        assert isinstance(base.call, Batch)
        batches = [batch for batch in self.split(base.call) if batch.label_count]
        return replace(
            base, name=self.name, description=self.description, component=self.component, micro_batches=batches
        )


_BASE, _PADDED, _PACKED = configs.SMALL_GROUPED, (17, 4, 11), ((5, 13, 1, 6), (18, 7))
_TWO_LAYERS, _ATTENTION = replace(_BASE, layers=2), replace(weights.ROPE, score_std=1.5, gain=2.0)
_YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH: 64}
# Each probe activates one more component than those before it.
# fmt: off
TRAINING_SPECS: list[TrainingSpec | TrainingPropertySpec] = [
    TrainingSpec(HEAD_PROBE, "loss", "the embedding, the head and the loss", weights.HEAD_ONLY),
    TrainingSpec("train-padding", "loss", "padding labels", weights.HEAD_ONLY, label_counts=_PADDED),
    TrainingSpec("train-norm", "norm", "rows of any scale and mean", WeightSpec("varied", varied_norms=True)),
    TrainingSpec("train-norm-tiny", "norm", "rows near sqrt(eps)", WeightSpec("tiny"),
                 with_options(_BASE, rms_norm_eps=2e-3)),
    TrainingSpec("train-ffn", "ffn", "the FFN alone", replace(weights.FFN, gain=2.0)),
    TrainingSpec(UNROTATED_PROBE, "attention", "attention without rotation", replace(_ATTENTION, rope_pairs="none"),
                 with_options(_BASE, rope_theta=1e18)),
    TrainingSpec(ROTATED_PROBE, "rope", "attention with rotation", _ATTENTION),
    TrainingSpec(WHOLE_PROBE, None, "3 layers with every component active", replace(WHOLE, gain=0.7),
                 replace(_BASE, layers=3), label_counts=_PADDED),
    TrainingPropertySpec("law-accumulation", "loss", "accumulated micro-batches equal one batch", WHOLE_PROBE,
                         Batch.split_rows),
    TrainingSpec("train-packed", "attention", "packed documents of unequal length", WHOLE, _TWO_LAYERS, _PACKED),
    TrainingPropertySpec("law-documents", "attention", "packed documents equal the same documents alone",
                         "train-packed", Batch.split_documents),
    TrainingSpec("train-tied", "embedding", "tied embeddings", WeightSpec(gate_std=1.5, gain=4.0),
                 with_options(_BASE, tie_word_embeddings=True)),
    TrainingSpec("train-vocabulary", "loss", "a vocabulary of 65,601", weights.HEAD_ONLY, LARGE_VOCABULARY, [[9]]),
    TrainingSpec("train-odd", None, "unaligned sizes, multi-head attention", WHOLE, configs.ODD),
    TrainingSpec("train-long", None, "275 tokens, heads of 64, multi-query attention", WHOLE,
                 ConfigSpec(heads=2, kv_heads=1, head_dim=64, ffn=64), [[275]]),
    TrainingSpec("train-options", None, "biases and a custom head_dim", WHOLE,
                 with_options(replace(_BASE, head_dim=16, hidden=48), attention_bias=True, mlp_bias=True)),
    TrainingSpec("train-window", "attention", "a window of 7", _ATTENTION, with_options(_BASE, sliding_window=7)),
    TrainingSpec("train-yarn", "rope", "YaRN's attention factor", _ATTENTION, with_options(_BASE, rope_scaling=_YARN)),
]
# fmt: on
_SPECS: list[BackwardSpec | TrainingSpec | TrainingPropertySpec] = [*_build_op_specs(), *TRAINING_SPECS]
GRADIENT_SPECS = {spec.name: spec for spec in _SPECS}


@lru_cache(maxsize=2)
def get_probe_builder(seed: int, limits: Limits) -> Callable[[str], GradientProbe]:
    """Builds each probe on first use, and caches it together with its reference outputs."""
    return cache(lambda name: GRADIENT_SPECS[name].build_probe(seed, limits))


def build_checkpoint_probes(checkpoint: Checkpoint, tokens: np.ndarray, limits: Limits) -> list[GradientProbe]:
    """One batch of `tokens` [1, n], with padding labels; then the same with packed documents."""
    length = min(24, limits.max_len or 24, (tokens.shape[1] - 1) // 2)
    rows = tokens[0, 1 : 1 + 2 * length].reshape(2, length)  # BOS is omitted, since it may also be `padding_idx`
    padded = build_batch(rows, [[length]] * 2, [length, length * 2 // 3])[: limits.max_batch, :]
    packed = build_batch(rows[:1], [[length // 3, length - length // 3]])
    return [
        GradientProbe(CHECKPOINT_PROBE, f"{padded.tokens.size} tokens with padding labels", None, checkpoint, padded),
        GradientProbe(f"{CHECKPOINT_PROBE}-packed", "two packed documents", "attention", checkpoint, packed),
    ]

"""The packed probes that a check runs, for a probe checkpoint and a subject's limits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import EMBEDDING
from llama_impl.config import Config, require_size
from llama_impl.errors import InputError
from oracles.frequencies import compute_inverse_frequencies
from oracles.moe import select_top_experts
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.limits import Limits
from verify_llama.contract.ops import OP_SPECS
from verify_llama.numerics.dequantized import DequantizedCheckpoint
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.packed.amplifiers import AmplifierSpec
from verify_llama.probes.packed.checkpoint import LAYOUT_VERSION, Slot, allocate_slots, get_slot_config
from verify_llama.probes.packed.family_specs import (
    EXPERT_TOKEN_COUNT,
    EXTENSION_LENGTH,
    get_switch_length,
    list_all_specs,
)
from verify_llama.probes.packed.specs import DEFAULT_MAX_LEN, WINDOW_MARGIN
from verify_llama.probes.plan import get_plan
from verify_llama.probes.probe import Probe
from verify_llama.probes.spec import ProbeSpec
from verify_llama.probes.weights import FFN, FIRST_TOKEN

DEFAULT_LAYER_COUNT = 2
MAX_DEFAULT_WINDOW = 4096  # a window, or a change of RoPE's frequencies, up to this length is reached without --max-len
MAX_CHECKED_ROWS, CHECKED_ID_COUNT = 128, 384
DUMP_LENGTH = 32
MAX_CACHED_TOKENS = 1 << 18  # a subject may allocate max_batch * max_len of them
MAX_MASKED_ROTATION = 1.0  # radians by which the slowest pair may rotate before a masked token is attended to
MAX_UNMASKED_VALUES = 1 << 26  # max_len * hidden_size, if the oracle must compute masked tokens too


def reduce_layers(config: Config, layer_count: int | None = None) -> Config:
    """`config` with `layer_count` layers; by default, the fewest that include each kind of layer, and at least two."""
    if layer_count is None:
        layers = config.layers
        layer_count = min(max(DEFAULT_LAYER_COUNT, *(layers.index(layer) + 1 for layer in layers)), len(layers))
    return replace(config, num_hidden_layers=require_size("--layers", layer_count, 1024))


class PackedPlan:
    """Has the interface of `Plan`. `checkpoint` is a PackedCheckpoint, or a converted or quantized copy of one."""

    properties = ()

    def __init__(
        self,
        checkpoint: Checkpoint,
        seed: int,
        limits: Limits,
        max_len: int | None = None,
        version: int = LAYOUT_VERSION,
    ) -> None:
        config = checkpoint.config
        self.checkpoint, self.seed, self.version = checkpoint, seed, version
        self.slots = {(slot.layer, slot.weight_spec): slot for slot in allocate_slots(config, seed, version)}
        self.max_len = _resolve_max_len(config, limits, max_len)
        max_batch = min(limits.max_batch or MAX_CACHED_TOKENS, max(MAX_CACHED_TOKENS // self.max_len, 1))
        self.limits = replace(limits, max_batch=max_batch, max_len=self.max_len)
        self.specs = {spec.name: spec for spec in list_all_specs(config, self.max_len)}
        self.omitted_names = [name for name, spec in self.specs.items() if not all(self._get_slots(spec))]
        self.checked_ids = np.unique(np.linspace(0, config.vocab_size - 1, CHECKED_ID_COUNT).astype(int))
        self._op_plan = get_plan(seed, limits)
        self.get_probe = cache(self._build_probe)

    def get_names(self, part: str | None) -> Iterator[str]:
        if part in OP_SPECS:  # ops need no load, so they keep their own probes
            return self._op_plan.get_names(part)
        return (name for name, spec in self.specs.items() if spec.part == part and name not in self.omitted_names)

    def list_omissions(self) -> dict[str, str]:
        """What these probes do not reach, and why."""
        config = self.checkpoint.config
        omissions = dict.fromkeys(self.omitted_names, "the config has too few channels or tokens for every probe")
        if self.version < LAYOUT_VERSION:
            omissions = dict.fromkeys(omissions, "this probe checkpoint has no weights for it; write a new one")
        if self.max_len < config.max_position_embeddings:
            omissions[f"positions from {self.max_len:,} to {config.max_position_embeddings - 1:,}"] = "beyond --max-len"
        for window in {layer.sliding_window or 0 for layer in config.layers}:
            if window + WINDOW_MARGIN > self.max_len > WINDOW_MARGIN:
                omissions[f"the window of {window:,}"] = "beyond --max-len"
        if (length := get_switch_length(config)) and length + EXTENSION_LENGTH > self.max_len:
            omissions[f"{config.rope_type} scaling past {length:,} tokens"] = "beyond --max-len"
        for layer in range(config.num_hidden_layers):
            if count := self.count_unused_experts(layer):
                omissions[f"{count} of the experts of layer {layer}"] = "no token of the FFN's slot selects them"
        return omissions

    def count_unused_experts(self, layer: int) -> int:
        """The experts of `layer` that the probe of every expert does not select."""
        checkpoint, slot = self.checkpoint, self.slots.get((layer, FFN))
        expert_count = checkpoint.config.get_layer(layer).expert_count
        if not (expert_count and slot):
            return expert_count
        rows = [checkpoint.read(EMBEDDING, slice(i, i + 1)) for i in slot.token_ids[:EXPERT_TOKEN_COUNT]]
        router = checkpoint.read(f"model.layers.{layer}.mlp.gate.weight")
        logits = np.concatenate(rows).astype(np.float32) @ router.astype(np.float32).T
        return expert_count - len(np.unique(select_top_experts(logits, checkpoint.config["num_experts_per_tok"])))

    def create_probe(self, spec: ProbeSpec, sequences: list[CallSequence]) -> Probe:
        """The probe for `sequences` of the tokens of `spec`."""
        probe, config = spec.create_probe(self.checkpoint, sequences), self.checkpoint.config
        active_components = set(probe.active_components)
        active_components |= {"attention"} if config.attention_bias or config.qkv_bias else set()
        active_components |= (
            {"ffn"} if config.mlp_bias or config.attention_bias else set()
        )  # the FFN reads o_proj's bias
        if isinstance(self.checkpoint, DequantizedCheckpoint):
            active_components |= self.checkpoint.find_active_components(sequences)
        if probe.isolates_layers or spec.component is None:
            active_components |= {"attention", "ffn", "rope"}
        return replace(probe, active_components=frozenset(active_components))

    def generate_dump_tokens(self) -> np.ndarray:
        """[slot_count, DUMP_LENGTH]: one sequence for each slot whose probe is valid in every dtype."""
        rng = create_rng(self.seed, "dump")
        slots = [slot for slot in self.slots.values() if not isinstance(slot.weight_spec, AmplifierSpec)]
        return np.stack([rng.choice(slot.token_ids[FIRST_TOKEN:], DUMP_LENGTH) for slot in slots])

    def group_sequences(self, tokens: np.ndarray) -> list[tuple[ProbeSpec, np.ndarray]]:
        """The probe that each sequence of a dump belongs to, as pairs of a spec and sequence indices, in order."""
        groups, is_unassigned = [], np.ones(len(tokens), bool)
        for spec in self.specs.values():
            slot = self._get_slots(spec)[-1]
            if spec.component is None:
                is_member = is_unassigned.copy()
            elif slot and not (spec.part or spec.weight_spec.isolates_layers or spec.name.endswith("-bias")):
                is_member = is_unassigned & np.isin(tokens, slot.token_ids).all(-1)
            else:
                continue
            is_unassigned &= ~is_member
            groups += [(spec, np.flatnonzero(is_member))] if is_member.any() else []
        return groups

    def _get_slots(self, spec: ProbeSpec) -> list[Slot | None]:
        layers = range(self.checkpoint.config.num_hidden_layers)
        weights = replace(spec.weight_spec, isolates_layers=False)
        return [
            self.slots.get((layer, weights)) for layer in (layers if spec.weight_spec.isolates_layers else layers[-1:])
        ]

    def _build_probe(self, name: str) -> Probe:
        if name not in self.specs:
            return self._op_plan.get_probe(name)
        spec, config, rng = self.specs[name], self.checkpoint.config, create_rng(self.seed, name)
        slots = [slot for slot in self._get_slots(spec) if slot]
        if spec.component is None:
            # Other tokens have dense embeddings, which activate every slot without the extremes of any one.
            slot_ids = np.concatenate([slot.token_ids for slot in self.slots.values()])
            ids = np.setdiff1d(np.arange(config.vocab_size), slot_ids)
            sequences = spec.inputs(replace(config, vocab_size=len(ids)), rng)
            sequences = [replace(sequence, tokens=ids[sequence.tokens]) for sequence in sequences]
        else:
            sequences = [
                self._map_tokens(sequence, slots) for sequence in spec.inputs(get_slot_config(config, slots[0]), rng)
            ]
        if name == "head":  # its slot has the ids that implementations treat specially at both ends
            ids = slots[0].token_ids
            nearest = np.searchsorted(ids, [0, 1, 2, 257, 2049, 31999, 32000, 32767, 32768, 65535, 65536, 65537])
            sequences[0].tokens[-1] = ids[np.resize([*nearest.clip(max=len(ids) - 1), -1, -2], sequences[0].length)]
        else:
            # Each row of a probe of the experts may be the only one that selects some expert.
            max_row_count = (
                MAX_CHECKED_ROWS * len(slots) if name == "layers-experts" else MAX_CHECKED_ROWS // len(sequences)
            )
            sequences = [
                _sample_rows(replace(sequence, checked_ids=self.checked_ids), max_row_count, rng)
                for sequence in sequences
            ]
        return self.create_probe(spec, sequences).adapt_to_limits(self.limits)

    def _map_tokens(self, sequence: CallSequence, slots: list[Slot]) -> CallSequence:
        """From indices within a slot to token ids. With several slots, each gets a copy of the batch."""
        tokens = np.concatenate([slot.token_ids[sequence.tokens] for slot in slots])
        is_masked = sequence.masked_token is not None and _can_skip_masked_tokens(self.checkpoint.config, self.max_len)
        masked_token = int(slots[0].token_ids[sequence.masked_token]) if is_masked else None
        return replace(sequence, tokens=tokens, masked_token=masked_token)


def _sample_rows(sequence: CallSequence, row_count: int, rng: np.random.Generator) -> CallSequence:
    """Keep about `row_count` checked rows: the single steps and the ends of calls first, then random ones."""
    positions, ends = sequence.checked_positions, np.cumsum(sequence.chunk_sizes) - 1
    count = max(row_count // len(sequence.tokens), 4)
    if len(positions) <= count:
        return sequence
    call_ends = np.intersect1d(positions, ends)[-max(count // 2, 4) :]
    others = rng.permutation(np.setdiff1d(positions, call_ends))[: count - len(call_ends)]
    return replace(sequence, checked_positions=np.union1d(call_ends, others))


def _can_skip_masked_tokens(config: Config, length: int) -> bool:
    distance = min(length, config.layers[-1].sliding_window or length)
    if config.qk_norm or config.attn_logit_softcapping or length > (get_switch_length(config) or length):
        return False  # scores are bounded, or a probe has zero tokens that are attended to
    slowest_frequency = compute_inverse_frequencies(config.layers[-1], length)[-1]
    return distance * slowest_frequency <= MAX_MASKED_ROTATION


def _resolve_max_len(config: Config, limits: Limits, requested: int | None) -> int:
    context_length = config.max_position_embeddings
    if requested is None:
        windows = [layer.sliding_window or 0 for layer in config.layers]
        length = max([DEFAULT_MAX_LEN, *(window + WINDOW_MARGIN for window in windows if window <= MAX_DEFAULT_WINDOW)])
        switch_length = get_switch_length(config)
        if switch_length and switch_length <= MAX_DEFAULT_WINDOW:
            if config.rope_type == "dynamic":  # it departs from unscaled RoPE only gradually
                length = context_length = switch_length + max(switch_length // 2, EXTENSION_LENGTH)
            length = max(length, switch_length + EXTENSION_LENGTH)
        return min(length, context_length, limits.max_len or length)
    if require_size("--max-len", requested) > context_length and not config.rope_scaling:
        raise InputError(f"--max-len {requested} exceeds max_position_embeddings={context_length}")
    length = min(requested, limits.max_len or requested)
    if length * config.hidden_size > MAX_UNMASKED_VALUES and not _can_skip_masked_tokens(config, length):
        limit = MAX_UNMASKED_VALUES // config.hidden_size
        raise InputError(f"--max-len {requested} exceeds the limit of {limit} tokens for this config")
    return length

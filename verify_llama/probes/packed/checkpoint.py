"""One checkpoint at the user's config that holds the weights of many probes.

Each WeightSpec gets a slot: its own token ids, and its own residual channels, outside which its tokens are zero.
The last layer's slots divide the first half of the channels, and that layer writes only the second half. Earlier
layers have slots in the second half and write the first. A token therefore activates only its own slot's weights,
and the layers together have nonzero values in every row and column.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import EMBEDDING, HEAD, get_tensor_shapes
from llama_impl.config import Config
from llama_impl.errors import InputError
from verify_llama.numerics.tiled import STORAGE_DTYPE, Tile, TiledCheckpoint
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.packed.amplifiers import AMPLIFIED_CHANNEL_COUNT, AmplifierSpec
from verify_llama.probes.packed.family_specs import list_family_weight_specs
from verify_llama.probes.packed.family_weights import (
    adapt_attention,
    build_router,
    generate_qk_norm_weights,
    get_score_compensation,
)
from verify_llama.probes.packed.specs import EARLY_LAYER_WEIGHTS, EVERY_KEY, list_specs
from verify_llama.probes.weights import (
    HEAD_ONLY,
    MASKED_ROPE,
    ZERO_TOKEN,
    WeightSpec,
    generate_norm_weights,
    round_to_all_dtypes,
)

MIN_SLOT_WIDTH, MIN_SLOT_TOKENS, MAX_SLOT_TOKENS = 6, 8, 192
OUTPUT_GAIN = 32.0  # of the last layer's o_proj and down_proj
# An earlier layer's output also activates every slot of the last layer, so it must dominate what that adds.
EARLY_GAIN_FACTOR = 64.0
OUTPUT_NORM_GAIN = 4.0  # the RMS of the last layer's output norm weights, which override every other gain
MIN_OFFSET_MULTIPLIER = 2.0**-7  # with a bfloat16 weight, a smaller 1 + weight could round to 0
FINAL_NORM = "model.norm.weight"
SPECIAL_IDS = (0, 1, 2, -1, -2, 257, 2049, 31999, 32000, 32767, 32768, 50257, 65535, 65536, 65537, 131072)
AMPLIFIED_CHANNEL_FACTOR = 2.0**-6  # of what other tokens and earlier layers put in an amplifier's channels
DENSE_ROW_MEAN = 0.5  # relative to the RMS, in each half of an ordinary token's embedding
# Increase it whenever the weights or token ids change. Files of every earlier version must stay reproducible.
LAYOUT_VERSION = 2
MAGIC_NUMBER, SIGNATURE_LENGTH = 0x7E51, 16  # a signature is the hexadecimal digits of this, the version and the seed


class Signature(NamedTuple):
    seed: int
    version: int = LAYOUT_VERSION


@dataclass(frozen=True, eq=False)
class Slot:
    layer: int
    weight_spec: WeightSpec
    channels: slice
    token_ids: np.ndarray  # sorted


class PackedCheckpoint(TiledCheckpoint):
    def __init__(self, config: Config, seed: int, version: int, path: Path) -> None:
        super().__init__(config, defaultdict(list), {})
        self.seed, self.version, self.path = seed, version, path
        self.slots = allocate_slots(config, seed, version)
        _PackedWeightBuilder(self).build()
        self.tiles = dict(self.tiles)

    def __reduce__(self) -> tuple[Any, ...]:
        # Regenerating is cheaper than a pipe.
        return build_packed_checkpoint, (self.config, self.seed, self.version, self.path)


@lru_cache(maxsize=1)
def build_packed_checkpoint(
    config: Config, seed: int, version: int = LAYOUT_VERSION, path: Path = TiledCheckpoint.path
) -> PackedCheckpoint:
    """`path` is where the config's tokenizer is, if it has one."""
    return PackedCheckpoint(config, seed, version, path)


def allocate_slots(config: Config, seed: int, version: int) -> list[Slot]:
    """A config too narrow for every slot keeps those of the basic probes first."""
    half, last_layer = config.hidden_size // 2, config.num_hidden_layers - 1
    max_count = min(half // MIN_SLOT_WIDTH, config.vocab_size // (4 * MIN_SLOT_TOKENS))
    specs = sorted(list_specs(config), key=lambda spec: spec.role != "basic")
    weight_specs = [replace(spec.weight_spec, isolates_layers=False) for spec in specs]
    amplifiers = [spec for spec in weight_specs if isinstance(spec, AmplifierSpec)]
    weight_specs = [spec for spec in weight_specs if spec not in amplifiers]
    first_specs = [*weight_specs[:6], EVERY_KEY, *list_family_weight_specs(config)]
    last_specs = list(dict.fromkeys([*first_specs, *weight_specs, MASKED_ROPE, *amplifiers * (version > 1)]))[
        :max_count
    ]
    early_specs = EARLY_LAYER_WEIGHTS[: max_count // max(last_layer, 1)]
    if len(last_specs) < 6 or not early_specs or half < SIGNATURE_LENGTH:
        raise InputError(
            f"hidden_size={config.hidden_size} and vocab_size={config.vocab_size} are too small for packed probes in "
            f"{config.num_hidden_layers} layers; use fewer --layers, or check without --config"
        )
    if not 0 <= seed < 1 << 32:
        raise InputError(f"seed must be from 0 to {(1 << 32) - 1} for packed probes, got {seed}")
    entries = []
    early_entries = [(layer, spec) for layer in range(last_layer) for spec in early_specs]
    for start, stop, group in (
        (0, half, [(last_layer, s) for s in last_specs]),
        (half, config.hidden_size, early_entries),
    ):
        edges = np.linspace(start, stop, len(group) + 1).astype(int).tolist()
        entries += [(*entry, slice(edges[index], edges[index + 1])) for index, entry in enumerate(group)]
    token_count = min(MAX_SLOT_TOKENS, config.vocab_size // (2 * len(entries))) // 2 * 2
    # The first slot, the head's, takes the ids that implementations treat specially.
    special_ids = np.unique([i % config.vocab_size for i in SPECIAL_IDS if i < config.vocab_size][:token_count])
    other_ids = create_rng(seed, "packed ids").permutation(np.setdiff1d(np.arange(config.vocab_size), special_ids))
    ids = np.concatenate([special_ids, other_ids])[: len(entries) * token_count].reshape(len(entries), -1)
    return [Slot(*entry, np.sort(slot_ids)) for entry, slot_ids in zip(entries, ids, strict=True)]


def read_signature(checkpoint: Checkpoint) -> Signature | None:
    """None unless it is a probe checkpoint. Norm weights survive conversion and quantization."""
    values = checkpoint.read(_get_signature_tensor(checkpoint.config))[-SIGNATURE_LENGTH:].astype(np.float64)
    digits = (values - 1) * 16
    if not np.isin(digits, np.arange(16)).all():
        return None
    text = "".join(f"{int(digit):x}" for digit in digits)
    magic_number, version, seed = (int(part, 16) for part in (text[:4], text[4:8], text[8:]))
    return Signature(seed, version) if magic_number == MAGIC_NUMBER and 1 <= version <= LAYOUT_VERSION else None


def _get_signature_tensor(config: Config) -> str:
    """No projection reads this norm's second half."""
    return f"model.layers.{config.num_hidden_layers - 1}.input_layernorm.weight"


class _PackedWeightBuilder:
    def __init__(self, checkpoint: PackedCheckpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.rng = create_rng(checkpoint.seed, "packed weights")
        self.vectors = {
            name: np.full(shape, name.endswith("norm.weight"), np.float32)
            for name, shape in get_tensor_shapes(self.config).items()
            if len(shape) == 1
        }
        self.embedding_scale = math.sqrt(self.config.hidden_size) if self.config.scale_embeddings else 1
        self.output_gain = 1 if self.config.output_norms else OUTPUT_GAIN
        self.qk_norm_weights: dict[int, np.ndarray] = defaultdict(lambda: np.ones(0))
        self.expert_row_maps: dict[str, np.ndarray] = {}
        self.channel_factors = np.ones(self.config.hidden_size, np.float32)
        for slot in checkpoint.slots:
            if isinstance(slot.weight_spec, AmplifierSpec):
                self.channel_factors[slot.channels][:AMPLIFIED_CHANNEL_COUNT] = AMPLIFIED_CHANNEL_FACTOR

    def build(self) -> None:
        config = self.config
        # A tied head multiplies a token by itself. A small final norm keeps that logit as small as the others.
        self_logit = config.hidden_size / self.embedding_scale
        final_scale = 2.0 ** -math.ceil(math.log2(self_logit / 8)) if config.tie_word_embeddings else 1
        head_std = HEAD_ONLY.logit_std / final_scale / math.sqrt(config.hidden_size)
        slot_ids = np.concatenate([slot.token_ids for slot in self.checkpoint.slots])
        embedding_std = head_std if config.tie_word_embeddings else 1 / self.embedding_scale
        self._add_vocabulary_matrix(EMBEDDING, embedding_std, slot_ids)
        if not config.tie_word_embeddings:
            self._add_vocabulary_matrix(HEAD, head_std, slot_ids[:0])
        for layer in range(config.num_hidden_layers):
            self._fill_family_norms(layer)
        for slot in self.checkpoint.slots:
            self._add_slot(slot)
        for layer in range(config.num_hidden_layers):
            self._add_output_projections(layer)
            self._fill_biases(layer)
        self.vectors[FINAL_NORM] *= final_scale
        for name, values in self.vectors.items():
            if config.norm_unit_offset and name.endswith("norm.weight"):
                values[:] = np.copysign(np.maximum(np.abs(values), MIN_OFFSET_MULTIPLIER), values) - 1
        signature = f"{MAGIC_NUMBER:04x}{self.checkpoint.version:04x}{self.checkpoint.seed:08x}"
        digits = [int(digit, 16) for digit in signature]
        self.vectors[_get_signature_tensor(config)][-SIGNATURE_LENGTH:] = 1 + np.array(digits) / 16
        self.checkpoint.vectors = {name: _convert_values(values) for name, values in self.vectors.items()}

    def _add_tile(self, name: str, rows: Any, columns: slice, values: np.ndarray, row_map: Any = None) -> None:
        rows = slice(0, self.checkpoint.shapes[name][0]) if rows is None else rows
        self.checkpoint.tiles[name].append(Tile(rows, columns, _convert_values(values), row_map))  # type: ignore[attr-defined]

    def _add_projection(self, layer: int, name: str, rows: slice | None, columns: slice, values: np.ndarray) -> None:
        """All experts share one tile's values, each in its own row order, so their number costs no memory."""
        prefix, expert_count = f"model.layers.{layer}", self.config.get_layer(layer).expert_count
        if not (expert_count and name.startswith("mlp.")):
            self._add_tile(f"{prefix}.{name}.weight", rows, columns, values)
            return
        tile = Tile(rows or slice(0, len(values)), columns, _convert_values(values))
        for expert in range(expert_count):
            tensor = f"{prefix}.mlp.experts.{expert}.{name.removeprefix('mlp.')}.weight"
            if tensor not in self.expert_row_maps:
                self.expert_row_maps[tensor] = self.rng.permutation(len(values))
            self.checkpoint.tiles[tensor].append(replace(tile, row_map=self.expert_row_maps[tensor]))  # type: ignore[attr-defined]

    def _fill_family_norms(self, layer: int) -> None:
        """Q/K norms and output norms, whose weights all slots of a layer share."""
        config, prefix = self.config, f"model.layers.{layer}"
        if config.qk_norm:
            self.qk_norm_weights[layer] = generate_qk_norm_weights(config.head_dim, self.rng)
            for part, weights in zip("qk", self.qk_norm_weights[layer], strict=True):
                self.vectors[f"{prefix}.self_attn.{part}_norm.weight"][:] = weights
            self.vectors[f"{prefix}.self_attn.q_norm.weight"] *= get_score_compensation(config)
        gain = OUTPUT_NORM_GAIN * (1 if layer == config.num_hidden_layers - 1 else EARLY_GAIN_FACTOR)
        for sublayer in ("attention", "feedforward") if config.output_norms else ():
            weights = gain * generate_norm_weights(config.hidden_size, self.rng)
            self.vectors[f"{prefix}.post_{sublayer}_layernorm.weight"][:] = weights

    def _add_vocabulary_matrix(self, name: str, std: float, zero_ids: np.ndarray) -> None:
        """Row i takes its even channels from one small table and its odd ones from another, so no two are equal."""
        ids, table_size = np.arange(self.config.vocab_size), math.isqrt(self.config.vocab_size) + 1
        # The second index also advances with the first, so that neighboring ids share neither half.
        for parity, row_map in enumerate((ids % table_size, (ids // table_size + ids) % table_size)):
            width = len(range(parity, self.config.hidden_size, 2))
            table = self.rng.standard_normal((table_size + 1, width), np.float32) * np.float32(std)
            if name == EMBEDDING and self.checkpoint.version > 1:
                # A slot is too narrow to give a row a mean, which separates the RMS from the standard deviation.
                table *= math.sqrt(1 - DENSE_ROW_MEAN**2)
                table += self.rng.choice([-1, 1], (len(table), 1)) * (DENSE_ROW_MEAN * std)
                table *= self.channel_factors[parity::2]
            table[table_size], row_map[zero_ids] = 0, table_size
            self._add_tile(name, None, slice(parity, None, 2), table, row_map)

    def _add_slot(self, slot: Slot) -> None:
        """Build the spec's weights as a model that is as narrow as the slot, and embed them in the wide one."""
        config, spec = self.config, slot.weight_spec
        width = slot.channels.stop - slot.channels.start
        narrow_config = get_slot_config(config, slot)
        narrow = replace(spec, exact=False).build_checkpoint(narrow_config, self.rng)
        scale = math.sqrt(config.hidden_size / width)  # keeps each token's root mean square over all channels
        source, target = "model.layers.0", f"model.layers.{slot.layer}"
        if isinstance(spec, AmplifierSpec):
            spec.fill_queries_and_keys(narrow, config, slot.layer)
        adapt_attention(narrow, spec, config, self.qk_norm_weights[slot.layer], self.rng)
        if (expert_count := config.get_layer(slot.layer).expert_count) and spec.gate_std is not None:
            router = build_router(narrow, config, expert_count, self.rng, self.checkpoint.version > 1)
            self._add_tile(f"{target}.mlp.gate.weight", None, slot.channels, router / scale)
        embedding = narrow.read(EMBEDDING) * (scale / self.embedding_scale)
        if spec == EVERY_KEY:  # values with a mean of exactly zero, so that their average keeps shrinking
            embedding[len(embedding) // 2 :] = -embedding[: len(embedding) // 2]
            embedding[[ZERO_TOKEN, ZERO_TOKEN + len(embedding) // 2]] = 0
        self._add_tile(EMBEDDING, slot.token_ids, slot.channels, embedding)
        self.vectors[FINAL_NORM][slot.channels] = narrow.read(FINAL_NORM) * spec.logit_std / HEAD_ONLY.logit_std
        if config.tie_word_embeddings and spec.embedding_distribution == "outliers":
            self.vectors[FINAL_NORM][slot.channels] /= 64  # or its rows of the head would dominate other probes' logits
        ffn_norm = "pre_feedforward" if config.output_norms else "post_attention"
        for source_norm, target_norm in (("input", "input"), ("post_attention", ffn_norm)):
            weights = narrow.read(f"{source}.{source_norm}_layernorm.weight")
            self.vectors[f"{target}.{target_norm}_layernorm.weight"][slot.channels] = weights
        for inputs, output in _SUBLAYER_PROJECTIONS:
            # The output projection is shared, so the last input projection carries the spec's gain.
            output_weight = narrow.read(f"{source}.{output}.weight")
            gain = float(output_weight.std()) * math.sqrt(output_weight.shape[1])
            if slot.layer < config.num_hidden_layers - 1:
                gain = min(gain, OUTPUT_GAIN)  # more would overflow float16
            for name in inputs if gain else ():
                factor = gain / self.output_gain if name == inputs[-1] else 1
                values = narrow.read(f"{source}.{name}.weight") * (factor / scale)
                self._add_projection(slot.layer, name, None, slot.channels, values)

    def _add_output_projections(self, layer: int) -> None:
        hidden_size, is_last = self.config.hidden_size, layer == self.config.num_hidden_layers - 1
        rows = slice(hidden_size // 2, hidden_size) if is_last else slice(0, hidden_size // 2)
        gain = self.output_gain * math.sqrt(2) * (1 if is_last or self.config.output_norms else EARLY_GAIN_FACTOR)
        input_sizes = (
            self.config.num_attention_heads * self.config.head_dim,
            self.config.layers[layer].intermediate_size,
        )
        for (_, output), input_size in zip(_SUBLAYER_PROJECTIONS, input_sizes, strict=True):
            shape = rows.stop - rows.start, input_size
            values = self.rng.standard_normal(shape, np.float32) * np.float32(gain / math.sqrt(shape[1]))
            self._add_projection(layer, output, rows, slice(None), values * self.channel_factors[rows, None])

    def _fill_biases(self, layer: int) -> None:
        """A bias acts on every token, so each is where it disturbs no other probe.

        Those of Q, K and the gate have no effect while values and `up` are zero, and that of `up` has none while
        the gate is. The others are so small that only a token with a zero embedding shows them.
        """
        is_last = layer == self.config.num_hidden_layers - 1
        stds = dict.fromkeys(("q", "k", "gate"), 1.0) if layer == 0 or not is_last else {"up": 0.25}
        # An output norm multiplies a small input by its weight over sqrt(eps).
        std = 1e-3 * math.sqrt(self.config.rms_norm_eps) if self.config.output_norms else 1e-3
        stds |= {"v": std / self.output_gain, "o": std, "down": std} if is_last else {}
        for name, bias in self.vectors.items():
            if name.startswith(f"model.layers.{layer}.") and name.endswith(".bias"):
                bias[:] = self.rng.normal(0, stds.get(name.split(".")[-2].removesuffix("_proj"), 0), len(bias))


_SUBLAYER_PROJECTIONS = (
    (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"),
    (("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
)


def get_slot_config(config: Config, slot: Slot) -> Config:
    """A one-layer LLaMA with `config`'s heads and the slot's channels and tokens."""
    layer = config.get_layer(slot.layer)
    return Config(
        hidden_size=slot.channels.stop - slot.channels.start,
        intermediate_size=layer.intermediate_size,
        num_hidden_layers=1,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocab_size=len(slot.token_ids),
        rms_norm_eps=float(f"{config.rms_norm_eps:.4g}"),  # the same after a round trip through GGUF's float32
    )


def _convert_values(values: np.ndarray) -> np.ndarray:
    return round_to_all_dtypes(values).astype(STORAGE_DTYPE)

"""Finds the probe checkpoint of a check: generated from a config, or recognized in the user's files."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from llama_impl.checkpoint import Checkpoint, read_config, resolve_checkpoint_path
from verify_llama.contract.limits import Limits
from verify_llama.numerics.dequantized import cache_probe_checkpoint
from verify_llama.probes.packed.checkpoint import (
    LAYOUT_VERSION,
    PackedCheckpoint,
    build_packed_checkpoint,
    read_signature,
)
from verify_llama.probes.packed.plan import PackedPlan, reduce_layers


@dataclass(frozen=True, eq=False)
class PackedSource:
    checkpoint: Checkpoint  # what the subject loads
    reference: Checkpoint  # the same values, as tiles where possible
    seed: int
    max_len: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the options of `check` that select it
    version: int = LAYOUT_VERSION

    @cache  # noqa: B019 (a check has one source)
    def get_plan(self, limits: Limits) -> PackedPlan:
        return PackedPlan(self.reference, self.seed, limits, self.max_len, self.version)


def generate_packed_checkpoint(config_source: str, seed: int, layer_count: int | None) -> PackedCheckpoint:
    """Only the config and the tokenizer of `config_source` are read."""
    path = resolve_checkpoint_path(config_source, include_weights=False)
    config = reduce_layers(read_config(path), layer_count)
    return build_packed_checkpoint(config, seed, path=path.parent if path.suffix == ".json" else path)


def generate_packed_source(config_source: str, seed: int, layer_count: int | None, max_len: int | None) -> PackedSource:
    checkpoint = generate_packed_checkpoint(config_source, seed, layer_count)
    options = {"config": config_source, "layers": layer_count, "max_len": max_len}
    return PackedSource(checkpoint, checkpoint, seed, max_len, options)


def recognize_packed_source(checkpoint: Checkpoint, source: str, max_len: int | None = None) -> PackedSource | None:
    """None unless `checkpoint` is a probe checkpoint. If it was quantized or changed, the oracle reads its values."""
    signature = read_signature(checkpoint)
    if signature is None:
        return None
    original = build_packed_checkpoint(checkpoint.config, *signature)
    is_unchanged = all(
        np.array_equal(checkpoint.read(name, rows).astype(np.float32), original.read(name, rows).astype(np.float32))
        for name in sorted(checkpoint.shapes, key=lambda name: np.prod(checkpoint.shapes[name]))
        for rows in checkpoint.iter_row_chunks(name)
    )
    options = {"ckpt": source, "max_len": max_len}
    reference = original if is_unchanged else cache_probe_checkpoint(checkpoint)
    return PackedSource(checkpoint, reference, signature.seed, max_len, version=signature.version, options=options)

"""Replaces the weights that the oracle reads with those that the subject's `Parts.quantize` returns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import EMBEDDING, HEAD
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.requests import ExecutionResult, QuantizeRequest
from verify_llama.numerics.dequantized import DequantizedCheckpoint
from verify_llama.numerics.tiled import TiledCheckpoint
from verify_llama.probes.probe import Probe
from verify_llama.subjects.executors.base import Executor

CACHE_SIZE = 512  # more than the probes of one check


class DeclaredCheckpoint(DequantizedCheckpoint):
    """The values that the subject multiplies by, once it has loaded `source`."""

    def __init__(self, source: Checkpoint, executor: Executor, dtype: str) -> None:
        self.failure: ExecutionResult | None = None  # set if `quantize` raised, or does not support `source`
        self.quantized_names: list[str] = []
        is_cached = isinstance(source, DequantizedCheckpoint)
        is_sparse = is_cached or isinstance(source, TiledCheckpoint)
        super().__init__(source, self._iter_matrices(executor, dtype), is_sparse)

    def _iter_matrices(self, executor: Executor, dtype: str) -> Iterator[tuple[str, list[np.ndarray]]]:
        # A tied head is requested too: engines often quantize it and keep the embedding.
        names = list(dict.fromkeys([*(name for name, shape in self.shapes.items() if len(shape) == 2), HEAD]))
        stored = self.source.source if isinstance(self.source, DequantizedCheckpoint) else self.source
        for batch in [names] if self.format == "arrays" else ([name] for name in names):
            execution = executor.execute(QuantizeRequest(stored, batch, dtype))
            if error := execution.execution_error:
                execution.execution_error = replace(error, summary=f"PARTS.quantize {error.summary}")
            if error or execution.unsupported_reason:
                self.failure = replace(execution, results=[])
                return
            for name, values in zip(batch, execution.results, strict=True):
                self.quantized_names += [name] * (values is not None)
                if values is not None or isinstance(self.source, TiledCheckpoint):  # tiles are slow to read as rows
                    yield name, [self.source.read(name) if values is None else values]


class DeclaredWeights:
    """Calls `quantize` once for each checkpoint. `apply` returns the same object for the same probe."""

    def __init__(self, executor: Executor, dtype: str) -> None:
        self.get_checkpoint = lru_cache(CACHE_SIZE)(lambda source: DeclaredCheckpoint(source, executor, dtype))
        self.apply = lru_cache(CACHE_SIZE)(self._replace_weights)

    def _replace_weights(self, probe: Probe) -> Probe:
        if isinstance(probe.checkpoint, DeclaredCheckpoint) or not probe.call_sequences:
            return probe
        checkpoint, components = self.get_checkpoint(probe.checkpoint), probe.active_components
        if checkpoint.failure:
            return replace(probe, checkpoint=checkpoint)
        if components:
            components |= checkpoint.find_active_components(probe.call_sequences)
        requests = [_drop_ineffective_mask(sequence, checkpoint) for sequence in probe.call_sequences]
        return replace(probe, checkpoint=checkpoint, active_components=components, requests=requests)


def _drop_ineffective_mask(sequence: CallSequence, checkpoint: Checkpoint) -> CallSequence:
    """The oracle may omit a masked token only while every other token keeps the constant channel that masks it."""
    if sequence.masked_token is None:
        return sequence
    embedding = checkpoint.read(EMBEDDING)
    rows = embedding[np.setdiff1d(sequence.tokens, [sequence.masked_token])]
    constants = rows[rows.any(-1), embedding[sequence.masked_token].argmin()]
    is_effective = (constants > constants.max(initial=0) / 2).all()
    return sequence if is_effective else replace(sequence, masked_token=None)

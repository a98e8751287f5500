"""Compares a large dump's logits a range of positions at a time, since a comparison holds several float64 copies."""

import gc
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from oracles import Oracle, Precision, Rounding
from oracles.moe import RoutingRecord
from verify_llama.checks.model import compare_execution
from verify_llama.checks.results import CheckResults
from verify_llama.contract.requests import ExecutionResult
from verify_llama.numerics.reference import OracleFactory, show_progress
from verify_llama.numerics.tolerance import ReferenceOutput
from verify_llama.probes.probe import Probe

# Each tile reads the head's weights again, so their count is limited too.
TILE_BYTES, MAX_TILE_COUNT = 32 << 20, 16


class _HeadReached(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _TileProbe(Probe):
    head_inputs: dict[int | None, np.ndarray] = field(default_factory=dict)  # by rounding seed; shared by all tiles
    routing: RoutingRecord = field(default_factory=RoutingRecord)  # shared too, since only one tile runs the layers

    def get_reference(self, precision: Precision) -> ReferenceOutput:
        if precision not in self._references:
            self._references[precision] = ReferenceOutput(self.compute, precision, routing=self.routing)
        return self._references[precision]

    def compute(self, rounding: Rounding, make_oracle: OracleFactory = Oracle) -> np.ndarray:
        if make_oracle is not Oracle:
            return super().compute(rounding, make_oracle)
        oracle, (sequence,) = Oracle(self.checkpoint, rounding), self.call_sequences
        oracle.progress = show_progress

        def stop_before_head(name: str, values: np.ndarray) -> np.ndarray:
            if name == f"layers.{oracle.config.num_hidden_layers - 1}.output":
                self.head_inputs[rounding.seed] = values
                raise _HeadReached
            return values

        if rounding.seed not in self.head_inputs:
            with suppress(_HeadReached):
                oracle.compute_logits(sequence.tokens, hook=stop_before_head)
        logits = oracle.run_head(self.head_inputs[rounding.seed][:, sequence.checked_positions])
        return logits.reshape(-1, logits.shape[-1])


def count_tiles(logits: np.ndarray) -> int:
    return min(-(-8 * logits.size // TILE_BYTES), MAX_TILE_COUNT, logits.shape[1])


def compare_tiles(probe: Probe, precision: Precision, logits: np.ndarray) -> CheckResults:
    """Return one check with the worst ratio, and the result of the first failing tile or else of the last judged one.

    `probe` has one sequence, and `logits` is [batch, n, vocab].
    """
    results, (sequence,) = CheckResults(), probe.call_sequences
    template = _TileProbe(probe.name, probe.description, None, probe.checkpoint, [], kind=probe.kind)
    for positions in np.array_split(sequence.checked_positions, count_tiles(logits)):
        gc.collect()  # an earlier tile and its reference output form a cycle
        tile = replace(template, requests=[replace(sequence, checked_positions=positions)])
        output = logits[:, positions[0] : positions[-1] + 1].reshape(-1, logits.shape[-1])
        tile_results = compare_execution(tile, precision, ExecutionResult([output]))
        for skipped in tile_results.not_checked:
            results.skip(f"positions {positions[0]} to {positions[-1]}", skipped.reason)
        for check in tile_results.checks:
            results.probe_results = tile_results.probe_results
            if not check.passed:
                return replace(results, checks=[check])
            results.checks = [max([check, *results.checks], key=lambda check: check.ratio or 0)]
    return results

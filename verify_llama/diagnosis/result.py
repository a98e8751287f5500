"""A subject's output on a probe, and its comparison with the correct oracle and with faulty ones."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from oracles import Precision, Rounding
from verify_llama.contract.calls import Logprobs
from verify_llama.contract.requests import ExecutionError, ExecutionResult
from verify_llama.diagnosis.fault_model import FaultHypothesis, KnownFault, build_faulty_oracle
from verify_llama.numerics.observables import get_observed_values
from verify_llama.numerics.tolerance import EARLY_PASS_RATIO, Comparison, ReferenceOutput
from verify_llama.probes.probe import Probe

Hypotheses = tuple[FaultHypothesis, ...]


@dataclass(eq=False)
class ProbeResult:
    probe: Probe
    precision: Precision
    actual: np.ndarray | None
    execution_error: ExecutionError | None = None
    _comparisons: dict[Hypotheses, Comparison] = field(default_factory=dict, repr=False)

    @staticmethod
    def from_execution(probe: Probe, precision: Precision, execution: ExecutionResult) -> "ProbeResult | None":
        """Omits the requests that the subject does not support; None if it supports none."""
        if execution.execution_error:
            return ProbeResult(probe, precision, None, execution.execution_error)
        indices = [index for index, result in enumerate(execution.results) if result is not None]
        if not indices:
            return None
        outputs = [execution.results[index] for index in indices]
        if len(indices) < len(probe.requests):
            probe = replace(probe, requests=[probe.requests[index] for index in indices])
        if isinstance(outputs[0], Logprobs):
            pairs = zip(probe.call_sequences, outputs, strict=True)
            probe = replace(probe, requests=[replace(sequence, logprobs=output) for sequence, output in pairs])
            outputs = list(map(get_observed_values, outputs))
        if len({output.shape[-1] for output in outputs}) > 1:
            return ProbeResult(probe, precision, None, ExecutionError("returned rows of different widths"))
        return ProbeResult(probe, precision, np.concatenate(outputs))

    @property
    def reference(self) -> ReferenceOutput:
        return self.probe.get_reference(self.precision)

    @property
    def comparison(self) -> Comparison:
        return self.compare_with_hypotheses(())

    def compare_with_hypotheses(self, hypotheses: Hypotheses) -> Comparison:
        """Compares the subject with an oracle that has these faults."""
        hypotheses = tuple(hypothesis for hypothesis in hypotheses if self.is_sensitive_to(hypothesis.fault))
        if hypotheses not in self._comparisons:
            self._comparisons[hypotheses] = self._compare(hypotheses)
        return self._comparisons[hypotheses]

    def is_sensitive_to(self, fault: KnownFault) -> bool:
        return fault.block not in self.probe.inactive_components and bool(
            fault.applies_to(self.probe.checkpoint.config)
        )

    def predict_output(self, hypotheses: Hypotheses, rounding: Rounding | None = None) -> np.ndarray:
        return self.probe.compute(rounding or Rounding(), partial(build_faulty_oracle, hypotheses))

    def compute_residual(self, hypotheses: Hypotheses) -> float:
        """The distance to a faulty oracle. It needs no tolerance, so it is a cheap way to rank candidates."""
        with np.errstate(all="ignore"):
            distance = self.reference.compute_distance(self.actual, self.predict_output(hypotheses))
        return distance if math.isfinite(distance) else math.inf

    def _compare(self, hypotheses: Hypotheses) -> Comparison:
        reference = self.reference
        if self.actual is None:
            assert self.execution_error is not None
            return reference.build_invalid_comparison(self.execution_error.summary)
        if not hypotheses:
            return reference.compare_output(self.actual)
        predicted = self.predict_output(hypotheses)
        if not np.isfinite(predicted).all():
            return reference.build_invalid_comparison("the faulty oracle returns NaN")
        # Most faults do not change the size of rounding errors, so the correct oracle's tolerance often suffices.
        comparison = reference.compare_output(self.actual - predicted + reference.expected)
        has_effect = reference.compute_distance(predicted, reference.expected) >= self.precision.unit_roundoff
        if comparison.ratio < EARLY_PASS_RATIO or not has_effect:
            return comparison
        faulty_reference = ReferenceOutput(partial(self.predict_output, hypotheses), self.precision, predicted)
        return faulty_reference.compare_output(self.actual)


def select_failing(results: "list[ProbeResult]", hypotheses: Hypotheses) -> "list[ProbeResult]":
    """The results that an oracle with these faults does not reproduce."""
    return [result for result in results if result.compare_with_hypotheses(hypotheses).failed]

"""Checks the sampler in PARTS by its distribution for the next token."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from oracles import Rounding
from oracles.sampling import compute_token_distribution
from verify_llama.checks.findings import build_error_finding
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import Session
from verify_llama.contract.requests import SamplerCall, SampleRequest
from verify_llama.diagnosis.catalog.sampler import SAMPLER_FAULTS
from verify_llama.numerics.tolerance import ReferenceOutput
from verify_llama.probes.inputs import create_rng
from verify_llama.report.model import Check, to_json_float

Distribution = Callable[[np.ndarray, float, float, int | None], np.ndarray]
BATCH_SIZE = 3


def check_sampler(session: Session) -> CheckResults:
    results, calls = CheckResults(), _build_calls(session.seed)
    execution = session.executor.execute(SampleRequest(calls, session.dtype))
    results.record_unsupported("sampler", execution, ["sampler"])
    finding = build_error_finding("sampling", "sampler", session.build_command(probe="sampler"), execution)
    if execution.execution_error:
        results.checks.append(Check("sampler", "sampling", "", False, None))
        results.findings.append(finding)
    outputs = {call: output for call, output in zip(calls, execution.results, strict=False) if output is not None}
    if execution.execution_error or not outputs:
        return results
    calls, actual = list(outputs), np.concatenate(list(outputs.values()))
    comparison = _build_reference(session, calls, compute_token_distribution).compare_output(actual)
    description = f"temperature{', top-k' * any(call.top_k for call in calls)} and top-p"
    results.record_comparison("sampler", "sampling", description, comparison)
    results.checked_features.append("sampler")
    if comparison.failed:
        finding.observed, finding.allowed = to_json_float(comparison.observed), to_json_float(comparison.allowed)
        worst = calls[int(comparison.by_row.argmax()) // BATCH_SIZE if comparison.by_row.size else 0]
        finding.about = f"temperature {worst.temperature:g}, top_p {worst.top_p:.3g}, top_k {worst.top_k}"
        finding.problem = comparison.problem
        for fault in SAMPLER_FAULTS:
            if not _build_reference(session, calls, fault.apply).compare_output(actual).failed:
                finding.cause, finding.cause_id, finding.fix = fault.description, fault.name, fault.fix
        results.findings.append(finding)
    return results


def _build_calls(seed: int) -> list[SamplerCall]:
    """Each top_p is midway between two cumulative probabilities, so that rounding cannot change the kept set."""
    rng, calls = create_rng(seed, "sampler"), []
    ranked = np.concatenate([[2, 1.5, 1.25, 0.75, 0.5], np.linspace(-2, -9.25, 59).round(0)])
    for offset, temperature, top_k, kept in product((0, 24), (1.0, 0.25, 0.75, 1.5), (None, 4, 1), (None, 1, 2, 4)):
        cumulative = np.cumsum([0, *compute_token_distribution(ranked, temperature, 1, top_k)])
        if kept is None or cumulative[kept] - cumulative[kept - 1] > 0.05:
            top_p = 1.0 if kept is None else float(cumulative[kept - 1 : kept + 1].mean())
            logits = np.stack([rng.permutation(ranked) + offset for _ in range(BATCH_SIZE)]).astype(np.float32)
            calls.append(SamplerCall(logits, temperature, top_p, top_k))
    return calls


def _build_reference(session: Session, calls: Sequence[SamplerCall], distribution: Distribution) -> ReferenceOutput:
    def compute(rounding: Rounding) -> np.ndarray:
        rows = []
        for call in calls:
            for logits in call.logits.astype(np.float64):
                expected = distribution(logits, call.temperature, call.top_p, call.top_k)
                # Rounding changes only the weights of the kept tokens: see _build_calls.
                error = rounding.round_activation(logits / call.temperature) - logits / call.temperature
                weights = rounding.round_activation(expected * np.exp(error))
                rows.append(rounding.round_activation(weights / rounding.round_activation(weights.sum(keepdims=True))))
        return np.array(rows)

    return ReferenceOutput(compute, session.precision)

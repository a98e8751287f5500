"""Reduces a failing probe to a small case, and confirms that this case fails on its own."""

from verify_llama.checks.session import Session
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.probes.probe import Probe


def shrink_failure(session: Session, failure: ProbeResult) -> ProbeResult:
    """Return the result of the shortest prefix of the probe's sequences on which the subject still fails."""
    if not failure.probe.call_sequences or (failure.execution_error and failure.execution_error.fatal):
        return failure
    passing_length, failing_length, smallest = 0, max(s.length for s in failure.probe.call_sequences), failure
    while failing_length - passing_length > 1:
        length = min(max(2 * passing_length, 1), (passing_length + failing_length) // 2)  # double, then bisect
        attempt = _rerun_probe(session, failure.probe.truncate_tokens(length))
        if attempt and attempt.comparison.failed and bool(attempt.execution_error) == bool(failure.execution_error):
            failing_length, smallest = length, attempt
        else:
            passing_length = length
    return smallest


def reproduce_in_fresh_process(session: Session, failure: ProbeResult, shrunk: ProbeResult) -> ProbeResult | None:
    """Return `shrunk`, or else `failure`, if it also fails with no earlier probe. Return None if both pass."""
    has_timed_out = failure.execution_error and failure.execution_error.timed_out
    if has_timed_out or session.is_shared(failure.probe):  # a shared model is the first that the subject loaded
        return shrunk
    for candidate in dict.fromkeys([shrunk, failure]):
        if not session.executor.restart():
            return candidate
        attempt = _rerun_probe(session, candidate.probe)
        if attempt is None or attempt.comparison.failed:
            return candidate
    return None


def _rerun_probe(session: Session, probe: Probe) -> ProbeResult | None:
    return ProbeResult.from_execution(probe, session.precision, session.run_probe(probe))

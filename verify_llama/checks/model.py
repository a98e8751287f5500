"""Runs probes of the model or of an op, compares them with the oracle, and diagnoses the failures."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from oracles import Precision
from verify_llama.checks.findings import build_finding
from verify_llama.checks.results import ILL_CONDITIONED, CheckResults
from verify_llama.checks.session import Session
from verify_llama.checks.shrinking import reproduce_in_fresh_process, shrink_failure
from verify_llama.contract.features import get_optional_features, is_extrapolation
from verify_llama.contract.requests import ExecutionResult
from verify_llama.diagnosis.attribution import Fault, attribute_failures
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.probes.probe import Probe
from verify_llama.progress import track_progress
from verify_llama.report.model import Finding

STATE_LEAK = "state leaks from one loaded model to the next, or the output is not deterministic"


def check_probe(session: Session, probe: Probe) -> CheckResults:
    """Run and compare one probe, without diagnosis. `probe_results` is empty if it could not be judged."""
    if reason := probe.get_skip_reason(session.limits):
        results = CheckResults()
        results.skip(probe.name, reason)
        return results
    probe = session.apply_quantizer(probe)
    return compare_execution(probe, session.precision, session.run_probe(probe))


def compare_execution(probe: Probe, precision: Precision, execution: ExecutionResult) -> CheckResults:
    results, config = CheckResults(), probe.checkpoint.config
    exceeds_context = execution.results and any(is_extrapolation(config, s.length) for s in probe.call_sequences)
    results.record_unsupported(
        probe.name, execution, ["extrapolation"] if exceeds_context else get_optional_features(config)
    )
    probe_result = ProbeResult.from_execution(probe, precision, execution)
    if probe_result is None:
        if probe.is_required:
            reason = f"the required case {probe.name} was not run ({execution.unsupported_reason})"
            results.inconclusive_reasons.append(f"{reason}; declare what the subject cannot do in its limits")
    elif probe_result.comparison.ill_conditioned:
        results.skip(probe.name, ILL_CONDITIONED)
    else:
        group = probe.component or {"property": "laws", "checkpoint": "checkpoint"}.get(probe.kind, "whole model")
        results.record_comparison(probe.name, group, probe.description, probe_result.comparison)
        results.probe_results.append(probe_result)
    return results


def check_probes(session: Session, probes: Iterable[Probe], shrink: bool = True) -> CheckResults:
    """Run `probes` in order and diagnose them together, so they must all exercise the same code."""
    results = CheckResults()
    for probe in track_progress(probes, "probing", unit="probe"):
        if session.info.probe_filter and probe.name not in session.info.probe_filter:
            results.skip(probe.name, "this subject compiles for each case, so it runs a subset of the probes")
        elif session.dtype in probe.dtypes:
            results.extend(check_probe(session, probe))
    results.findings = _build_findings(session, attribute_failures(results.probe_results), shrink)
    return results


def check_single_probe(session: Session, probe: Probe, length: int | None) -> CheckResults:
    results = check_probe(session, probe)
    for fault in attribute_failures(results.probe_results, name_causes=False):  # one probe cannot confirm a cause
        fault.hint = "Only the whole check searches for causes."
        command = session.build_command(probe=probe.name, length=length)
        results.findings.append(build_finding(fault, fault.primary_result, command))
    return results


def _build_findings(session: Session, faults: Sequence[Fault], shrink: bool) -> list[Finding]:
    findings, state_leaks = [], []
    for fault in faults:
        example: ProbeResult | None
        example = original = _select_example(fault)
        if shrink:
            example = reproduce_in_fresh_process(session, original, shrink_failure(session, original))
        if example is None:
            state_leaks.append(replace(fault, primary_result=original))
            continue
        length = max((sequence.length for sequence in example.probe.call_sequences), default=None)
        findings.append(build_finding(fault, example, session.build_command(probe=example.probe.name, length=length)))
    return [*findings, _build_state_leak_finding(session, state_leaks)] if state_leaks else findings


def _select_example(fault: Fault) -> ProbeResult:
    """Prefer a failing probe of the component that the fault is attributed to."""
    if fault.block in (None, fault.primary_result.probe.component):
        return fault.primary_result
    candidates = (r for r in fault.shown_by if r.probe.component == fault.block and r.comparison.failed)
    return next(candidates, fault.primary_result)


def _build_state_leak_finding(session: Session, faults: Sequence[Fault]) -> Finding:
    """The causes that diagnosis fitted describe the stale state and not the code, so they are dropped."""
    example, failures = faults[0].primary_result, [result for fault in faults for result in fault.shown_by]
    hint = (
        f"{example.probe.name} fails after other probes, but passes alone in a fresh process. "
        "Look for a global or class-level cache whose key omits part of the config or the weights."
    )
    finding = build_finding(Fault(faults[0].block, example, shown_by=failures, hint=hint), example, "")
    problem = f"{STATE_LEAK} ({finding.problem})" if finding.problem else STATE_LEAK
    return replace(finding, problem=problem, smallest_case=None, reproduce=session.build_command())

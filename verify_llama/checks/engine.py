"""Runs the engine scenarios, and separates faults of scheduling and prefix caching from those of the model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oracles import Precision
from verify_llama.checks.completions import (
    MIN_STEP_COUNT,
    compare_replies,
    join_completions,
    keep_failures_on_error,
    replace_sequences,
)
from verify_llama.checks.findings import build_finding
from verify_llama.checks.results import CheckResults
from verify_llama.contract.completions import Completion, CompletionRequest
from verify_llama.diagnosis.attribution import Fault
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.probes.engine import CONCURRENCY, PREFIX_HIT, Scenario
from verify_llama.probes.probe import Probe
from verify_llama.progress import track_progress
from verify_llama.report.model import Finding
from verify_llama.subjects.server.protocols import Server

ENGINE_CHECK = "engine"  # the group of these checks, and the value of --probe that runs them
# A condition is reported as the cause only if it multiplies the error ratio by this much; less may be noise.
MIN_CONDITION_CONTRAST = 2.0
HINTS = {
    CONCURRENCY: "Look at each sequence's positions, mask and cache slots in a batch of unequal lengths.",
    PREFIX_HIT: "Look at the prefix cache's key, the matched length, and the positions of the remaining tokens.",
}


def check_engine(
    server: Server, cases: Sequence[tuple[Probe, Scenario]], precision: Precision, command: str
) -> CheckResults:
    """Each case has a probe with the scenario's name and tokens.

    A failure that a condition explains becomes a finding. Other failures are left in `probe_results` for diagnosis.
    """
    results, cached_counts, step_count = CheckResults(), [], 0
    findings: dict[tuple[str, ...], Finding] = {}
    with keep_failures_on_error(results):
        for probe, scenario in track_progress(cases, "engine", "scenario"):
            requests, completions = _run_scenario(server, scenario)
            cached_counts += [
                completion.cached_count for completion in completions if PREFIX_HIT in scenario.conditions
            ]
            if any(len(reply.ids) < request.token_count for request, reply in zip(requests, completions, strict=True)):
                results.skip(f"part of {probe.name}", "the server stopped generating early")
            compared = _compare_completions(server, probe, requests, completions, precision)
            for check in compared.checks:
                check.group = ENGINE_CHECK
            failure = next((result for result in compared.probe_results if result.comparison.failed), None)
            if failure and scenario.conditions and _passes_in_isolation(server, probe, requests, failure):
                compared.probe_results = []
                known = next((key for key in findings if set(key) <= set(scenario.conditions)), scenario.conditions)
                findings.setdefault(known, _build_condition_finding(failure, known, command)).shown_by.append(
                    probe.name
                )
            results.extend(compared)
            step_count = max(step_count, *(len(completion.ids) - 1 for completion in completions))
    results.findings = list(findings.values())
    results.inconclusive_reasons += results.list_missing_checks(["generation", "prefix", "concurrent"])
    if step_count < MIN_STEP_COUNT:
        reason = f"the server generated at most {step_count + 1} of the requested tokens, too few to check decoding"
        results.inconclusive_reasons.append(f"{reason}; it must honor max_tokens and ignore_eos")
    if not any(cached_counts):
        is_reported = 0 in cached_counts
        results.skip("prefix hits", "the server reported none" if is_reported else "the server does not report them")
    return results


def _run_scenario(server: Server, scenario: Scenario) -> tuple[list[CompletionRequest], list[Completion]]:
    requests, completions = list(scenario.requests), list[Completion]()
    if scenario.is_concurrent:
        return requests, server.complete_concurrently(requests)
    for index, request in enumerate(requests):
        if scenario.is_conversation and completions:
            requests[index] = replace(request, prompt=np.concatenate([completions[-1].tokens, request.prompt]))
        completions.append(server.complete(requests[index]))
    return requests, completions


def _compare_completions(
    server: Server,
    probe: Probe,
    requests: Sequence[CompletionRequest],
    completions: Sequence[Completion],
    precision: Precision,
) -> CheckResults:
    pairs = zip(requests, completions, strict=True)
    sequences = [join_completions(server, [completion], [len(request.prompt)]) for request, completion in pairs]
    return compare_replies(replace_sequences(probe, sequences), precision)


def _passes_in_isolation(
    server: Server, probe: Probe, requests: Sequence[CompletionRequest], failure: ProbeResult
) -> bool:
    """Whether the same requests pass when each is sent alone and bypasses the prefix cache."""
    requests = [replace(request, reads_cache=False) for request in requests]
    control = _compare_completions(server, probe, requests, list(map(server.complete, requests)), failure.precision)
    max_ratio = min(1, failure.comparison.ratio / MIN_CONDITION_CONTRAST)
    return any(result.comparison.ratio <= max_ratio for result in control.probe_results)


def _build_condition_finding(failure: ProbeResult, conditions: tuple[str, ...], command: str) -> Finding:
    hint = " ".join(
        ["The same requests pass one at a time without the prefix cache.", *map(HINTS.__getitem__, conditions)]
    )
    finding = build_finding(Fault("kv_cache", failure, hint=hint), failure, command)
    detail = f" ({finding.problem})" if finding.problem else ""
    return replace(finding, problem=f"wrong only {' and '.join(conditions)}{detail}", smallest_case=None)

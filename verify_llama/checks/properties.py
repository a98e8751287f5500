"""Metamorphic properties: compares the outputs of two probes with each other."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from verify_llama.checks.findings import build_property_finding
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import Session
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.numerics.tolerance import Comparison
from verify_llama.probes.properties import Property


def check_property(session: Session, prop: Property, probe_results: Sequence[ProbeResult | None]) -> Comparison | None:
    """Return None unless `probe_results` has the complete output of both of the property's probes."""
    outputs = {result.probe: result.actual for result in probe_results if result}
    if {probe.name for probe in prop.probes} <= {probe.name for probe in outputs}:
        prop = replace(prop, probes=(session.apply_quantizer(prop.probes[0]), session.apply_quantizer(prop.probes[1])))
    first, second = (outputs.get(probe) for probe in prop.probes)
    return None if first is None or second is None else prop.compare_output(first, second, session.precision)


def check_properties(
    session: Session, properties: Iterable[Property], probe_results: Sequence[ProbeResult]
) -> CheckResults:
    results = CheckResults()
    for prop in properties:
        if session.limits.logprobs:
            results.skip(f"law-{prop.name}", "properties compare logits, and the subject returns log-probabilities")
            continue
        comparison, name = check_property(session, prop, probe_results), f"law-{prop.name}"
        if comparison and not comparison.ill_conditioned:
            results.record_comparison(name, "laws", prop.statement, comparison)
        if comparison and comparison.failed:
            problem = f"it violates the property that {prop.statement}"
            finding = build_property_finding(comparison, prop.component, name, problem, session.build_command())
            results.findings.append(finding)
    return results

"""Merges the checks' findings, and decides the verdict."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from verify_llama.checks import coverage
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import Session
from verify_llama.report.model import Finding, Report


def decide_verdict(
    session: Session, results: CheckResults, require: Collection[str], settings: dict[str, Any], **options: object
) -> Report:
    """A finding makes the verdict `fail`. Otherwise any reason in `inconclusive_reasons` prevents a pass."""
    if reason := coverage.describe_undeclared_errors(session, results):
        results.inconclusive_reasons.insert(0, reason)
    results.extend(coverage.check_required_features(session, results, require, **options))
    scope = coverage.describe_scope(session, results)
    return results.build_report(session.executor.name, session.settings | settings, session.info.versions, scope)


def merge_results(results: CheckResults, new: CheckResults, is_same_fault: Callable[[Finding, Finding], bool]) -> None:
    """Add `new` to `results`. A fault that an earlier check has found stays one finding, with the earlier diagnosis."""
    earlier = list(results.findings)
    results.extend(replace(new, findings=[]))
    for finding in new.findings:
        known = next((known for known in earlier if is_same_fault(known, finding)), None)
        if known is None:
            results.findings.append(finding)
            continue
        known.shown_by += finding.shown_by
        if known.layer is not None and finding.layer is not None:
            known.layer = finding.layer  # the last layer has another index in the user's checkpoint


def is_same_fault_in_op(known: Finding, new: Finding) -> bool:
    component = "attention" if known.block == "kv_cache" else known.block
    return component == new.block and len({known.cause_id, new.cause_id} - {None}) <= 1


def is_same_forward_fault(known: Finding, new: Finding) -> bool:
    return new.direction == "forward" and known.block == new.block


def is_same_training_fault(known: Finding, new: Finding) -> bool:
    is_same_pass = new.direction == (known.direction or "forward")
    return is_same_pass and (known.direction is not None or is_same_fault_on_checkpoint(known, new))


def is_same_fault_on_checkpoint(known: Finding, new: Finding) -> bool:
    components = {known.block, new.block}
    return len(components - {None}) <= 1 or (new.cause is None and components <= {"rope", "attention", "kv_cache"})

"""The value that every check returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from verify_llama.checks.sensitivity import explain_insensitivity
from verify_llama.contract.requests import ExecutionError, ExecutionResult
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.numerics.tolerance import Comparison
from verify_llama.report.model import Check, Finding, NotChecked, Report, to_json_float
from verify_llama.version import __version__

ILL_CONDITIONED = "at the declared precision, rounding alone could hide any fault here"


@dataclass(frozen=True)
class RejectedCase:
    """A case that the subject was given and did not run in full."""

    name: str
    features: frozenset[str]  # its optional features, one of which is presumably the reason
    reason: str
    error: ExecutionError | None  # set unless the subject declared the case unsupported


@dataclass
class CheckResults:
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    inconclusive_reasons: list[str] = field(default_factory=list)  # each one prevents a pass
    probe_results: list[ProbeResult] = field(default_factory=list)  # every probe that was judged
    rejected_cases: list[RejectedCase] = field(default_factory=list)
    checked_features: list[str] = field(default_factory=list)  # beyond those of `probe_results`

    def skip(self, name: str, reason: str) -> None:
        self.not_checked.append(NotChecked(name, reason))

    def record_comparison(self, name: str, group: str, description: str, comparison: Comparison) -> Check:
        self.checks.append(Check(name, group, description, not comparison.failed, to_json_float(comparison.ratio)))
        return self.checks[-1]

    def record_unsupported(self, name: str, execution: ExecutionResult, features: Iterable[str] = ()) -> None:
        """List the inputs that `execution` did not run, if there are any."""
        if reason := execution.unsupported_reason:
            error, is_partial = execution.optional_error, any(output is not None for output in execution.results)
            self.rejected_cases.append(RejectedCase(name, frozenset(features), reason, error))
            label = f"part of {name}" if is_partial else name
            self.not_checked.append(NotChecked(label, reason, error.traceback if error else None))

    def extend(self, other: "CheckResults") -> None:
        for attribute in fields(self):
            getattr(self, attribute.name).extend(getattr(other, attribute.name))

    def prepend_findings(self, other: "CheckResults") -> None:
        """Like `extend`, for findings that invalidate the earlier ones, as wrong token ids do."""
        self.findings[:0] = other.findings
        self.extend(replace(other, findings=[]))

    def list_missing_checks(self, names: Iterable[str]) -> list[str]:
        """The reasons why there can be no pass if one of `names` was not compared."""
        compared_names = {check.name for check in self.checks}
        return [f"the required case {name} could not be judged" for name in names if name not in compared_names]

    def record_selection(self, probe: str | None) -> None:
        if probe:
            outcome = "it found no fault" if self.checks else "it compared nothing"
            self.inconclusive_reasons.insert(0, f"only {probe} was run and {outcome}; a pass needs every check")

    def build_report(
        self, subject: str, settings: dict[str, Any], versions: dict[str, str], scope: str | None = None
    ) -> Report:
        # One defect usually raises on many cases, so only the first traceback of each reason is kept.
        first = {skipped.reason: skipped for skipped in reversed(self.not_checked)}
        not_checked = [s if s is first[s.reason] else NotChecked(s.what, s.reason) for s in self.not_checked]
        inconclusive = next(iter(self.inconclusive_reasons), None)
        if not (inconclusive or self.findings):
            inconclusive = explain_insensitivity(self.probe_results)
        versions = {"verify-llama": __version__, **versions}
        return Report(subject, settings, versions, self.findings, self.checks, not_checked, inconclusive, scope)

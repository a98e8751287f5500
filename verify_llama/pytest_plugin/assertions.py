"""The assertions of the suites. A fault fails with the text of a finding, and an unsupported case is skipped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from llama_impl.errors import InputError
from verify_llama.checks.findings import build_property_finding
from verify_llama.checks.model import check_probe, check_single_probe
from verify_llama.checks.properties import check_property
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import Session
from verify_llama.contract.limits import Limits
from verify_llama.numerics.tolerance import Comparison
from verify_llama.probes.probe import Probe
from verify_llama.probes.properties import Property
from verify_llama.report.model import EXIT_STATUS
from verify_llama.report.text import escape_control_characters

# Applied to each property and not as a profile, which would affect the user's own tests.
QUICK_SETTINGS = {"max_examples": 25, "derandomize": True, "database": None}


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Ends the run with one message, in place of a traceback for each test."""
    try:
        yield
    except (InputError, pytest.UsageError) as error:
        pytest.exit(escape_control_characters(str(error)), EXIT_STATUS["inconclusive"])


@dataclass
class ConformanceChecker:
    session: Session
    reproduce: str  # the pytest command for the running test
    hypothesis_settings: dict[str, Any] = field(default_factory=dict)  # these override the current profile

    def require_part(self, part: str | None) -> None:
        """Skips the test unless the subject has `part` in PARTS, or `load` if `part` is None."""
        if not (part in self.session.info.parts if part else self.session.info.has_model):
            pytest.skip(f"not checked: the subject has no {f'{part} in PARTS' if part else 'load()'}")

    def assert_results_pass(self, results: CheckResults) -> None:
        __tracebackhide__ = True
        self._assert_no_failure(results)
        if not results.checks:
            _skip(results)

    def assert_probe_passes(self, probe: Probe) -> None:
        __tracebackhide__ = True
        self.require_part(probe.part)
        results = check_single_probe(self.session, probe, None)
        for finding in results.findings:
            finding.hint = f"To search for the cause, run {self.session.build_command()}"
        self.assert_results_pass(results)

    def assert_within_tolerance(
        self, comparison: Comparison, component: str | None, name: str, description: str, problem: str
    ) -> None:
        __tracebackhide__ = True
        if comparison.failed:
            _fail(build_property_finding(comparison, component, name, problem, self.reproduce, description))

    def assert_property_holds(
        self, draw_property: Callable[[st.DataObject, Limits], Property], part: str | None = None
    ) -> None:
        """Checks every instance that Hypothesis draws and the subject supports."""
        __tracebackhide__ = True
        self.require_part(part)
        skipped, checked_flags = CheckResults(), []

        @settings(
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=[HealthCheck.too_slow],
            **self.hypothesis_settings,
        )
        @given(st.data())
        def check_instance(data: st.DataObject) -> None:
            __tracebackhide__ = True
            checked_flags.append(self._check_property(draw_property(data, self.session.limits), skipped))
            event("checked" if checked_flags[-1] else "not checked")

        check_instance()
        if not any(checked_flags):
            _skip(skipped)

    def _check_property(self, prop: Property, skipped: CheckResults) -> bool:
        """Returns whether `prop` could be checked, and adds what could not to `skipped`."""
        __tracebackhide__ = True
        results = CheckResults()
        for probe in prop.probes:
            results.extend(check_probe(self.session, probe))
        skipped.not_checked += results.not_checked
        self._assert_no_failure(results)
        for result in results.probe_results:
            if problem := result.comparison.problem:  # no finite output; a mere mismatch is for the unit suite
                traceback = result.execution_error.traceback if result.execution_error else ""
                _fail(f"{result.probe.name}: {problem}\n{traceback}\nreproduce: {self.reproduce}")
        comparison = check_property(self.session, prop, results.probe_results)
        if comparison is None or comparison.ill_conditioned:
            return False
        config = prop.probes[0].checkpoint.config
        description = (
            f"{config.num_hidden_layers} layers, {config.num_attention_heads} heads of {config.head_dim} "
            f"over {config.num_key_value_heads}, RoPE scaling {config.rope_type}"
        )
        problem = f"it violates the property that {prop.statement}"
        self.assert_within_tolerance(comparison, prop.component, f"law-{prop.name}", description, problem)
        return True

    def _assert_no_failure(self, results: CheckResults) -> None:
        """pytest has no inconclusive outcome and a skip exits with 0, so whatever prevents a pass fails."""
        __tracebackhide__ = True
        for finding in results.findings:
            _fail(replace(finding, reproduce=self.reproduce))
        for case in results.rejected_cases:
            if case.error:
                advice = "if this is unsupported, raise NotImplementedError or declare it in LIMITS"
                _fail(f"{case.name}: {case.reason}; {advice}\n{case.error.traceback}")
        for reason in results.inconclusive_reasons:
            _fail("; ".join([reason, *(skipped.reason for skipped in results.not_checked)]))


def _fail(message: object) -> NoReturn:
    __tracebackhide__ = True
    raise AssertionError(escape_control_characters(str(message)))


def _skip(results: CheckResults) -> NoReturn:
    reasons = dict.fromkeys(skipped.reason for skipped in results.not_checked)
    pytest.skip(escape_control_characters(f"not checked: {'; '.join(reasons)}"))

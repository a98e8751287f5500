"""One run of the gate: the result of each benchmark and invariant, and the verdict on all of them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch

from verify_llama.latency.baseline import Baseline, BenchmarkRecord
from verify_llama.latency.calls import TimedCall
from verify_llama.latency.context import BenchmarkContext, BenchmarkSkipped, IncorrectOutputError
from verify_llama.latency.control import ControlProcess
from verify_llama.latency.invariants import INVARIANTS, retry_invariant
from verify_llama.latency.statistics import Measure, compare_with_baseline, record_rounds
from verify_llama.latency.timing import MeasurementOptions, PairedTimer, configure_timing, open_run_queue_timer
from verify_llama.latency.workloads import WORKLOADS, Workload
from verify_llama.report.text import format_count

FAILED_STATUSES = ("slower", "broken", "wrong")
SKIPPED_STATUSES = ("too noisy", "inconclusive", "not timed")


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # a failed or skipped status, or "no slower", "holds", "new", "timed" or "checked"
    detail: str
    seconds: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.name}: {self.status}: {self.detail}"


class Gate:
    def __init__(self, context: BenchmarkContext, baseline: Baseline | None = None, source: object = None) -> None:
        self.context, self.baseline, self.source = context, baseline, source
        self.control = ControlProcess(context.device)
        self.results: list[Result] = []
        self.records: dict[str, BenchmarkRecord] = {}

    def time_workload(
        self,
        workload: Workload,
        options: MeasurementOptions | None,
        callback: Callable[[TimedCall], object] = lambda call: None,
    ) -> Result:
        """With no `options`, only checks the subject's output. `callback` then receives the subject's call."""

        def run() -> Result:
            with ExitStack() as stack:
                timer = stack.enter_context(configure_timing(self.context.device))
                factories = workload.set_up(self.context, stack)
                paired_timer = PairedTimer(factories, timer, open_run_queue_timer(stack), self.control)
                status, detail = "checked", "timing is disabled"
                if options:
                    status, detail = self._measure_workload(workload, partial(paired_timer.measure, options))
                callback(paired_timer.subject_call)
            return Result(workload.name, status, detail, paired_timer.subject_seconds)

        return self._record_result(workload.name, run)

    def check_invariant(self, name: str) -> Result:
        def run() -> Result:
            with configure_timing(self.context.device) as timer:
                self._generated_context.require_correct_model()
                holds, message = retry_invariant(partial(INVARIANTS[name], self._generated_context, timer))
            return Result(name, "holds" if holds else "broken", message)

        return self._record_result(name, run)

    def close(self) -> None:
        self.control.close()

    def to_baseline(self) -> Baseline:
        return Baseline(self.context.settings, self.records, str(torch.__version__), self.baseline is not None)

    def get_verdict(self) -> tuple[str, str]:
        """The verdict (pass, fail or inconclusive) and its reason."""
        if failures := [result for result in self.results if result.status in FAILED_STATUSES]:
            return "fail", ", ".join(f"{result.name} ({result.status})" for result in failures)
        for result in self.results:
            if result.status == "not timed" and self.baseline and result.name in self.baseline.benchmarks:
                return "inconclusive", f"{result.name} is in the baseline, but can no longer be timed: {result.detail}"
            if result.status == "inconclusive":
                return "inconclusive", f"{result.name} may be much slower: {result.detail}"
        statuses = [result.status for result in self.results]
        if self.baseline and "no slower" not in statuses:
            return "inconclusive", f"no benchmark could be judged against {self.source}"
        if set(statuses) <= set(SKIPPED_STATUSES):
            return "inconclusive", "nothing could be timed"
        scope = "nothing was compared, as this run had no baseline"
        if self.baseline:
            scope = f"{format_count(statuses.count('no slower'), 'benchmark')} no slower than {self.source}"
        skipped_count = sum(map(statuses.count, SKIPPED_STATUSES))
        return "pass", f"{scope}; {format_count(statuses.count('holds'), 'invariant')} met; {skipped_count} not checked"

    def format_summary(self) -> list[str]:
        lines = ["; ".join(f"{name} {value}" for name, value in self.context.settings.items())]
        for result in self.results:
            median = f"{np.median(result.seconds) * 1e3:.2f} ms" if result.seconds else ""
            lines.append(f"{result.name:<26}{median:>11}  {result.status:<10} {result.detail}")
        if self.control.error_message:
            lines.append(f"Process-wide slowdowns were not checked: {self.control.error_message}.")
        verdict, reason = self.get_verdict()
        return [*lines, *self._format_baseline_notes(), f"{verdict.upper()}: {reason}"]

    def _format_baseline_notes(self) -> list[str]:
        if self.baseline is None:
            return []
        records = self.baseline.benchmarks
        absent, defined = records.keys() - self.records.keys(), {workload.name for workload in WORKLOADS}
        names_by_label = {
            "New, so not compared": {result.name for result in self.results if result.status == "new"},
            "In the baseline, but removed": absent - defined,
            "In the baseline, but not timed in this run": absent & defined,
            "Periodic stalls were not checked, as the baseline has no mean times (record it again)": {
                name for name, record in records.items() if record.rounds[0].mean_ratio is None
            },
        }
        lines = [f"{label}: {', '.join(sorted(names))}." for label, names in names_by_label.items() if names]
        if self.baseline.torch_version != torch.__version__:
            versions = f"torch was {self.baseline.torch_version} and is {torch.__version__}"
            lines.append(f"{versions}; the calibration model uses it too.")
        return lines

    @cached_property
    def _generated_context(self) -> BenchmarkContext:
        """The thresholds of the invariants are valid only for the generated model."""
        context = self.context
        return context if context.ckpt is None else BenchmarkContext(context.subject, None, context.dtype)

    def _measure_workload(self, workload: Workload, measure: Measure) -> tuple[str, str]:
        record = self.baseline.benchmarks.get(workload.name) if self.baseline else None
        status: str
        if record and record.description == workload.description:
            status, change, rounds = compare_with_baseline(record.rounds, measure)
            detail = f"{change}, in {len(rounds)} rounds"
        else:
            status, rounds = "new" if self.baseline else "timed", record_rounds(measure)
            ratio = np.median([round_.ratio for round_ in rounds])
            detail = f"{ratio:.3f} times the calibration model ({workload.description})"
        self.records[workload.name] = BenchmarkRecord(workload.description, rounds)
        return status, detail

    def _record_result(self, name: str, run: Callable[[], Result]) -> Result:
        try:
            result = run()
        except (BenchmarkSkipped, NotImplementedError) as error:
            result = Result(name, "not timed", str(error))
        except IncorrectOutputError as error:
            result = Result(name, "wrong", str(error))
        self.results.append(result)
        return result

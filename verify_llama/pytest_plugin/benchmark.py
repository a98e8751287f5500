"""Runs the latency gate under pytest-benchmark's options, tables and storage."""

from collections.abc import Generator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.storage.file import FileStorage
from pytest_benchmark.utils import get_machine_id

from llama_impl.errors import InputError, read_json
from verify_llama.latency.baseline import MissingBaselineError, read_baseline
from verify_llama.latency.calls import TimedCall
from verify_llama.latency.context import BenchmarkContext
from verify_llama.latency.gate import FAILED_STATUSES, SKIPPED_STATUSES, Gate, Result
from verify_llama.latency.timing import MeasurementOptions
from verify_llama.latency.workloads import Workload
from verify_llama.pytest_plugin import create_executor
from verify_llama.report.model import EXIT_STATUS
from verify_llama.report.text import escape_control_characters

SAVED_RUN_PATTERN = "[0-9][0-9][0-9][0-9]_"


class LatencyPlugin:
    """To compare, create it before pytest-benchmark is configured: that loads the run which this one selects."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, option = config, config.option
        self.is_comparing = bool(option.benchmark_compare)
        self.is_saving = bool(option.benchmark_save or option.benchmark_autosave)
        # Applied to each test here. pytest-benchmark would end in a traceback, with no test marked as failed.
        self.thresholds, option.benchmark_compare_fail = option.benchmark_compare_fail or [], None
        self.notes: list[str] = []
        try:
            self._validate_options()
            if self.is_comparing:
                self._select_baseline()
            if self.thresholds and not option.benchmark_compare:
                raise InputError("--benchmark-compare-fail needs --benchmark-compare and a run that pytest saved")
        except InputError as error:
            raise pytest.UsageError(str(error)) from None

    @cached_property
    def gate(self) -> Gate:
        option = self.config.option
        gate = Gate(BenchmarkContext(create_executor(self.config), option.llama_ckpt, option.llama_dtype or "float32"))
        self.config.add_cleanup(gate.close)
        return gate

    def assert_no_slower(self, workload: Workload, benchmark: Any) -> None:
        __tracebackhide__ = True
        option = self.config.option
        benchmark.group = workload.group
        options = MeasurementOptions(float(option.benchmark_max_time), max(option.benchmark_min_rounds, 2))
        callback = partial(register_benchmark_sample, benchmark)
        result = self.gate.time_workload(workload, None if benchmark.disabled else options, callback)
        if result.seconds:
            benchmark.stats.stats.data[:] = result.seconds
        elif result.status in FAILED_STATUSES:
            benchmark._mode = "not timed"  # otherwise pytest-benchmark warns that the fixture was not used
        _report_result(result)
        for saved in self.config._benchmarksession.compared_mapping.values():  # type: ignore[attr-defined]
            for threshold in self.thresholds if benchmark.fullname in saved else []:
                if message := threshold.fails(benchmark.stats, saved[benchmark.fullname]["stats"]):
                    pytest.fail(f"{workload.name}: --benchmark-compare-fail: {message}", pytrace=False)

    def assert_invariant_holds(self, name: str) -> None:
        __tracebackhide__ = True
        _report_result(self.gate.check_invariant(name))

    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        if self._has_run:
            output_json |= self.gate.to_baseline().as_json()

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside pytest-benchmark's wrapper, which saves the run
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        passed = session.exitstatus == pytest.ExitCode.OK and not self.config.option.collectonly
        if self.is_comparing and self.gate.baseline is None and not self.is_saving:
            if passed and self.gate.records:
                self.config._benchmarksession.save = "first-baseline"  # type: ignore[attr-defined]
                self.notes.append("This run is recorded as the first baseline.")
            else:
                self.notes.append("This run is not recorded, as it failed or timed nothing.")
        if passed and (self.is_comparing or (self.is_saving and self._has_run)):
            session.exitstatus = EXIT_STATUS[self.gate.get_verdict()[0]]
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._has_run or self.is_comparing:
            terminalreporter.section("latency gate")
            for line in [*self.gate.format_summary(), *self.notes]:
                terminalreporter.write_line(escape_control_characters(line))

    @property
    def _has_run(self) -> bool:
        return "gate" in vars(self) and bool(self.gate.results)

    def _validate_options(self) -> None:
        option = self.config.option
        if not self.is_comparing and not self.is_saving:
            return
        if getattr(option, "dist", "no") != "no" or hasattr(self.config, "workerinput"):
            raise InputError("latency cannot be compared or recorded under xdist; run it without -n")
        if option.benchmark_skip or (option.benchmark_disable and not option.benchmark_enable):
            raise InputError("latency cannot be compared or recorded with benchmarks disabled or skipped")
        if self.is_comparing and hasattr(self.config, "_benchmarksession"):
            raise InputError("to compare, name the latency suite: perf/, or --pyargs verify_llama.suites.test_latency")

    def _select_baseline(self) -> None:
        option, settings = self.config.option, self.gate.context.settings
        directory, name = option.benchmark_storage.removeprefix("file://"), option.benchmark_compare
        if "://" in directory:
            raise InputError("the latency gate reads baselines from files; --benchmark-storage must be a directory")
        storage = FileStorage(directory, None, get_machine_id())
        file = _find_latest_baseline(storage, settings) if name is True else _find_named_run(storage, name)
        if file:
            self.gate.baseline, self.gate.source = read_baseline(file, settings), file
        # pytest-benchmark's table shows the same run, unless `verify-llama bench` saved it.
        has_table = file and {"machine_info", "benchmarks"} <= read_json(file).keys()
        option.benchmark_compare = str(file) if has_table else []


def register_benchmark_sample(benchmark: Any, call: TimedCall) -> None:
    """Runs one sample through pytest-benchmark, which creates the table row and serves --benchmark-cprofile."""
    benchmark.pedantic(call.run, setup=call.prepare)


def _report_result(result: Result) -> None:
    __tracebackhide__ = True
    if result.status in FAILED_STATUSES:
        pytest.fail(escape_control_characters(str(result)), pytrace=False)
    if result.status in SKIPPED_STATUSES:
        pytest.skip(escape_control_characters(str(result)))


def _find_named_run(storage: FileStorage, name: str) -> Path:
    try:
        files = set(storage.query(name))
    except (ValueError, NotImplementedError):  # it is neither a file nor a pattern
        files = set()
    if Path(name).is_dir() or Path(name.partition("::")[0]).suffix == ".py":
        raise InputError(f"--benchmark-compare took {name} for a saved run; put test paths before it")
    if len(files) != 1:
        raise InputError(f"{len(files) or 'no'} saved runs in {storage} match {name!r}; name exactly one")
    return files.pop()


def _find_latest_baseline(storage: FileStorage, settings: dict[str, str]) -> Path | None:
    """None only if `storage` is empty. Saved runs of which none matches `settings` are an error."""
    local_files, mismatches = storage.query(SAVED_RUN_PATTERN), []
    for file in reversed(local_files):
        try:
            baseline = read_baseline(file)
        except MissingBaselineError:
            mismatches.append(f"{file}: it was not saved by the latency gate")
            continue
        reason = baseline.describe_mismatch(settings) or (baseline.from_comparison and "it was saved by a comparison")
        if not reason:
            return file
        mismatches.append(f"{file}: {reason}")
    other_files = [file for file in storage.query(f"*/{SAVED_RUN_PATTERN}") if file not in local_files]
    mismatches += [f"{file}: it was saved under another machine id" for file in other_files]
    if mismatches:
        raise InputError(f"no saved run matches this one; record one with --benchmark-autosave. {mismatches[0]}")
    return None

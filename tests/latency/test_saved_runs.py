"""What `pytest perf/` and `verify-llama bench` do with saved runs. Samples are synthetic."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from verify_llama import InputError
from verify_llama.latency import command, context, gate, invariants, timing, workloads
from verify_llama.latency.baseline import FORMAT_VERSION, KEY
from verify_llama.latency.calls import TimedCall
from verify_llama.latency.invariants import InvariantResult
from verify_llama.latency.statistics import Round
from verify_llama.pytest_plugin import benchmark as plugin

PERF = Path(__file__).parents[2] / "perf"
COMPARE, SAVE = "--benchmark-compare", "--benchmark-autosave"
CONFTEST = """
import os

pytest_plugins = ["verify_llama.pytest_plugin"]

def pytest_benchmark_generate_machine_info():
    return {"node": os.environ.get("NODE")}

def pytest_benchmark_generate_commit_info():
    return {}
"""


class Project:
    """The real perf/ suite over two empty workloads, whose speed and noise a test sets."""

    def __init__(self, pytester, monkeypatch):
        self.pytester, self.monkeypatch = pytester, monkeypatch
        self.factors, self.noise, self.invariant_holds = {}, 0.003, True
        self.rng = np.random.default_rng(0)
        shutil.copytree(PERF, pytester.path / "perf")
        pytester.makeconftest(CONFTEST)
        pytester.makeini("[pytest]\ntestpaths = perf\naddopts = --import-mode=importlib -ra --llama-device=cpu")
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        monkeypatch.setattr(timing.PairedTimer, "measure", lambda timer, options: self.measure(timer))
        monkeypatch.setattr(context.BenchmarkContext, "require_correct_model", lambda self: None)
        for module in (invariants, gate, command):
            monkeypatch.setattr(module, "INVARIANTS", {"holds": lambda *_: InvariantResult(self.invariant_holds, "")})
        self.set_workloads("first", "second")

    def set_workloads(self, *names, description="nothing"):
        def build_workload(name):
            factories = timing.CallFactories(*[lambda: TimedCall(lambda: name)] * 2)
            return workloads.Workload(name, "all", description, lambda context, stack: factories)

        for module in (workloads, gate, command):
            self.monkeypatch.setattr(module, "WORKLOADS", [build_workload(name) for name in names])

    def measure(self, timer):
        ratios = self.factors.get(timer.subject_call.run(), 1) * np.exp(self.rng.normal(0, self.noise, 5))
        timer.subject_seconds += list(ratios / 1000)
        return [Round(ratio, 0.001, ratio, 1.0) for ratio in ratios]

    def run(self, *options, first=("perf/",)):
        self.monkeypatch.delitem(sys.modules, "verify_llama.suites.test_latency", False)  # it binds WORKLOADS
        result = self.pytester.runpytest_inprocess(*first, *options, "-p", "no:hypothesispytest")
        result.text = result.stdout.str() + result.stderr.str()
        return result

    def list_saved_runs(self):
        return sorted(self.pytester.path.glob(".benchmarks/*/*.json"))

    def edit_baseline(self, change):
        serialized = json.loads(self.list_saved_runs()[-1].read_text())
        change(serialized[KEY])
        self.list_saved_runs()[-1].write_text(json.dumps(serialized))


@pytest.fixture
def empty_project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


@pytest.fixture
def project(empty_project):
    assert empty_project.run(SAVE).ret == 0
    return empty_project


def assert_error(result, message, status=pytest.ExitCode.USAGE_ERROR):
    assert result.ret == status
    assert message in result.text
    assert "Traceback" not in result.text


def test_with_no_saved_run_it_records_one_and_says_that_nothing_was_compared(empty_project):
    result = empty_project.run(COMPARE)
    assert result.ret == 0
    assert "nothing was compared" in result.text and "recorded as the first baseline" in result.text
    assert json.loads(empty_project.list_saved_runs()[0].read_text())[KEY]["format_version"] == FORMAT_VERSION
    empty_project.factors["first"] = 1.1
    empty_project.run(COMPARE).assert_outcomes(passed=2, failed=1)


def test_with_no_saved_run_the_invariants_decide(empty_project):
    empty_project.invariant_holds = False
    assert (empty_project.run(COMPARE).ret, empty_project.list_saved_runs()) == (1, [])


def test_with_no_saved_run_a_threshold_is_an_error_before_anything_runs(empty_project):
    result = empty_project.run(COMPARE, "--benchmark-compare-fail=median:5%")
    assert_error(result, "--benchmark-compare-fail needs")
    assert "passed" not in result.text


def test_unchanged_code_passes_and_the_table_shows_both_runs(project):
    result = project.run(COMPARE)
    assert result.ret == 0
    result.stdout.fnmatch_lines_random(["test_latency?first? (NOW)*", "test_latency?first? (0001*"])


@pytest.mark.parametrize("options", [[], ["--benchmark-compare-fail=median:5%"]])
def test_a_slowdown_fails_the_test_that_regressed(project, options):
    project.factors["second"] = 20
    result = project.run(COMPARE, *options)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["second: slower: +1???.?% (+*% to +*% with 98% confidence)*", "FAILED*?second?*"])
    assert result.ret == 1 and "Traceback" not in result.text


def test_a_threshold_of_the_user_also_fails_the_test(project):
    project.factors["second"] = 1.03
    assert project.run(COMPARE).ret == 0
    project.run(COMPARE, "--benchmark-compare-fail=median:1%").assert_outcomes(passed=2, failed=1)


@pytest.mark.parametrize("options", [[], [SAVE]])
def test_small_slowdowns_accumulate(project, options):
    exit_statuses = []
    for factor in (1.04, 1.08):
        project.factors["first"] = factor
        exit_statuses.append(project.run(COMPARE, *options).ret)
    assert (exit_statuses, len(project.list_saved_runs())) == ([0, 1], 1 + 2 * len(options))


def test_recording_again_accepts_a_slowdown(project):
    project.factors["first"] = 2
    assert [project.run(flag).ret for flag in (SAVE, COMPARE, f"{COMPARE}=0001")] == [0, 0, 1]


def test_a_run_under_another_machine_id_is_an_error_unless_it_is_named(project):
    directory = project.list_saved_runs()[0].parent
    directory.rename(directory.with_name("Other-CPython-3.10-64bit"))
    assert_error(project.run(COMPARE), "another machine id")
    assert project.run(f"{COMPARE}=*/0001").ret == 0


@pytest.mark.filterwarnings("ignore:Benchmark machine_info is different")
def test_other_machine_info_is_compared_while_the_processor_is_the_same(project, monkeypatch):
    monkeypatch.setenv("NODE", "another host")
    project.factors["first"] = 1.1
    project.run(COMPARE).assert_outcomes(passed=2, failed=1)


@pytest.mark.parametrize("setting", ["subject", "model", "dtype", "device", "yardstick"])
def test_a_run_with_other_settings_is_an_error(project, setting):
    project.edit_baseline(lambda serialized: serialized["settings"].update({setting: "other"}))
    for flag in (COMPARE, f"{COMPARE}=0001"):
        assert_error(project.run(flag), f"another {setting.replace('yardstick', 'calibration model')}: other")


def test_each_dtype_finds_its_own_baseline(project):
    project.factors["first"] = 2
    assert project.run(SAVE, "--llama-dtype=bfloat16").ret == 0
    assert [project.run(COMPARE, *options).ret for options in (["--llama-dtype=bfloat16"], [])] == [0, 1]


def test_a_renamed_benchmark_is_listed_as_new_and_removed(project):
    project.set_workloads("first", "renamed")
    project.factors["renamed"] = 20
    result = project.run(COMPARE, "--benchmark-compare-fail=median:5%")
    result.stdout.fnmatch_lines(["New, so not compared: renamed.", "In the baseline, but removed: second."])


def test_a_benchmark_that_the_subject_no_longer_supports_is_an_error(project, monkeypatch):
    def raise_skipped(_context, stack):
        raise context.BenchmarkSkipped("it has no cache")

    skipped_workload = workloads.Workload("second", "all", "nothing", raise_skipped)
    monkeypatch.setattr(workloads, "WORKLOADS", [workloads.WORKLOADS[0], skipped_workload])
    assert project.run(COMPARE).ret == 2


def test_a_deselected_benchmark_is_listed(project):
    assert "not timed in this run: second." in project.run(COMPARE, "-k", "first").text


def test_changed_work_is_new_and_so_nothing_is_judged(project):
    project.set_workloads("first", "second", description="twice as much")
    assert_error(project.run(COMPARE), "no benchmark could be judged", 2)


def test_noise_is_skipped_and_an_error_if_nothing_else_was_judged(project):
    project.measure = lambda timer: [Round(ratio, 0.001, 1.0, 1.0) for ratio in (0.2, 0.4, 1, 2.5, 5)]
    project.monkeypatch.setattr(plugin, "register_benchmark_sample", lambda benchmark, call: None)
    result = project.run(COMPARE)
    result.assert_outcomes(passed=1, skipped=2)
    assert_error(result, "no benchmark could be judged", 2)
    result.stdout.fnmatch_lines(["SKIPPED*first: too noisy*"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([COMPARE, "-n2"], "under xdist"),
        ([COMPARE, "-n2", "--benchmark-compare-fail=median:5%"], "under xdist"),
        ([SAVE, "-n2"], "under xdist"),
        ([COMPARE, "--benchmark-disable"], "disabled or skipped"),
        ([COMPARE, "--benchmark-skip"], "disabled or skipped"),
        ([f"{COMPARE}=0007"], "no saved runs"),
        ([f"{COMPARE}=no/such/run.json"], "no saved runs"),
        ([COMPARE, "perf"], "put test paths before it"),
        ([COMPARE, "perf/test_latency.py"], "put test paths before it"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_an_error(project, options, message):
    assert_error(project.run(*options, first=()), message)


def test_a_path_after_a_threshold_is_a_usage_error(empty_project):
    assert empty_project.run("--benchmark-compare-fail", "min:5%", "perf", first=()).ret == pytest.ExitCode.USAGE_ERROR


def test_a_subject_that_cannot_be_found_is_one_message(empty_project):
    assert_error(empty_project.run("--llama-impl=absent.py"), "cannot be imported", 2)
    assert_error(empty_project.run("--llama-impl=absent.py", COMPARE), "cannot be imported")


def test_disabled_benchmarks_pass_unmeasured(empty_project):
    result = empty_project.run("--benchmark-disable")
    assert result.ret == 0 and "timing is disabled" in result.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda serialized: serialized.pop("settings"), "is damaged"),
        (lambda serialized: serialized["benchmarks"]["first"].update(rounds=[]), "is damaged"),
        (lambda serialized: serialized["benchmarks"]["first"]["rounds"].append([float("nan"), 1]), "is damaged"),
        (lambda serialized: serialized.update(format_version=FORMAT_VERSION + 1), "has format version"),
        (lambda serialized: serialized["benchmarks"]["first"]["mean_ratios"].pop(), "is damaged"),
        (None, "not valid JSON"),
    ],
)
def test_a_damaged_run_is_an_error_even_beside_an_older_one(project, damage, message):
    latest = project.list_saved_runs()[0].with_name("0002_latest.json")
    latest.write_text(project.list_saved_runs()[0].read_text()[: None if damage else 500])
    if damage:
        project.edit_baseline(damage)
    assert_error(project.run(COMPARE), message)


def run_bench(impl="llama_impl", save=None, compare=None, dtype="float32"):
    return command.run_benchmarks(impl, None, dtype, "cpu", save, compare)


def test_bench_saves_compares_and_keeps_its_baseline(empty_project, tmp_path, capsys):
    file, other = tmp_path / "base.json", tmp_path / "other.json"
    assert run_bench(save=file) == 0
    assert "nothing was compared" in capsys.readouterr().out
    assert run_bench(compare=file) == 0
    empty_project.factors["first"] = 1.1
    assert (run_bench(save=other, compare=file), other.exists()) == (1, False)
    assert "\nFAIL: first (slower)\n" in capsys.readouterr().out
    for options, message in [
        ({"save": file, "compare": file}, "also an input"),
        ({"compare": other}, "cannot be read"),
        ({"compare": file, "dtype": "float16"}, "another dtype"),
    ]:
        with pytest.raises(InputError, match=message):
            run_bench(**options)


def test_bench_and_pytest_read_each_others_baselines(project, tmp_path):
    run_bench(save=tmp_path / "base.json")
    project.factors["first"] = 1.1
    assert run_bench(compare=project.list_saved_runs()[0]) == 1
    project.run(f"{COMPARE}={tmp_path / 'base.json'}").assert_outcomes(passed=2, failed=1)


def test_baseline_without_mean_times_is_compared(project):
    def strip_optional_keys(serialized):
        for record in serialized["benchmarks"].values():
            del record["mean_ratios"], record["process_overheads"]

    project.edit_baseline(strip_optional_keys)
    project.factors["first"] = 1.1
    result = project.run(COMPARE)
    result.assert_outcomes(passed=2, failed=1)
    assert "Periodic stalls were not checked" in result.text and "FAIL: first (slower)" in result.text


def test_large_unconfirmed_slowdown_prevents_a_pass(project, monkeypatch):
    verdicts = iter(["inconclusive", "no slower"])
    monkeypatch.setattr(gate, "compare_with_baseline", lambda rounds, measure: (next(verdicts), "+90%", measure()))
    assert_error(project.run(COMPARE), "INCONCLUSIVE: first may be much slower", 2)


def test_every_path_to_an_adapter_is_one_subject(empty_project):
    file = Path("baseline.json")
    for name in ("adapter.py", "other.py"):
        Path(name).write_text("def load(case): ...\nload_other = load")
    assert run_bench(str(Path("adapter.py").resolve()), save=file) == 0
    serialized = json.loads(file.read_text())
    assert serialized[KEY]["settings"]["subject"] == "adapter.py"
    serialized[KEY]["settings"]["subject"] = "./adapter.py"
    file.write_text(json.dumps(serialized))
    assert {run_bench(impl, compare=file) for impl in ("adapter.py", "perf/../adapter.py:load")} == {0}
    for impl in ("other.py", "adapter.py:load_other"):
        with pytest.raises(InputError, match="another subject"):
            run_bench(impl, compare=file)


def test_installed_suite_records_and_compares(empty_project):
    arguments = "-p", "verify_llama.pytest_plugin", "--pyargs", "verify_llama.suites.test_latency"
    assert empty_project.run(SAVE, first=arguments).ret == 0
    empty_project.factors["first"] = 1.1
    empty_project.run(COMPARE, first=arguments).assert_outcomes(passed=2, failed=1)


def test_bench_needs_no_pytest():
    code = "import sys; sys.modules['pytest'] = None; import verify_llama.latency.command"
    assert subprocess.run([sys.executable, "-c", code], cwd=PERF.parent).returncode == 0

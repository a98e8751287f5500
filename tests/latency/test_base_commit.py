"""`bench --base`, in a small repository with a stub harness that compares a constant in place of a time."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from verify_llama.latency.baseline import CALIBRATION_DIGEST

SCRIPT = Path(__file__).parents[2] / "perf" / "against_base.py"
HARNESS = f"""
import json, runpy, sys
options = dict(argument[2:].split("=", 1) for argument in sys.argv[2:])
costs = runpy.run_path(options["impl"])["COSTS"]
if "save" in options:
    settings = dict.fromkeys(["subject", "model", "dtype", "device"], "") | dict(yardstick="{CALIBRATION_DIGEST}")
    benchmarks = {{name: dict(about="", rounds=[[cost, 1]] * 4) for name, cost in costs.items()}}
    baseline = dict(format_version=1, settings=settings, benchmarks=benchmarks, torch="", compared=False)
    json.dump(dict(latency_gate=baseline), open(options["save"], "w"))
elif "compare" in options:
    benchmarks = json.load(open(options["compare"]))["latency_gate"]["benchmarks"]
    slower = [name for name, record in benchmarks.items() if costs[name] > record["rounds"][0][0]]
    print("FAIL: " + ", ".join(name + " (slower)" for name in slower) if slower else "PASS")
    sys.exit(bool(slower))
"""


class Repository:
    def __init__(self, directory):
        self.directory = directory
        self.run_git("init", "-q")
        self.write("verify_llama/__init__.py", "")
        self.write("verify_llama/__main__.py", HARNESS)
        self.write("adapter.py", "from my_model import COSTS")
        self.set_costs()
        self.commit()

    def run_git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.directory, text=True)

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)

    def set_costs(self, prefill=1, decode=1):
        self.write("python/my_model.py", f"import sys; COSTS = dict(prefill={prefill}, decode={decode})")

    def commit(self, message="Change"):
        self.run_git("add", ".")
        self.run_git("commit", "-q", "--allow-empty", "-m", message)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):  # set when tests run from a git hook
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "python")])  # as after an editable install
    return Repository(tmp_path)


@pytest.fixture
def bench(repository, cli):
    def run(base="HEAD", impl="adapter.py"):
        status_before = repository.run_git("status", "--porcelain", "--ignored")
        result = cli("bench", f"--impl={impl}", f"--base={base}")
        assert repository.run_git("status", "--porcelain", "--ignored") == status_before
        return result

    return run


@pytest.fixture
def run_script(repository, monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--impl=adapter.py", *options])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(SCRIPT, run_name="__main__")
        return exit_info.value.code, capsys.readouterr().out

    return run


def test_slowdown_fails_after_both_trees_are_measured_again(repository, bench):
    assert bench().status == 0
    repository.set_costs(decode=2)
    result = bench()
    assert (result.status, result.out.count("recording a baseline")) == (1, 2)


def test_absolute_adapter_path_runs_the_base_version(repository, bench):
    repository.write("adapter.py", "COSTS = dict(prefill=1, decode=2)")
    assert bench(impl=repository.directory / "adapter.py").status == 1


def test_untracked_adapter_times_the_base_code(repository, bench):
    repository.write("new.py", "from my_model import COSTS")
    repository.set_costs(decode=2)
    assert bench(impl="new.py").status == 1


def test_base_that_imports_the_working_tree_is_an_error(repository, bench):
    directory = str(repository.directory / "python")
    repository.write("adapter.py", f"import sys; sys.path.insert(0, {directory!r}); from my_model import COSTS")
    repository.commit()
    repository.set_costs(decode=2)
    result = bench()
    assert result.status == 2 and "my_model.py from the working tree" in result.err


def test_failures_that_do_not_repeat_are_noise(repository, bench):
    repository.set_costs(prefill="1 + ('-0.json' in sys.argv[-1])", decode="1 + ('-1.json' in sys.argv[-1])")
    result = bench()
    assert result.status == 0 and result.out.count("FAIL") == 2 and "nothing failed in both" in result.out


@pytest.mark.parametrize(("accepted", "status"), [("decode", 0), ("all", 0), ("prefill", 1)])
def test_trailer_accepts_the_slowdowns_that_it_names(repository, bench, accepted, status):
    repository.set_costs(decode=2)
    repository.commit(f"Check more\n\nAccept-Slowdown: {accepted}")
    assert bench("HEAD^").status == status


def test_unknown_base_is_an_error(bench):
    result = bench("no-such-commit")
    assert result.status == 2 and "no such commit" in result.err


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('if "save"', 'if "nothing"', "recorded no baseline"),
        (CALIBRATION_DIGEST, "other", "calibration model has changed"),
        ("format_version=1", "format_version=0", "format of baselines"),
    ],
)
def test_unusable_base_is_an_error_except_in_the_script(repository, bench, run_script, old, new, reason):
    repository.write("verify_llama/__main__.py", HARNESS.replace(old, new))
    repository.commit()
    repository.write("verify_llama/__main__.py", HARNESS)
    result = bench()
    assert result.status == 2 and reason in result.err
    status, output = run_script()
    assert status == 0 and "NOTHING WAS COMPARED" in output and reason in output


def test_script_compares_a_clean_tree_with_its_parent(repository, run_script):
    assert "there is no base commit" in run_script()[1]
    repository.set_costs(decode=2)
    repository.commit()
    repository.commit()
    assert (run_script("--base=")[0], run_script("--base=HEAD~2")[0]) == (0, 1)

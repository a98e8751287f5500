"""Subjects that crash, hang or leak state, and signals to the harness."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing
from textwrap import dedent

import psutil
import pytest

import verify_llama
from verify_llama.contract.requests import TokenizeRequest
from verify_llama.subjects.executors.subprocess import SubprocessExecutor

# Correct on probes whose attention and FFN weights are zero. It imports no torch, so its process starts quickly.
PRELUDE = """
import os, pathlib, signal, subprocess, time
import numpy as np
from verify_llama import Parts

def build_forward(case, eps):
    weights = case.weights("hf", numpy=True)
    def forward(tokens, start_pos):
        x = weights["model.embed_tokens.weight"][tokens]
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * weights["model.norm.weight"]
        return x @ weights["lm_head.weight"].T
    return forward
"""


@pytest.fixture
def write_adapter(tmp_path):
    def write_source(source):
        (tmp_path / "mine.py").write_text(PRELUDE + dedent(source))
        return tmp_path / "mine.py"

    return write_source


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_crash_is_a_finding_and_later_probes_run(cli, write_adapter, select_probes, tmp_path):
    file = write_adapter("""
        def load(case):
            print("output of the subject")
            return os.abort() if case.config.vocab_size > 60000 else build_forward(case, case.config.rms_norm_eps)
    """)
    select_probes("head", "head-vocab", "norm")
    completed = cli("check", "--impl", file, "--json", tmp_path / "report.json")
    report = verify_llama.Report.read_json(tmp_path / "report.json")
    (finding,) = report.findings
    assert completed.status == 1 and "output of the subject" not in completed.out and report.checks[-1].passed
    assert finding.probe == "head-vocab" and "killed its process" in finding.problem and "mine.py" in finding.traceback
    assert cli(*shlex.split(finding.reproduce)[1:]).status == 1


def test_hang_is_a_finding(cli, write_adapter, monkeypatch):
    monkeypatch.setattr("verify_llama.subjects.executors.subprocess.SubprocessExecutor.describe", describe_with_timeout)
    completed = cli("check", "--impl", write_adapter("def load(case): time.sleep(600)"), "--probe", "rope")
    assert completed.status == 1 and "hung" in completed.out and "mine.py" in completed.out


def describe_with_timeout(executor, describe=SubprocessExecutor.describe):
    """Set a short timeout after the adapter's import, which --timeout would also limit."""
    info = describe(executor)
    executor._timeout_seconds = 1.0
    return info


def test_suspended_time_does_not_count_towards_the_timeout(write_adapter, tmp_path):
    def suspend_both_processes():
        time.sleep(0.1)
        yield  # the first poll starts the clock
        time.sleep(2)  # what the harness observes of Ctrl-Z and fg
        yield
        (tmp_path / "resumed").touch()

    file = write_adapter("""
        def open_tokenizer(directory):
            while not (directory / "resumed").exists():
                time.sleep(0.01)
            return lambda text: [1]
        PARTS = Parts(tokenizer=open_tokenizer)
    """)
    with closing(SubprocessExecutor(str(file), None)) as executor:
        describe_with_timeout(executor)
        executor._timeout_seconds, executor.prefetch_tasks = 1.9, suspend_both_processes()
        assert executor.execute(TokenizeRequest(tmp_path, ["a"])).results == [[1]]


@pytest.mark.parametrize("in_process", [False, True])
def test_state_leak_gets_no_cause_and_a_command_that_reproduces(
    cli, write_adapter, select_probes, tmp_path, in_process
):
    file = write_adapter("""
        CACHE = {}
        def load(case):
            return build_forward(case, CACHE.setdefault("eps", case.config.rms_norm_eps))
    """)
    select_probes("head", "norm", "norm-eps")
    if in_process:
        verify_llama.check(file).write_json(tmp_path / "report.json")
    else:
        cli("check", "--impl", file, "--json", tmp_path / "report.json")
    (finding,) = verify_llama.Report.read_json(tmp_path / "report.json").findings
    assert finding.cause is None and "state leaks" in finding.problem and "fresh process" in finding.hint
    assert shlex.split(finding.reproduce) == ["verify-llama", "check", "--impl", str(file), "--device", "cpu"]


def test_fault_that_reproduces_alone_keeps_its_cause(write_adapter, select_probes):
    select_probes("head", "norm", "norm-eps")
    (finding,) = verify_llama.check(write_adapter("load = lambda case: build_forward(case, 1e-5)")).findings
    assert finding.cause_id == "norm-eps" and "--probe norm-eps" in finding.reproduce


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_termination_stops_children_and_removes_temporary_files(write_adapter, tmp_path, signal_number):
    file = write_adapter("""
        def load(case):
            case.path
            pathlib.Path("server.pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
            time.sleep(60)
    """)
    pid_file, temporary_directory = tmp_path / "server.pid", tmp_path / "tmp"
    temporary_directory.mkdir()
    command = [sys.executable, "-m", "verify_llama", "check", "--impl", file, "--probe", "head"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary_directory)}) as process:
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        server = psutil.Process(int(pid_file.read_text()))
        process.send_signal(signal_number)
    wait_until(lambda: not any(temporary_directory.iterdir()))
    assert not psutil.wait_procs([server], 1)[1] or server.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent", ["cannot be imported", "mine.py:"]),
        ("load = 3", ["no function load"]),
        ("from verify_llama import Limits; limits = Limits()", ["LIMITS"]),
        ("os._exit(0)", ["exit"]),
    ],
)
def test_import_failure_is_bad_input(cli, write_adapter, source, words):
    cli("check", "--impl", write_adapter(source)).assert_refused(*words)

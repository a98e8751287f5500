"""`--serve` always stops its command, and the real llama-server gets the right verdicts."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from verify_llama import Report

# Never becomes ready. One child leaves the process group, and both ignore SIGTERM.
STUBBORN_SERVER = """
import os, pathlib, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
children = [subprocess.Popen(["sleep", "120"], start_new_session=new) for new in (False, True)]
signal.signal(signal.SIGTERM, signal.SIG_DFL)
pids = [os.getpid(), *(child.pid for child in children)]
pathlib.Path(sys.argv[1] + "~").write_text(" ".join([sys.argv[2], *map(str, pids)]))
os.rename(sys.argv[1] + "~", sys.argv[1])
time.sleep(120)
"""


def build_python_command(source, *arguments):
    return shlex.join([sys.executable, "-c", source, *map(str, arguments), "{model}", "{port}"])


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sigterm_stops_the_server_and_its_children(config_file, tmp_path):
    command = build_python_command(STUBBORN_SERVER, record := tmp_path / "record")
    arguments = [sys.executable, "-m", "verify_llama", "check", "--serve", command, "--config", config_file]
    with subprocess.Popen(arguments) as harness:
        try:
            wait_until(record.exists)
        finally:
            harness.send_signal(signal.SIGTERM)
    model_directory, *pids = record.read_text().split()
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids))
    assert harness.returncode not in (0, 1) and not os.path.exists(model_directory)  # noqa: PTH110


def test_exit_is_reported_with_the_output_but_without_the_key(cli, shared_model, monkeypatch):
    monkeypatch.setenv("VERIFY_LLAMA_API_KEY", "example-key")
    command = build_python_command("import sys; print(*sys.argv[1:3]); sys.exit(3)", "example-key", "$HOME")
    completed = cli("check", "--serve", command, "--ckpt", shared_model)
    completed.assert_refused("exited with status 3", "<VERIFY_LLAMA_API_KEY> $HOME")


def test_startup_timeout_and_public_address(cli, shared_model, monkeypatch):
    arguments = "check", "--serve", build_python_command("import time; time.sleep(120)"), "--ckpt", shared_model
    children = psutil.Process().children()
    cli(*arguments, "--timeout", 0.2).assert_refused("not ready within 0.2 s")

    def list_public_listener(process, kind):  # simulated, so that nothing really listens beyond loopback
        address = SimpleNamespace(ip="0.0.0.0", port=int(process.cmdline()[-1]))
        return [SimpleNamespace(laddr=address, status=psutil.CONN_LISTEN)]

    monkeypatch.setattr(psutil.Process, "net_connections", list_public_listener)
    cli(*arguments).assert_refused("listens on 0.0.0.0", "--host 127.0.0.1")
    assert set(psutil.Process().children()) <= set(children)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on PATH")
@pytest.mark.parametrize(
    ("options", "block", "fitted"),
    [
        ("", None, None),
        ("--rope-freq-base 50000", "rope", 50000),
        ("--override-kv llama.attention.layer_norm_rms_epsilon=float:1e-6", "norm", 1e-6),
        ("-ctk q4_0 -ctv q4_0", "attention", None),
    ],
)
def test_llama_server(cli, config_file, tmp_path, options, block, fitted):
    command = f"llama-server -m {{gguf}} --port {{port}} -t 1 {options}"
    selection = ["--probe", "values"] if "q4_0" in options else []  # an unsuccessful search for a cause is slow
    arguments = "--config", config_file, "--max-len", 64, "--json", tmp_path / "out", *selection
    completed = cli("check", "--serve", command, *arguments)
    assert completed.status == bool(block), completed.out + completed.err
    findings = Report.read_json(tmp_path / "out").findings
    assert [finding.block for finding in findings] == [block] * bool(block)
    assert not fitted or findings[0].fitted == pytest.approx(fitted, rel=0.01)
    assert "q4_0" not in options or "4-bit" in findings[0].hint

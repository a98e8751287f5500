"""Each example runs where its library or program is installed. test_docs.py runs the tour and the port."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import verify_llama

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_assert_conforms_in_another_project(tmp_path):
    shutil.copy(EXAMPLES / "in_your_tests/test_my_llama.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
    command = [sys.executable, "-m", "pytest", "-k", "bfloat16"]
    assert b"1 passed" in subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stdout


@pytest.mark.parametrize("library", ["litgpt", "transformers"])
@pytest.mark.parametrize("probe", ["whole", "cache-chunks"])
def test_library_adapter(library, probe):
    pytest.importorskip(library)
    report = verify_llama.check(EXAMPLES / f"{library}_adapter.py", probe=probe)
    assert [check.passed for check in report.checks] == [True] and not report.not_checked


@pytest.mark.parametrize(("name", "library"), [("onnx", "onnxruntime"), ("jax", "jax")])
def test_example_passes_with_config(name, library, shared_model):
    pytest.importorskip(library)
    verify_llama.assert_conforms(EXAMPLES / f"{name}_adapter.py", config=shared_model, max_len=32)


def test_llama_cpp_with_and_without_the_permutation(monkeypatch):
    pytest.importorskip("llama_cpp")
    verify_llama.assert_conforms(EXAMPLES / "llama_cpp_adapter.py")
    monkeypatch.setattr("llama_impl.checkpoint.gguf.is_rotated", lambda name: False)
    findings = verify_llama.check(EXAMPLES / "llama_cpp_adapter.py").findings
    assert [(finding.block, finding.cause_id) for finding in findings] == [("rope", "rope-layout")]


def run_torchrun(spec, report, *options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = ["-m", "verify_llama", "check", "--impl", spec, "--json", report, *options]
    completed = subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=300)
    assert report.exists(), completed.stderr
    return completed, verify_llama.Report.read_json(report)


@pytest.mark.parametrize(
    ("name", "probe", "components"), [("load", "whole", []), ("missing_all_reduce", "ffn", ["ffn"])]
)
def test_tensor_parallel_on_two_ranks(tmp_path, name, probe, components):
    completed, report = run_torchrun(
        f"{EXAMPLES}/tensor_parallel.py:{name}", tmp_path / "report.json", "--probe", probe
    )
    assert [finding.block for finding in report.findings] == components and len(report.checks) == 1
    assert completed.stdout.count(report.verdict.upper()) == 1
    assert all(finding.reproduce.startswith("torchrun") for finding in report.findings)


def test_a_rank_that_fails_ends_them_all_with_its_error(tmp_path):
    source = "import os, time\ndef load(case): time.sleep(600) if os.environ['RANK'] == '0' else 1 / 0"
    (tmp_path / "mine.py").write_text(source)
    completed, report = run_torchrun(tmp_path / "mine.py", tmp_path / "report.json")
    assert completed.returncode and "ZeroDivisionError: division by zero (on rank 1)" in report.findings[0].problem

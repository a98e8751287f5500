import subprocess
import sys
from pathlib import Path

import pytest

from verify_llama import Report, __version__


def test_help_and_version(cli):
    assert cli("--version").out == f"verify-llama {__version__}\n"
    assert all(word in cli("--help").out for word in ("load(case)", "compare", "selftest", "Exit status"))


def test_help_imports_no_numerical_library():
    source = "import sys, verify_llama.cli; assert not {'numpy', 'torch', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_check_writes_every_report(cli, shared_model, tmp_path):
    completed = cli("check", "--ckpt", shared_model, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    report = Report.read_json(tmp_path / "r.json")
    assert (completed.status, report.verdict) == (0, "pass")
    assert {entry.reason for entry in report.not_checked} == {"LIMITS does not set ragged_batches"}
    assert report.summary in " ".join(completed.out.split()) and report.summary in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["--ckpt", "./absent"], "absent"),
        (["--impl", "absent.py"], "absent.py"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--dtype", "int4"], "int4"),
        (["--probe", "nonesuch"], "nonesuch"),
        (["--require", "windows"], "windows"),
        (["--length", "3"], "length requires probe"),
        (["--json", "absent/report.json"], "directory"),
    ],
)
def test_bad_options(cli, options, word):
    cli("check", *options).assert_refused(word)


@pytest.mark.parametrize("spelling", [["--ckpt", "{}"], ["--ckpt={}"]])
def test_pytest_takes_a_checkpoint_outside_the_project(shared_model, spelling):
    command = [sys.executable, "-m", "pytest", "parity/", "-k", "llama_impl_generates", "-p", "no:cacheprovider"]
    completed = subprocess.run(
        [*command, *(word.format(shared_model) for word in spelling)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert b" 1 passed" in completed.stdout and b"pyproject.toml" in completed.stdout

"""The plugin and the suites, from a wheel that is installed outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
FAULTY_ADAPTER = """
from verify_llama.subjects.builtin import llama_impl

def load(case):
    forward = llama_impl.load(case)
    return lambda tokens, start_pos: forward(tokens, 0)
"""
UNRELATED_TEST = """
import sys
import pytest

def pytest_addoption(parser):
    parser.addoption("--dtype")

def test_plugin_is_loaded_and_inert(request):
    assert request.config.getoption("llama_impl") is None
    packages = "verify_llama", "llama_impl", "oracles", "numpy", "torch", "hypothesis"
    assert {name for name in sys.modules if name.startswith(packages)} == {"verify_llama", "verify_llama.pytest_plugin"}
    assert not any(line.startswith("unit") for line in request.config.getini("markers"))
    for name in ("subject", "dtype", "checker", "checkpoint", "latency"):
        with pytest.raises(pytest.FixtureLookupError):
            request.getfixturevalue(name)
"""
PROFILE = """
from hypothesis import Phase, settings

settings.register_profile("short", max_examples=3, derandomize=True, phases=[Phase.generate])
"""
# One test of each suite, in which the cache matters.
SELECTION = "cache-steps or cached_decoding or (test_logits_and_blocks and grouped) or decode-short"


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(directory), versions=["standard"])
    options = "--quiet", "--no-index", "--no-deps", "--target", directory / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    return directory / "site"


@pytest.fixture
def run_pytest(site_directory, tmp_path):
    def run(*arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment["PYTHONPATH"] = str(site_directory)
        command = [sys.executable, "-m", "pytest", "--strict-markers", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_unrelated_run_is_unchanged(run_pytest, tmp_path):
    (tmp_path / "conftest.py").write_text(UNRELATED_TEST)
    (tmp_path / "test_unrelated.py").write_text("from conftest import test_plugin_is_loaded_and_inert")
    process = run_pytest("--dtype=int4", "-p", "no:hypothesispytest")
    assert process.returncode == 0 and "verify-llama:" not in process.stdout, process.stdout + process.stderr


@pytest.mark.parametrize(("impl", "summary"), [("llama_impl", " 4 passed,"), ("faulty.py", " 4 failed,")])
def test_suites(run_pytest, tmp_path, impl, summary):
    (tmp_path / "faulty.py").write_text(FAULTY_ADAPTER)
    (tmp_path / "conftest.py").write_text(PROFILE)
    options = f"--llama-impl={impl}", "--llama-dtype=fp32", "--llama-device=cpu", "--benchmark-disable"
    process = run_pytest("--pyargs", "verify_llama.suites", *options, "--hypothesis-profile=short", "-k", SELECTION)
    assert summary in process.stdout.splitlines()[-1], process.stdout + process.stderr
    assert str(ROOT) not in process.stdout.replace(sys.prefix, "")
    assert ("pytest --pyargs 'verify_llama.suites.test_unit::" in process.stdout) == (impl == "faulty.py")

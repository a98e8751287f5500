"""Settings for this repository's tests, and short forms of the plugin's options."""

import os
from pathlib import Path

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

pytest.register_assert_rewrite("verify_llama.pytest_plugin")
from verify_llama.pytest_plugin import OPTIONS  # noqa: E402

DATA_VARIABLE = "VERIFY_LLAMA_DATA"
pytest_plugins = ["pytester", "verify_llama.pytest_plugin"]  # the latter also if its entry point is not installed

# Threads that synchronize by spinning are ten times slower when xdist's workers compete for their cores.
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    thread_count = max((os.cpu_count() or 1) // int(worker_count), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))
    threadpool_limits(thread_count)

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    for name in OPTIONS:
        parser.getgroup("verify-llama").addoption(f"--{name}", dest=f"llama_{name}", help=f"same as --llama-{name}")


def pytest_report_header(config):
    values = {name: config.getoption(f"llama_{name}") for name in OPTIONS}
    values["impl"] = values["impl"] or "llama_impl"
    return "verify-llama: " + ", ".join(f"{name} {value}" for name, value in values.items() if value)


@pytest.fixture(scope="session")
def data():
    """A directory of real configs, a real tokenizer and small checkpoints that Meta's code saved."""
    directory = os.environ.get(DATA_VARIABLE)
    if not directory or not Path(directory).is_dir():
        pytest.skip(f"{DATA_VARIABLE} does not name a directory of real model files")
    return Path(directory)

"""The pytest11 entry point. pytest loads it in every run, so it imports only pytest until a fixture is used,
prefixes every name with `llama`, and changes no setting."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from verify_llama.pytest_plugin.assertions import ConformanceChecker
    from verify_llama.pytest_plugin.benchmark import LatencyPlugin
    from verify_llama.subjects.executors.in_process import InProcessExecutor

OPTIONS = {
    "impl": "llama_impl (the default), transformers, FILE.py[:NAME] or MODULE[:NAME]",
    "ckpt": "a checkpoint directory or hub id; generated checkpoints if unset",
    "families": "model types to generate for parity, comma-separated; if unset, all for a built-in subject, else none",
    "dtype": "float32, bfloat16 or float16; if unset, float32, and all three in the unit tests",
    "device": "cpu, cuda, ...",
}
SUITES_PACKAGE = "verify_llama.suites"


def pytest_addoption(parser: pytest.Parser) -> None:
    for name, description in OPTIONS.items():
        group = parser.getgroup("verify-llama")
        group.addoption(f"--llama-{name}", dest=f"llama_{name}", metavar=name.upper(), help=description)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.llama_dtype:
        from llama_impl.config import require_dtype
        from llama_impl.errors import InputError

        try:
            config.option.llama_dtype = require_dtype(config.option.llama_dtype)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
    # A baseline must be chosen before pytest-benchmark is configured, which is before --pyargs finds a conftest.py.
    selects_latency = {argument.partition("::")[0] for argument in config.args} & {
        SUITES_PACKAGE,
        f"{SUITES_PACKAGE}.test_latency",
    }
    if selects_latency and config.getoption("benchmark_compare", None):
        register_latency_plugin(config)


def register_latency_plugin(config: pytest.Config) -> "LatencyPlugin":
    from verify_llama.pytest_plugin.benchmark import LatencyPlugin

    if (plugin := config.pluginmanager.get_plugin("llama-latency")) is None:
        config.pluginmanager.register(plugin := LatencyPlugin(config), "llama-latency")
    return plugin


def create_executor(config: pytest.Config) -> "InProcessExecutor":
    from verify_llama.subjects.executors.in_process import InProcessExecutor

    return InProcessExecutor(config.option.llama_impl or "llama_impl", config.option.llama_device)


@pytest.fixture(scope="session")
def llama_subject(pytestconfig: pytest.Config) -> "InProcessExecutor":
    """The implementation that --llama-impl names."""
    from verify_llama.pytest_plugin.assertions import exit_on_input_error

    with exit_on_input_error():
        return create_executor(pytestconfig)


@pytest.fixture(scope="session")
def llama_dtype(pytestconfig: pytest.Config) -> str:
    """The dtype that --llama-dtype names."""
    return pytestconfig.option.llama_dtype or "float32"


@pytest.fixture
def llama_checker(
    request: pytest.FixtureRequest, llama_subject: "InProcessExecutor", llama_dtype: str
) -> "ConformanceChecker":
    """Assertions that compare the subject with the oracle."""
    from verify_llama.checks.session import open_session
    from verify_llama.pytest_plugin.assertions import QUICK_SETTINGS, ConformanceChecker

    target = [request.node.nodeid]
    if request.path.parent == Path(__file__).parents[1] / "suites":
        target = ["--pyargs", f"{SUITES_PACKAGE}.{request.path.stem}::{request.node.name}"]
    values = {name: request.config.getoption(f"llama_{name}") for name in OPTIONS} | {"dtype": llama_dtype}
    command = shlex.join(["pytest", *target, *(f"--llama-{name}={value}" for name, value in values.items() if value)])
    has_profile = request.config.getoption("hypothesis_profile", None)
    return ConformanceChecker(open_session(llama_subject, llama_dtype), command, {} if has_profile else QUICK_SETTINGS)

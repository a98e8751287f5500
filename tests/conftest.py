import shutil
import signal
import sys
from dataclasses import dataclass

import pytest

from verify_llama import cli as command_line
from verify_llama.probes.fixtures import write_variant
from verify_llama.probes.plan import Plan


@dataclass
class CompletedCommand:
    status: int
    out: str
    err: str

    def assert_refused(self, *words):
        """Assert exit status 2 and one error line that contains `words`."""
        assert self.status == 2, self.out + self.err
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def cli(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["verify-llama", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            command_line.main()
        return CompletedCommand(exit_info.value.code, *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run_command
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def select_probes(monkeypatch):
    """Restrict the whole check to the named probes, for a test that expects no pass."""
    get_names = Plan.get_names

    def restrict_plan(*names):
        monkeypatch.setattr(Plan, "get_names", lambda plan, part: (n for n in get_names(plan, part) if n in names))

    return restrict_plan


@pytest.fixture(scope="session")
def shared_model(tmp_path_factory):
    """A small grouped-query model in Hugging Face's format, with a tokenizer. Tests must not modify it."""
    return write_variant("grouped", tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(shared_model, tmp_path):
    return shutil.copytree(shared_model, tmp_path / "model")

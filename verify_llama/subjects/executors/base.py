"""The interface between the checks and a subject, wherever the subject runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from verify_llama.contract.requests import DescribeRequest, Request, SubjectInfo


class Executor(ABC):
    name: str
    spec: str | None  # the value of `--impl` that selects this subject, if there is one
    program: tuple[str, ...] = ("verify-llama",)  # the command that was used to start the harness
    python_arguments: str = ""  # if `spec` is None, the arguments of `check` that select this subject
    prefetch_tasks: Iterator[object] = iter(())  # advanced while the executor waits for another process

    @abstractmethod
    def execute(self, request: Request) -> Any:
        """Return the reply to `request`. A failure of the subject is part of the reply, never an exception."""

    def describe(self) -> SubjectInfo:
        return self.execute(DescribeRequest())

    def restart(self) -> bool:
        """Discard the state that earlier requests left in the subject. Return False if that is impossible."""
        return False

    def close(self) -> None:  # noqa: B027
        pass

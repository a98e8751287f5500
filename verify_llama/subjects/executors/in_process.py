"""Runs requests in this process. The other executors wrap this one."""

import os
from contextlib import AbstractContextManager
from typing import Any

from llama_impl.checkpoint import Checkpoint
from llama_impl.errors import InputError
from verify_llama.contract.case import Case
from verify_llama.contract.limits import Limits
from verify_llama.contract.parts import Parts
from verify_llama.contract.requests import Request
from verify_llama.process import reuse_freed_memory
from verify_llama.subjects.discovery import SubjectDefinition, resolve_subject
from verify_llama.subjects.executors.base import Executor
from verify_llama.subjects.handlers import handle_request
from verify_llama.subjects.runtime import SubjectRuntime


class InProcessExecutor(Executor):
    """`source` is a value of `--impl`, a `load` function, a module, a SubjectDefinition, or None for `parts` alone."""

    def __init__(
        self, source: Any, device: str | None = None, limits: Limits | None = None, parts: Parts | None = None
    ) -> None:
        reuse_freed_memory()
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self._source = source, limits, parts
        definition = resolve_subject(*self._source)
        self.name, self.spec = definition.name, None if limits or parts else definition.spec
        self.python_arguments = _format_python_arguments(*self._source)
        self.device = device or "cpu"
        if self.device != "cpu" or (device is None and definition.selects_device):
            from llama_impl.devices import resolve_device

            resolved_device = resolve_device(device)
            self.device = device or resolved_device.type
        self.runtime = SubjectRuntime(definition, self.device)

    @property
    def definition(self) -> SubjectDefinition:
        return self.runtime.definition

    def execute(self, request: Request) -> Any:
        return handle_request(request, self.runtime)

    def open_case(
        self, checkpoint: Checkpoint, dtype: str, max_batch: int, max_len: int
    ) -> AbstractContextManager[Case]:
        return self.runtime.open_case(checkpoint, dtype, max_batch, max_len)

    def restart(self) -> bool:
        """Only an adapter given by file name can be reset: it is imported again, with the modules beside it."""
        if not isinstance(self._source[0], str) or ".py" not in self._source[0]:
            return False
        self.close()
        try:
            self.runtime.definition = resolve_subject(*self._source)
        except InputError:  # some modules can be imported only once in a process
            return False
        return True

    def close(self) -> None:
        self.runtime.unload_model()


def _format_python_arguments(source: Any, limits: Limits | None, parts: Parts | None) -> str:
    def get_name(value: Any, default: str) -> str:
        return name if (name := getattr(value, "__name__", "")).isidentifier() else default

    arguments = [repr(source) if isinstance(source, str | None) else get_name(source, "load")]
    if limits:
        arguments.append(f"limits=verify_llama.{limits!r}")
    if parts:
        values = {name: value for name, value in vars(parts).items() if value != getattr(Parts, name)}
        fields = (f"{name}={get_name(v, name) if callable(v) else repr(v)}" for name, v in values.items())
        arguments.append(f"parts=verify_llama.Parts({', '.join(fields)})")
    return ", ".join(arguments)

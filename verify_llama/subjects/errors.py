"""Classifies a subject's exceptions: declared as unsupported, undeclared on an optional case, or a finding."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from verify_llama.contract.requests import ExecutionError, ExecutionResult
from verify_llama.io import WriteError

_PACKAGE = Path(__file__).parents[1]
_HARNESS_DIRECTORIES = {_PACKAGE / "subjects", _PACKAGE / "contract"}
_WRAPPER_FRAMES = ("__exit__", "__enter__", "_call_impl", "_wrapped_call_impl", "decorate_context")


class InvalidOutputError(Exception):
    pass


class OptionalCaseError(Exception):
    """Wraps an exception that may mean either "unsupported" or a defect. It is neither a finding nor a pass."""


@contextmanager
def mark_errors_optional(is_optional: bool = True) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if not is_optional or isinstance(error, NotImplementedError):
            raise
        raise OptionalCaseError from error


@contextmanager
def record_errors(execution: ExecutionResult) -> Iterator[None]:
    """Store any exception of the subject in `execution`."""
    try:
        with _record_unsupported(execution):
            yield
    except WriteError:
        raise
    except InvalidOutputError as error:
        execution.execution_error = ExecutionError(str(error))
    except (Exception, SystemExit) as error:
        execution.execution_error = _describe_exception(error)


def append_result(execution: ExecutionResult, function: Callable[..., Any], *arguments: Any) -> None:
    """Append `function(*arguments)` to `execution.results`, or None if the subject does not support that input."""
    result = None
    with _record_unsupported(execution):
        result = function(*arguments)
    execution.results.append(result)


@contextmanager
def _record_unsupported(execution: ExecutionResult) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        execution.unsupported_reason = _summarize_exception(error)
    except OptionalCaseError as error:
        execution.optional_error = _describe_exception(error.__cause__ or error)
        execution.unsupported_reason = execution.optional_error.summary


def _describe_exception(error: BaseException) -> ExecutionError:
    details = traceback.TracebackException.from_exception(error)
    details.stack[:] = [
        frame
        for frame in details.stack
        if Path(frame.filename).parent not in _HARNESS_DIRECTORIES and frame.name not in _WRAPPER_FRAMES
    ]
    without_carets = re.sub(r"\n +[~^]+\n", "\n", "".join(details.format()))
    return ExecutionError(f"raised {_summarize_exception(error)}", without_carets[-8000:])


def _summarize_exception(error: BaseException) -> str:
    text = " ".join(str(error).split())
    text = text if len(text) <= 140 else f"{text[:137]}..."
    return text if text and isinstance(error, NotImplementedError) else f"{type(error).__name__}: {text}"

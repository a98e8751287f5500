"""InputError, and the context managers that convert file errors to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 64 << 20


class InputError(ValueError):
    """A file, option or value from the user is invalid. The message names it and the cause."""


class UnsupportedModelError(InputError, NotImplementedError):
    """A valid model that llama_impl does not run. The harness treats NotImplementedError as a declared limit."""


@contextmanager
def translate_read_errors(path: Path, expected: str) -> Iterator[None]:
    """Convert any exception from reading `path` to an InputError that names the file and the cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path}: {_describe_read_error(path, expected, error)}") from error


def _describe_read_error(path: Path, expected: str, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            prefix = file.read(256)
    except OSError as cause:
        return f"cannot be read ({cause.strerror})"
    if not prefix:
        return "the file is empty"
    if prefix.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if b"<html" in prefix.lower() or b"<!doctype html" in prefix.lower():
        return "this is a saved HTML page, probably from a failed download"
    detail = str(error).partition("\n")[0][:200]
    return f"not {expected}, or truncated ({detail})"


def read_json(path: Path, expected_type: type = dict) -> Any:
    with translate_read_errors(path, "valid JSON"):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file")
        value = json.loads(path.read_bytes())
    if not isinstance(value, expected_type):
        raise InputError(f"{path}: expected a JSON {'object' if expected_type is dict else 'list'}")
    return value


@contextmanager
def prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Prefix the message of an InputError with `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None

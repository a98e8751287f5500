"""Atomic writes, output path validation, and printing that survives a closed stdout."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from llama_impl.errors import InputError

CHECKPOINT_FILES = (
    *("config.json", "generation_config.json", "params.json", "tokenizer*", "special_tokens_map.json"),
    *("model*.safetensors", "*.index.json", "*.bin", "*.pth", "*.gguf", "vocab.json"),
)


class WriteError(InputError):
    """The harness could not write a file. It is never a fault of the subject."""


@contextmanager
def translate_write_errors(path: object) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise WriteError(f"{path}: cannot be written: {getattr(error, 'strerror', None) or error}") from error


def expand_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a file name such as ~draft)


def require_writable(path: Path | None, *inputs: str | Path | None) -> None:
    """Reject an output `path` that is unwritable or would replace an input, before any work is done."""
    if path is None or _is_stream(path):
        return
    if path.is_dir():
        raise InputError(f"{path}: is a directory, expected a file name")
    for name in (path, Path(os.path.realpath(path))):
        if not name.parent.is_dir() or not os.access(name.parent, os.W_OK):
            raise InputError(f"{path}: its directory does not exist or is not writable")
        in_checkpoint = any((name.parent / config).exists() for config in ("config.json", "params.json"))
        if any(map(name.match, ("*.gguf", "tokenizer.model", *CHECKPOINT_FILES * in_checkpoint))):
            raise InputError(f"{path}: would change a checkpoint; choose another name")
    input_paths = (expand_path(name) for name in inputs if name)
    if path.exists() and any(other.exists() and path.samefile(other) for other in input_paths):
        raise InputError(f"{path}: is also an input; choose another name")


def _is_stream(path: Path) -> bool:
    """Whether `path` is a FIFO, a device or a descriptor such as /dev/stdout, which must not be replaced."""
    return path.exists() and not path.is_dir() and (not path.is_file() or str(path.parent) in ("/dev", "/dev/fd"))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and publish it at `path` on success.

    A stream receives a copy. An existing directory is filled, since it may be a shell's working directory.
    """
    path = expand_path(path)
    with translate_write_errors(path):
        is_stream, is_directory = _is_stream(path), path.is_dir()
        parent = None if is_stream else path if is_directory else path.parent
        with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as temporary_directory:
            partial = Path(temporary_directory, "output")
            yield partial
            if is_stream:
                with partial.open("rb") as source, path.open("ab") as destination:
                    shutil.copyfileobj(source, destination)
                return
            _apply_umask(partial)
            if is_directory and partial.is_dir():
                for entry in sorted(partial.iterdir(), key=Path.is_file):  # a manifest appears last
                    entry.replace(path / entry.name)
                return
            if path.is_file():
                shutil.copymode(path, partial)
            partial.replace(path)


def _apply_umask(output: Path) -> None:
    """safetensors creates files with mode 0600, whatever the umask."""
    (template := output.with_name("mode")).touch()
    for file in filter(Path.is_file, [output, *output.rglob("*")]):
        shutil.copymode(template, file)


def print_text(text: str) -> None:
    """Print to stdout. A reader that has closed the pipe changes neither the exit status nor the output files."""
    with translate_write_errors("stdout"):
        try:
            print(text, flush=True)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
            if not isinstance(error, BrokenPipeError):
                raise

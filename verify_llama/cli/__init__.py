"""The command line. Each command imports its libraries when it runs, so that `--help` loads none of them."""

import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from llama_impl.errors import InputError
from verify_llama.cli import bench, check, files, generate, selftest
from verify_llama.io import expand_path, print_text
from verify_llama.progress import start_progress_clock
from verify_llama.report.model import EXIT_STATUS
from verify_llama.report.text import escape_control_characters
from verify_llama.version import __version__

COMMANDS: list[Callable[..., None]] = [
    check.check,
    files.reference,
    files.compare,
    files.cases,
    files.probe_checkpoint,
    files.diff,
    generate.generate,
    selftest.selftest,
    bench.bench,
]

app = typer.Typer(
    help="Reports whether a LLaMA implementation is correct, where and why it is wrong, and whether it got slower.\n\n"
    "Start with `verify-llama check --impl mine.py`, where mine.py defines load(case) and returns "
    "forward(tokens, start_pos).\n\n"
    "Exit status: 0 correct; 1 a fault, a difference or a slowdown; 2 could not judge.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_text(f"verify-llama {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def _expand_home_in_paths(command: Callable[..., None]) -> Callable[..., None]:
    """A shell does not expand the `~` in `--json=~/report.json`."""

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        command(**{k: expand_path(v) if isinstance(v, Path) else v for k, v in options.items()})

    return run_command


for _command in COMMANDS:
    app.command()(_expand_home_in_paths(_command))


def main() -> None:
    if sys.stdout is None:  # the descriptor is closed
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for name in ("SIGTERM", "SIGHUP"):  # unwind as on Ctrl-C, which stops the subject and removes temporary files
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    start_progress_clock()
    try:
        app(prog_name="verify-llama")
    except (InputError, OSError) as error:
        print(escape_control_characters(f"error: {error}"), file=sys.stderr)
        sys.exit(EXIT_STATUS["inconclusive"])
    except Exception:  # Python would exit with 1, which means that a fault was found
        traceback.print_exc()
        print("error: verify-llama itself failed, so nothing was judged", file=sys.stderr)
        sys.exit(EXIT_STATUS["inconclusive"])

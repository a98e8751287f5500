"""Starts a server's command without a shell, waits until it is ready, and always stops it."""

import ipaddress
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from llama_impl.errors import InputError
from verify_llama.progress import track_progress
from verify_llama.subjects.server.connection import Connection, ServerError, format_excerpt, redact_api_key

HOST = "127.0.0.1"
PLACEHOLDER = re.compile(r"\{(model|gguf|port)\}")
SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
STARTUP_TIMEOUT_SECONDS, GRACE_PERIOD_SECONDS, POLL_INTERVAL_SECONDS = 600.0, 5.0, 0.05
LOG_TAIL_BYTES, LOG_TAIL_LINE_COUNT = 1 << 16, 3


def parse_command(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--serve: {error}") from None
    placeholders = set(PLACEHOLDER.findall(command))
    if "port" not in placeholders or len(placeholders) < 2:
        example = "llama-server -m {gguf} --port {port}"
        raise InputError(f"--serve must contain {{port}}, and {{model}} or {{gguf}}, as in '{example}'")
    if operators := SHELL_OPERATORS.intersection(words):
        raise InputError(f"--serve runs without a shell, so it cannot contain {min(operators)}; use a script")
    words[0] = os.path.expanduser(words[0])  # noqa: PTH111 (Path would drop the "./" of a relative command)
    if not shutil.which(words[0]):
        raise InputError(redact_api_key(f"--serve: {words[0]} is not an executable file or a command on PATH"))
    return words


@contextmanager
def launch_server(
    words: list[str], paths: Mapping[str, Path], log_path: Path, timeout_seconds: float | None
) -> Iterator[Connection]:
    """`paths` has the value of each placeholder except {port}."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    values = {**paths, "port": port}
    arguments = [PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in words]
    with closing(Connection(f"http://{HOST}:{port}", timeout_seconds)) as connection, log_path.open("wb") as log:
        process = psutil.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            _wait_until_ready(process, connection, port, timeout_seconds or STARTUP_TIMEOUT_SECONDS)
            yield connection
        except ServerError:
            with suppress(psutil.TimeoutExpired):  # a crash closes its sockets before its exit status is available
                process.wait(0.5)
            if process.returncode is None:
                raise
            message = f"{words[0]} exited with status {int(process.returncode)}"
            raise ServerError(f"--serve: {message}; its last output: {_read_log_tail(log_path)}") from None
        finally:
            _stop_process_tree(process)


def _wait_until_ready(process: psutil.Popen, connection: Connection, port: int, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    for _ in track_progress(count(), "waiting for the server", "poll"):
        try:
            with connection.request_json("/v1/models"):
                return
        except ServerError as error:
            if process.poll() is not None or error.status not in (None, 503):  # 503: the model is loading
                raise
            if time.monotonic() > deadline:
                raise ServerError(
                    f"--serve: not ready within {timeout_seconds:g} s; raise --timeout ({error})"
                ) from None
        finally:
            _require_loopback(process, port)
        time.sleep(POLL_INTERVAL_SECONDS)


def _list_process_tree(process: psutil.Popen) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _require_loopback(process: psutil.Popen, port: int) -> None:
    for member in _list_process_tree(process):
        with suppress(psutil.Error):
            for address in (one.laddr for one in member.net_connections("tcp") if one.status == psutil.CONN_LISTEN):
                if address.port == port and not ipaddress.ip_address(address.ip).is_loopback:
                    message = f"the server listens on {address.ip}, where other machines can reach it"
                    raise InputError(f"--serve: {message}; add --host {HOST} to the command")


def _stop_process_tree(process: psutil.Popen) -> None:
    """The process group includes orphans, and the tree includes children that have left the group."""
    members = _list_process_tree(process)

    def send_signal(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        for member in members:
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(member.pid) != process.pid:
                    member.send_signal(number)

    try:
        send_signal(signal.SIGTERM)
        with suppress(psutil.TimeoutExpired):
            process.wait(GRACE_PERIOD_SECONDS)
    finally:  # also after a second interrupt
        send_signal(signal.SIGKILL)
        process.wait()


def _read_log_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - LOG_TAIL_BYTES, 0))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return " | ".join(map(format_excerpt, lines[-LOG_TAIL_LINE_COUNT:])) or "none"

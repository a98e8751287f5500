"""Runs a subject in a subprocess, so that a hang or a crash is a finding and the check continues."""

import faulthandler
import math
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_impl.errors import InputError
from verify_llama.contract.requests import ExecutionError, ExecutionResult, ForwardRequest, Request, SubjectInfo
from verify_llama.io import translate_write_errors
from verify_llama.subjects.executors.base import Executor

DEFAULT_TIMEOUT_SECONDS = 60.0
# Each crash costs a restart, and each hang a whole timeout.
MAX_CRASH_COUNT, MAX_TIMEOUT_COUNT = 6, 2
# A longer gap between two polls is not the subject's time: the job was suspended, or the harness was busy.
MAX_POLL_GAP_SECONDS = 0.5


class SubprocessExecutor(Executor):
    def __init__(self, spec: str, device: str | None, timeout_seconds: float | None = None) -> None:
        self.name = self.spec = spec
        self._device, self._timeout_seconds = device, timeout_seconds
        self._default_timeout_seconds = DEFAULT_TIMEOUT_SECONDS
        self._crash_count = self._timeout_count = 0
        with translate_write_errors("the temporary directory"):
            self._directory = tempfile.TemporaryDirectory(prefix="verify-llama-", ignore_cleanup_errors=True)
            self._start_process()

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._heartbeat_count = context.RawValue("q", 0)
        arguments = child_pipe, self.spec, self._device, self._directory.name, self._heartbeat_count
        self._process = context.Process(target=_serve_requests, args=arguments)
        self._process.start()
        child_pipe.close()
        self._is_ready = False
        self._loaded_model_key: int | None = None

    def describe(self) -> SubjectInfo:
        info = super().describe()
        self._default_timeout_seconds = info.timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        return info

    def execute(self, request: Request) -> Any:
        if self._has_failed_too_often():
            return ExecutionResult(unsupported_reason="not run, because the subject repeatedly hung or crashed")
        if self._is_ready and not self._process.is_alive():
            self._start_process()
        if not self._is_ready:
            if failure := self._receive_reply(self._timeout_seconds or 5 * DEFAULT_TIMEOUT_SECONDS):
                raise InputError(f"{self.spec}: cannot be imported: it {failure.execution_error.summary}")
            self._is_ready = True
        default_timeout = self._default_timeout_seconds if request.has_default_timeout else math.inf
        key = request.model.key if isinstance(request, ForwardRequest) else None
        if isinstance(request, ForwardRequest) and key is not None and key == self._loaded_model_key:
            # The subprocess has this model loaded, so its weights need not be pickled again.
            request = replace(request, model=replace(request.model, checkpoint=None))  # type: ignore[arg-type]
        with suppress(OSError):  # if the process has just crashed, _receive_reply reports that
            self._pipe.send(request)
        reply = self._receive_reply(self._timeout_seconds or default_timeout)
        self._loaded_model_key = key if key is not None and reply.results else None
        return reply

    def restart(self) -> bool:
        if self._has_failed_too_often():
            return False
        self._stop_process()
        self._start_process()
        return True

    def close(self) -> None:
        self._stop_process()
        self._directory.cleanup()

    def _has_failed_too_often(self) -> bool:
        return self._crash_count >= MAX_CRASH_COUNT or self._timeout_count >= MAX_TIMEOUT_COUNT

    def _receive_reply(self, timeout_seconds: float) -> Any:
        """`timeout_seconds` applies to one call into the subject: each heartbeat resets the elapsed time."""
        heartbeat_count, elapsed_seconds, last_poll = -1, 0.0, time.monotonic()
        while not self._pipe.poll(0 if next(self.prefetch_tasks, self) is not self else 0.1):
            elapsed_seconds += min(time.monotonic() - last_poll, MAX_POLL_GAP_SECONDS)
            last_poll = time.monotonic()
            if self._heartbeat_count.value != heartbeat_count:
                heartbeat_count, elapsed_seconds = self._heartbeat_count.value, 0.0
            elif elapsed_seconds > timeout_seconds:
                self._timeout_count += 1
                summary = f"hung: no reply in {timeout_seconds:g} s (if it is only slow, raise --timeout)"
                return self._terminate_with_error(summary, timed_out=True)
            if not self._process.is_alive() and not self._pipe.poll():
                return self._report_crash()
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            return self._report_crash()
        if isinstance(reply, InputError):
            raise reply
        if isinstance(reply, ExecutionResult) and "CUDA error" in f"{reply.unsupported_reason} {reply.execution_error}":
            self._crash_count += 1
            self._stop_process()  # every later call in that process would fail with the same error
        return reply

    def _report_crash(self) -> ExecutionResult:
        self._crash_count += 1
        self._process.join(5)
        code = self._process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return self._terminate_with_error(f"killed its process ({cause})")

    def _terminate_with_error(self, summary: str, timed_out: bool = False) -> ExecutionResult:
        if self._process.is_alive() and hasattr(signal, "SIGUSR1") and self._process.pid:
            os.kill(self._process.pid, signal.SIGUSR1)  # faulthandler writes the stack
            self._process.join(0.3)
        self._stop_process()
        log = Path(self._directory.name, "stack.txt")
        stack = log.read_text(errors="replace")[:4000] if log.exists() else ""
        return ExecutionResult(execution_error=ExecutionError(summary, stack, fatal=True, timed_out=timed_out))

    def _stop_process(self) -> None:
        if self._process.is_alive():
            _kill_descendants(self._process.pid)
            self._process.kill()
        self._process.join()


def _kill_descendants(pid: int | None) -> None:
    import psutil

    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _serve_requests(pipe: Any, spec: str, device: str | None, directory: str, heartbeat_count: Any) -> None:
    os.dup2(2, 1)  # the subject's output must not mix with the report
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    threading.Thread(target=_exit_with_parent, args=(directory,), daemon=True).start()
    log = Path(directory, "stack.txt").open("w")  # noqa: SIM115 (open for the life of the process)
    faulthandler.enable(log, all_threads=False)
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1, log, all_threads=False)
    from tqdm import tqdm

    from verify_llama.subjects.executors.in_process import InProcessExecutor

    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which Python reports as leaked after a kill

    def send_heartbeat() -> None:
        heartbeat_count.value += 1

    try:
        executor = InProcessExecutor(spec, device)
        executor.runtime.temporary_directory, executor.runtime.heartbeat = directory, send_heartbeat
        pipe.send(None)
        while True:
            pipe.send(executor.execute(pipe.recv()))
    except InputError as error:
        pipe.send(error)
    except (EOFError, ConnectionError):
        _exit_with_parent(directory)


def _exit_with_parent(directory: str) -> None:
    """Clean up after a parent that was killed and could not call `close`."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _kill_descendants(os.getpid())
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)

"""Selects the executor for the command line."""

import os

from verify_llama.subjects.executors.base import Executor


def launch_executor(spec: str, device: str | None, timeout_seconds: float | None) -> Executor:
    """Start the subject in a subprocess, on every rank if under torchrun. Ranks other than 0 do not return."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        from verify_llama.subjects.executors.torchrun import join_ranks

        return join_ranks(spec, device, timeout_seconds)
    from verify_llama.subjects.executors.subprocess import SubprocessExecutor

    return SubprocessExecutor(spec, device, timeout_seconds)

"""Runs a subject on every rank of torchrun. Each rank executes each request, and rank 0's output is compared.

Each rank runs its adapter in a subprocess, which can be terminated in the middle of a collective. Requests and
replies pass through torchrun's key-value store, so that every process group belongs to the adapter.
"""

import itertools
import os
import pickle
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from typing import Any

from llama_impl.errors import InputError
from verify_llama.contract.requests import ExecutionError, ExecutionResult, Request
from verify_llama.subjects.executors.base import Executor
from verify_llama.subjects.executors.subprocess import DEFAULT_TIMEOUT_SECONDS, SubprocessExecutor

CHUNK_BYTES = 4 << 20  # the store rejects values of more than 8 MiB
GRACE_PERIOD_SECONDS = 2.0  # after one rank fails, the time that the others have to report their errors
CLOSED = "closed"


def join_ranks(spec: str, device: str | None, timeout_seconds: float | None) -> Executor:
    """Return on rank 0 only. The other ranks serve its requests, and exit when it closes."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise InputError("RANK and WORLD_SIZE are set, but not by torchrun; start with it, or unset them")
    rank, rank_count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local = SubprocessExecutor(spec, device, timeout_seconds)
    store = _ObjectStore()
    threading.Thread(target=_serve_requests, args=(local, _ObjectStore(), rank), daemon=True).start()
    if rank == 0:
        return TorchrunExecutor(local, store, rank_count, timeout_seconds or DEFAULT_TIMEOUT_SECONDS)
    with closing(local):
        store.get(CLOSED)
    sys.exit(0)


class TorchrunExecutor(Executor):
    def __init__(self, local: Executor, store: "_ObjectStore", rank_count: int, timeout_seconds: float) -> None:
        self.name, self.spec = local.name, local.spec
        per_node = os.environ.get("LOCAL_WORLD_SIZE", str(rank_count))
        self.program = ("torchrun", "--nproc-per-node", per_node, "-m", "verify_llama")
        self._local, self._store, self._rank_count, self._timeout_seconds = local, store, rank_count, timeout_seconds
        self._request_ids = itertools.count()
        self._closed = False

    def execute(self, request: Request) -> Any:
        if self._closed:
            return ExecutionResult(unsupported_reason="not run, because a rank had failed")
        request_id = next(self._request_ids)
        self._store.write(f"request/{request_id}", request)
        replies = self._collect_replies(request_id)
        # Ranks that all decline the request, or all raise the same error, are still synchronized.
        error_messages = {_get_error_message(reply) for reply in replies.values()}
        if len(replies) == self._rank_count and len(error_messages) == 1 and not any(map(_is_fatal, replies.values())):
            self._store.delete(f"request/{request_id}")
            return replies[0]
        self.close()
        return _select_first_failure(replies)

    def _collect_replies(self, request_id: int) -> dict[int, Any]:
        """Wait for every rank, unless one reports an error: the others may be blocked on it in a collective."""
        replies: dict[int, Any] = {}
        deadline = float("inf")
        while len(replies) < self._rank_count and time.monotonic() < deadline:
            if next(self.prefetch_tasks, self) is self:
                time.sleep(0.003)
            for rank in set(range(self._rank_count)) - set(replies):
                if self._store.has(key := f"reply/{request_id}/{rank}"):
                    reply = replies[rank] = self._store.get(key)
                    self._store.delete(key)
                    if _get_error_message(reply):
                        wait = GRACE_PERIOD_SECONDS if _has_failed(reply) else self._timeout_seconds
                        deadline = min(deadline, time.monotonic() + wait)
        return replies

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._store.write(CLOSED, None)
            self._local.close()


def _serve_requests(local: Executor, store: "_ObjectStore", rank: int) -> None:
    for request_id in itertools.count():
        try:
            reply = local.execute(store.get(f"request/{request_id}"))
        except Exception as error:  # rank 0 raises it; ending this thread would leave it waiting
            reply = error
        if rank and isinstance(reply, ExecutionResult):
            reply = replace(reply, results=[], trace={})
        store.write(f"reply/{request_id}/{rank}", reply)


def _get_error_message(reply: Any) -> str | None:
    if isinstance(reply, ExecutionResult):
        if reply.execution_error:
            return reply.execution_error.summary
        return reply.unsupported_reason and f"skipped a case that another rank ran: {reply.unsupported_reason}"
    return str(reply) if isinstance(reply, Exception) else None


def _has_failed(reply: Any) -> bool:
    return isinstance(reply, Exception) or bool(getattr(reply, "execution_error", None))


def _is_fatal(reply: Any) -> bool:
    return _has_failed(reply) and (isinstance(reply, Exception) or reply.execution_error.fatal)


def _select_first_failure(replies: dict[int, Any]) -> ExecutionResult:
    """Report a terminated process first, since it causes the errors of the ranks that communicate with it."""
    failed_ranks = sorted(
        (rank for rank in replies if _get_error_message(replies[rank])), key=lambda r: not _is_fatal(replies[r])
    )
    for rank in failed_ranks:
        if isinstance(error := replies[rank], Exception):
            raise InputError(f"rank {rank}: {error}") if isinstance(error, InputError) else error
    raising_ranks = [rank for rank in failed_ranks if replies[rank].execution_error]
    stacks = "".join(f"On rank {rank}:\n{replies[rank].execution_error.traceback}\n" for rank in raising_ranks)
    summary = _get_error_message(replies[failed_ranks[0]])
    matching_ranks = ", ".join(
        str(rank) for rank in sorted(failed_ranks) if _get_error_message(replies[rank]) == summary
    )
    return ExecutionResult(execution_error=ExecutionError(f"{summary} (on rank {matching_ranks})", stacks, fatal=True))


class _ObjectStore:
    """Python objects under keys that every rank can read. One thread may use it at a time."""

    def __init__(self) -> None:
        from torch.distributed import PrefixStore, TCPStore

        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.set_timeout(timedelta(days=20))  # ranks wait for as long as the oracle takes
        self._store = PrefixStore(f"verify-llama/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)

    def write(self, key: str, value: Any) -> None:
        data = pickle.dumps(value)
        starts = range(0, len(data), CHUNK_BYTES)
        for index, start in enumerate(starts):
            self._store.set(f"{key}/{index}", data[start : start + CHUNK_BYTES])  # type: ignore[arg-type]
        self._store.set(key, str(len(starts)))

    def has(self, key: str) -> bool:
        return self._store.check([key])

    def get(self, key: str) -> Any:
        return pickle.loads(b"".join(map(self._store.get, self._list_chunk_keys(key))))

    def delete(self, key: str) -> None:
        for name in [*self._list_chunk_keys(key), key]:
            self._store.delete_key(name)

    def _list_chunk_keys(self, key: str) -> list[str]:
        return [f"{key}/{index}" for index in range(int(self._store.get(key)))]

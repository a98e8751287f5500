"""The picklable requests that an executor runs on a subject, and their results.

To add a kind of request, subclass `Request` here and register its handler in subjects/handlers.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verify_llama.contract.limits import Limits

if TYPE_CHECKING:  # the command line starts the subject's process before it imports NumPy
    import numpy as np

    from llama_impl.checkpoint import Checkpoint
    from verify_llama.contract.calls import CallSequence
    from verify_llama.contract.gradients import BackwardCall, Batch
    from verify_llama.contract.ops import OpCall


class Request:
    @property
    def has_default_timeout(self) -> bool:
        """False if the duration depends on the size of the user's checkpoint."""
        return True


@dataclass(frozen=True)
class DescribeRequest(Request):
    """The only request whose reply is a `SubjectInfo` and not an `ExecutionResult`."""


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The arguments of one call to `load`."""

    checkpoint: Checkpoint
    dtype: str
    max_batch: int
    max_len: int
    padded: bool = False  # call PARTS.padded in place of `load`
    key: int | None = None  # consecutive requests with the same key share one loaded model


@dataclass(frozen=True, eq=False)
class ForwardRequest(Request):
    """One result for each sequence: the logits of its checked positions, [row_count, vocab]."""

    model: ModelSpec
    sequences: Sequence[CallSequence]
    trace: bool = False  # also record the activations of the first sequence

    @property
    def has_default_timeout(self) -> bool:
        return self.model.checkpoint.format == "arrays"


@dataclass(frozen=True, eq=False)
class CheckpointRequest(Request):
    """A request whose checkpoint may be a real one, of any size."""

    checkpoint: Checkpoint

    @property
    def has_default_timeout(self) -> bool:
        return self.checkpoint.format == "arrays"


@dataclass(frozen=True, eq=False)
class GreedyRequest(CheckpointRequest):
    """One result: `prompt` followed by `token_count` greedily decoded ids."""

    prompt: Sequence[int]
    token_count: int
    dtype: str


@dataclass(frozen=True, eq=False)
class OpRequest(Request):
    """One result for each call: the op's output, [row_count, width]."""

    checkpoint: Checkpoint
    calls: Sequence[OpCall]
    dtype: str


@dataclass(frozen=True, eq=False)
class BackwardRequest(Request):
    """One result: the op's output and gradients, as `contract.gradients.Outputs`."""

    checkpoint: Checkpoint
    call: BackwardCall
    dtype: str


@dataclass(frozen=True, eq=False)
class TrainRequest(CheckpointRequest):
    """One result for each batch: the loss and gradients of one step, as `contract.gradients.Outputs`."""

    batches: Sequence[Batch]
    dtype: str
    loss_only: bool = False


@dataclass(frozen=True, eq=False)
class QuantizeRequest(CheckpointRequest):
    """One result for each matrix: the values that the subject multiplies by, or None if it does not quantize it."""

    names: Sequence[str]
    dtype: str


@dataclass(frozen=True)
class TokenizeRequest(Request):
    """One result for each text: its token ids."""

    directory: Path
    texts: Sequence[str]


@dataclass(frozen=True, eq=False)
class SamplerCall:
    logits: np.ndarray
    temperature: float
    top_p: float
    top_k: int | None


@dataclass(frozen=True, eq=False)
class SampleRequest(Request):
    """One result for each call: the next token's probabilities, [batch, vocab]."""

    calls: Sequence[SamplerCall]
    dtype: str


@dataclass(frozen=True)
class SubjectInfo:
    limits: Limits
    has_model: bool
    parts: frozenset[str]
    device: str
    versions: dict[str, str]
    probe_filter: tuple[str, ...] = ()  # if not empty, the only probes to run
    timeout_seconds: float | None = None  # replaces the default timeout of one call

    def has_part(self, part: str | None) -> bool:
        """`part` is a field of Parts, or None for `load`."""
        return part in self.parts if part else self.has_model


@dataclass(frozen=True)
class ExecutionError:
    """The subject produced no output: it raised, returned the wrong shape, timed out or crashed."""

    summary: str
    traceback: str = ""
    fatal: bool = False  # its process was terminated
    timed_out: bool = False


@dataclass
class ExecutionResult:
    results: list[Any] = field(default_factory=list)  # one for each input; None where it was not run
    unsupported_reason: str | None = None  # why some inputs were not run
    optional_error: ExecutionError | None = None  # set if that reason is an undeclared exception, which prevents a pass
    execution_error: ExecutionError | None = None  # a finding
    cacheless: bool = False  # `forward` takes no start position
    trace: dict[str, np.ndarray] = field(default_factory=dict)

"""The one loop that makes a subject's forward calls."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from verify_llama.contract.calls import MIN_LOGPROB, CallSequence, Logprobs
from verify_llama.contract.case import Case
from verify_llama.contract.features import is_extrapolation
from verify_llama.contract.limits import Limits
from verify_llama.subjects.arrays import convert_output, join_top_k, select_last_token, select_positions
from verify_llama.subjects.errors import InvalidOutputError, mark_errors_optional

NO_CACHE = "it has no cache"
_START_POSITION_NAME = re.compile(r"(start|pos|position|offset|start_?(pos|position|idx|index))")


@dataclass(frozen=True)
class ForwardModel:
    """A loaded model with a uniform signature: `forward(tokens, start_pos[, padding])`."""

    forward: Callable[..., Any]
    has_cache: bool


class ForwardCall(NamedTuple):
    tokens: np.ndarray  # [batch, n], a copy that the subject may overwrite
    start_pos: int
    batch: slice  # the rows of the sequence's tokens


def bind_forward(forward: Any, limits: Limits) -> ForwardModel:
    """Adapt what `load` returned. It has a cache if it takes a start position and `limits` does not deny it."""
    if not callable(forward):
        raise InvalidOutputError(f"load returned {type(forward).__name__}, not a forward function")
    allows_cache = "cache" not in limits.unsupported
    try:
        parameters = list(inspect.signature(getattr(forward, "forward", forward)).parameters.values())
    except ValueError:  # a compiled extension has no signature
        return ForwardModel(forward, allows_cache)
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    second = positional[1] if len(positional) > 1 else None
    named = next((p for p in parameters[1:] if _START_POSITION_NAME.fullmatch(p.name)), None)
    if second and (second is named or second.default is second.empty):
        return ForwardModel(forward, allows_cache)
    if named:
        return ForwardModel(lambda tokens, start_pos: forward(tokens, **{named.name: start_pos}), allows_cache)
    if not second and any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return ForwardModel(forward, allows_cache)
    # Assuming that there is no cache would leave one unchecked, and assuming the opposite would be a false positive.
    if allows_cache and (unknown := [p.name for p in parameters[1:] if type(p.default) is int and p.default == 0]):
        advice = 'name it start_pos, or declare unsupported=["cache"]'
        raise NotImplementedError(f"cannot tell whether forward's parameter {unknown[0]} is the position: {advice}")
    return ForwardModel(lambda tokens, start_pos: forward(tokens), False)


def iter_forward_calls(sequence: CallSequence, max_batch: int | None = None) -> Iterator[ForwardCall]:
    """Yield the calls that deliver `sequence`, for `max_batch` of its rows at a time."""
    step = max_batch or len(sequence.tokens)
    for first_row in range(0, len(sequence.tokens), step):
        batch = slice(first_row, first_row + step)
        for start, end in sequence.spans:
            yield ForwardCall(sequence.tokens[batch, start:end].copy(), start, batch)


def run_forward_calls(
    model: ForwardModel, sequence: CallSequence, case: Case, limits: Limits, heartbeat: Callable[[], None]
) -> np.ndarray | Logprobs:
    """Return the checked rows and ids of the logits, or of the log-probabilities. Nothing else is kept."""
    if not model.has_cache and len(sequence.chunk_sizes) > 1:
        raise NotImplementedError(NO_CACHE)
    if "extrapolation" in limits.unsupported and is_extrapolation(case.config, sequence.length):
        raise NotImplementedError("extrapolation is declared unsupported")
    positions, vocab_size = sequence.checked_positions, case.config.vocab_size
    padding = np.array(sequence.padding or [0] * len(sequence.tokens))
    outputs, is_finite, is_top_k = np.zeros(0), True, False
    for tokens, start, batch in iter_forward_calls(sequence, case.max_batch):
        heartbeat()
        end = start + tokens.shape[1]
        with mark_errors_optional(is_extrapolation(case.config, end)):
            if start and sequence.draft_length:
                _run_draft_calls(model, sequence, batch, start, limits)
            if sequence.is_ragged:
                output = model.forward(tokens, np.where(start < padding[batch], start, start - padding[batch]))
            else:
                output = model.forward(tokens, start, *[padding[batch].copy()] * (sequence.padding is not None))
        shape, first = (*tokens.shape, vocab_size), end - 1 if limits.last_token_only else start
        if limits.logprobs or limits.last_token_only:
            output, is_top_k = _convert_call_output(output, shape, limits)
            shape = output.shape
        low, high = np.searchsorted(positions, [first, end])
        values, is_row_finite = select_positions(output, shape, positions[low:high] - first)
        is_finite &= bool(is_row_finite[np.arange(first, end) >= padding[batch, None]].all())
        values = values if is_top_k or sequence.checked_ids is None else values[..., sequence.checked_ids]
        outputs = outputs if outputs.size else np.zeros((len(padding), len(positions), values.shape[-1]), np.float32)
        if values.shape[-1] != outputs.shape[-1]:
            raise InvalidOutputError("returned a different number of log-probabilities than in the previous call")
        outputs[batch, low:high] = values
    rows = outputs[positions >= padding[:, None]]
    if not is_finite and np.isfinite(rows).all():  # NaN fails at any position except padding, checked or not
        rows[-1, -1] = np.nan
    if is_top_k:
        ids, rows = np.split(rows, 2, axis=-1)
        return Logprobs(ids.astype(np.int64), rows, is_top_k=True)
    return Logprobs.from_rows(rows, sequence.checked_ids) if limits.logprobs else rows


def _run_draft_calls(model: ForwardModel, sequence: CallSequence, batch: slice, start_pos: int, limits: Limits) -> None:
    """As in speculative decoding: the last accepted token again, then tokens that the next call rejects."""
    first = max(start_pos - 1, 1)
    tokens = sequence.tokens[batch, first : start_pos + sequence.draft_length].copy()
    tokens[:, start_pos - first :] = sequence.tokens[batch, : tokens.shape[1] - (start_pos - first)]
    step = 1 if "chunks" in limits.unsupported else limits.max_chunk or tokens.shape[1]
    for offset in range(0, tokens.shape[1], step):
        model.forward(tokens[:, offset : offset + step].copy(), first + offset)


def _convert_call_output(output: Any, shape: tuple[int, ...], limits: Limits) -> tuple[np.ndarray, bool]:
    """Return [batch, n or 1, width], and whether its rows are top-k ids followed by their log-probabilities."""
    is_top_k = limits.logprobs and isinstance(output, tuple) and len(output) == 2
    if is_top_k:
        output = join_top_k(output, shape[-1])
        shape = (*shape[:-1], output.shape[-1])
    values = select_last_token(output, shape)[:, None] if limits.last_token_only else convert_output(output, shape)
    return values.clip(MIN_LOGPROB) if limits.logprobs else values, is_top_k


def decode_greedily(
    model: ForwardModel,
    prompt: Sequence[int],
    token_count: int,
    case: Case,
    limits: Limits,
    heartbeat: Callable[[], None],
) -> list[int]:
    """Return `prompt` and the next `token_count` ids. Without a cache, each step recomputes the sequence."""
    tokens, cached_count = list(prompt), 0
    for _ in range(token_count):
        pending = CallSequence.from_tokens(np.array([tokens[cached_count:]])).adapt_to_limits(limits)[0]
        if len(tokens) > (limits.max_len or len(tokens)):
            raise NotImplementedError(f"greedy decoding needs more than max_len={limits.max_len} tokens")
        if not model.has_cache and len(pending.chunk_sizes) > 1:
            raise NotImplementedError(NO_CACHE)
        for call in iter_forward_calls(pending):
            heartbeat()
            output = model.forward(call.tokens, cached_count + call.start_pos)
        cached_count = len(tokens) * model.has_cache
        values, is_top_k = _convert_call_output(output, (*call.tokens.shape, case.config.vocab_size), limits)
        ids, values = np.split(values[0, -1], 2) if is_top_k else (np.arange(values.shape[-1]), values[0, -1])
        tokens.append(int(ids[values.argmax()]))
    return tokens

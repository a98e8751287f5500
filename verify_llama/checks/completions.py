"""Runs a probe on a server: as prompts that it scores, as prefixes of those, or as prompts that it continues."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from oracles import Precision
from verify_llama.checks.model import compare_execution
from verify_llama.checks.results import CheckResults
from verify_llama.contract.calls import CallSequence, Logprobs
from verify_llama.contract.completions import Completion, CompletionRequest
from verify_llama.contract.requests import ExecutionResult
from verify_llama.probes.probe import Probe
from verify_llama.report.model import BLOCKS
from verify_llama.subjects.server.connection import ServerError
from verify_llama.subjects.server.protocols import Server

# A server that does not score prompts gets one request for each checked row, and prefills each from the start.
PREFIX_ROW_COUNT, MAX_PREFIX_TOKENS = 12, 2048
MIN_STEP_COUNT, MAX_STEP_COUNT = 12, 24


def score_sequence(server: Server, sequence: CallSequence, row_count: int = PREFIX_ROW_COUNT) -> list[CallSequence]:
    """Prefill the tokens of `sequence`. Return what the server computed, with its log-probabilities."""
    positions = sequence.checked_positions
    if server.scores_prompts:
        completions = [server.complete(CompletionRequest(row, scores_prompt=True)) for row in sequence.tokens]
        return [replace(join_completions(server, completions, (), positions), masked_token=sequence.masked_token)]
    count = max(min(row_count // len(sequence.tokens), MAX_PREFIX_TOKENS // sequence.tokens.size), 2)
    prefixes = []
    for position in positions[np.unique(np.linspace(0, len(positions) - 1, count).round().astype(int))]:
        completions = [server.complete(CompletionRequest(row[: position + 1])) for row in sequence.tokens]
        prefixes.append(replace(join_completions(server, completions), masked_token=sequence.masked_token))
    return prefixes


def continue_sequence(server: Server, sequence: CallSequence, max_len: int) -> CallSequence:
    """Replace the end of `sequence` with generated tokens, since only those run the server's decode step."""
    prompt_length = max(sequence.chunk_sizes[0], sequence.length - MAX_STEP_COUNT)
    step_count = min(max(sequence.length - prompt_length, MIN_STEP_COUNT), max_len - prompt_length)
    completions = []
    for row in sequence.tokens:
        request = CompletionRequest(row[:prompt_length], step_count + 1, allowed_ids=np.unique(row[-step_count:]))
        completions.append(server.complete(request))
    return join_completions(server, completions, [prompt_length])


def join_completions(
    server: Server,
    completions: Sequence[Completion],
    prompt_chunks: Sequence[int] = (),
    positions: np.ndarray | None = None,
) -> CallSequence:
    """One batch, as long as the shortest completion. The tokens after `prompt_chunks` were single steps."""
    if any(completion.ids.shape[1] != server.top_k for completion in completions):
        raise ServerError(f"{server.connection.url}: the number of top log-probabilities varies between replies")
    length, first = min(len(completion.tokens) for completion in completions), completions[0].first_position
    positions = np.arange(first, length) if positions is None else positions
    chunk_sizes = [*prompt_chunks, *[1] * length] if prompt_chunks else ()
    sequence = CallSequence.from_tokens(
        np.stack([completion.tokens[:length] for completion in completions]), chunk_sizes, positions
    )
    ids = np.concatenate([completion.ids[positions - first] for completion in completions])
    values = np.concatenate([completion.values[positions - first] for completion in completions])
    return replace(sequence, logprobs=Logprobs(ids, values, is_top_k=True))


def replace_sequences(probe: Probe, sequences: Sequence[CallSequence]) -> Probe:
    """`probe` with the sequences that a server ran. A token that `probe` does not have may activate any weight."""
    own_tokens = np.concatenate([sequence.tokens.ravel() for sequence in probe.call_sequences])
    if all(np.isin(sequence.tokens, own_tokens).all() for sequence in sequences):
        return replace(probe, requests=sequences)
    return replace(probe, requests=sequences, active_components=frozenset(BLOCKS), isolates_layers=False)


def run_probe_on_server(server: Server, probe: Probe, max_len: int) -> Probe:
    """Return `probe`, which has one call sequence, as the server ran it."""
    (sequence,) = probe.call_sequences
    has_steps = len(sequence.chunk_sizes) > 1 and sequence.chunk_sizes[-1] == 1 and sequence.masked_token is None
    # Unrestricted tokens isolate no component, so they are generated only where decoding is the probe's subject.
    is_about_decoding = probe.component in ("kv_cache", None) or "cache" in probe.required_features
    if has_steps and (server.can_restrict_ids or is_about_decoding):
        return replace_sequences(probe, [continue_sequence(server, sequence, max_len)])
    row_count = sequence.tokens.size if probe.name == "head" else PREFIX_ROW_COUNT  # it has the special token ids
    return replace_sequences(probe, score_sequence(server, sequence, row_count))


def compare_replies(probe: Probe, precision: Precision) -> CheckResults:
    """Judge the log-probabilities that the sequences of `probe` hold."""
    return compare_execution(
        probe, precision, ExecutionResult([sequence.logprobs for sequence in probe.call_sequences])
    )


@contextmanager
def keep_failures_on_error(results: CheckResults) -> Iterator[None]:
    """A server's error ends the block. It is raised only if `results` has no failure to report yet."""
    try:
        yield
    except ServerError as error:
        if all(check.passed for check in results.checks):
            raise
        results.skip("the remaining checks", str(error))

"""The checks of a server that holds a probe checkpoint, and of one that holds a real checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.tokenizer import find_tokenizer
from oracles import Precision, Rounding
from verify_llama.checks.checkpoint import build_checkpoint_probe, compare_checkpoint, require_tokens, sample_tokens
from verify_llama.checks.completions import compare_replies, keep_failures_on_error, run_probe_on_server, score_sequence
from verify_llama.checks.engine import ENGINE_CHECK, check_engine
from verify_llama.checks.findings import build_finding
from verify_llama.checks.results import CheckResults
from verify_llama.checks.tokenizer import CHECKPOINT_CHECK, check_token_ids
from verify_llama.contract.calls import CallSequence, Logprobs
from verify_llama.contract.limits import CAPABILITIES, Limits
from verify_llama.contract.requests import ExecutionResult, TokenizeRequest
from verify_llama.diagnosis.attribution import Fault, attribute_failures
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.diagnosis.search import find_cause
from verify_llama.numerics.tolerance import get_precision
from verify_llama.probes.engine import build_packed_cases, build_scenarios
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.probe import Probe
from verify_llama.probes.registry import BASIC_PROBE_NAMES
from verify_llama.probes.tokenizer_fixtures import SAMPLE_TEXT
from verify_llama.progress import track_progress
from verify_llama.subjects.server.connection import ServerError
from verify_llama.subjects.server.protocols import Server, build_other_model_error

# The oracle's mean percentile of the server's top tokens is near 1 for the same weights, and 0.5 for unrelated ones.
MIN_RELATED_PERCENTILE = 0.75
TEXT_ROW_COUNT = 16
ID_OFFSETS = (0, 1, -1)  # token ids that are off by one are a fault, not another model
UNRELATED_ERROR = 0.1  # a smaller relative error shows that the weights are the same
QUANTIZED_CACHE_HINTS = {
    name: f"""a KV cache in {name}. If that is intended, pass --limits '{{"cache_dtype": "{name}"}}'."""
    for name in ("int8", "float8_e4m3fn")
} | {"float8_e5m2": "a KV cache with 4-bit integers or in float8_e5m2. Check the server with a finer cache."}
FINE_TUNE_HINT = (
    "A server that holds a fine-tuned or quantized copy of this checkpoint fails in the same way. "
    "To locate a fault, serve a probe checkpoint."
)


@dataclass(frozen=True)
class ServerSession:
    server: Server
    dtype: str
    limits: Limits  # with max_len set
    seed: int
    build_command: Callable[..., str]
    selection: str | None = None  # the value of --probe
    was_launched: bool = False  # the harness gave it the checkpoint, so it holds no other model

    @property
    def precision(self) -> Precision:
        return get_precision(self.dtype, self.limits)

    @property
    def max_len(self) -> int:
        assert self.limits.max_len
        return self.limits.max_len

    def is_selected(self, name: str) -> bool:
        return self.selection in (None, name)


def check_packed_server(session: ServerSession, plan: PackedPlan) -> CheckResults:
    results, names = CheckResults(), list(filter(session.is_selected, plan.get_names(None)))
    with keep_failures_on_error(results):
        for probe in map(plan.get_probe, track_progress(names, "probing", "probe")):
            if session.dtype not in probe.dtypes:
                continue
            if len(probe.requests) > 1 or probe.required_features & {"chunks", *CAPABILITIES}:
                results.skip(probe.name, "a client cannot choose the shapes of the server's forward calls")
            elif reason := probe.get_skip_reason(session.limits):
                results.skip(probe.name, reason)
            else:
                results.extend(
                    compare_replies(run_probe_on_server(session.server, probe, session.max_len), session.precision)
                )
                if probe.name == "head" and results.probe_results:
                    _require_same_model(session, results.probe_results[0])
        if session.is_selected(ENGINE_CHECK):
            cases = build_packed_cases(plan, create_rng(session.seed, ENGINE_CHECK))
            results.extend(
                check_engine(session.server, cases, session.precision, session.build_command(probe=ENGINE_CHECK))
            )
    for index, fault in enumerate(attribute_failures(results.probe_results, name_causes=session.selection is None)):
        example = fault.primary_result
        fault.hint = (fault.hint or _build_cache_hint(fault) or "").replace("LIMITS", "--limits") or None
        command = session.build_command(probe=example.probe.name if example.probe.name in names else ENGINE_CHECK)
        results.findings.insert(index, build_finding(fault, example, command))
    for name, reason in plan.list_omissions().items():
        results.skip(name, reason)
    results.inconclusive_reasons += results.list_missing_checks(BASIC_PROBE_NAMES)
    return results


def _build_cache_hint(fault: Fault) -> str | None:
    """A quantized cache is an option of every server, and prefill reads it too, so it appears in attention."""
    result = fault.primary_result
    if fault.hypothesis or fault.block not in ("attention", "kv_cache") or result.comparison.problem:
        return None
    for cache_dtype, advice in QUANTIZED_CACHE_HINTS.items():
        precision = replace(result.precision, cache_dtype=cache_dtype)
        if all(not ProbeResult(r.probe, precision, r.actual).comparison.failed for r in fault.shown_by[:4]):
            return f"The errors are the size of {advice}"
    return None


def check_real_server(session: ServerSession, checkpoint: Checkpoint) -> CheckResults:
    results, server = CheckResults(), session.server
    tokens, is_text = sample_tokens(checkpoint, session.seed)
    if not is_text:  # a GGUF file's tokenizer is not read, but the server has it
        with suppress(ServerError):
            if ids := server.tokenize(SAMPLE_TEXT)[: tokens.size]:
                tokens, is_text = require_tokens(np.array([ids]), checkpoint, server.connection.url), True
    tokens = tokens[:, : session.max_len]
    if not is_text:
        results.skip("real text", "the checkpoint has no tokenizer, so it ran on random ids")
    probe = build_checkpoint_probe(
        checkpoint, [CallSequence.from_tokens(tokens)], "real text" if is_text else "random ids"
    )
    with keep_failures_on_error(results):
        if session.is_selected("checkpoint"):
            results.extend(_check_text(session, probe))
        if session.is_selected(ENGINE_CHECK):
            results.extend(_check_engine_on_text(session, probe, results))
        if session.is_selected("tokenizer"):
            results.prepend_findings(_check_tokenization(session, checkpoint))
    return results


def _check_engine_on_text(session: ServerSession, probe: Probe, text_results: CheckResults) -> CheckResults:
    rng, tokens = create_rng(session.seed, ENGINE_CHECK), probe.call_sequences[0].tokens[0]

    def draw_tokens(count: int) -> np.ndarray:
        return tokens.take(rng.integers(len(tokens)) + np.arange(count), mode="wrap")

    scenarios = build_scenarios(draw_tokens, None, session.max_len, is_reduced=True)
    cases = [(replace(probe, name=scenario.name, description=scenario.description), scenario) for scenario in scenarios]
    command = session.build_command(probe=ENGINE_CHECK)
    results = check_engine(session.server, cases, session.precision, command)
    failures = [result for result in results.probe_results if result.comparison.failed]
    if failures and text_results.findings:
        text_results.findings[0].shown_by += [result.probe.name for result in failures]
    elif failures:
        max_ratio = failures[0].comparison.ratio / 4
        is_decoding = any(result.comparison.ratio < max_ratio for result in text_results.probe_results)
        hint = "Prefill is correct; cached decoding is not." if is_decoding else FINE_TUNE_HINT
        fault = Fault("kv_cache" if is_decoding else None, failures[0], shown_by=failures, hint=hint)
        results.findings.insert(0, build_finding(fault, failures[0], command))
    return results


def _check_text(session: ServerSession, probe: Probe) -> CheckResults:
    server, (text,) = session.server, probe.call_sequences
    sequences = score_sequence(server, text, TEXT_ROW_COUNT)
    # A pass over real weights is slow, and the prefixes of a text can share one.
    reported = [sequence.logprobs for sequence in sequences if sequence.logprobs]
    logprobs = Logprobs(np.vstack([row.ids for row in reported]), np.vstack([row.values for row in reported]), True)
    positions = np.concatenate([sequence.checked_positions for sequence in sequences])
    probe = replace(probe, requests=[replace(text, checked_positions=positions, logprobs=logprobs)])
    compared = compare_replies(probe, session.precision)
    if not compared.probe_results:
        compared.inconclusive_reasons.append("the checkpoint could not be checked")
        return compared
    _require_same_model(session, compared.probe_results[0])
    results = compare_checkpoint(
        probe, session.precision, lambda: compared, {}, session.build_command(probe="checkpoint")
    )
    for finding in results.findings:
        finding.hint = finding.hint if finding.block else FINE_TUNE_HINT
    return results


def _check_tokenization(session: ServerSession, checkpoint: Checkpoint) -> CheckResults:
    def tokenize(request: TokenizeRequest) -> ExecutionResult:
        try:
            return ExecutionResult(list(map(session.server.tokenize, request.texts)))
        except ServerError as error:
            if error.status not in (404, 405, 501):
                raise
            return ExecutionResult(unsupported_reason="the server has no /tokenize")

    results, command = CheckResults(), session.build_command(probe="tokenizer")
    description = "the checkpoint's tokenizer"
    if (path := find_tokenizer(checkpoint.path)) is None:
        results.skip(CHECKPOINT_CHECK, "the checkpoint has no tokenizer.json or tokenizer.model")
    elif failure := check_token_ids(tokenize, session.seed, results, CHECKPOINT_CHECK, description, path, command):
        results.findings.append(replace(failure[1], shown_by=[CHECKPOINT_CHECK]))
    return results


def _require_same_model(session: ServerSession, result: ProbeResult) -> None:
    """Raise if no row of `result` has anything in common with the oracle's, and no known fault explains that."""
    comparison, sequences = result.comparison, result.probe.call_sequences
    if session.was_launched or not comparison.failed or comparison.problem or comparison.observed < UNRELATED_ERROR:
        return
    reported = [sequence.logprobs for sequence in sequences if sequence.logprobs]
    if comparison.by_row.min() <= 1:  # such as position 0, under a fault of attention
        return
    if not any(np.ptp(logprobs.values, axis=-1).any() for logprobs in reported):  # no model's output is uniform
        return
    ids, vocab_size = np.concatenate([logprobs.ids for logprobs in reported]), session.server.config.vocab_size
    for input_offset in ID_OFFSETS:
        shifted = [
            replace(sequence, tokens=(sequence.tokens + input_offset) % vocab_size, logprobs=None, checked_ids=None)
            for sequence in sequences
        ]
        logits = replace(result.probe, requests=shifted, active_components=frozenset()).compute(Rounding())
        for output_offset in ID_OFFSETS:
            pairs = zip(logits, (ids + output_offset) % vocab_size, strict=True)
            if np.mean([np.mean(row < row[row_ids, None]) for row, row_ids in pairs]) > MIN_RELATED_PERCENTILE:
                return
    if result.probe.kind == "checkpoint" or not find_cause(result, [result], ()):  # too slow on real weights
        evidence = "its most probable tokens are unrelated to the checkpoint's"
        advice = "if it does hold this checkpoint, check it with --serve"
        raise build_other_model_error(session.server.connection, f"{evidence}; {advice}")

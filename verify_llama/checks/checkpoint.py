"""Parity on a real checkpoint: the logits of prefill and of cached decoding, then each layer's activations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import EMBEDDING
from llama_impl.errors import InputError
from llama_impl.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from oracles import Precision
from oracles.products import run_together
from verify_llama.checks.findings import build_finding
from verify_llama.checks.model import compare_execution
from verify_llama.checks.results import ILL_CONDITIONED, CheckResults
from verify_llama.checks.session import Session
from verify_llama.contract.calls import CallSequence
from verify_llama.diagnosis.activations import ActivationParity, get_activation_kind, get_layer_index
from verify_llama.diagnosis.attribution import Fault
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.diagnosis.search import find_cause
from verify_llama.numerics.reference import use_oracle_device
from verify_llama.numerics.tolerance import Comparison
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.probe import Probe
from verify_llama.probes.tokenizer_fixtures import SAMPLE_TEXT
from verify_llama.report.model import BLOCKS

TOKEN_COUNT = 128
DECODE_CHUNK_SIZES = (*[1] * 6, 5, *[1] * 6)
ACTIVATIONS = "activations"  # the name under which a skipped per-layer comparison is listed
# An activation with this relative error and correct logits is rescaled or permuted by design.
CONVENTION_MISMATCH_ERROR = 0.2
# Above this size, trying every known fault on the whole model would take minutes.
MAX_SEARCH_WEIGHT_COUNT = 5_000_000


def load_checkpoint_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    file = find_tokenizer(checkpoint.path)
    return load_tokenizer(file) if file else None


def require_tokens(tokens: np.ndarray, checkpoint: Checkpoint, origin: object) -> np.ndarray:
    is_out_of_range = (tokens < 0) | (tokens >= checkpoint.config.vocab_size)
    if is_out_of_range.any():
        rows = f"{checkpoint.get_stored_name(EMBEDDING)} has {checkpoint.config.vocab_size} rows"
        raise InputError(f"{origin}: token id {tokens[is_out_of_range][0]} is out of range: {rows}")
    return tokens.astype(np.int64)


def sample_tokens(checkpoint: Checkpoint, seed: int = 0) -> tuple[np.ndarray, bool]:
    """Return [1, n] ids, and whether they encode text: without a tokenizer they are random."""
    config, tokenizer = checkpoint.config, load_checkpoint_tokenizer(checkpoint)
    length = min(TOKEN_COUNT, config.max_position_embeddings)
    if tokenizer is None:
        return create_rng(seed, "checkpoint").integers(0, config.vocab_size, (1, length)), False
    ids = np.array([tokenizer.encode(SAMPLE_TEXT)[:length]])
    return require_tokens(ids, checkpoint, find_tokenizer(checkpoint.path)), True


def build_decode_sequence(tokens: np.ndarray) -> CallSequence:
    """A prefill, then single tokens and one chunk on the cache."""
    return CallSequence.from_tokens(tokens, [max(tokens.shape[1] - sum(DECODE_CHUNK_SIZES), 1), *DECODE_CHUNK_SIZES])


def build_checkpoint_probe(checkpoint: Checkpoint, sequences: Sequence[CallSequence], description: str = "") -> Probe:
    return Probe("checkpoint", description, None, checkpoint, sequences, kind="checkpoint")


def compare_greedy_tokens(
    checkpoint: Checkpoint, prompt_length: int, tokens: Sequence[int], precision: Precision
) -> Comparison:
    """Check that each generated token is the oracle's argmax, or ties with it within the tolerance."""
    chunk_sizes, positions = [prompt_length, *[1] * len(tokens)], np.arange(prompt_length - 1, len(tokens))
    sequence = CallSequence.from_tokens(np.array([tokens[:-1]]), chunk_sizes, positions)
    reference = build_checkpoint_probe(checkpoint, [sequence]).get_reference(precision)
    # The smallest error that explains each choice moves the best logit and the chosen logit to their midpoint.
    rows, chosen = np.arange(len(sequence.checked_positions)), list(tokens[prompt_length:])
    midpoint = (reference.expected.max(-1) + reference.expected[rows, chosen]) / 2
    nearest = np.minimum(reference.expected, midpoint[:, None])
    nearest[rows, chosen] = midpoint
    return reference.compare_output(nearest)


def check_checkpoint(session: Session, checkpoint: Checkpoint, source: str) -> CheckResults:
    results = CheckResults()
    tokens, is_text = sample_tokens(checkpoint, session.seed)
    tokens = tokens[:, : session.limits.max_len]
    if not is_text:
        results.skip("real text", "the checkpoint has no tokenizer, so it ran on random ids")
    sequences = [CallSequence.from_tokens(tokens)]
    sequences += [build_decode_sequence(tokens)] * ("cache" not in session.limits.unsupported)
    description = f"{tokens.shape[1]} {'tokens of text' if is_text else 'random ids'}"
    probe = build_checkpoint_probe(checkpoint, sequences, description).adapt_to_limits(session.limits)
    if reason := probe.get_skip_reason(session.limits) if session.info.has_model else "the subject has no load()":
        results.skip("checkpoint", reason)
    else:
        probe = session.apply_quantizer(probe)
        execution = session.run_probe(probe, trace=True)
        trace, prefill_logits = dict(execution.trace), next(iter(execution.results), None)
        if "norm" in trace and isinstance(prefill_logits, np.ndarray) and len(prefill_logits) == tokens.shape[1]:
            trace["logits"] = prefill_logits[None]
        compare_logits = partial(compare_execution, probe, session.precision, execution)
        command = session.build_command(ckpt=source, probe="checkpoint")
        with use_oracle_device(session.info.device):
            results.extend(compare_checkpoint(probe, session.precision, compare_logits, trace, command))
        if results.probe_results and not trace and not execution.execution_error:
            results.skip(ACTIVATIONS, "its norm modules could not be found, so only logits were compared")
    if not results.probe_results:
        results.inconclusive_reasons.insert(0, "the checkpoint could not be checked")
    return results


def compare_checkpoint(
    probe: Probe,
    precision: Precision,
    compare_logits: Callable[[], CheckResults],
    trace: Mapping[str, np.ndarray],
    command: str,
) -> CheckResults:
    """Compare the logits and each activation in `trace` in one pass over the weights, and locate their faults."""

    def compare_activations() -> ActivationParity | None:
        tokens = probe.call_sequences[0].tokens
        return ActivationParity(probe.checkpoint, tokens, trace, precision) if set(trace) - {"logits"} else None

    results, parity = run_together([compare_logits, compare_activations])
    if results.probe_results:
        results.extend(_diagnose_checkpoint(results.probe_results[0], parity, command))
    return results


def _diagnose_checkpoint(logits_result: ProbeResult, parity: ActivationParity | None, command: str) -> CheckResults:
    results, faults, probe = CheckResults(), [], logits_result.probe
    if parity:
        mismatched_layers = {
            get_layer_index(name)
            for name, comparison in parity.comparisons.items()
            if comparison.observed > CONVENTION_MISMATCH_ERROR and comparison.failed
        }
        layer_count = probe.checkpoint.config.num_hidden_layers
        if not logits_result.comparison.failed and len(mismatched_layers) > max(1, layer_count / 2):
            results.skip(ACTIVATIONS, "its logits are correct, but its activations follow another convention")
        else:
            for name, comparison in parity.comparisons.items():
                if comparison.ill_conditioned:
                    results.skip(name, ILL_CONDITIONED)
                    continue
                check = results.record_comparison(name, "checkpoint", "given the subject's own input", comparison)
                check.layer, check.stage = get_layer_index(name), get_activation_kind(name)
            faults = parity.find_faults()
            results.probe_results += parity.get_passed_results()  # they count towards sensitivity
    if not faults and logits_result.comparison.failed:
        faults = [_diagnose_logits(logits_result)]
    results.findings = [build_finding(fault, fault.primary_result, command) for fault in faults]
    return results


def _diagnose_logits(result: ProbeResult) -> Fault:
    if result.actual is None:
        return Fault(None, result, shown_by=[result])
    is_searchable = sum(map(np.prod, result.probe.checkpoint.shapes.values())) <= MAX_SEARCH_WEIGHT_COUNT
    if is_searchable and (hypothesis := find_cause(result, [result], (), blocks=set(BLOCKS))):
        return Fault(hypothesis.fault.block, result, hypothesis, shown_by=[result])
    first, last, row_errors = result.probe.call_sequences[0], result.probe.call_sequences[-1], result.comparison.by_row
    has_prefill_and_decode = len(first.chunk_sizes) == 1 < len(last.chunk_sizes) and row_errors.size
    if has_prefill_and_decode and row_errors[: len(first.get_row_indices())].max() < row_errors.max() / 4:
        return Fault("kv_cache", result, shown_by=[result], hint="Prefill is correct; cached decoding is not.")
    return Fault(None, result, shown_by=[result], hint="Logits alone do not locate it; activations or probes would.")

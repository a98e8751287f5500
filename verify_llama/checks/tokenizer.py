"""Checks the tokenizer in PARTS against the reference encoder, on built-in tokenizers and on the checkpoint's."""

import tempfile
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path

from llama_impl.checkpoint import Checkpoint
from llama_impl.errors import translate_read_errors
from llama_impl.tokenizer import find_tokenizer, load_tokenizer
from oracles.tokenizer import build_reference_encoder
from verify_llama.checks.findings import build_error_finding
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import Session
from verify_llama.contract.requests import ExecutionResult, TokenizeRequest
from verify_llama.diagnosis.catalog.tokenizer import TOKENIZER_FAULTS
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.tokenizer_fixtures import (
    EDGE_CASE_TEXTS,
    TOKENIZER_FIXTURES,
    build_added_token_texts,
    build_vocabulary_texts,
)
from verify_llama.report.model import Check, Finding

CHECKPOINT_CHECK = "tokenizer-checkpoint"


def check_tokenizer(session: Session, checkpoint: Checkpoint | None, source: str | None) -> CheckResults:
    results, command = CheckResults(), session.build_command(probe="tokenizer", ckpt=source)
    findings: dict[object, Finding] = {}
    execute = session.executor.execute
    with tempfile.TemporaryDirectory() as temporary_directory:
        cases = {}
        for name, (description, write_tokenizer) in TOKENIZER_FIXTURES.items():
            (directory := Path(temporary_directory, name)).mkdir()
            write_tokenizer(directory)
            cases[f"tokenizer-{name}"] = description, find_tokenizer(directory)
        if checkpoint:
            cases[CHECKPOINT_CHECK] = "the checkpoint's tokenizer", find_tokenizer(checkpoint.path)
        for name, (description, path) in cases.items():
            if path is None:
                results.skip(name, "the checkpoint has no tokenizer.json or tokenizer.model")
            elif failure := check_token_ids(execute, session.seed, results, name, description, path, command):
                symptom, finding = failure
                findings.setdefault(symptom, finding).shown_by.append(name)
    results.findings = list(findings.values())
    if results.checks:
        results.checked_features.append("tokenizer")
    elif not session.info.has_model:
        results.inconclusive_reasons.append("its tokenizer could read none of the files")
    return results


def _build_texts(path: Path, seed: int) -> list[str]:
    with translate_read_errors(path, "a tokenizer"):
        tokenizer = load_tokenizer(path)
        vocabulary = tokenizer.build_vocabulary()
    texts = [*EDGE_CASE_TEXTS, *build_vocabulary_texts(vocabulary, create_rng(seed, "tokenizer"))]
    if path.suffix == ".json":
        return texts + build_added_token_texts(vocabulary)
    # Only tokenizer.json specifies how the text after an added token starts.
    return texts + [f"one{token}" for token in tokenizer.settings.added_tokens]


def check_token_ids(
    execute: Callable[[TokenizeRequest], ExecutionResult],
    seed: int,
    results: CheckResults,
    name: str,
    description: str,
    path: Path,
    command: str,
) -> tuple[object, Finding] | None:
    """Record one check. On failure, return its finding and a key that is equal for the same symptom."""
    texts = _build_texts(path, seed)
    try:
        expected = list(map(build_reference_encoder(path), texts))
    except NotImplementedError as error:
        results.skip(name, f"the reference encoder does not implement {error}")
        return None
    execution = execute(TokenizeRequest(path.parent, texts))
    if execution.unsupported_reason:
        results.record_unsupported(name, execution)
        return None
    passed = not execution.execution_error and execution.results == expected
    results.checks.append(Check(name, "tokenizer", description, passed, None))
    if passed:
        return None
    finding = build_error_finding("tokenizer", name, command, execution)
    finding.about = description
    if execution.execution_error:
        return finding.problem, finding
    mismatches = [row for row in zip(texts, execution.results, expected, strict=True) if row[1] != row[2]]
    text, actual_ids, expected_ids = mismatches[0]
    index = next(i for i, (x, y) in enumerate(zip_longest(actual_ids, expected_ids)) if x != y)
    actual_ids, expected_ids = actual_ids[index : index + 5], expected_ids[index : index + 5]
    finding.problem = f"from token {index} of {text[:40]!r} it gives {actual_ids}, not {expected_ids}"
    finding.hint = f"{len(mismatches)} of {len(texts)} texts differ."
    for fault in TOKENIZER_FAULTS:
        if all(expected) and execution.results == list(map(fault.apply, expected)):
            if len({ids[0] for ids in expected}) == 1:  # the tokenizer has a BOS token
                finding.cause, finding.fix = fault.description, fault.fix
            return fault.name, finding
    return (name if name == CHECKPOINT_CHECK else text), finding

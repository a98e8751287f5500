"""The subject and the oracle on the same text: on --llama-ckpt, or on a generated model of each kind."""

import numpy as np
import pytest

from llama_impl.checkpoint import open_checkpoint
from verify_llama.checks.checkpoint import check_checkpoint, compare_greedy_tokens, sample_tokens
from verify_llama.checks.results import CheckResults
from verify_llama.checks.sensitivity import explain_insensitivity
from verify_llama.contract.features import get_optional_features
from verify_llama.contract.requests import GreedyRequest
from verify_llama.probes.family_fixtures import FAMILY_KEYS, write_family_checkpoint
from verify_llama.probes.fixtures import VARIANTS, write_variant
from verify_llama.pytest_plugin import create_executor
from verify_llama.pytest_plugin.assertions import exit_on_input_error

PROMPT_LENGTH, NEW_TOKEN_COUNT = 12, 16
GENERATED_PREFIX = "verify-llama-generated-"


def select_families(config):
    """An adapter that was written for LLaMA ignores model_type, so it gets other families only on request."""
    if not (requested := config.getoption("llama_families")):
        is_builtin = (config.getoption("llama_impl") or "llama_impl").partition(":")[0] in (
            "llama_impl",
            "transformers",
        )
        return list(FAMILY_KEYS) * is_builtin
    if unknown := [name for name in requested.split(",") if name not in FAMILY_KEYS]:
        raise pytest.UsageError(f"--llama-families has {unknown[0]!r}; choose from {', '.join(FAMILY_KEYS)}")
    return requested.split(",")


def pytest_generate_tests(metafunc):
    sources = ["ckpt"] if metafunc.config.getoption("llama_ckpt") else [*VARIANTS, *select_families(metafunc.config)]
    metafunc.parametrize("checkpoint", sources, indirect=True, scope="module")


@pytest.fixture(scope="module")
def checkpoint(request, tmp_path_factory):
    with exit_on_input_error():
        if not (source := request.config.getoption("llama_ckpt")):
            limits = create_executor(request.config).definition.limits
            name, directory = request.param, tmp_path_factory.mktemp(GENERATED_PREFIX + request.param)
            source = (
                write_variant(name, directory, limits) if name in VARIANTS else write_family_checkpoint(name, directory)
            )
        checkpoint = open_checkpoint(source)
        sample_tokens(checkpoint)
        checkpoint.require_finite()
    return checkpoint


def test_logits_and_blocks(llama_checker, checkpoint):
    """Prefill and cached decoding, then each component on the subject's own input."""
    llama_checker.require_part(None)
    results = check_checkpoint(llama_checker.session, checkpoint, str(checkpoint.path))
    is_generated = checkpoint.path.name.startswith(GENERATED_PREFIX)
    if (
        not results.checks
        and is_generated
        and (get_optional_features(checkpoint.config) or checkpoint.config.family_fields)
    ):
        results.inconclusive_reasons.clear()  # the subject need not support every option of the generated models
    llama_checker.assert_results_pass(results)
    if reason := explain_insensitivity(results.probe_results):
        (pytest.skip if is_generated else pytest.fail)(f"not checked: {reason}")


def test_greedy_text_differs_only_at_a_tie(llama_checker, checkpoint):
    llama_checker.require_part(None)
    session, prompt = llama_checker.session, sample_tokens(checkpoint)[0][0, :PROMPT_LENGTH].tolist()
    execution = session.executor.execute(GreedyRequest(checkpoint, prompt, NEW_TOKEN_COUNT, session.dtype))
    if execution.unsupported_reason:
        results = CheckResults()
        results.record_unsupported("greedy decoding", execution)
        llama_checker.assert_results_pass(results)
    assert not (error := execution.execution_error), f"{error.summary}\n{error.traceback}"
    assert_tokens_are_greedy(llama_checker, checkpoint, execution.results[0])


def assert_tokens_are_greedy(checker, checkpoint, tokens):
    assert np.shape(tokens) == (PROMPT_LENGTH + NEW_TOKEN_COUNT,)
    if declared_weights := checker.session.declared_weights:
        checkpoint = declared_weights.get_checkpoint(checkpoint)
    comparison = compare_greedy_tokens(checkpoint, PROMPT_LENGTH, tokens, checker.session.precision)
    problem = "greedy decoding chose a token that is further from the best than rounding explains"
    checker.assert_within_tolerance(comparison, None, "greedy", f"ids {tokens}", problem)

"""Cache detection, greedy decoding, and one loaded model shared by several probes."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

import verify_llama
from verify_llama import Limits
from verify_llama.checks.model import check_probes
from verify_llama.checks.session import open_session
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.requests import GreedyRequest
from verify_llama.probes.fixtures import build_variant_checkpoint
from verify_llama.selftest.model import Model
from verify_llama.subjects.driver import bind_forward
from verify_llama.subjects.executors.in_process import InProcessExecutor
from verify_llama.subjects.runtime import restore_default_dtype


@pytest.mark.parametrize(
    "forward",
    [
        lambda ids, anything: anything,
        lambda tokens, *, start_pos=0: start_pos,
        lambda tokens, mask=None, start_pos=None: start_pos,
        lambda tokens, offset=0: offset,
        lambda *arguments: arguments[1],
    ],
)
def test_start_position_is_passed(forward):
    model = bind_forward(forward, Limits())
    assert model.has_cache and model.forward("tokens", 7) == 7


def test_other_optional_parameter_is_not_a_cache():
    model = bind_forward(lambda tokens, mask=None: mask, Limits())
    assert not model.has_cache and model.forward("tokens", 0) is None


def test_ambiguous_parameter_must_be_declared():
    with pytest.raises(NotImplementedError, match="name it start_pos"):
        bind_forward(lambda tokens, n=0: n, Limits())
    assert not bind_forward(lambda tokens, n=0: n, Limits(unsupported=["cache"])).has_cache


def test_subject_without_cache_passes_the_remaining_probes(select_probes):
    select_probes("head", "cache-steps", "whole")
    report = verify_llama.check(lambda case: lambda tokens, mask=None: Model(case)(tokens, 0))
    assert [(check.name, check.passed) for check in report.checks] == [("head", True), ("whole", True)]
    assert report.group_skips_by_reason()["it has no cache"] == ["cache-steps"] and "cache" in report.scope


def test_greedy_decoding_respects_unsupported_cache():
    def load_without_cache(case):
        return lambda tokens, start_pos: Model(case)(tokens, 0) if start_pos == 0 else 1 / 0

    request = GreedyRequest(build_variant_checkpoint("grouped"), [5, 9, 20], 4, "float32")
    (expected,) = InProcessExecutor(Model, limits=Limits(max_chunk=2)).execute(request).results
    executor = InProcessExecutor(load_without_cache, limits=Limits(unsupported=["cache"]))
    assert executor.execute(request).results == [expected] and len(expected) == 7


def test_nan_at_an_unchecked_position_fails():
    def load(case):
        return lambda tokens, start_pos: Model(case)(tokens, 0).numpy() * np.array([1, np.nan, 1])[:, None]

    session = open_session(InProcessExecutor(load), "float32")
    sequence = CallSequence.from_tokens(np.array([[3, 4, 5]]), checked_positions=np.array([2]))
    (finding,) = check_probes(session, [replace(session.plan.get_probe("head"), requests=[sequence])], False).findings
    assert "NaN" in finding.problem


def test_probes_with_one_checkpoint_share_one_load():
    cases = []
    session = open_session(InProcessExecutor(lambda case: cases.append(case) or Model(case)), "float32")
    probe = session.plan.get_probe("ffn")
    probes = [replace(probe.truncate_tokens(length), name=f"ffn-{length}") for length in (3, 9)]
    results = check_probes(session.load_shared_model(probes), probes)
    session.executor.close()
    assert [check.passed for check in results.checks] == [True, True] and [case.max_len for case in cases] == [9]


def test_collecting_an_unclosed_executor_keeps_the_default_dtype():
    """The collector may run while another subject builds its model under a default dtype of its own."""
    session = open_session(InProcessExecutor(Model), "float32")
    session = session.load_shared_model([session.plan.get_probe("head")])
    with restore_default_dtype():
        torch.set_default_dtype(torch.bfloat16)
        del session
        gc.collect()
        assert torch.get_default_dtype() == torch.bfloat16
    assert torch.get_default_dtype() == torch.float32

"""The workloads and invariants on real subjects. Calls are counted here, not timed."""

import pickle
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest
import torch

from llama_impl.checkpoint import write_hf
from verify_llama import Limits, Parts
from verify_llama.latency import calibration_model, invariants
from verify_llama.latency.calls import build_decode_call
from verify_llama.latency.context import DECODE_LENGTH, LONG_LENGTH, SHORT_LENGTH, BenchmarkContext
from verify_llama.latency.control import ControlProcess
from verify_llama.latency.gate import Gate
from verify_llama.latency.timing import configure_timing
from verify_llama.latency.workloads import WORKLOADS
from verify_llama.subjects.builtin import llama_impl as builtin_adapter
from verify_llama.subjects.executors.in_process import InProcessExecutor

WORKLOADS_BY_NAME = {workload.name: workload for workload in WORKLOADS}


class ElementCounter(torch.overrides.TorchFunctionMode):
    """Counts the elements of the tensors that torch functions return."""

    element_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.element_count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def build_context(load, ckpt=None, **declared):
    return BenchmarkContext(InProcessExecutor(load, "cpu", **declared), ckpt, "float32")


def get_statuses(context, *names):
    gate = Gate(context)
    return [gate.time_workload(WORKLOADS_BY_NAME[name], None, lambda call: call.run()).status for name in names]


@pytest.fixture(scope="module")
def context():
    return build_context("llama_impl")


@pytest.mark.parametrize("name", WORKLOADS_BY_NAME)
def test_subject_and_calibration_model_do_similar_work(context, name):
    with ExitStack() as stack:
        stack.enter_context(configure_timing("cpu"))
        factories, counts = WORKLOADS_BY_NAME[name].set_up(context, stack), []
        for factory in (factories.subject, pickle.loads(pickle.dumps(factories.calibration))):
            call = factory()
            call.prepare()
            with ElementCounter() as counter:
                call.run()
            counts.append(counter.element_count)
    assert 0 < counts[1] / 4 < counts[0] < counts[1] * 4


def test_control_process_is_free_of_process_wide_state(context, monkeypatch):
    factory = WORKLOADS_BY_NAME["norm"].set_up(context, None).calibration
    monkeypatch.setattr(torch, "rsqrt", None)
    monkeypatch.setenv("PYTHONHOME", "absent")
    with pytest.raises(TypeError):
        factory().run()
    with closing(ControlProcess("cpu")) as control:
        control.build_call(factory)
        assert control.time_sample() is not None and control.error_message is None
        control.build_call(partial(int, "not a number"))
        assert control.time_sample() is None and "exited with status 1" in control.error_message


def test_the_calibration_model_is_frozen(context):
    assert context.settings["calibration model"] == "fd30e2c008bd", (
        "editing the calibration model makes every baseline unusable"
    )


def test_the_calibration_model_uses_a_cache(context):
    model, tokens = calibration_model.Model(context.config, "float32", "cpu", 2, 9), context.generate_tokens(2, 9)
    prefill_logits = model(tokens, 0)
    model(tokens[:, :8].copy(), 0)
    step, other = model(tokens[:, 8:].copy(), 8), model(tokens[:, 8:].copy(), 0)
    assert (step - prefill_logits[:, 8:]).norm() < (other - prefill_logits[:, 8:]).norm() / 1000


def test_torch_is_restored():
    before = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
    with configure_timing("cpu"):
        assert torch.get_num_threads() == 1
        torch.set_default_dtype(torch.float16)
    assert (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()) == before


def test_decoding_continues_the_cache_and_then_restarts(context):
    starts = []
    plan = context.plan_decode(1, SHORT_LENGTH, DECODE_LENGTH // 2)
    call = build_decode_call(lambda: lambda tokens, start: starts.append(start) or np.zeros(1), *plan)
    for _ in range(4):
        call.run()
    assert starts == [0, *range(SHORT_LENGTH, SHORT_LENGTH + DECODE_LENGTH)] * 2


def test_a_subject_that_is_fast_by_being_wrong_is_not_timed():
    def load_ignoring_start_pos(case):
        forward = builtin_adapter.load(case)
        return lambda tokens, start_pos: forward(tokens, 0)

    context = build_context(load_ignoring_start_pos, parts=Parts(norm=lambda x, weight, eps: x))
    assert get_statuses(context, "norm", "prefill", "decode-long") == ["wrong"] * 3
    assert Gate(context).check_invariant("cache-beats-recomputation").status == "wrong"


def test_a_subject_without_a_cache_or_parts_is_timed_on_prefill():
    def load_without_cache(case):
        forward = builtin_adapter.load(case)
        return lambda tokens: forward(tokens, 0)

    context = build_context(load_without_cache)
    names = "prefill", "decode-short", "norm", "text_completion"
    assert get_statuses(context, *names) == ["checked", *["not timed"] * 3]
    assert Gate(context).check_invariant("cache-grows-slowly").detail == "it has no cache"


def test_limits_are_respected():
    def load_with_limits(case):
        forward = builtin_adapter.load(case)

        def assert_within_limits(tokens, start_pos):
            assert len(tokens) == 1 and tokens.shape[1] <= 16 and start_pos + tokens.shape[1] <= 128
            return forward(tokens, start_pos)[:, -1]

        return assert_within_limits

    context = build_context(
        load_with_limits, limits=Limits(max_chunk=16, max_batch=1, max_len=128, last_token_only=True)
    )
    names = "prefill", "decode-short", "decode-batch", "decode-long"
    assert get_statuses(context, *names) == ["checked", "checked", "not timed", "not timed"]


def test_a_checkpoint_is_timed_in_place_of_the_generated_model(context, tmp_path):
    write_hf(context.checkpoint, tmp_path)
    on_disk = build_context("llama_impl", str(tmp_path))
    assert get_statuses(on_disk, "decode-short", "text_completion") == ["checked", "not timed"]  # no tokenizer


@pytest.mark.parametrize("recomputes", [False, True])
def test_cache_invariants_detect_recomputation(recomputes):
    computed = []

    def load(case):
        def forward(tokens, start_pos):
            computed.append(tokens.shape[1] + start_pos * recomputes)
            return np.zeros(1)

        return forward

    def count_computed_tokens(call):
        call.prepare()
        computed.clear()
        call.run()
        return sum(computed)

    costs = invariants.measure_step_costs(build_context(load), count_computed_tokens)
    assert costs.step_long == (LONG_LENGTH + 1 if recomputes else 1)
    assert invariants.check_step_cost(costs).holds == invariants.check_step_cost_growth(costs).holds == (not recomputes)


@pytest.mark.parametrize("leaks", [False, True])
def test_the_memory_invariant_detects_a_subject_that_keeps_its_logits(leaks):
    leaked_logits = []

    def load(case):
        def forward(tokens, start_pos):
            logits = torch.ones(*tokens.shape, case.config.vocab_size)
            leaked_logits.extend([logits] * leaks)
            return logits

        return forward

    assert invariants.check_memory_growth(invariants.measure_memory(build_context(load))).holds == (not leaks)

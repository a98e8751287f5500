"""Every unit test, property, parity test and probe fails on a seeded fault."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from torch.nn import functional as F

from llama_impl.checkpoint import open_checkpoint
from oracles import Rounding
from parity import test_parity
from tests.probes.test_engine_calls import Engine
from verify_llama import Limits, Parts
from verify_llama.checks import checkpoint as checkpoint_check
from verify_llama.checks.model import check_probe
from verify_llama.checks.session import open_session
from verify_llama.probes import properties
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.plan import PROBE_SPECS, get_plan
from verify_llama.probes.registry import MODEL_PROBES
from verify_llama.pytest_plugin.assertions import ConformanceChecker
from verify_llama.selftest.model import Model, build_variant
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.subjects.builtin import llama_impl as builtin_adapter
from verify_llama.subjects.executors.in_process import InProcessExecutor
from verify_llama.suites import test_properties as property_suite
from verify_llama.suites import test_unit

WRONG_PARTS = Parts(
    norm=lambda x, weight, eps: builtin_adapter.norm(x, weight, eps) * 1.1,
    rope=lambda x, positions, config: builtin_adapter.rope(x, positions + 1, config),
    attention=lambda q, k, v, window: builtin_adapter.attention(q, k[:, :, 1:], v[:, :, :-1], window),
    swiglu=lambda x, gate, up, down: builtin_adapter.swiglu(x, up, gate, down),
    padded=lambda case: (lambda forward: lambda tokens, start_pos, padding: forward(tokens, start_pos))(Model(case)),
)
# For each block, a fault that any probe of it must show.
WRONG_MODELS = {
    "embedding": build_variant("ids-halved", embed=lambda m, tokens: Model.embed(m, tokens // 2)),
    "lm_head": MUTANTS["log-softmax-returned"].load,
    "norm": MUTANTS["one-plus-weight"].load,
    "ffn": MUTANTS["gate-and-up-swapped"].load,
    "attention": build_variant("values-one-slot-late", attend=lambda m, q, k, v: Model.attend(m, q, k, v.roll(1, 2))),
    "rope": MUTANTS["rope-backwards"].load,
    "kv_cache": build_variant(
        "values-reversed", update_cache=lambda m, k, v: ((kv := Model.update_cache(m, k, v))[0], kv[1].flip(2))
    ),
    "residual": MUTANTS["parallel-blocks"].load,
    None: MUTANTS["gate-and-up-swapped"].load,
}
UNEQUAL_COSINES = build_variant(
    "cos-only", compute_cos_sin=lambda m: (Model.compute_cos_sin(m)[0], Model.compute_cos_sin(m)[1] / 2)
)
PROPERTY_MUTANTS = {
    "test_cached_decoding_equals_recomputation": MUTANTS["decode-one-position-late"].load,
    "test_later_tokens_do_not_change_earlier_logits": MUTANTS["mask-leaks-next-token"].load,
    "test_batch_rows_are_independent": MUTANTS["rows-share-first-keys"].load,
    "test_repeat_kv_equals_copied_heads": MUTANTS["kv-heads-cycled"].load,
    "test_rms_norm_ignores_scale": MUTANTS["final-norm-missing"].load,
    "test_scores_depend_only_on_relative_position": MUTANTS["keys-not-rotated"].load,
    "test_rope_keeps_length": UNEQUAL_COSINES,
    "test_rope_part_scores_depend_only_on_relative_position": Parts(
        rope=lambda x, at, c: builtin_adapter.rope(x, at**2, c)
    ),
    "test_rope_part_keeps_length": Parts(rope=lambda x, at, c: builtin_adapter.rope(x, at, c) * 1.01),
    "test_norm_part_ignores_scale": Parts(norm=lambda x, weight, eps: F.normalize(x, dim=-1, eps=1e3) * weight),
}


def build_checker(subject, dtype="float32", limits=None):
    load, parts = (None, subject) if isinstance(subject, Parts) else (subject, None)
    return ConformanceChecker(open_session(InProcessExecutor(load, limits=limits, parts=parts), dtype), "pytest")


def get_faulty_subject(name):
    return WRONG_PARTS if PROBE_SPECS[name].part else WRONG_MODELS[PROBE_SPECS[name].component]


@pytest.mark.parametrize("name", test_unit.PROBE_NAMES)
def test_each_unit_test_fails_on_a_mutant(name):
    for dtype in PROBE_SPECS[name].dtypes:
        with pytest.raises(AssertionError, match=r"(?s)seen .*allowed .*where .*reproduce"):
            test_unit.test_block(build_checker(get_faulty_subject(name), dtype), name)


def test_each_probe_fails_on_a_mutant_of_its_block():
    def is_detected(name):
        subject, limits = get_faulty_subject(name), None
        if {"rollback", "ragged_batches"} & set(PROBE_SPECS[name].requires):
            subject, limits = partial(Engine, load=subject), Limits(rollback=True, ragged_batches=True)
        session = build_checker(subject, PROBE_SPECS[name].dtypes[-1], limits).session
        comparison = check_probe(session, get_plan(0, Limits()).get_probe(name)).probe_results[0].comparison
        return comparison.failed and not comparison.problem

    assert [spec.name for spec in MODEL_PROBES if not is_detected(spec.name)] == []


@pytest.fixture
def without_shrinking():
    before = settings.get_current_profile_name()
    settings.register_profile("first-failure", settings.get_profile("quick"), phases=[Phase.generate])
    settings.load_profile("first-failure")
    yield
    settings.load_profile(before)


@pytest.mark.parametrize("name", [name for name in vars(property_suite) if name.startswith("test_")])
def test_each_property_fails_on_its_mutant(name, without_shrinking):
    with pytest.raises(AssertionError, match="it violates the property"):
        getattr(property_suite, name)(build_checker(PROPERTY_MUTANTS[name]))


def test_a_violated_property_shrinks_to_the_smallest_model():
    with pytest.raises(AssertionError, match="1 layers, 4 heads of 8 over 2, RoPE scaling default"):
        property_suite.test_repeat_kv_equals_copied_heads(build_checker(MUTANTS["kv-heads-cycled"].load))


@pytest.mark.parametrize(("length", "holds"), [(8, True), (30, False)])
def test_dynamic_scaling_breaks_two_properties_past_the_trained_length(length, holds):
    options = {"rope_scaling": {"rope_type": "dynamic", "factor": 4}, "max_position_embeddings": 8}
    arguments = ConfigSpec(layers=2, options=options).build_config(Limits()), Limits(), np.random.default_rng(0)
    for prop in (
        properties.build_cache_property(*arguments, 1, [4, length - 4]),
        properties.build_causality_property(*arguments, 4, length - 4),
    ):
        left, right = prop.select_operands(*(probe.compute(Rounding()) for probe in prop.probes))
        assert np.array_equal(left.round(9), right.round(9)) == holds  # even in the oracle


def test_yarn_scales_lengths():
    config = replace(ConfigSpec().build_config(Limits()), rope_scaling={"rope_type": "yarn", "factor": 4})
    assert (
        round(float(builtin_adapter.rope(torch.eye(16)[None, None], torch.arange(16), config).norm(dim=-1).mean()), 4)
        == 1.1386
    )


@pytest.mark.parametrize(
    "test", [test_parity.test_logits_and_blocks, test_parity.test_greedy_text_differs_only_at_a_tie]
)
def test_parity_tests(test, shared_model):
    with pytest.raises(AssertionError, match="times too much"):
        test(build_checker(MUTANTS["decode-at-position-0"].load), open_checkpoint(shared_model))


def test_parity_of_token_ids(shared_model, monkeypatch):
    tokenizer = checkpoint_check.load_checkpoint_tokenizer(checkpoint := open_checkpoint(shared_model))
    monkeypatch.setattr(tokenizer, "encode", lambda text, original=tokenizer.encode: original(text)[1:])
    monkeypatch.setattr(test_parity, "load_checkpoint_tokenizer", lambda checkpoint: tokenizer)
    with pytest.raises(AssertionError):
        test_parity.test_token_ids(checkpoint)


@pytest.mark.parametrize(
    ("error", "name", "outcome"),
    [
        (NotImplementedError, "head-tied", pytest.skip.Exception),
        (NameError, "head-tied", AssertionError),
        (NotImplementedError, "head", AssertionError),
    ],
)
def test_only_a_declared_optional_case_is_skipped(error, name, outcome):
    def load(case):
        raise error("from the adapter")

    with pytest.raises((AssertionError, pytest.skip.Exception), match="from the adapter") as exception_info:
        test_unit.test_block(build_checker(load), name)
    assert exception_info.type is outcome

"""Packed probes at the configs of LLaMA's relatives. `verify-llama selftest --families` runs every mutant."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import verify_llama
from llama_impl.checkpoint import parse_hf_config
from oracles import Oracle, Precision, Rounding
from verify_llama import Limits
from verify_llama.checks.sensitivity import FAMILY_SENTINELS, SENTINELS, find_passing_sentinel
from verify_llama.diagnosis.catalog import CATALOG, families
from verify_llama.diagnosis.fault_model import FaultHypothesis, FitRange
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.numerics.tolerance import EMULATED_RUNS, TIE_ERROR_FACTOR
from verify_llama.probes.family_fixtures import FAMILY_KEYS, get_family_keys, write_family_config
from verify_llama.probes.packed.checkpoint import build_packed_checkpoint
from verify_llama.probes.packed.plan import PackedPlan, reduce_layers
from verify_llama.selftest.family_model import FamilyModel
from verify_llama.selftest.mutants.families import FAMILY_MUTANTS
from verify_llama.selftest.runner import run_subject

DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 100}


def build_plan(model_type, max_len=None, **changes):
    config = reduce_layers(parse_hf_config(get_family_keys(model_type, **changes)))
    return PackedPlan(build_packed_checkpoint(config, 0), 0, Limits(), max_len)


get_default_plan = cache(build_plan)


@pytest.mark.parametrize("model_type", ["phi3", "gemma3_text"])
def test_transformers_passes(model_type):
    pytest.importorskip("transformers", "5")
    assert run_subject(f"transformers@{model_type}", "float32", 0, "cpu", False).verdict == "pass"


def test_llama_impl_passes_qwen3_and_refuses_gemma2(tmp_path):
    report = verify_llama.check(config=write_family_config("qwen3", tmp_path, attention_bias=True), max_len=64)
    assert report.verdict == "pass", report
    report = verify_llama.check(config=write_family_config("gemma2", tmp_path), max_len=64)
    assert report.verdict == "inconclusive" and "not model_type='gemma2'" in report.summary


def test_mutant_is_diagnosed():
    result = run_subject("logit-cap-dropped", "bfloat16", 0, "cpu", False)
    assert result.found == [result.expected]


@pytest.mark.parametrize(
    ("name", "probe"),
    [
        ("qk-norm-eps-fixed", "scores-tiny-heads"),
        ("score-cap-after-mask", "scores-softcap-low"),
        ("score-cap-dropped-in-decode", "cache-softcap"),
        ("output-norm-eps-fixed", "norm-ffn-output"),
        ("long-factor-never", "rope-long-factor"),
        ("long-factor-one-token-early", "rope-switch"),
        ("last-expert-not-loaded", "layers-experts"),
        ("expert-capacity-256", "ffn-experts-skewed"),
    ],
)
def test_probe_detects_its_mutant(tmp_path, name, probe):
    mutant = FAMILY_MUTANTS[name]
    config = write_family_config(mutant.family, tmp_path)
    check = partial(verify_llama.check, dtype="bfloat16", config=config, probe=probe)
    assert [[one.passed for one in check(load).checks] for load in (FamilyModel, mutant.load)] == [[True], [False]]


def test_every_known_fault_has_a_mutant():
    causes = {mutant.cause for mutant in FAMILY_MUTANTS.values()} - {None}
    assert {fault.name for fault in families.FAULTS} <= causes <= {fault.name for fault in CATALOG}


@pytest.mark.parametrize("model_type", FAMILY_KEYS)
def test_every_catalog_entry_is_defined(model_type):
    probe = build_plan(model_type).get_probe("whole").truncate_tokens(2)
    result = ProbeResult(probe, Precision(), None)
    for fault in filter(result.is_sensitive_to, CATALOG):
        hypothesis = FaultHypothesis(
            fault, fault.values.center if isinstance(fault.values, FitRange) else fault.values[0]
        )
        assert result.predict_output((hypothesis,)).shape == result.reference.expected.shape, fault.name


@pytest.mark.parametrize("sentinel", FAMILY_SENTINELS, ids=lambda sentinel: sentinel.fault_name)
def test_the_probes_detect_each_sentinel(sentinel):
    for plan in map(get_default_plan, FAMILY_KEYS):
        if probes := list(filter(sentinel.is_applicable_to, map(plan.get_probe, plan.get_names(None)))):
            break
    results = [ProbeResult(probe, Precision("bfloat16"), None) for probe in probes]
    assert results and find_passing_sentinel(results, [sentinel]) is None


def test_sentinel_passes_without_the_probes_of_its_feature():
    plan, sentinels = build_plan("gemma2"), [one for one in SENTINELS if one.fault_name == "score-cap-missing"]
    values, softcap = (
        ProbeResult(plan.get_probe(n), Precision("bfloat16"), None) for n in ("values", "scores-softcap")
    )
    assert find_passing_sentinel([values], sentinels) and not find_passing_sentinel([values, softcap], sentinels)


def test_every_expert_is_selected_with_a_margin():
    plan = build_plan("qwen3_moe", num_experts=128, num_experts_per_tok=8, vocab_size=8192)
    assert [plan.count_unused_experts(layer) for layer in range(2)] == [0, 0]
    reference = plan.get_probe("ffn-experts").get_reference(Precision("bfloat16"))
    reference.compute_tolerance(EMULATED_RUNS)
    margins, errors = reference.routing.margins[1], reference.routing.errors[1]
    assert (margins > TIE_ERROR_FACTOR * errors).all()


def test_unselected_experts_are_reported():
    omissions = build_plan("qwen3_moe", num_experts=128, num_experts_per_tok=1).list_omissions()
    assert any("of the experts of layer 1" in name for name in omissions)


def test_tiled_oracle_equals_dense_oracle_with_experts():
    probe = build_plan("mixtral").get_probe("layers-experts")
    dense = replace(probe, active_components=frozenset()).compute(Rounding(), Oracle)
    np.testing.assert_allclose(probe.compute(Rounding()), dense, rtol=1e-9, atol=1e-9)


def test_dynamic_scaling_is_probed_past_the_context(tmp_path):
    pytest.importorskip("transformers", "5")
    check = partial(verify_llama.check, config=write_family_config("qwen2", tmp_path, **DYNAMIC), probe="rope-dynamic")
    unscaled = type("Unscaled", (FamilyModel,), {"get_scaling": lambda model: {"rope_type": None}})
    assert [[one.passed for one in check(load).checks] for load in ("transformers", unscaled)] == [[True], [False]]


def test_switch_beyond_max_len_is_reported():
    assert "longrope scaling past 200 tokens" in build_plan("phi3", max_len=128).list_omissions()

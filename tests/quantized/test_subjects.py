"""Subjects that declare a quantizer, quantized activations or an int8 cache."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import verify_llama
from llama_impl.checkpoint import open_checkpoint
from oracles import Oracle, Rounding
from verify_llama import InputError, Limits, Parts
from verify_llama.checks.session import open_session
from verify_llama.probes.fixtures import write_variant
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.packed.source import generate_packed_source
from verify_llama.probes.registry import BASIC_PROBE_NAMES
from verify_llama.selftest.model import Model
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.quantized import (
    FAULTY_QUANTIZERS,
    build_activation_variant,
    build_cache_variant,
    build_quantized_subject,
    find_first_failures,
    quantize_int4,
    round_to_int8,
)
from verify_llama.subjects.executors.in_process import InProcessExecutor

PROBES = (*BASIC_PROBE_NAMES, "ffn-odd", "rope-theta", "cache-steps", "whole", "whole-uneven")
CONFIG = {
    "model_type": "llama",
    "hidden_size": 384,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "head_dim": 16,
    "vocab_size": 1200,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}


def get_diagnosis(report):
    return [(finding.block, finding.cause_id) for finding in report.findings]


def quantize_all_but_embedding(name, weight):
    return None if "embed_tokens" in name else quantize_int4(name, weight)


def test_four_bit_subject_passes(select_probes):
    select_probes(*PROBES, "ffn-cold", "scores-scale", "rope-steps", "law-cache-a", "law-cache-b")
    report = verify_llama.assert_conforms(build_quantized_subject(), dtype="bfloat16")
    assert {"quantizer-bias", "quantizer-row", "law-cache"} <= {check.name for check in report.checks}


def test_the_verdict_says_that_an_undeclared_width_was_not_checked(select_probes):
    select_probes(*PROBES, "ffn-cold", "scores-scale", "rope-steps")
    assert "beyond 4 bits not checked" in verify_llama.check(build_quantized_subject(), limits=Limits()).summary


def test_mutants_are_detected_at_four_bits():
    names = [name for name, mutant in MUTANTS.items() if "bfloat16" not in mutant.hidden_in][::16]
    assert [name for name, probe in find_first_failures(names, "bfloat16") if probe is None] == []


@pytest.mark.parametrize(("fault", "problem"), [("zero-point", "shifted"), ("scale", "too small"), ("group-order", "")])
@pytest.mark.parametrize("limits", [Limits(weight_bits=4), Limits()], ids=["declared", "undeclared"])
def test_faithfully_reported_faults_fail_the_quantizer_alone(select_probes, fault, problem, limits):
    select_probes("ffn", "whole")
    subject = build_quantized_subject(quantize=FAULTY_QUANTIZERS[fault])
    (finding,) = verify_llama.check(subject, limits=limits).findings
    assert finding.block == "quantizer" and problem in finding.problem
    assert ("weight_bits" in finding.hint) == (limits.weight_bits is None)


@pytest.mark.parametrize("fault", FAULTY_QUANTIZERS)
def test_unreported_faults_fail_the_arithmetic(fault):
    subject = build_quantized_subject(quantize=FAULTY_QUANTIZERS[fault], declared=quantize_int4)
    assert verify_llama.check(subject, probe="ffn").verdict == "fail"


def test_zero_weights_that_become_nonzero_are_computed():
    subject = build_quantized_subject(quantize=lambda name, weight: weight + 2**-6)
    assert [check.passed for check in verify_llama.check(subject, probe="head").checks] == [True]


def test_two_bit_embeddings_do_not_mask_tokens():
    subject = build_quantized_subject(quantize=lambda name, weight: round_to_int8(weight, level_count=1))
    assert [check.passed for check in verify_llama.check(subject, probe="law-position-a").checks] == [True]


def test_tied_head_is_quantized_apart_from_the_embedding_of_a_checkpoint(tmp_path):
    path = write_variant("tied", tmp_path)
    assert open_checkpoint(path).config.tie_word_embeddings
    subject = build_quantized_subject(quantize=quantize_all_but_embedding)
    report = verify_llama.check(subject, path, probe="checkpoint")
    assert report.checks and not report.findings
    assert verify_llama.check(subject, path, probe="checkpoint", parts=Parts(quantize=quantize_int4)).findings


def test_packed_probes_pass_and_name_a_fault(tmp_path, monkeypatch):
    names = *BASIC_PROBE_NAMES, "layers-ffn", "whole"
    monkeypatch.setattr(PackedPlan, "get_names", lambda plan, part: iter(() if part else names))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    report = verify_llama.check(build_quantized_subject(), config=tmp_path)
    assert len(report.checks) > len(names) and not report.findings
    mutant = next(mutant for mutant in MUTANTS.values() if mutant.cause == "ffn-gelu")
    report = verify_llama.check(build_quantized_subject(mutant.load, quantize_all_but_embedding), config=tmp_path)
    assert get_diagnosis(report) == [("ffn", "ffn-gelu")] and report.findings[0].layer is None


def test_skipping_zeros_changes_no_logit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    packed = generate_packed_source(str(tmp_path), 0, None, None)
    session = open_session(InProcessExecutor(build_quantized_subject()), "float32", packed=packed)
    for name in ("head", "norm", "ffn", "rope", "layers-ffn", "whole"):
        probe = session.apply_quantizer(session.plan.get_probe(name))
        expected = replace(probe, active_components=frozenset()).compute(Rounding(), Oracle)
        np.testing.assert_allclose(probe.compute(Rounding()), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("quantize", "problem"),
    [(lambda name, w: 1 / 0, "ZeroDivisionError"), (lambda name, w: w[1:], "shape"), (lambda name, w: w / 0, "NaN")],
)
def test_a_broken_quantize_function_is_named(quantize, problem):
    (finding,) = verify_llama.check(Model, parts=Parts(quantize=quantize), probe="ffn").findings
    assert "PARTS.quantize" in finding.problem and problem in finding.problem


def test_quantizer_in_a_separate_process(cli, tmp_path):
    source = "from verify_llama.selftest.quantized import *\nsubject = build_quantized_subject()\n"
    (tmp_path / "mine.py").write_text(f"{source}load, PARTS = subject.load, subject.parts")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    options = "--config", tmp_path, "--probe", "whole", "--json", tmp_path / "report.json"
    cli("check", "--impl", tmp_path / "mine.py", *options)
    assert [check.passed for check in verify_llama.Report.read_json(tmp_path / "report.json").checks] == [True]


def test_few_weight_bits_without_a_quantizer_pass_only_if_they_are_not_used(select_probes):
    select_probes(*PROBES, "ffn-cold", "ffn-warm", "scores-scale", "rope-steps")
    exact = verify_llama.check(Model, limits=Limits(weight_bits=4))
    assert exact.verdict == "pass" and "none exercised weight_bits=4" in exact.summary
    assert "Parts(quantize=...)" in verify_llama.check(build_quantized_subject(), parts=Parts()).inconclusive


@pytest.mark.parametrize(
    ("correct", "mutant", "component"),
    [
        (build_activation_variant(), build_activation_variant(level_count=128), None),
        (build_cache_variant(), build_cache_variant(reuses_first_scale=True), "kv_cache"),
    ],
    ids=["activations", "cache"],
)
def test_int8_operands_pass_only_if_declared_and_correct(select_probes, correct, mutant, component):
    select_probes(*PROBES)
    report = verify_llama.check(correct)
    assert report.checks and not report.findings
    assert verify_llama.check(correct, limits=Limits(), probe="whole").verdict == "fail"
    findings = verify_llama.check(mutant).findings
    assert findings and component in (None, findings[0].block)


def test_float8_activations_are_as_coarse_as_six_bits():
    class Float8Model(Model):
        def linear(self, x, name):
            scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
            return super().linear((x / scales).to(torch.float8_e4m3fn).float() * scales, name)

    limits = Limits(activation_bits=6, activation_group_size=128)
    for probe in ("head", "ffn", "whole"):
        assert [check.passed for check in verify_llama.check(Float8Model, limits=limits, probe=probe).checks] == [True]


@pytest.mark.parametrize("fields", [{"activation_bits": 3}, {"activation_group_size": 32}])
def test_invalid_activation_limits_are_refused(fields):
    with pytest.raises(InputError, match="activation_bits"):
        Limits(**fields)

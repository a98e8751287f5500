"""Packed probes: one load at the user's config, probe checkpoints, and log-probabilities."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import verify_llama
from llama_impl.checkpoint import open_checkpoint, read_config, write_hf
from oracles import Oracle, Rounding
from verify_llama import InputError, Limits
from verify_llama.contract.case import Case
from verify_llama.probes.packed.checkpoint import Signature, build_packed_checkpoint, read_signature
from verify_llama.probes.packed.plan import PackedPlan, reduce_layers
from verify_llama.selftest.model import Model
from verify_llama.selftest.mutants import MUTANTS

CONFIG = {
    "model_type": "llama",
    "hidden_size": 384,
    "intermediate_size": 48,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 1200,
    "max_position_embeddings": 160,
    "rms_norm_eps": 1e-5,
    "rope_theta": 70000.0,
}


@pytest.fixture
def write_config(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return tmp_path / "config.json"

    return write


def get_diagnosis(report):
    return [(finding.block, finding.cause_id) for finding in report.findings]


def wrap_top_k(load, select=lambda logprobs: logprobs.topk(20)):
    def load_top_k(case):
        forward = load(case)
        return lambda tokens, start_pos: tuple(select(forward(tokens, start_pos).float().log_softmax(-1)))[::-1]

    return load_top_k


def test_load_is_called_once_with_the_config(write_config):
    path, cases = write_config(tie_word_embeddings=True, attention_bias=True, mlp_bias=True), []
    report = verify_llama.check(lambda case: cases.append(case) or Model(case), config=path, dtype="bfloat16")
    assert report.verdict == "pass", report
    assert "this config only" in report.summary
    assert [case.config for case in cases] == [replace(read_config(path), num_hidden_layers=2)]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("theta-fixed-10000", {}),
        ("window-one-too-wide", {"model_type": "mistral", "sliding_window": 100}),
        ("output-bias-dropped", {"attention_bias": True}),
        ("yarn-without-gain", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ],
)
def test_mutant_is_diagnosed(write_config, name, changes):
    mutant, path = MUTANTS[name], write_config(**changes)
    report = verify_llama.check(mutant.load, config=path)
    assert get_diagnosis(report) == [(mutant.component, mutant.cause)], report
    assert str(path) in report.findings[0].reproduce


def test_max_len_reaches_late_positions(write_config):
    path, load = write_config(max_position_embeddings=2400), MUTANTS["theta-fixed-10000"].load
    assert verify_llama.check(load, config=path, max_len=2400, probe="rope-context").verdict == "fail"
    report = verify_llama.check(Model, config=path, max_len=2400, probe="rope-context")
    assert [check.passed for check in report.checks] == [True]
    with pytest.raises(InputError, match="exceeds max_position_embeddings=2400"):
        verify_llama.check(Model, config=path, max_len=2401)


def test_narrow_config_is_refused(write_config):
    with pytest.raises(InputError, match="too small for packed probes"):
        verify_llama.check(Model, config=write_config(hidden_size=32))


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}])
def test_tiled_oracle_equals_dense_oracle(write_config, changes):
    checkpoint = build_packed_checkpoint(reduce_layers(read_config(write_config(**changes)), 3), 1)
    plan = PackedPlan(checkpoint, 1, Limits())
    for name in ("head", "ffn", "rope", "layers-rope", "whole"):
        probe = plan.get_probe(name)
        dense = replace(probe, active_components=frozenset()).compute(Rounding(), Oracle)
        np.testing.assert_allclose(probe.compute(Rounding()), dense, rtol=1e-9, atol=1e-9)


def test_layers_cover_every_row_and_column(write_config):
    checkpoint = build_packed_checkpoint(reduce_layers(read_config(write_config())), 0)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        total = sum(np.abs(checkpoint.read(f"model.layers.{i}.{name}.weight").astype(float)) for i in range(2))
        assert total.any(0).all() and total.any(1).all()
    assert len(np.unique(checkpoint.read("lm_head.weight").astype(float), axis=0)) == CONFIG["vocab_size"]


def test_top_k_logprobs_pass_and_diagnose(write_config):
    options = {"config": write_config(), "limits": Limits(logprobs=True)}
    assert verify_llama.check(wrap_top_k(Model), dtype="bfloat16", **options).verdict == "pass"
    report = verify_llama.check(wrap_top_k(MUTANTS["theta-fixed-10000"].load), **options)
    assert get_diagnosis(report) == [("rope", "rope-theta")] and report.findings[0].fitted == 10000


def test_token_omitted_from_top_k_fails(write_config):
    def omit_second(logprobs):
        return (part[..., [0, *range(2, 21)]] for part in logprobs.topk(21))

    options = {"config": write_config(), "limits": Limits(logprobs=True), "probe": "head"}
    assert verify_llama.check(wrap_top_k(Model, omit_second), **options).verdict == "fail"
    assert [check.passed for check in verify_llama.check(wrap_top_k(Model), **options).checks] == [True]


def test_full_logprobs_must_be_normalized():
    def load(case):
        forward = Model(case)
        return lambda tokens, start_pos: forward(tokens, start_pos).log_softmax(-1)

    options = {"limits": Limits(logprobs=True), "probe": "rope-steps"}
    assert [check.passed for check in verify_llama.check(load, **options).checks] == [True]
    assert verify_llama.check(Model, **options).verdict == "fail"


@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_probe_checkpoint_is_recognized(cli, write_config, tmp_path, name):
    path = tmp_path / name
    assert cli("probe-checkpoint", "--config", write_config(), "--out", path, "--seed", 7).status == 0
    assert read_signature(open_checkpoint(path)) == Signature(7)
    report = verify_llama.check(MUTANTS["gate-and-up-swapped"].load, ckpt=path)
    assert get_diagnosis(report) == [("ffn", "ffn-swapped")]
    cli("probe-checkpoint", "--config", write_config(), "--out", path).assert_refused("already exists")


def test_probe_checkpoint_of_layout_1_is_still_diagnosed(write_config, tmp_path):
    checkpoint = build_packed_checkpoint(reduce_layers(read_config(write_config())), 7, version=1)
    content = b"".join(checkpoint.read(name).tobytes() for name in checkpoint.shapes)
    assert hashlib.sha256(content).hexdigest().startswith("1ca7dd3fb8b5562f")  # as that layout's release wrote it
    (path := tmp_path / "model").mkdir()
    write_hf(checkpoint, path)
    assert get_diagnosis(verify_llama.check(MUTANTS["gate-and-up-swapped"].load, ckpt=path)) == [("ffn", "ffn-swapped")]
    report = verify_llama.check(Model, ckpt=path)
    assert report.verdict == "pass" and "write a new one" in str(report.not_checked)


@pytest.mark.parametrize(
    ("name", "probe"),
    [
        ("variance-for-mean-square", "whole"),
        ("slowest-pair-still", "rope-slowest"),
        ("mask-is-minus-10000", "scores-range"),
        ("scores-in-float16", "scores-range"),
    ],
)
def test_fault_that_the_config_would_hide_is_detected(write_config, name, probe):
    path = write_config(head_dim=64, rope_theta=5e6, max_position_embeddings=2100)
    for load, is_correct in ((Model, True), (MUTANTS[name].load, False)):
        report = verify_llama.check(load, config=path, dtype="bfloat16", probe=probe)
        assert [check.passed for check in report.checks] == [is_correct]


@pytest.mark.parametrize("name", ["history-sum", "rope-slowest"])
def test_repeated_tokens_are_not_judged_with_a_float16_accumulator(write_config, name):
    probe = PackedPlan(build_packed_checkpoint(reduce_layers(read_config(write_config())), 0), 0, Limits()).get_probe(
        name
    )
    assert probe.get_skip_reason(Limits(cache_dtype="float16")) and not probe.get_skip_reason(Limits())


def test_ordinary_checkpoint_is_not_recognized(shared_model):
    assert read_signature(open_checkpoint(shared_model)) is None


@pytest.mark.parametrize("top_k", [None, 20])
def test_compare_diagnoses_a_dump_of_a_probe_checkpoint(cli, write_config, tmp_path, top_k):
    path, dump = tmp_path / "model", tmp_path / "dump.npz"
    cli("probe-checkpoint", "--config", write_config(), "--out", path)
    tokens = np.array(json.loads((path / "probe_tokens.json").read_text()))
    case = Case(open_checkpoint(path), "float32", "cpu", *tokens.shape, tmp_path)
    for load, status, text in ((Model, 0, "PASS"), (MUTANTS["eps-fixed-1e-6"].load, 1, "norm: eps is 1e-06")):
        logits = load(case)(tokens, 0)
        values, ids = torch.log_softmax(logits, -1).topk(top_k or 1)
        np.savez(dump, tokens=tokens, **{"logprobs": values, "logprob_ids": ids} if top_k else {"logits": logits})
        result = cli("compare", dump, "--ckpt", path, "--dtype", "float32")
        assert result.status == status and text in result.out, result.out

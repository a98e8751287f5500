"""A pass needs inputs and a precision at which the sentinel faults would have failed."""

from dataclasses import replace

import numpy as np
import pytest

import verify_llama
from llama_impl.checkpoint import ArrayCheckpoint, write_hf
from oracles import Oracle, Precision
from verify_llama import Limits, Parts
from verify_llama.checks.sensitivity import LLAMA_SENTINELS, explain_insensitivity, find_passing_sentinel
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.numerics.tolerance import get_precision
from verify_llama.offline.compare_dump import compare_dump
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.fixtures import build_variant_checkpoint
from verify_llama.probes.plan import get_plan
from verify_llama.probes.weights import WHOLE
from verify_llama.selftest.model import Model
from verify_llama.subjects.builtin import llama_impl as builtin

DESIGNATED_PROBES = ["norm", "ffn", "ffn-cold", "values-grouped", "window", "rope", "scores-scale", "rope-steps"]
DESIGNATED_PROBES += ["rope-linear", "part-attention-grouped", "part-attention-sink", "part-swiglu-ordinary"]


def build_results(dtype, limits):
    plan = get_plan(0, limits)
    return [ProbeResult(plan.get_probe(name), get_precision(dtype, limits), None) for name in DESIGNATED_PROBES]


def compare_exact_dump(directory, checkpoint, tokens, precision, activations=False):
    tensors = {"tokens": np.array([tokens])}
    logits = Oracle(checkpoint).compute_logits(tensors["tokens"], hook=tensors.setdefault)
    np.savez(directory / "dump.npz", **tensors if activations else {"tokens": tensors["tokens"], "logits": logits})
    if not (directory / "model").exists():
        write_hf(checkpoint, directory / "model")
    return compare_dump(directory / "dump.npz", str(directory / "model"), precision, "compare")


@pytest.mark.parametrize("limits", [Limits(), Limits(weight_bits=8, cache_dtype="float8_e4m3fn"), Limits(max_len=16)])
def test_ordinary_limits_detect_every_sentinel(limits):
    assert explain_insensitivity(build_results("bfloat16", limits)) is None


@pytest.mark.parametrize("sentinel", LLAMA_SENTINELS, ids=lambda sentinel: sentinel.fault_name)
def test_each_sentinel_passes_only_an_insensitive_probe(sentinel):
    results = build_results("bfloat16", Limits())[:-3]
    assert find_passing_sentinel(results, [sentinel]) is None
    # With a zero head, the config still allows the fault but the logits cannot show it.
    probe = next(result.probe for result in results if sentinel.is_applicable_to(result.probe))
    tensors = {name: w * (name != "lm_head.weight") for name, w in probe.checkpoint.tensors.items()}
    without_head = replace(probe, checkpoint=ArrayCheckpoint(probe.checkpoint.config, tensors))
    assert find_passing_sentinel([ProbeResult(without_head, results[0].precision, None)], [sentinel]) is sentinel


def test_coarse_weights_name_the_sentinel_and_the_remedy():
    reason = explain_insensitivity(build_results("float32", Limits(weight_bits=5)))
    assert "GELU in place of SiLU" in reason and "Parts(quantize=...)" in reason


def test_check_with_a_max_len_of_one_is_inconclusive():
    report = verify_llama.check(Model, limits=Limits(max_len=1, max_batch=1, unsupported=["scaling"]))
    assert report.verdict == "inconclusive" and "no RoPE" in report.inconclusive and "max_len" in report.inconclusive


def test_an_op_needs_its_own_sensitivity():
    parts = Parts(swiglu=builtin.PARTS.swiglu)
    assert verify_llama.check(None, parts=parts, limits=Limits(weight_bits=8)).verdict == "pass"
    assert "PARTS.swiglu with GELU" in verify_llama.check(None, parts=parts, limits=Limits(weight_bits=4)).inconclusive


@pytest.mark.parametrize(
    ("tokens", "verdict"), [([7], "inconclusive"), ([7] * 12, "inconclusive"), ([7, 3, 9], "pass"), (range(80), "pass")]
)
def test_dump_needs_varied_tokens(tmp_path, tokens, verdict):
    report = compare_exact_dump(tmp_path, build_variant_checkpoint("grouped"), list(tokens), Precision())
    assert report.verdict == verdict
    assert verdict == "pass" or ("no RoPE" in report.inconclusive and "more tokens" in report.inconclusive)


def test_dump_gets_credit_for_block_outputs(tmp_path):
    # Attention adds little to the residual, so its faults are below the rounding of the logits.
    config = ConfigSpec(layers=2).build_config(Limits())
    checkpoint = WHOLE.build_checkpoint(config, np.random.default_rng(0))
    for layer in range(2):
        checkpoint.read(f"model.layers.{layer}.self_attn.o_proj.weight")[:] /= 64
    arguments = tmp_path, checkpoint, list(range(24)), Precision("bfloat16")
    assert "block outputs" in compare_exact_dump(*arguments).inconclusive
    assert compare_exact_dump(*arguments, activations=True).verdict == "pass"


def test_norm_weights_of_one_need_no_sensitivity(tmp_path):
    config = ConfigSpec().build_config(Limits())
    checkpoint = replace(WHOLE, varied_norms=False).build_checkpoint(config, np.random.default_rng(0))
    assert compare_exact_dump(tmp_path, checkpoint, list(range(8)), Precision()).verdict == "pass"

"""Probes of large sizes, of single paths and of config.json's two formats fail on the faults that they are for."""

import json

import numpy as np
import pytest
import torch

import verify_llama
from oracles import Oracle, Rounding
from verify_llama import Limits, Parts
from verify_llama.checks.model import check_probe, check_probes
from verify_llama.checks.session import open_session
from verify_llama.contract.ops import INT32_LIMIT
from verify_llama.probes.plan import PROBE_SPECS, get_plan
from verify_llama.probes.scale import build_scale_specs
from verify_llama.selftest.model import Model, build_variant
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.subjects.builtin import llama_impl as builtin
from verify_llama.subjects.executors.in_process import InProcessExecutor

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def wrap_offsets(op, limit):
    """An op whose element offsets wrap at `limit`, in each input that is larger."""

    def run_op(*arguments):
        for values in arguments:
            if isinstance(values, torch.Tensor) and values.numel() > limit:
                values.view(-1)[limit:] = values.view(-1)[: values.numel() - limit].clone()
        return op(*arguments)

    return run_op


def run_scale_probe(spec, op, device="cpu", dtype="float32", **options):
    parts = Parts(**{spec.part: op}, **options)
    session = open_session(InProcessExecutor(None, device, None, parts), dtype)
    return check_probe(session, spec.build_probe(0, Limits()))


@pytest.mark.parametrize("index", range(len(build_scale_specs())), ids=[spec.name for spec in build_scale_specs()])
@pytest.mark.parametrize(
    ("device", "dtype", "limit"),
    [("cpu", "float32", 2**20), pytest.param("cuda", "bfloat16", INT32_LIMIT, marks=NO_CUDA)],
)
def test_scale_probe_fails_only_when_offsets_wrap(index, device, dtype, limit):
    spec = build_scale_specs(limit)[index]
    op = getattr(builtin.PARTS, spec.part)
    correct, wrapped = (run_scale_probe(spec, one, device, dtype) for one in (op, wrap_offsets(op, limit)))
    assert [check.passed for check in correct.checks + wrapped.checks] == [True, False], correct.not_checked
    assert not wrapped.probe_results[0].comparison.problem


@pytest.mark.parametrize("row", [0, 7, -1])
@pytest.mark.parametrize("value", [0, np.nan])
def test_scale_probe_finds_one_wrong_row_in_any_copy(row, value):
    def norm(x, weight, eps):
        output = builtin.PARTS.norm(x, weight, eps)
        output[row, -1] = value
        return output

    assert not run_scale_probe(build_scale_specs(2**20)[0], norm).checks[0].passed


def test_scale_probe_that_cannot_run_is_not_checked():
    def exhaust_memory(*arguments):
        raise torch.cuda.OutOfMemoryError

    on_cpu = run_scale_probe(PROBE_SPECS["part-norm-scale"], builtin.PARTS.norm)
    without_memory = run_scale_probe(build_scale_specs(2**20)[0], exhaust_memory)
    for results, reason in ((on_cpu, "CUDA"), (without_memory, "out of memory")):
        assert not results.checks and not results.inconclusive_reasons and reason in results.not_checked[0].reason


def test_tiled_batch_has_the_reference_of_the_whole_batch():
    probe = get_plan(0, Limits()).get_probe("rope-rows").truncate_tokens(5)
    sequence = probe.call_sequences[0]
    logits = Oracle(probe.checkpoint).compute_logits(sequence.tokens)[:, sequence.checked_positions]
    np.testing.assert_allclose(probe.compute(Rounding()), logits.reshape(-1, logits.shape[-1]), atol=1e-9)


@pytest.mark.parametrize(
    ("mutant", "first_failure", "composite"),
    [
        ("head-float8-in-decode", "head-steps", "cache-steps"),
        ("logits-scaled-in-decode", "head-steps", "cache-steps"),
        ("attention-float8-on-long-inputs", "scores-long", "rope-slow"),
        ("decode-reads-16384-keys", "cache-longest", None),
        ("cache-slots-wrap-at-65536", "cache-many-tokens", None),
        ("ffn-partial-tile-dropped", "ffn-rows", "whole-rows"),
        ("attention-partial-tile-dropped", "scores-rows", "rope-rows"),
    ],
)
def test_fault_on_one_path_is_located(mutant, first_failure, composite):
    session = open_session(InProcessExecutor(MUTANTS[mutant].load), "bfloat16")
    names = [name for name in session.plan.get_names(None) if name in ("head", "rope", first_failure, composite)]
    [finding] = check_probes(session, map(session.plan.get_probe, names), shrink=False).findings
    assert (finding.block, finding.probe) == (MUTANTS[mutant].component, first_failure)


def build_config_reader(key, read_value):
    """A subject that takes one RoPE setting from config.json, with transformers 4's key."""

    def load(model, case):
        setattr(model.config, key, read_value(json.loads((case.path / "config.json").read_text())))
        return Model.load(model, case)

    return build_variant("transformers-4-keys", load=load)


@pytest.mark.parametrize(
    ("key", "default", "old_format", "new_format"),
    [
        ("rope_theta", 1e4, "rope-theta", "rope-parameters"),
        ("rope_scaling", None, "rope-linear", "rope-parameters-linear"),
    ],
)
def test_loader_that_ignores_rope_parameters_fails(key, default, old_format, new_format):
    load = build_config_reader(key, lambda raw_config: raw_config.get(key, default))
    assert verify_llama.check(load, probe=old_format).checks[0].passed
    report = verify_llama.check(load, probe=new_format)
    assert report.verdict == "fail" and 'unsupported=["rope_parameters"]' in " ".join(str(report).split())
    declared = verify_llama.check(load, probe=new_format, limits=Limits(unsupported=["rope_parameters"]))
    assert not declared.findings and "rope_parameters" in declared.not_checked[0].reason

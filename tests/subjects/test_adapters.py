"""Outputs, limits and parts of adapters that run in this process."""

import json

import numpy as np
import pytest
import torch

import verify_llama
from verify_llama import Case, InputError, Limits, Parts
from verify_llama.probes.fixtures import build_variant_checkpoint
from verify_llama.selftest.model import Model
from verify_llama.subjects.builtin import llama_impl as builtin_adapter


def assert_probe_passes(load, probe, **options):
    assert [check.passed for check in verify_llama.check(load, probe=probe, **options).checks] == [True]


def wrap_logits(change):
    def load(case):
        model = Model(case)
        return lambda tokens, start_pos: change(model(tokens, start_pos), case)

    return load


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda logits, case: logits[:, -1], "last_token_only"),
        (lambda logits, case: logits[..., :-1], "returned shape"),
        (lambda logits, case: logits / 0, "NaN or infinity"),
        (lambda logits, case: None, "not an array"),
        (lambda logits, case: exit(0), "SystemExit"),
    ],
)
def test_bad_output_is_a_finding(change, problem):
    (finding,) = verify_llama.check(wrap_logits(change), probe="ffn").findings
    assert problem in finding.problem


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.double, lambda logits: logits.numpy()])
def test_any_array_type_is_accepted(convert):
    assert_probe_passes(wrap_logits(lambda logits, case: convert(logits)), "whole")


def test_subject_may_overwrite_its_inputs_and_the_default_dtype():
    def load(case):
        for tensor in case.weights("meta").values():
            tensor.zero_()
        torch.set_default_dtype(torch.float16)
        model = Model(case)
        return lambda tokens, start_pos: (model(tokens, start_pos), tokens.fill(0))[0]

    assert_probe_passes(load, "whole")
    assert torch.get_default_dtype() == torch.float32


def test_limits_are_respected_and_listed():
    limits = Limits(max_chunk=3, max_batch=1, max_len=20, head_dims=[16, 32], multiple_of=32, unsupported=["scaling"])

    def load(case):
        c, model = case.config, Model(case)
        assert c.head_dim in (16, 32) and not c.hidden_size % 32 + c.intermediate_size % 32 + c.vocab_size % 32

        def forward(tokens, start_pos):
            assert not c.rope_scaling and len(tokens) <= case.max_batch == 1 and tokens.shape[1] <= 3
            assert start_pos + tokens.shape[1] <= case.max_len <= 20 and tokens.flags.c_contiguous
            return model(tokens, start_pos)

        return forward

    text = str(verify_llama.assert_conforms(load, limits=limits))
    assert all(phrase in text for phrase in ("more than 3 tokens", "more than 1", "other head sizes", "rope-yarn"))


@pytest.mark.parametrize("fields", [{"max_chunk": 0}, {"unsupported": ["windows"]}, {"weight_bits": 1}])
def test_bad_limits(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Limits(**fields)


def test_parts_alone():
    assert verify_llama.check(None, parts=Parts(norm=builtin_adapter.norm)).verdict == "pass"
    report = verify_llama.check(None, parts=Parts(norm=lambda x, weight, eps: builtin_adapter.norm(x, weight, 1e-6)))
    assert [(f.block, f.cause_id, f.fitted) for f in report.findings] == [("norm", "norm-eps", 1e-6)]


def test_a_part_shows_the_head_that_is_wrong():
    def attention(q, k, v, window):
        output = builtin_adapter.attention(q, k, v, window)
        output[:, 1:2] *= 2
        return output

    (finding,) = verify_llama.check(None, parts=Parts(attention=attention), probe="part-attention-flat").findings
    assert [head for head, ratio in finding.error_by["head"] if ratio > 1] == [1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda ids: ids[:1] + ids, "added twice"), (lambda ids: ids[1:], "missing"), (lambda ids: ids[:9], None)],
)
def test_tokenizer_faults(change, cause):
    parts = Parts(tokenizer=lambda directory: lambda text: change(builtin_adapter.tokenizer(directory)(text)))
    (finding,) = verify_llama.check(None, parts=parts).findings
    assert finding.block == "tokenizer" and (cause in finding.cause if cause else finding.cause is None)


def drop_crossing_token(logits, temperature, top_p):
    probabilities, order = (logits.float() / temperature).softmax(-1).sort(descending=True)
    probabilities[:, 1:] *= (probabilities.cumsum(-1) <= top_p)[:, 1:] | (top_p == 1)
    return (probabilities / probabilities.sum(-1, keepdim=True)).gather(-1, order.argsort())


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        (drop_crossing_token, "crosses p"),
        (lambda logits, temperature, top_p: (logits.float() / temperature).softmax(-1), "top-p is ignored"),
    ],
)
def test_sampler_faults(sampler, cause):
    (finding,) = verify_llama.check(None, parts=Parts(sampler=sampler), dtype="bfloat16").findings
    assert finding.block == "sampling" and cause in finding.cause


def test_sampler_that_supports_nothing_is_inconclusive():
    def sampler(logits, temperature, top_p):
        raise NotImplementedError

    assert verify_llama.check(None, parts=Parts(sampler=sampler)).verdict == "inconclusive"


def test_case_gives_weights_in_any_form(tmp_path):
    case = Case(build_variant_checkpoint("tied"), "bfloat16", "cpu", 1, 8, tmp_path)
    hf, meta = case.weights("hf"), case.weights("meta", numpy=True)
    assert torch.equal(hf["lm_head.weight"], hf["model.embed_tokens.weight"])
    assert meta["output.weight"].dtype.name == "bfloat16" and case.meta_params()["n_kv_heads"] == 2
    k_proj = hf["model.layers.0.self_attn.k_proj.weight"].float().numpy()
    assert np.array_equal(meta["layers.0.attention.wk.weight"][:4], k_proj[[0, 8, 1, 9]])
    assert json.loads((case.path / "config.json").read_text())["rope_theta"] == 10000


def test_each_adapter_gets_its_own_model_file(tmp_path):
    for directory, factor in (("correct", 1), ("wrong", 2)):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "model.py").write_text(f"FACTOR = {factor}")
        source = "from model import FACTOR\nload = lambda case: lambda tokens: FACTOR * Model(case)(tokens, 0)"
        (tmp_path / directory / "adapter.py").write_text(f"from verify_llama.selftest.model import Model\n{source}")
        assert bool(verify_llama.check(tmp_path / directory / "adapter.py", probe="head").findings) == (factor == 2)


@pytest.mark.parametrize("limits", [Limits(head_dims=[8]), Limits(head_dims=[128], multiple_of=256)])
def test_a_deep_probe_fits_any_head_size(limits):
    assert_probe_passes(Model, "layers-deep", limits=limits)


def test_finding_names_the_batch_size_and_reproduces_with_its_limits():
    load = wrap_logits(lambda logits, case: logits * len(logits))
    (finding,) = verify_llama.check(load, limits=Limits(max_batch=2), probe="head", length=3).findings
    assert "3 tokens, batch size" in finding.smallest_case and "max_batch=2" in finding.reproduce
    assert eval(finding.reproduce, {"verify_llama": verify_llama, "load": load}).findings == [finding]


def test_a_part_must_be_a_function():
    with pytest.raises(InputError, match="norm"):
        Parts(norm="norm")

"""An exception is a declaration of an unsupported feature, a finding, or neither; only the first allows a pass."""

from dataclasses import make_dataclass

import pytest

import verify_llama
from verify_llama import InputError, Limits, Parts
from verify_llama.selftest.model import Model

SHORT = Limits(max_len=40)


def build_failing_load(condition, error):
    def load(case):
        if condition(case.config):
            raise error
        return Model(case)

    return load


@pytest.mark.parametrize("error", [NameError("typo"), MemoryError(), TypeError("unexpected keyword argument 'x'")])
def test_undeclared_exception_on_optional_case_is_inconclusive(error, select_probes, tmp_path):
    select_probes("head", "head-tied", "window", "whole-options")
    report = verify_llama.check(build_failing_load(lambda config: config.tie_word_embeddings, error), limits=SHORT)
    assert report.verdict == "inconclusive" and type(error).__name__ in report.inconclusive
    assert report.inconclusive.endswith("\nLIMITS = verify_llama.Limits(max_len=40, unsupported=['tied'])")
    assert str(report).count("raise error") == 1
    report.write_json(tmp_path / "report.json")
    assert verify_llama.Report.read_json(tmp_path / "report.json") == report


def test_declared_features_pass_and_are_named_in_the_verdict():
    base_keys = "dim n_layers n_heads n_kv_heads vocab_size multiple_of norm_eps rope_theta ffn_dim_multiplier"
    model_args = make_dataclass("ModelArgs", [(key, object, None) for key in base_keys.split()])

    def load(case):
        model_args(**case.meta_params())
        if case.config.tie_word_embeddings:
            raise NotImplementedError
        return Model(case)

    verdict_line = str(verify_llama.assert_conforms(load, limits=SHORT)).splitlines()[0]
    assert "gradients not checked" in verdict_line and "features not checked: window, tied" in verdict_line
    assert "cache" not in verdict_line


def test_required_feature_fails_if_skipped(select_probes):
    select_probes("head", "head-tied", "window", "cache-steps")
    load = build_failing_load(lambda config: config.sliding_window, NotImplementedError("no window"))
    report = verify_llama.check(load, limits=SHORT, require=["window", "tied", "cache", "sampler"])
    assert [finding.probe for finding in report.findings] == ["require-sampler", "require-window"]
    assert "no window" in report.findings[1].problem and report.exit_status == 1
    with pytest.raises(InputError, match="windows"):
        verify_llama.check(load, require="windows")


def test_load_error_on_required_case_is_a_finding(select_probes):
    select_probes("head", "scores-one-group", "whole")
    load = build_failing_load(lambda config: config.num_key_value_heads == 1, KeyError("absent"))
    report = verify_llama.check(load, limits=SHORT)
    (finding,) = report.findings
    assert "raise error" in finding.traceback and "verify_llama/subjects" not in finding.traceback
    assert report.checks[-1].name == "whole" and report.checks[-1].passed


def test_unsupported_required_case_is_inconclusive(select_probes):
    select_probes("head", "rope-theta")
    load = build_failing_load(lambda config: config.rope_theta != 10000, NotImplementedError("later"))
    with pytest.raises(AssertionError, match="INCONCLUSIVE: the required case rope-theta was not run"):
        verify_llama.assert_conforms(load, limits=SHORT)


def test_exception_beyond_the_context_must_be_declared(select_probes):
    def load(case):
        def forward(tokens, start_pos):
            assert start_pos + tokens.shape[1] <= case.config.max_position_embeddings
            return Model(case)(tokens, start_pos)

        return forward

    select_probes("head", "rope-stretched-linear")
    assert "unsupported=['extrapolation']" in verify_llama.check(load).inconclusive
    declared = verify_llama.check(load, limits=Limits(unsupported=["extrapolation"]))
    assert "extrapolation is declared unsupported" in str(declared) and "AssertionError" not in str(declared)


def test_exception_from_opening_a_tokenizer_is_inconclusive():
    report = verify_llama.check(None, parts=Parts(tokenizer=lambda directory: directory.typo))
    assert report.verdict == "inconclusive" and "AttributeError" in report.inconclusive


def test_write_error_in_case_path_is_not_a_finding(monkeypatch):
    def write_hf(*arguments, **options):
        raise OSError(28, "No space left on device")

    def load(case):
        try:
            return case.path
        except ValueError as error:
            raise RuntimeError("cannot load") from error

    monkeypatch.setattr("verify_llama.contract.case.write_hf", write_hf)
    with pytest.raises(InputError, match="cannot be written: No space left"):
        verify_llama.check(load, probe="rope")


def test_config_that_gguf_cannot_describe_is_unsupported():
    (skipped,) = verify_llama.check(lambda case: case.gguf(), probe="rope-dynamic-short").not_checked
    assert "dynamic" in skipped.reason and skipped.traceback is None

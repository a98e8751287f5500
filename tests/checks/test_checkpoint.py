"""Traces a PyTorch subject's activations on a checkpoint, and locates a fault among them."""

import pytest
import torch

import verify_llama
from llama_impl import loading
from llama_impl.checkpoint import write_hf
from verify_llama import Limits
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.weights import WHOLE
from verify_llama.selftest.layer_mutants import LAYER_MUTANTS, with_layer_fault
from verify_llama.selftest.model import Model, build_variant


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deep")
    write_hf(
        WHOLE.build_checkpoint(ConfigSpec(kv_heads=2, layers=5).build_config(Limits()), create_rng(0, "deep")),
        directory,
    )
    return directory


def check_parity(load, checkpoint):
    return verify_llama.check(load, checkpoint, "bfloat16", probe="checkpoint")


@pytest.mark.parametrize("layer", [0, 2, 4])
@pytest.mark.parametrize("component", LAYER_MUTANTS)
def test_a_fault_in_one_layer_is_reported_there(deep, component, layer):
    findings = check_parity(with_layer_fault(component, layer), deep).findings
    assert [(finding.block, finding.layer) for finding in findings] == [(component, layer)]


@pytest.mark.parametrize("subject", ["llama_impl", "transformers"])
def test_every_activation_is_found_without_a_name_map(deep, subject):
    report = check_parity(subject, deep)
    assert not report.findings and sum(check.layer is not None for check in report.checks) == 5 * 6


def test_without_modules_it_says_so_and_compares_logits(shared_model):
    assert "modules could not be found" in str(report := check_parity(Model, shared_model)) and not report.findings
    assert (
        check_parity(build_variant("relu", apply_activation=lambda m, x: x.relu()), shared_model).findings[0].cause_id
        == "ffn-relu"
    )


def test_a_checkpoint_that_is_unsupported_is_inconclusive(deep):
    def load(case):
        if case.checkpoint.format == "hf":
            raise NotImplementedError("too large")
        return Model(case)

    assert verify_llama.check(load, deep, limits=Limits(max_len=40)).verdict == "inconclusive"


def test_hooks_are_removed_after_an_exception(deep):
    def load(case):
        model = loading.load_model(case.checkpoint, torch.bfloat16, torch.device("cpu"))
        return lambda tokens: model(torch.from_numpy(tokens))[99]

    assert check_parity(load, deep).findings and not torch.nn.modules.module._global_forward_hooks

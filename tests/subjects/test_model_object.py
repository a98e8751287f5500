"""`check(model)` on a transformers model in memory."""

import pytest
import torch
import transformers

import verify_llama
from verify_llama import InputError


@pytest.fixture
def loaded(shared_model):
    return transformers.AutoModelForCausalLM.from_pretrained(shared_model, dtype=torch.float32)


class ScaledOutput(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 1.1 * self.inner(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_correct_model_passes_and_is_unchanged(shared_model, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(shared_model, dtype=dtype, attention_dropout=0.5).train()
    model.lm_head.eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = verify_llama.check(model)
    assert report.verdict == "pass", str(report)
    assert report.settings["dtype"] == dtype and any(check.layer == 1 for check in report.checks)
    assert model.training and not model.lm_head.training
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


def test_patched_layer_is_named(loaded):
    loaded.model.layers[1].mlp = ScaledOutput(loaded.model.layers[1].mlp)
    report = verify_llama.check(loaded)
    (finding,) = report.findings
    assert (finding.block, finding.layer, finding.fitted) == ("ffn", 1, 1.1)
    assert finding.reproduce == "verify_llama.check(model)"
    assert repr(report).startswith("<Report FAIL") and len(repr(report)) < 200
    assert report._repr_html_().startswith("<iframe sandbox") and "ffn, layer 1" in report._repr_html_()


def test_other_dtype_than_the_models_is_refused(loaded):
    with pytest.raises(InputError, match="the model computes in float32"):
        verify_llama.check(loaded, dtype="bfloat16")


def test_model_with_stacked_experts_is_read():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=64, num_local_experts=4)
    report = verify_llama.check(transformers.MixtralForCausalLM(config))
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda model: torch.nn.Linear(2, 2), "cannot read an object of type Linear; pass a transformers"),
        (lambda model: model.state_dict(), "cannot read an object of type OrderedDict"),
        (lambda model: model.model, "has no lm_head.weight; pass a transformers"),
        (lambda model: model.to("meta"), "offloaded or not loaded"),
    ],
)
def test_unreadable_object_is_refused(loaded, select, message):
    with pytest.raises(InputError, match=message):
        verify_llama.check(select(loaded))

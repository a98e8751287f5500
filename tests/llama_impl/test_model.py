"""The eager model against transformers: model families and gradients."""

import pytest
import torch
import transformers
from torch.nn import functional as F

from llama_impl import InputError, loading
from llama_impl.checkpoint import open_checkpoint
from llama_impl.checkpoint.hugging_face_config import build_config
from llama_impl.kernels import cpu
from llama_impl.model import Transformer
from llama_impl.runtime.decoder import Decoder

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 60,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


def load_model_pair(directory, model_type, **options):
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES, **options)
    )
    for parameter in reference.parameters():  # the default norm weights of 1 and biases of 0 would hide faults
        parameter.data.normal_(std=0.2 if parameter.ndim == 2 else 1)
    reference.save_pretrained(directory)
    return loading.load_model(open_checkpoint(directory), torch.float32, torch.device("cpu")), reference.eval()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("qwen2", {}), ("qwen2", WINDOWS), ("qwen3", {"head_dim": 20, "attention_bias": True, **WINDOWS})],
)
def test_qwen_matches_transformers(tmp_path, model_type, options):
    model, reference = load_model_pair(tmp_path, model_type, **options)
    tokens, decoder = torch.randint(60, (2, 14)), Decoder(model, 2)
    actual = torch.cat([decoder(chunk) for chunk in tokens.split([8, 1, 1, 4], 1)], 1)
    torch.testing.assert_close(actual, reference(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["phi3", "gemma2", "gemma3_text", "mixtral", "qwen3_moe"])
def test_other_families_are_refused_by_name(model_type):
    config = build_config(model_type, **SIZES)
    with pytest.raises(InputError, match=model_type):
        Transformer(config)


def test_gradients_with_a_tied_head_match_transformers(tmp_path):
    model, reference = load_model_pair(tmp_path, "llama", tie_word_embeddings=True, mlp_bias=True)
    tokens = torch.randint(60, (2, 9))
    F.cross_entropy(model.requires_grad_()(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
    reference(tokens, labels=tokens).loss.backward()
    expected = {name.removeprefix("model."): parameter.grad for name, parameter in reference.named_parameters()}
    torch.testing.assert_close({name: parameter.grad for name, parameter in model.named_parameters()}, expected)


def test_linear_keeps_the_gradient_of_the_bias_alone():
    bias = torch.zeros(1024, requires_grad=True)
    cpu.linear(torch.randn(3, 512), torch.randn(1024, 512), bias).sum().backward()
    assert torch.equal(bias.grad, torch.full((1024,), 3.0))

"""Configs as their publishers ship them, and checkpoints that Meta's own code wrote."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import verify_llama
from llama_impl.checkpoint import read_config

# hidden, layers, heads, KV heads, FFN, vocabulary, theta, llama3 factor, context
LLAMA_2_7B = (4096, 32, 32, 32, 11008, 32000, 1e4, None, 4096)
LLAMA_31_8B = (4096, 32, 32, 8, 14336, 128256, 5e5, 8, 131072)
LLAMA_31_70B = (8192, 80, 64, 8, 28672, 128256, 5e5, 8, 131072)
LLAMA_32_1B = (2048, 16, 32, 8, 8192, 128256, 5e5, 32, 131072)
TINY_LLAMA = (2048, 22, 32, 4, 5632, 32000, 1e4, None, 2048)
MODELS = {
    "hf/llama-2-7b": LLAMA_2_7B,
    "hf/llama-2-13b": (5120, 40, 40, 40, 13824, 32000, 1e4, None, 4096),
    "hf/llama-2-70b": (8192, 80, 64, 8, 28672, 32000, 1e4, None, 4096),
    "hf/llama-3.1-8b": LLAMA_31_8B,
    "hf/llama-3.2-1b": LLAMA_32_1B,
    "hf/llama-3.3-70b-instruct": LLAMA_31_70B,
    "hf/mistral-7b-v0.1-cut-to-1-layer": (4096, 1, 32, 8, 14336, 32000, 1e4, None, 32768),
    "hf/tinyllama-1.1b": TINY_LLAMA,
    "hf/tinyllama-1.1b-saved-by-v5": TINY_LLAMA,
    "meta/llama-2-7b": LLAMA_2_7B,
    "meta/llama-3-8b-instruct": (*LLAMA_31_8B[:7], None, 8192),
    "meta/llama-3-70b-instruct": (*LLAMA_31_70B[:7], None, 8192),
    "meta/llama-3.1-8b": LLAMA_31_8B,
    "meta/llama-3.1-70b-instruct": LLAMA_31_70B,
    "meta/llama-3.2-1b-instruct": LLAMA_32_1B,
    "meta/llama-3.2-3b-instruct": (3072, 28, 24, 8, 8192, 128256, 5e5, 32, 131072),
}


@pytest.mark.parametrize("name", MODELS)
def test_config(data, name):
    c = read_config(data / name, vocab_size=32000)
    sizes = c.hidden_size, c.num_hidden_layers, c.num_attention_heads, c.num_key_value_heads, c.intermediate_size
    rope = c.rope_theta, c.rope_scaling and c.rope_scaling["factor"], c.max_position_embeddings
    assert (*sizes, c.vocab_size, *rope) == MODELS[name]
    assert c.rms_norm_eps == 1e-5 and c.head_dim * c.num_attention_heads == c.hidden_size
    assert c.sliding_window == (4096 if "mistral" in name else None)
    assert c.tie_word_embeddings == (name == "hf/llama-3.2-1b")


@pytest.mark.parametrize("name", ["llama2-2-shards", "llama3.1-2-shards"])
def test_checkpoints_that_meta_wrote(data, cli, tmp_path, name):
    directory, expected = data / "meta-tiny" / name, data / f"meta-tiny/{name}.expected.safetensors"
    actual = tmp_path / "out"
    assert cli("reference", "--ckpt", directory, "--tokens", expected, "--out", actual).status == 0
    assert np.abs(load_file(actual)["logits"] - load_file(expected)["logits"]).max() < 1e-4
    assert cli("compare", expected, "--ckpt", directory, "--dtype", "float32").status == 0
    assert "random ids" in str(verify_llama.assert_conforms("llama_impl", directory))

"""The tokenizers of case.path and case.gguf(), in the programs that require one."""

import json
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from llama_impl import Config
from llama_impl.checkpoint import ArrayCheckpoint, open_checkpoint, write_hf
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.checkpoint.tensors import get_tensor_shapes
from llama_impl.tokenizer import find_tokenizer, load_tokenizer
from llama_impl.tokenizer.synthetic import write_synthetic_tokenizer
from verify_llama import Case
from verify_llama.probes.tokenizer_fixtures import EDGE_CASE_TEXTS, write_json_tokenizer, write_sentencepiece_tokenizer


def build_checkpoint(vocab_size):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "vocab_size": vocab_size}
    config, rng = (
        Config(**sizes, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1),
        np.random.default_rng(0),
    )
    return ArrayCheckpoint(
        config, {name: rng.standard_normal(shape, "f4") / 4 for name, shape in get_tensor_shapes(config).items()}
    )


def find_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@contextmanager
def start_server(path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "256", "-np", "1", "--no-warmup"]
    process = subprocess.Popen([find_program("llama-server"), "-m", path, *options], stderr=subprocess.DEVNULL)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(route, **body):
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), timeout=60) as response:
            return json.load(response)

    try:
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(urllib.error.URLError):
                send_request("tokenize", content="a")
                break
            time.sleep(0.05)
        yield send_request
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("vocab_size", [64, 1000])
def test_transformers_loads_synthetic_tokenizer(tmp_path, vocab_size):
    transformers = pytest.importorskip("transformers")
    directory = Case(build_checkpoint(vocab_size), "float32", "cpu", 1, 8, tmp_path).path
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    assert len(tokenizer) == len({tokenizer.decode([index]) for index in range(vocab_size)}) == vocab_size
    assert tokenizer.encode("a b 1") == load_tokenizer(find_tokenizer(directory)).encode("a b 1")


@pytest.mark.parametrize("vocab_size", [64, 1000])
def test_llama_server_returns_distinct_string_for_every_id(tmp_path, vocab_size):
    path = Case(build_checkpoint(vocab_size), "float32", "cpu", 1, 8, tmp_path).gguf()
    subprocess.run(
        [find_program("llama-quantize"), path, tmp_path / "q8.gguf", "Q8_0", "1"], check=True, capture_output=True
    )
    write_synthetic_tokenizer(tmp_path, vocab_size)
    with start_server(tmp_path / "q8.gguf") as send_request:
        response = send_request("v1/completions", prompt=[0, 1, 2, vocab_size - 1], max_tokens=1, logprobs=vocab_size)
        token_ids = send_request("tokenize", content="a b 1", add_special=True)["tokens"]
    entries = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert len({entry["token"] for entry in entries} - {""}) == len({entry["id"] for entry in entries}) == vocab_size
    assert token_ids == load_tokenizer(tmp_path / "tokenizer.json").encode("a b 1")


@pytest.mark.parametrize("write_tokenizer", [write_json_tokenizer, write_sentencepiece_tokenizer])
def test_gguf_keeps_own_tokenizer(tmp_path, write_tokenizer):
    write_hf(build_checkpoint(512), tmp_path)
    write_tokenizer(tmp_path)
    write_gguf(open_checkpoint(tmp_path), tmp_path / "model.gguf")
    assert len(open_checkpoint(tmp_path / "model.gguf").read_vocabulary().tokens) == 512
    with start_server(tmp_path / "model.gguf") as send_request:
        actual = [send_request("tokenize", content=text, add_special=True)["tokens"] for text in EDGE_CASE_TEXTS]
    assert actual == list(map(load_tokenizer(find_tokenizer(tmp_path)).encode, EDGE_CASE_TEXTS))

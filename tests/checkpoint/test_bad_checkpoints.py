"""Bad input exits 2 with one line that names the cause, and writes nothing."""

import argparse
import json
import os
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_impl import InputError
from llama_impl.checkpoint import open_checkpoint
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.checkpoint.hugging_face_config import build_hf_config, parse_hf_config
from llama_impl.checkpoint.meta import KNOWN_KEYS, build_meta_config, parse_meta_config
from tests.writers import edit_gguf, edit_json, edit_tensors, write_meta
from verify_llama.probes.fixtures import build_variant_checkpoint

GROUPED = build_variant_checkpoint("grouped")
Q = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def assert_refused(cli, tmp_path):
    def run_reference(checkpoint, *words, tokens=(1, 2, 3)):
        (tmp_path / "tokens.json").write_text(json.dumps(tokens))
        before = set(tmp_path.iterdir())
        options = ["--tokens", tmp_path / "tokens.json", "--out", tmp_path / "out.safetensors"]
        cli("reference", "--ckpt", checkpoint, *options).assert_refused(*words)
        assert set(tmp_path.iterdir()) == before

    return run_reference


def write_format(kind, model, tmp_path):
    """The checkpoint, and one of its files."""
    if kind == "model.gguf":
        write_gguf(GROUPED, tmp_path / kind)
        return tmp_path / kind, tmp_path / kind
    directory = model if (model / kind).exists() else write_meta(GROUPED, tmp_path / "meta", ranks=2)
    return directory, directory / kind


FILES = ["model.safetensors", "config.json", "consolidated.01.pth", "params.json", "model.gguf"]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (lambda data: b"<!DOCTYPE html>\n<html><body>403</body></html>", "HTML page"),
    ],
    ids=["truncated", "empty", "pointer", "page"],
)
def test_failed_download(assert_refused, model, tmp_path, kind, corrupt, cause):
    checkpoint, file = write_format(kind, model, tmp_path)
    file.write_bytes(corrupt(file.read_bytes()))
    assert_refused(checkpoint, kind, cause)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(Q), [Q, "missing"]),
        (lambda t: t.update({"model.layers.0.self_attn.q_norm.weight": t[Q][0]}), ["q_norm", "unexpected"]),
        (lambda t: t.update({f"module.{Q}": t[Q]}), [Q, "also stored"]),
        (lambda t: t.update({Q: t[Q][:-1]}), [Q, "shape [95, 96]"]),
        (lambda t: t.update({Q: t[Q].astype(np.int8)}), [Q, "I8"]),
        (lambda t: np.put(t[Q], 77, np.nan), [Q, "NaN"]),
        (lambda t: np.put(t["model.embed_tokens.weight"], -1, np.inf), ["embed_tokens", "infinity"]),
    ],
)
def test_bad_tensor(assert_refused, model, change, words):
    edit_tensors(model / "model.safetensors", change)
    assert_refused(model, *words)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"num_key_value_heads": 3}, ["k_proj", "config.json implies"]),
        ({"num_hidden_layers": 1}, ["model.layers.1", "unexpected"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "limit"]),
        ({"hidden_size": "96"}, ["hidden_size", "positive integer"]),
        ({"tie_word_embeddings": True}, ["lm_head.weight", "tie_word_embeddings"]),
        ({"model_type": "gemma"}, ["gemma", "model_type"]),
        ({"hidden_act": "gelu"}, ["hidden_act"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_scaling": {"rope_type": "proportional"}}, ["rope_type", "proportional"]),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}}, ["short_factor", "8 entries"]),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, ["rope_type", "full_attention"]),
        (
            {"model_type": "mixtral", "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
            ["layer_types"],
        ),
        ({"num_local_experts": 4}, ["num_local_experts"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["architectures"]),
        ({"model_type": "gemma2", "architectures": ..., "use_bidirectional_attention": True}, ["bidirectional"]),
        ({"quantization_config": {"bits": 4}}, ["quantization_config"]),
        ({"sliding_window": 8}, ["sliding_window", "ambiguous"]),
    ],
)
def test_bad_config(assert_refused, model, keys, words):
    edit_json(model / "config.json", **keys)
    assert_refused(model, *words)


@pytest.mark.parametrize(
    "metadata",
    [
        {"general.architecture": "falcon"},
        {"llama.attention.scale": 0.5},
        {"llama.attention.causal": False},
        {"llama.attention.head_count_kv": [2, 3]},
        {"llama.rope.dimension_count": 8},
        {"llama.rope.scaling.attn_factor": 2.0},
        {"llama.rope.scaling.yarn_ext_factor": 0.5},
        {"llama.final_logit_softcapping": 30.0},
    ],
    ids=str,
)
def test_bad_gguf_metadata(tmp_path, metadata):
    write_gguf(GROUPED, file := tmp_path / "model.gguf")
    edit_gguf(file, metadata)
    with pytest.raises(InputError, match=next(iter(metadata)).removeprefix("llama.")):
        open_checkpoint(file)


def test_unknown_ggml_type(assert_refused, tmp_path):
    write_gguf(GROUPED, file := tmp_path / "model.gguf")
    data, name = bytearray(file.read_bytes()), b"blk.0.attn_q.weight"
    data[data.index(name) + len(name) + 4 + 2 * 8] = 250  # after the rank and two dimensions
    file.write_bytes(data)
    assert_refused(file, name.decode(), "ggml type 250")


def test_meta_tensors_are_named_as_stored(assert_refused, tmp_path):
    directory = write_meta(GROUPED, tmp_path / "meta", ranks=2)
    edit_json(directory / "params.json", n_kv_heads=6)
    assert_refused(directory, "layers.0.attention.wk.weight", "params.json")
    (directory / "consolidated.00.pth").rename(directory / "consolidated.02.pth")
    assert_refused(directory, "consolidated.00.pth")


@pytest.mark.parametrize("tokens", [[1, 400], [-1], [], [[1, 2], [3]], [1.5], ["1"], [2**70]])
def test_bad_tokens(assert_refused, model, tokens):
    assert_refused(model, "tokens.json", tokens=tokens)


def test_pickle_code_is_not_executed(assert_refused, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    directory = write_meta(GROUPED, tmp_path / "meta")
    for stored in ({"x": DirectoryCreator()}, {"args": argparse.Namespace()}, {"step": 3}, [torch.ones(1)]):
        torch.save(stored, directory / "consolidated.00.pth")
        assert_refused(directory, "consolidated.00.pth", "tensor")


@pytest.mark.parametrize("target", ["../outside.safetensors", "{directory}/outside.safetensors"])
def test_index_outside_directory(assert_refused, model, tmp_path, target):
    (model / "model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": dict.fromkeys(GROUPED.shapes, target.format(directory=tmp_path))}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(model, "outside the directory")


def test_path_is_not_a_checkpoint(assert_refused, model, tmp_path):
    assert_refused(tmp_path / "absent", "absent", "no such")
    assert_refused(tmp_path, "neither config.json nor params.json")
    assert_refused(model / "model.safetensors", "pass the directory")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "yarn", "llama3", "mistral"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["rope_type", "type", "factor", "x"]), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from([*build_hf_config(GROUPED.config), "rope_parameters", "layer_types", *sorted(KNOWN_KEYS)]), JSON)
def test_any_value_in_a_config_is_read_or_refused(key, value):
    with suppress(InputError):
        if key in KNOWN_KEYS - {"vocab_size", "rope_theta"}:
            assert parse_meta_config(build_meta_config(GROUPED.config) | {key: value}, 400).head_dim > 0
        else:
            assert parse_hf_config(build_hf_config(GROUPED.config) | {key: value}).head_dim > 0


@pytest.mark.parametrize("kind", FILES)
def test_any_corrupt_byte_is_read_or_refused(model, tmp_path, kind):
    source, file = write_format(kind, model, tmp_path)
    original_bytes = file.read_bytes()

    @given(st.integers(0, min(len(original_bytes), 2500) - 1), st.integers(0, 255))
    def check_corruption(index, byte):
        file.unlink()  # a new file, since the old one may still be mapped
        file.write_bytes(original_bytes[:index] + bytes([byte]) + original_bytes[index + 1 :])
        with suppress(InputError):
            checkpoint = open_checkpoint(source)
            assert all(checkpoint.read(name).shape == shape for name, shape in checkpoint.shapes.items())

    check_corruption()

"""Every format gives the same tensors."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from safetensors.torch import load_file

from llama_impl import InputError
from llama_impl.checkpoint import ArrayCheckpoint, open_checkpoint, read_config, write_hf
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.checkpoint.meta import build_meta_config, iter_meta_weights
from llama_impl.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    convert_half_split_to_interleaved,
    convert_interleaved_to_half_split,
    get_meta_name,
    get_tensor_shapes,
)
from llama_impl.config import require_dtype
from oracles.frequencies import compute_inverse_frequencies
from tests.writers import edit_gguf, edit_json, edit_tensors, has_same_weights, write_meta
from verify_llama import Limits
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.fixtures import VARIANTS, build_variant_checkpoint
from verify_llama.probes.weights import WHOLE

GROUPED = build_variant_checkpoint("grouped")


@pytest.mark.parametrize("variant", VARIANTS)
def test_hugging_face_round_trip(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("llama_impl.checkpoint.hugging_face.SHARD_BYTES", 300_000)
    original = build_variant_checkpoint(variant)
    write_hf(original, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert open_checkpoint(tmp_path).config == original.config and has_same_weights(open_checkpoint(tmp_path), original)


@pytest.mark.parametrize("variant", VARIANTS)
def test_gguf_round_trip_or_named_error(variant, tmp_path):
    original, file = build_variant_checkpoint(variant), tmp_path / "model.gguf"
    if variant in ("window", "dynamic"):
        with pytest.raises(InputError, match=variant):
            write_gguf(original, file)
        return
    write_gguf(original, file)
    assert has_same_weights(open_checkpoint(file), original)
    assert np.allclose(
        compute_inverse_frequencies(open_checkpoint(file).config),
        compute_inverse_frequencies(original.config),
        rtol=1e-4,
        atol=0,
    )


@given(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.sampled_from([0, 1]), st.data())
def test_row_ranges_of_meta_shards(tmp_path_factory, ranks, kv_heads, embedding_axis, data):
    config = ConfigSpec(heads=4, kv_heads=kv_heads, head_dim=6, vocab=32, ffn=40).build_config(Limits())
    original = WHOLE.build_checkpoint(config, np.random.default_rng(0))
    stored = open_checkpoint(write_meta(original, tmp_path_factory.mktemp("meta"), ranks, embedding_axis))
    assert stored.config == config and has_same_weights(stored, original)
    name = data.draw(st.sampled_from(list(original.shapes)))
    start = data.draw(st.integers(0, original.shapes[name][0] - 1))
    rows = slice(start, start + data.draw(st.integers(1, 50)))
    assert np.array_equal(stored.read(name, rows), original.read(name, rows))


def test_qk_permutation():
    assert convert_interleaved_to_half_split(np.arange(12), 6).tolist() == [0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]
    assert convert_half_split_to_interleaved(convert_interleaved_to_half_split(np.arange(12), 6), 6).tolist() == list(
        range(12)
    )


@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_with_inv_freq_buffers(model, shards):
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    (model / "model.safetensors").unlink()
    files = {
        name: f"pytorch_model-{index % 2}.bin" if shards > 1 else "pytorch_model.bin"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, model / file)
    if shards > 1:
        (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert has_same_weights(open_checkpoint(model), GROUPED)


def test_unrelated_files_are_not_opened(model):
    for name in (
        "training_args.bin",
        "optimizer.pt",
        "adapter_model.safetensors",
        "params.json",
        "._model.safetensors",
    ):
        (model / name).write_text("not a checkpoint")
    assert has_same_weights(open_checkpoint(model), GROUPED)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_bom_and_crlf(model, encoding):
    file = model / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert open_checkpoint(model).config == GROUPED.config


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 5e4, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 50000, "rope_scaling": {"rope_type": "linear", "type": "dynamic", "factor": 2.0}},
        {"rope_theta": ..., "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e4}, "head_dim": ...},
    ],
)
def test_rope_keys_of_each_transformers_version(model, keys):
    edit_json(model / "config.json", **keys)
    expected = replace(GROUPED.config, rope_theta=5e4, rope_scaling={"rope_type": "linear", "factor": 2})
    assert open_checkpoint(model).config == expected


def test_absent_keys_take_family_defaults(model):
    edit_json(model / "config.json", rms_norm_eps=..., model_type="mistral")
    assert (open_checkpoint(model).config.rms_norm_eps, open_checkpoint(model).config.sliding_window) == (1e-6, 4096)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_weights_under_either_name(tmp_path, names):
    tied = build_variant_checkpoint("tied")
    write_hf(tied, tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda t: t.update(dict.fromkeys(names, t.pop(EMBEDDING))))
    assert has_same_weights(open_checkpoint(tmp_path), tied)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_wrapper_prefixes_are_removed(model, prefix):
    def add_prefix(tensors):
        for name in list(tensors):
            tensors[prefix + name.replace(".mlp.", "._orig_mod.mlp.")] = tensors.pop(name)

    edit_tensors(model / "model.safetensors", add_prefix)
    assert has_same_weights(open_checkpoint(model), GROUPED)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("keys", "expected_fields"),
    [
        ({"architectures": ["FSDPLlamaForCausalLM"]}, {}),
        ({"sliding_window": 1 << 20}, {}),
        ({"sliding_window": 8, "use_sliding_window": False}, {}),
        ({"model_type": "mistral", "sliding_window": 8, "layer_types": ["full_attention"] * 2}, {}),
        ({"rope_scaling": YARN | {"mscale_all_dim": 0, "beta_fast": 0}}, {"rope_scaling": YARN}),
        (
            {"rope_scaling": YARN | {"factor": None}, "max_position_embeddings": 4096},
            {"rope_scaling": YARN, "max_position_embeddings": 4096},
        ),
        (
            {"rope_scaling": YARN, "original_max_position_embeddings": 256},
            {"rope_scaling": YARN | {"original_max_position_embeddings": 256}},
        ),
    ],
)
def test_config_keys_are_read_as_in_transformers(model, keys, expected_fields):
    edit_json(model / "config.json", **keys)
    assert read_config(model / "config.json") == replace(GROUPED.config, **expected_fields)


@pytest.mark.parametrize(
    ("metadata", "expected_scaling"),
    [
        ({"attention.sliding_window": 8, "rope.scaling.yarn_attn_factor": 2.0}, {}),
        ({"tensor_data_layout": "pth", "rope.scaling.yarn_truncate": True, "rope.scaling.yarn_ext_factor": 1.0}, {}),
        ({"attention.head_count_kv": [2, 2]}, {}),
        ({"rope.scaling.attn_factor": 2.0}, {"attention_factor": pytest.approx(2 * 1.138629)}),
    ],
)
def test_gguf_keys_are_read_as_in_llama_cpp(tmp_path, metadata, expected_scaling):
    original = build_variant_checkpoint("yarn")
    write_gguf(original, file := tmp_path / "model.gguf")
    edit_gguf(file, {f"llama.{key}": value for key, value in metadata.items()})
    assert dict(read_config(file)) == {
        **original.config,
        "rope_scaling": original.config.rope_scaling | expected_scaling,
    }


def test_gguf_with_fused_qkv(tmp_path):
    def fuse_qkv(tensors):
        for layer in ("blk.0", "blk.1"):
            parts = [tensors.pop(f"{layer}.attn_{name}.weight") for name in "qkv"]
            tensors[f"{layer}.attn_qkv.weight"] = np.concatenate(parts)

    write_gguf(GROUPED, file := tmp_path / "model.gguf")
    edit_gguf(file, {}, fuse_qkv)
    assert has_same_weights(open_checkpoint(file), GROUPED)


def test_mistral_layout(tmp_path):
    config = replace(GROUPED.config, rope_theta=1e4, sliding_window=19, max_position_embeddings=32768)
    save_file(dict(iter_meta_weights(GROUPED)), tmp_path / "consolidated.safetensors")
    params = {"dim": 96, "n_layers": 2, "head_dim": 16, "hidden_dim": config.intermediate_size, "n_heads": 6}
    params |= {"n_kv_heads": 2, "norm_eps": config.rms_norm_eps, "vocab_size": 400, "sliding_window": 19}
    (tmp_path / "params.json").write_text(json.dumps(params))
    assert open_checkpoint(tmp_path).config == config and has_same_weights(open_checkpoint(tmp_path), GROUPED)
    edit_json(tmp_path / "params.json", sliding_window=...)
    with pytest.raises(InputError, match="rope_theta is missing"):
        open_checkpoint(tmp_path)


def test_mistral_layout_with_experts(tmp_path):
    config = replace(
        GROUPED.config, model_type="mixtral", num_local_experts=2, num_experts_per_tok=1, norm_topk_prob=True
    )
    rng = np.random.default_rng(0)
    original = ArrayCheckpoint(config, {name: rng.random(shape) for name, shape in get_tensor_shapes(config).items()})
    tensors = dict(iter_meta_weights(original))
    assert {"layers.1.feed_forward.gate.weight", "layers.1.feed_forward.experts.1.w3.weight"} < tensors.keys()
    save_file(tensors, tmp_path / "consolidated.safetensors")
    params = build_meta_config(GROUPED.config) | {"moe": {"num_experts": 2, "num_experts_per_tok": 1}}
    (tmp_path / "params.json").write_text(json.dumps(params))
    assert open_checkpoint(tmp_path).config == config and has_same_weights(open_checkpoint(tmp_path), original)


@pytest.mark.parametrize("use_hf_rope", [False, True])
def test_executorch_params(tmp_path, use_hf_rope):
    write_meta(GROUPED, tmp_path)
    if use_hf_rope:
        tensors = {get_meta_name(name): torch.tensor(GROUPED.read(name)) for name in GROUPED.shapes}
        torch.save(tensors, tmp_path / "consolidated.00.pth")
    keys = {"hidden_dim": GROUPED.config.intermediate_size, "multiple_of": ..., "attention_qkv_bias": False}
    edit_json(tmp_path / "params.json", **keys, use_hf_rope=use_hf_rope)
    assert has_same_weights(open_checkpoint(tmp_path), GROUPED)


def test_read_config_takes_vocab_size_from_meta_weights(tmp_path):
    edit_json(write_meta(GROUPED, tmp_path) / "params.json", vocab_size=-1)
    assert read_config(tmp_path).vocab_size == 400
    (tmp_path / "consolidated.00.pth").unlink()
    with pytest.raises(InputError, match="vocab_size=-1"):
        read_config(tmp_path)


def test_writers_read_only_row_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("llama_impl.checkpoint.base.CHUNK_ELEMENT_COUNT", 1000)
    read_sizes = []

    class RecordingCheckpoint(ArrayCheckpoint):
        def _read(self, name, rows):
            read_sizes.append((values := super()._read(name, rows)).size)
            return values

    checkpoint = RecordingCheckpoint(GROUPED.config, GROUPED.tensors)
    write_hf(checkpoint, tmp_path / "hf")
    write_gguf(checkpoint, tmp_path / "model.gguf")
    assert max(read_sizes) == GROUPED.config.head_dim * GROUPED.config.hidden_size  # one permuted head
    assert all(has_same_weights(open_checkpoint(tmp_path / name), GROUPED) for name in ("hf", "model.gguf"))


def test_write_hf_follows_the_umask_and_keeps_eos_ids(model, tmp_path):
    (model / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    write_hf(open_checkpoint(model), tmp_path / "copy", "bfloat16")
    assert len({file.stat().st_mode for file in (tmp_path / "copy").iterdir()}) == 1
    copy = open_checkpoint(tmp_path / "copy")
    assert copy.eos_ids == {2, 7, 9} and copy.read(HEAD).dtype.name == "bfloat16"


def test_dtype_abbreviations():
    names = ["bf16", "fp16", "half", "fp32", torch.bfloat16]
    assert list(map(require_dtype, names)) == ["bfloat16", "float16", "float16", "float32", "bfloat16"]

"""The quantized readers, against layers that generate_quantized_layers.py had each format's library pack."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from llama_impl import Config, InputError
from llama_impl.checkpoint import ArrayCheckpoint, open_checkpoint, write_hf
from llama_impl.checkpoint.base import Quantization
from llama_impl.checkpoint.files import to_numpy
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.checkpoint.tensors import EMBEDDING, get_tensor_shapes
from verify_llama.offline.checkpoint_diff import diff

LAYERS_PATH = Path(__file__).parents[1] / "stored/quantized-layers.safetensors"
with safe_open(LAYERS_PATH, "numpy") as file:
    VARIANTS = {name: json.loads(value) for name, value in sorted(file.metadata().items())}
PREFIX = "model.layers.0.mlp.gate_proj"
WEIGHT = f"{PREFIX}.weight"


def write_quantized(directory, variant, settings=None, edit_layer=None):
    """Write a checkpoint whose gate_proj is the stored layer, and return the library's values for it."""
    row_count, column_count = VARIANTS[variant]["shape"]
    sizes = {"hidden_size": column_count, "intermediate_size": row_count, "head_dim": 8, "vocab_size": 64}
    config = Config(**sizes, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(shape, "f4") / 8 for name, shape in get_tensor_shapes(config).items()}
    write_hf(ArrayCheckpoint(config, tensors), directory)
    layer = {key.split("/")[1]: value for key, value in load_file(LAYERS_PATH).items() if key.split("/")[0] == variant}
    expected = to_numpy(layer.pop("expected"))
    if edit_layer:
        edit_layer(layer)
    tensors = {name: torch.from_numpy(values) for name, values in tensors.items() if name != WEIGHT}
    save_file(tensors | {f"{PREFIX}.{key}": value for key, value in layer.items()}, directory / "model.safetensors")
    raw_config = json.loads((directory / "config.json").read_text())
    raw_config["quantization_config"] = VARIANTS[variant]["config"] | (settings or {})
    (directory / "config.json").write_text(json.dumps(raw_config))
    return expected


def assert_matches_library(checkpoint, variant, expected):
    actual = checkpoint.read(WEIGHT)[:: VARIANTS[variant]["row_stride"]]
    np.testing.assert_allclose(
        actual, expected.astype("f4"), rtol=max(float(ml_dtypes.finfo(expected.dtype).eps), 3e-7)
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_reader_matches_library_for_any_row_range(tmp_path, variant):
    expected = write_quantized(tmp_path, variant)
    checkpoint = pickle.loads(pickle.dumps(open_checkpoint(tmp_path)))  # as a subprocess receives it
    assert_matches_library(checkpoint, variant, expected)
    chunks = [checkpoint.read(WEIGHT, slice(start, start + 3)) for start in range(0, checkpoint.shapes[WEIGHT][0], 3)]
    assert np.array_equal(np.concatenate(chunks), checkpoint.read(WEIGHT))


@pytest.mark.parametrize(
    ("variant", "settings", "edit_layer"),
    [
        ("gptq-4", {}, lambda layer: layer.update(bias=torch.zeros(32))),
        ("compressed-fp8-tensor", {"quant_method": "fp8"}, lambda layer: layer.update(input_scale=torch.ones(()))),
    ],
)
def test_tensors_that_do_not_enter_weights_are_ignored(tmp_path, variant, settings, edit_layer):
    expected = write_quantized(tmp_path, variant, settings, edit_layer)
    assert_matches_library(open_checkpoint(tmp_path), variant, expected)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("awq", Quantization("awq", 4, 16, None, "joint")),
        ("gptq-8-channel", Quantization("gptq", 8, 64, None, "joint")),
        ("fp8-block", Quantization("fp8", 8, 16, 8)),
        ("compressed-int8", Quantization("compressed-tensors int8", 8, 32, 8, "joint")),
        ("bitsandbytes-nf4-nested", Quantization("bitsandbytes nf4", 4, 64)),
    ],
)
def test_checkpoint_describes_quantization(tmp_path, variant, expected):
    write_quantized(tmp_path, variant)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.get_quantization(WEIGHT), checkpoint.get_quantization(EMBEDDING)) == (expected, None)


def test_gguf_describes_quantization(tmp_path):
    write_quantized(tmp_path, "awq")
    write_gguf(open_checkpoint(tmp_path), tmp_path / "model.gguf", "q8_0")
    checkpoint = open_checkpoint(tmp_path / "model.gguf")
    assert checkpoint.get_quantization(WEIGHT) == Quantization("Q8_0", 8, 32, 8)
    assert checkpoint.get_quantization("model.norm.weight") is None


@pytest.mark.parametrize(
    ("variant", "settings", "edit_layer", "message"),
    [
        ("awq", {"quant_method": "fbgemm_fp8"}, None, "quant_method='fbgemm_fp8'"),
        ("awq", {"version": "gemv"}, None, "version='gemv'"),
        ("awq", {"group_size": 32}, None, r"scales has shape \[4, 32\]"),
        ("awq", {}, lambda layer: layer.pop("qzeros"), "qzeros is missing"),
        ("gptq-4", {"checkpoint_format": "marlin"}, None, "checkpoint_format='marlin'"),
        ("gptq-4", {"bits": 8}, None, "scales has shape"),
        ("gptq-4", {"desc_act": True}, None, "g_idx is missing"),
        ("gptq-4", {}, lambda layer: layer.update(bias=torch.ones(32)), "bias is unexpected"),
        ("gptq-4-desc-act", {}, lambda layer: layer["g_idx"].sub_(1), "g_idx has values outside"),
        ("fp8-block", {"weight_block_size": [0, 1]}, None, "weight_block_size"),
        ("fp8-block", {}, lambda layer: layer.pop("weight_scale_inv"), "weight is stored as F8_E4M3"),
        ("compressed-int4", {"format": "nvfp4-pack-quantized"}, None, "nvfp4"),
        ("compressed-int4", {"transform_config": {"config_groups": {}}}, None, "transform_config"),
        ("compressed-int4", {}, lambda layer: layer.update(weight_g_idx=torch.zeros(64).int()), "weight_g_idx"),
        ("bitsandbytes-int8", {}, lambda layer: layer["weight_format"].add_(2), "weight_format"),
        ("bitsandbytes-nf4", {}, lambda layer: layer.update(weight=layer["weight"][1:]), "does not hold 33 x 45"),
    ],
)
def test_unsupported_or_inconsistent_variant_is_refused(tmp_path, variant, settings, edit_layer, message):
    write_quantized(tmp_path, variant, settings, edit_layer)
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("variant", ["gptq-4", "awq", "fp8-block", "bitsandbytes-fp4", "compressed-int4"])
def test_diff_accepts_quantization_error_only(tmp_path, variant):
    write_quantized(tmp_path / "quantized", variant)
    checkpoint = open_checkpoint(tmp_path / "quantized")
    verdicts = []
    for scale in (1.0001, 1.2):
        tensors = {name: checkpoint.read(name) * (scale if name == WEIGHT else 1) for name in checkpoint.shapes}
        write_hf(ArrayCheckpoint(checkpoint.config, tensors), tmp_path / "original")
        verdicts.append(diff(str(tmp_path / "original"), str(checkpoint.path), "", allow_rounding=True).verdict)
    assert verdicts == ["pass", "inconclusive" if variant == "awq" else "fail"]


def test_reference_and_compare_read_quantized_checkpoint(cli, tmp_path):
    write_quantized(directory := tmp_path / "model", "gptq-4")
    (tmp_path / "tokens.json").write_text(json.dumps(list(range(40))))
    output_path = tmp_path / "reference.safetensors"
    assert cli("reference", "--ckpt", directory, "--tokens", tmp_path / "tokens.json", "--out", output_path).status == 0
    assert cli("compare", output_path, "--ckpt", directory, "--dtype", "float32").status == 0

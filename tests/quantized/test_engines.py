"""Real quantized engines: llama-server on files from llama-quantize, torchao's int4 and bitsandbytes' NF4."""

import importlib
import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import verify_llama
from llama_impl.checkpoint import open_checkpoint
from llama_impl.checkpoint.gguf import write_gguf
from oracles import Oracle, Precision
from oracles.rounding import Emulated
from verify_llama import Limits
from verify_llama.checks.quantizer import check_stored_quantizer
from verify_llama.contract.quantization import infer_serving_limits
from verify_llama.offline.compare_dump import compare_dump
from verify_llama.probes.packed.source import generate_packed_checkpoint, recognize_packed_source

EXAMPLES = Path(__file__).parents[2] / "examples"
# K-quants need widths that are multiples of 256.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 2048,
    "max_position_embeddings": 256,
    "rope_theta": 100000.0,
}
SERVER = "llama-server -m {gguf} --host 127.0.0.1 --port {port} -t 1"


@pytest.fixture(scope="module")
def probe_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("probes")
    (directory / "config.json").write_text(json.dumps(CONFIG))
    return generate_packed_checkpoint(str(directory), 0, None)


@pytest.fixture(scope="module", params=["Q8_0", "Q4_K_M"])
def quantized_file(request, probe_checkpoint, tmp_path_factory):
    program, directory = shutil.which("llama-quantize"), tmp_path_factory.mktemp("quantized")
    if not (program and shutil.which("llama-server")):
        pytest.skip("needs llama-quantize and llama-server")
    write_gguf(probe_checkpoint, directory / "original.gguf")
    path = directory / f"{request.param}.gguf"
    subprocess.run([program, directory / "original.gguf", path, request.param, "1"], check=True, capture_output=True)
    return path


def compare_oracle_dump(path, rounding=None, has_activations=False):
    oracle, tokens = Oracle(open_checkpoint(path), rounding), np.arange(10, 26)[None]
    activations = {"embedding": oracle.embed(tokens)} if has_activations else {}
    np.savez(path.with_suffix(".npz"), tokens=tokens, logits=oracle.compute_logits(tokens), **activations)
    return compare_dump(path.with_suffix(".npz"), str(path), Precision(), "compare")


def check_file_quantizer(path):
    return check_stored_quantizer(recognize_packed_source(open_checkpoint(path), str(path)), None, "")


def test_llama_quantize_conforms_and_implies_activation_limits(quantized_file):
    results = check_file_quantizer(quantized_file)
    assert len(results.checks) == 4 and not results.findings
    group_size = 32 if quantized_file.stem == "Q8_0" else 256
    limits = infer_serving_limits(Limits(weight_bits=4), open_checkpoint(quantized_file))
    assert limits == Limits(activation_bits=8, activation_group_size=group_size)


@pytest.mark.parametrize(("option", "passes"), [("", True), ("--rope-freq-base 50000", False)])
def test_llama_server_fails_only_with_a_wrong_theta(cli, quantized_file, tmp_path, option, passes):
    options = "--ckpt", quantized_file, "--max-len", 128, "--probe", "rope-long", "--json", tmp_path / "report.json"
    cli("check", "--serve", f"{SERVER} {option}", *options)
    report = verify_llama.Report.read_json(tmp_path / "report.json")
    assert [check.passed for check in report.checks] == [passes]
    assert "8-bit activations" in report.scope and "assumed" in report.scope


def test_a_file_with_wrong_scales_fails_although_the_oracle_reads_them(probe_checkpoint, tmp_path):
    write_gguf(probe_checkpoint, tmp_path / "model.gguf", "q8_0")
    assert not check_file_quantizer(tmp_path / "model.gguf").findings
    tensors = gguf.GGUFReader(tmp_path / "model.gguf", "r+").tensors
    blocks = next(tensor for tensor in tensors if tensor.name == "blk.1.ffn_down.weight").data.reshape(-1, 34)
    blocks[:, :2].view(np.float16)[:] *= 1.03
    blocks.flush()
    (finding,) = check_file_quantizer(tmp_path / "model.gguf").findings
    assert "too large by 3" in finding.problem and "layers.1.mlp.down_proj" in finding.about


@pytest.mark.parametrize("has_activations", [False, True])
def test_a_wrong_conversion_fails_without_quantization(monkeypatch, probe_checkpoint, tmp_path, has_activations):
    with monkeypatch.context() as patch:
        patch.setattr("llama_impl.checkpoint.gguf.is_rotated", lambda name: False)
        write_gguf(probe_checkpoint, tmp_path / "model.gguf", "float16")
    report = compare_oracle_dump(tmp_path / "model.gguf", has_activations=has_activations)
    assert [finding.block for finding in report.findings] == ["quantizer"]
    assert "_proj.weight is not quantized" in report.findings[0].problem


def test_compare_names_the_limits_of_a_quantized_file(shared_model, tmp_path):
    write_gguf(open_checkpoint(shared_model), tmp_path / "model.gguf", "q8_0")
    assert "quantizer not checked" in compare_oracle_dump(tmp_path / "model.gguf").summary
    rounding = Emulated(Precision(activation_bits=8, activation_group_size=32), 9)
    (finding,) = compare_oracle_dump(tmp_path / "model.gguf", rounding).findings
    assert "Limits(activation_bits=8, activation_group_size=32)" in finding.hint


def patch_torchao_weight(packed, fault):
    scales, zeros = packed.scale_and_zero.unbind(-1)  # [groups, rows]
    if fault == "zero-point":
        zeros += scales
    else:
        scales.copy_(scales * 16 / 15 if fault == "scale" else scales.roll(1, 0))
    return packed


def patch_bitsandbytes_weight(packed, fault):
    scales = packed.quant_state.absmax
    if fault == "zero-point":  # NF4 has none, so each code moves to the next level
        packed.data.copy_(((packed.data >> 4) + 1).clamp(max=15) << 4 | ((packed.data & 15) + 1).clamp(max=15))
    else:
        scales.copy_(scales * 16 / 15 if fault == "scale" else scales.roll(1))
    return packed


@pytest.mark.parametrize(
    ("library", "patch_weight"), [("torchao", patch_torchao_weight), ("bitsandbytes", patch_bitsandbytes_weight)]
)
@pytest.mark.parametrize("fault", [None, "zero-point", "scale", "group-order"])
def test_library_fails_only_with_a_fault(monkeypatch, select_probes, library, patch_weight, fault):
    pytest.importorskip(library)
    monkeypatch.syspath_prepend(EXAMPLES)
    adapter = importlib.import_module(f"{library}_adapter")
    pack_weight = adapter.pack_weight
    if fault:
        monkeypatch.setattr(adapter, "pack_weight", lambda weight: patch_weight(pack_weight(weight), fault))
    select_probes("ffn", "ffn-aligned", "whole")
    report = verify_llama.check(adapter)
    assert sum(check.passed for check in report.checks if check.group != "quantizer") == 3
    assert [finding.block for finding in report.findings] == ["quantizer"] * bool(fault)

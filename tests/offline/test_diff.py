import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFWriter

from llama_impl.checkpoint import ArrayCheckpoint, gguf, open_checkpoint
from llama_impl.checkpoint.gguf import get_gguf_name, write_gguf
from llama_impl.checkpoint.tensors import (
    convert_half_split_to_interleaved,
    convert_interleaved_to_half_split,
    get_tensor_shapes,
)
from tests.writers import read_all_tensors, write_meta, write_tensors
from verify_llama import Limits
from verify_llama.offline.checkpoint_diff import diff
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.weights import WHOLE

CONFIG = ConfigSpec(heads=8, kv_heads=2, layers=2).build_config(Limits())
ORIGINAL = replace(WHOLE, exact=False).build_checkpoint(CONFIG, np.random.default_rng(0))


@pytest.fixture(scope="module")
def meta(tmp_path_factory):
    return write_meta(ORIGINAL, tmp_path_factory.mktemp("meta"), ranks=2)


def write_converted(directory, change=lambda name, tensors: tensors[name], config=CONFIG):
    tensors = read_all_tensors(ORIGINAL)
    return write_tensors(config, {name: change(name, tensors) for name in tensors}, directory)


def build_edit(substrings, change):
    return lambda name, tensors: (
        change(tensors[name]) if any(part in name for part in substrings.split()) else tensors[name]
    )


def build_swap(first, second):
    return lambda name, tensors: tensors[name.replace(first, second) if first in name else name.replace(second, first)]


def list_findings(first, second, **options):
    return [(f.cause_id, f.block, f.layer) for f in diff(str(first), str(second), "", **options).findings]


def test_correct_conversion_passes(cli, meta, tmp_path):
    write_gguf(ORIGINAL, tmp_path / "model.gguf")
    assert cli("diff", meta, write_converted(tmp_path)).status == cli("diff", tmp_path / "model.gguf", meta).status == 0


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            build_edit("q_proj k_proj", lambda w: convert_half_split_to_interleaved(w, 16)),
            ("permutation", "rope", None),
        ),
        (
            build_edit("q_proj k_proj", lambda w: convert_interleaved_to_half_split(w, 16)),
            ("permutation", "rope", None),
        ),
        (
            build_edit(
                "k_proj", lambda w: convert_interleaved_to_half_split(convert_half_split_to_interleaved(w, 16), 4)
            ),
            ("permutation-heads", "rope", None),
        ),
        (
            build_edit("v_proj", lambda w: convert_interleaved_to_half_split(w, 16)),
            ("permutation-values", "attention", None),
        ),
        (build_swap("gate_proj", "up_proj"), ("swapped", "ffn", None)),
        (build_swap("1.input_layernorm", "1.post_attention_layernorm"), ("swapped", "norm", 1)),
        (build_edit("0.self_attn.o_proj", np.transpose), ("transposed", "attention", 0)),
        (build_edit("down_proj", lambda w: np.roll(w, w.shape[1] // 2, 1)), ("reordered", "ffn", None)),
        (lambda name, t: t[name.replace("lm_head", "model.embed_tokens")], ("copied", "lm_head", None)),
        (build_edit("1.mlp.up_proj", lambda w: np.where(w == w.max(), 0, w)), ("values", "ffn", 1)),
        (build_edit("model.norm", lambda w: w * 1.001), ("values", "norm", None)),
        (build_edit("weight", lambda w: w.astype("bfloat16")), ("rounding", None, None)),
        (build_edit("weight", lambda w: w.astype("float16").astype("float32")), ("rounding", None, None)),
    ],
)
def test_each_conversion_fault_is_named(meta, tmp_path, change, expected):
    assert list_findings(meta, write_converted(tmp_path, change)) == [expected]


def test_config_field_is_named(cli, meta, tmp_path):
    completed = cli("diff", meta, write_converted(tmp_path, config=replace(CONFIG, rope_theta=5e5)))
    assert completed.status == 1 and "rope_theta is 10000.0 in the first and 500000.0" in completed.out


def test_quantization_is_rounding_and_hides_no_fault(meta, tmp_path):
    file = tmp_path / "model.gguf"
    write_gguf(ORIGINAL, file, "q8_0")
    assert (
        list_findings(meta, file) == [("rounding", None, None)] and list_findings(meta, file, allow_rounding=True) == []
    )
    unpermuted = write_converted(
        tmp_path, build_edit("q_proj k_proj", lambda w: convert_half_split_to_interleaved(w, 16))
    )
    assert list_findings(unpermuted, file, allow_rounding=True) == [("permutation", "rope", None)]


@pytest.mark.parametrize(("scale", "same"), [(1, True), (1.1, False)])
def test_four_bits_hide_no_wrong_scale(meta, tmp_path, monkeypatch, scale, same):
    monkeypatch.setitem(gguf.ENCODINGS, "q4_0", (gguf.Encoding.Q4_0, 2))
    write_gguf(
        open_checkpoint(write_converted(tmp_path, build_edit("proj", lambda w: w * scale))), tmp_path / "q.gguf", "q4_0"
    )
    assert (not list_findings(meta, tmp_path / "q.gguf", allow_rounding=True)) == same


def test_report_never_replaces_a_gguf_file(cli, meta, tmp_path):
    write_gguf(ORIGINAL, file := tmp_path / "nameless")
    cli("diff", meta, file, "--json", file).assert_refused("also an input")
    cli("reference", "--ckpt", file, "--text", "a", "--out", file).assert_refused("also an input")
    cli("check", "--json", tmp_path / "other.gguf").assert_refused("checkpoint")


def test_rounding_finding_names_both_dtypes(meta, tmp_path):
    write_converted(tmp_path, build_edit("weight", lambda w: w.astype("float16").astype("float32")))
    (finding,) = diff(str(meta), str(tmp_path), "").findings
    assert "float32 in the first and float16 stored as float32 in the second" in finding.cause


@pytest.fixture(scope="module")
def quantizer_inputs(tmp_path_factory):
    """A float32 GGUF file, the same with a rank-8 update of 2% in q_proj, and an importance matrix."""
    directory, rng = tmp_path_factory.mktemp("quantizer"), np.random.default_rng(0)
    config = replace(CONFIG, hidden_size=256, intermediate_size=256, head_dim=32, num_hidden_layers=1, vocab_size=64)
    tensors = {name: rng.standard_t(5, shape).astype("f4") / 16 for name, shape in get_tensor_shapes(config).items()}
    write_gguf(ArrayCheckpoint(config, tensors), directory / "base.gguf")
    for scale in (0.9, 1.1):
        scaled_tensors = {name: values * (scale if "q_proj" in name else 1) for name, values in tensors.items()}
        write_gguf(ArrayCheckpoint(config, scaled_tensors), directory / f"scaled-{scale}.gguf")
    update = rng.standard_normal((256, 8), "f4") @ rng.standard_normal((8, 256), "f4")
    weight = tensors["model.layers.0.self_attn.q_proj.weight"]
    weight += update * (0.02 * weight.std() / update.std())
    write_gguf(ArrayCheckpoint(config, tensors), directory / "merged.gguf")
    writer = GGUFWriter(directory / "imatrix.gguf", "llama")
    writer.add_array("imatrix.datasets", ["synthetic"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name in (get_gguf_name(name, config) for name in tensors if "_proj" in name):
        writer.add_tensor(f"{name}.in_sum2", rng.lognormal(0, 3, (1, 256)).astype("f4"))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return directory


@pytest.mark.parametrize("has_imatrix", [False, True])
@pytest.mark.parametrize(
    "scheme", ["Q8_0", "Q6_K", "Q5_1", "Q5_K_M", "Q4_0", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K", "IQ3_S"]
)
def test_llama_quantize_output_passes_unless_fine_tune_is_lost(quantizer_inputs, tmp_path, scheme, has_imatrix):
    program = shutil.which("llama-quantize") or pytest.skip("llama-quantize is not on PATH")
    options, output_path = ["--imatrix", quantizer_inputs / "imatrix.gguf"] * has_imatrix, tmp_path / "model.gguf"
    subprocess.run(
        [program, *options, quantizer_inputs / "base.gguf", output_path, scheme, "1"], check=True, capture_output=True
    )
    assert list_findings(quantizer_inputs / "base.gguf", output_path, allow_rounding=True) == []
    report = diff(str(quantizer_inputs / "merged.gguf"), str(output_path), "", allow_rounding=True)
    if scheme == "IQ3_S":  # a vector codebook
        assert any("below the quantization error" in skipped.what for skipped in report.not_checked)
    else:
        assert [finding.cause for finding in report.findings] == ["q_proj has other values"]
    for path in quantizer_inputs.glob("scaled-*.gguf") if scheme in ("Q6_K", "Q4_K_M") else ():
        assert list_findings(path, output_path, allow_rounding=True) == [("values", "attention", 0)]

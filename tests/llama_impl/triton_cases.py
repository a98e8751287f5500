"""Runs the Triton kernels: on a GPU if there is one, and otherwise in the interpreter.

Triton reads TRITON_INTERPRET on import, so test_triton.py runs this file in a process of its own.
"""

import importlib.util
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import verify_llama
from llama_impl import Config, loading
from llama_impl.devices import resolve_device
from llama_impl.kernels import triton as kernels
from llama_impl.kernels.tiles import AttentionTile, ProjectionTile
from llama_impl.runtime import build_decode_step, triton_step
from llama_impl.runtime.decoder import Decoder

# Probes and their lengths. Each exercises one more component than those before it.
PROBES = {"norm-odd-steps": 1, "norm-narrow": 1, "ffn-odd-steps": 1, "values-grouped": 2, "rope-grouped": 3}
MUTANTS = {
    "norm_kernel": ("norm", "tl.sum(x * x) / width", "tl.sum(x * x) / BLOCK"),
    "projection_kernel-norm": ("norm", "tl.sum(squares) / width", "tl.sum(squares) / (width - 1)"),
    "projection_kernel-swiglu": ("ffn", "gate * tl.sigmoid(gate) * up", "up * tl.sigmoid(up) * gate"),
    "attention_kernel-softmax": ("attention", "total * rescale + tl.sum", "tl.sum"),
    "attention_kernel-rope": ("rope", "x * cos + partner * sin", "x * cos - partner * sin"),
}
ODD_SIZES = Config(42, 50, 1, 2, 1, 12, 70)
QWEN3 = {"qk_norm": True, "qkv_bias": True, "layer_types": ["full_attention", "sliding_attention"]}
DYNAMIC_ROPE = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16}


def find_first_faulty_block():
    for probe, length in PROBES.items():
        report = verify_llama.check("llama_impl:triton", probe=probe, length=length)
        assert report.checks, report
        if report.findings:
            return report.findings[0].block
    return None


def test_kernels_pass_the_probes():
    assert find_first_faulty_block() is None


@pytest.mark.parametrize(("block", "original", "mutated"), MUTANTS.values(), ids=MUTANTS)
def test_seeded_fault_fails_in_its_block(block, original, mutated, tmp_path, monkeypatch):
    source, file = Path(kernels.__file__).read_text(), tmp_path / "mutant.py"
    assert source.count(original) == 1
    file.write_text(source.replace(original, mutated))
    spec = importlib.util.spec_from_file_location("mutant", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    for name in ("project_rows", "attend_to_cache"):
        monkeypatch.setattr(triton_step, name, getattr(module, name))
    assert find_first_faulty_block() == block


@pytest.mark.parametrize(
    ("options", "padding", "dtype", "quantize"),
    [
        ({"num_hidden_layers": 2, "sliding_window": 21, **QWEN3}, [0], torch.float32, None),
        ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, [0, 37], torch.float32, "int8"),
        ({"num_key_value_heads": 2, **DYNAMIC_ROPE}, [0], torch.float16, "int8"),
    ],
    ids=["qwen3-windows", "biases-padding", "dynamic-float16"],
)
def test_step_matches_eager_after_prefill_and_rollback(options, padding, dtype, quantize, monkeypatch):
    # Tiles this small give several programs, iterations and splits.
    monkeypatch.setattr(kernels, "select_projection_tile", lambda *_: ProjectionTile(64, 32, 4, 1, 0))
    monkeypatch.setattr(kernels, "select_attention_tile", lambda *_: AttentionTile(16, 16, 4, 3))
    torch.manual_seed(0)
    device = resolve_device(None)
    model = loading.build_random_model(replace(ODD_SIZES, **options), dtype, device, quantize)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.uniform_(0.5, 1.5)
    tokens = torch.randint(70, (len(padding), 61), device=device)

    def decode_tokens(step):
        decoder = Decoder(model, len(padding), torch.tensor(padding, device=device), step)
        decoder(tokens[:, :59])
        decoder.truncate_cache(52)
        return torch.cat([decoder(token) for token in tokens[:, 59:].split(1, 1)], 1)

    expected = decode_tokens(None)  # before the step fuses the weights
    actual = decode_tokens(build_decode_step(model, "triton"))
    torch.testing.assert_close(actual, expected, atol=1e-5 if dtype == torch.float32 else 1e-2, rtol=0)

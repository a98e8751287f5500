"""Compiled decoding and int8 weights. `verify-llama check --impl llama_impl:compiled` covers more shapes."""

import shutil

import pytest
import torch

import verify_llama
from llama_impl import Config, InputError, LLaMA, loading
from llama_impl.checkpoint.base import ArrayCheckpoint
from llama_impl.kernels import cpu
from llama_impl.quantization import int8
from llama_impl.runtime import aot, build_decode_step, compiled_step
from llama_impl.runtime.decoder import Decoder
from oracles import Precision
from verify_llama.checks.checkpoint import build_checkpoint_probe
from verify_llama.contract.calls import CallSequence
from verify_llama.probes.fixtures import VARIANTS, build_variant_checkpoint
from verify_llama.subjects.builtin import llama_impl as builtin_adapter


@pytest.mark.skipif(not shutil.which("g++") or torch.__version__ < "2.8", reason="needs g++ and torch 2.8")
def test_one_compilation_serves_every_length_and_later_models(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_IMPL_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled_step, "MAX_PROMPT_LENGTH", 24)
    # The layers differ, so the first layer's mask must not serve the second.
    layer_types = ["sliding_attention", "full_attention"]
    config = Config(48, 40, 2, 4, 2, 16, 60, sliding_window=9, layer_types=layer_types, qk_norm=True, qkv_bias=True)
    model = loading.build_random_model(config, torch.float32, torch.device("cpu"))
    tokens = torch.randint(60, (1, 200), generator=torch.Generator().manual_seed(0))
    weights = {name if "lm_head" in name else f"model.{name}": w.numpy() for name, w in model.state_dict().items()}
    probe = build_checkpoint_probe(ArrayCheckpoint(config, weights), [CallSequence.from_tokens(tokens.numpy())])
    for prompt_length in (11, 131):
        decoder = Decoder(model, 1, step=build_decode_step(model, True))
        logits = [decoder(tokens[:, :prompt_length])]
        with monkeypatch.context() as patch:
            patch.setattr(model, "forward", lambda *arguments: pytest.fail("the step fell back to eager"))
            decoder(tokens[:, :5])
            decoder.truncate_cache(prompt_length)
            logits += [decoder(chunk) for chunk in tokens[:, prompt_length:-20].split(1, dim=1)]
            logits.append(decoder(tokens[:, -20:]))
        assert not probe.get_reference(Precision()).compare_output(torch.cat(logits, 1)[0].numpy()).failed
        monkeypatch.setattr(aot, "_build_package", lambda *arguments: pytest.fail("the step was compiled again"))


def test_a_missing_compiler_is_an_error_and_no_fallback(shared_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_IMPL_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "absent-compiler")
    with pytest.raises(InputError, match=r"absent-compiler|requires torch"):
        LLaMA.build(shared_model, compile=True).generate([[1, 2]], max_gen_len=2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_tensor_is_made_on_the_models_device(variant):
    model = loading.build_random_model(build_variant_checkpoint(variant).config, torch.float32, torch.device("meta"))
    decoder = Decoder(model, 2, padding=torch.zeros(2, dtype=torch.int64, device="meta"))
    for count in (30, 1):  # mixing devices raises, and so does reading a value back
        assert decoder(torch.zeros(2, count, dtype=torch.int64, device="meta")).is_meta


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_upcast_product_rounds_once(monkeypatch, dtype):
    monkeypatch.setattr(cpu, "TILE_ELEMENT_COUNT", 1000)  # several tiles, and a short last one
    x, weight, bias = (torch.randint(-20, 20, shape).double() for shape in ((2, 5, 96), (47, 96), (47,)))
    actual = cpu.multiply_upcast(x.to(dtype), weight.to(dtype), bias.to(dtype))
    assert torch.equal(actual, (x @ weight.T + bias).to(dtype))


@pytest.mark.parametrize("only_avx2", [False, True])
@pytest.mark.parametrize(("batch", "width"), [(1, 64), (3, 64), (1, 66)])
def test_multiply_and_reduce_of_int8_are_exact(monkeypatch, only_avx2, batch, width):
    monkeypatch.setattr(cpu, "ONLY_AVX2", only_avx2)
    x, weight = torch.randint(-20, 20, (batch, 1, width)), torch.randint(-127, 128, (301, width))
    weight[0] = -1  # whose bits are a NaN's
    assert torch.equal(cpu.multiply_and_reduce(x.float(), weight.to(torch.int8)), (x @ weight.T).float())


def test_int8_holds_one_byte_for_each_weight(shared_model):
    weights = LLaMA.build(shared_model, quantize="int8").model.state_dict().values()
    assert {weight.dtype for weight in weights if weight.ndim == 2} == {torch.int8}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_correct_int8_passes(shared_model, dtype):
    verify_llama.assert_conforms("llama_impl:int8", shared_model, dtype)


def test_undeclared_int8_fails():
    options = {"limits": verify_llama.Limits(), "parts": verify_llama.Parts()}
    assert verify_llama.check(builtin_adapter.int8, probe="ffn", **options).verdict == "fail"


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda values, scale: (values, scale.roll(1)),
        lambda values, scale: (values, scale * 1.08),
        lambda values, scale: (values.clamp(max=125) + 2, scale),
        lambda values, scale: (values // 16 * 16, scale),
    ],
    ids=["scales-of-other-rows", "scales-too-large", "zero-point-off", "four-bits"],
)
def test_wrong_quantization_fails(monkeypatch, corrupt):
    original = int8.quantize_weight
    monkeypatch.setattr(int8, "quantize_weight", lambda rows: corrupt(*original(rows)))
    assert verify_llama.check("llama_impl:int8", probe="quantizer").verdict == "fail"

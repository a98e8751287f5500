"""The Triton decode step, with or without a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from llama_impl import Config, InputError, LLaMA, loading

triton = pytest.importorskip("triton")
MAX_SHARED_MEMORY_BYTES = 99 << 10  # the least that a GPU of compute capability 8.0 or later gives one program


def test_kernel_cases_pass():
    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("triton_cases.py")]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(("capability", "quantize"), [(80, None), (90, "int8")])
def test_every_kernel_compiles(capability, quantize, monkeypatch, tmp_path):
    from llama_impl.kernels import triton as kernels
    from llama_impl.runtime.triton_step import TritonLayer

    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_device=lambda: capability, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: target
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(kernels, "supports_dependent_launch", lambda device: capability >= 90)
    binaries, run_kernel = [], triton.JITFunction.run

    def compile_kernel(kernel, *arguments, warmup, **options):
        binaries.append(run_kernel(kernel, *arguments, warmup=True, **options))

    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    config = Config(2048, 2048, 1, 16, 8, 128, 64, qk_norm=True, qkv_bias=True)
    model = loading.build_random_model(config, torch.bfloat16, torch.device("cpu"), quantize).to("meta")
    layer, zeros = TritonLayer(model.layers[0], None), model.norm.weight.new_zeros
    dtypes = (torch.int64, torch.int64, torch.float32, torch.float32, torch.int32)
    state = kernels.StepState(*(zeros(1, dtype=dtype) for dtype in dtypes))
    for batch_size in (1, 8):
        layer(zeros(batch_size, 2048), model.new_cache(batch_size, 1024)[0], state)

    assert {binary.name for binary in binaries} == {"norm_kernel", "projection_kernel", "attention_kernel"}
    for binary in binaries:
        assert binary.asm["cubin"] and binary.metadata.shared <= MAX_SHARED_MEMORY_BYTES
        assert ("griddepcontrol.wait" in binary.asm["ptx"]) == (capability >= 90)


def test_cpu_without_the_interpreter_is_refused(shared_model):
    with pytest.raises(InputError, match="TRITON_INTERPRET"):
        LLaMA.build(shared_model, device="cpu", compile="triton")

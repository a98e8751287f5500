"""The CUDA speed targets, in bfloat16, on random weights of Llama-2-7B's and Llama-3.2-1B's shapes."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from backends import (
    Backend,
    Timing,
    build_llama_impl_backend,
    build_prompts,
    build_transformers_backend,
    measure_copy_bandwidth,
)
from common import print_table

from llama_impl import Config, LLaMA, loading
from llama_impl.checkpoint.hugging_face_config import build_hf_config
from llama_impl.runtime import build_decode_step
from llama_impl.tokenizer import load_tokenizer
from verify_llama.probes.tokenizer_fixtures import write_json_tokenizer

LLAMA_2_7B = Config(4096, 11008, 32, 32, 32, 128, 32000)
LLAMA_3_2_1B = Config(2048, 8192, 16, 32, 8, 64, 128256, rope_theta=500000.0, tie_word_embeddings=True)
PROMPT_LENGTH, LONG_PROMPT_LENGTH, TOKEN_COUNT = 16, 1024, 256
# Prints the seconds from a loaded model to its first compiled step, including the import of Triton.
FIRST_USE_SCRIPT = f"""
import time, torch
from llama_impl import Config, loading
from llama_impl.runtime import build_decode_step
from llama_impl.runtime.decoder import Decoder
model = loading.build_random_model({LLAMA_2_7B}, torch.bfloat16, torch.device("cuda"))
tokens = torch.ones(1, 1, dtype=torch.int64, device="cuda")
Decoder(model, 1)(tokens).cpu()
start = time.perf_counter()
Decoder(model, 1, step=build_decode_step(model, "triton"))(tokens).cpu()
print(time.perf_counter() - start)
"""


def measure_first_use(cache_directory: Path) -> float:
    environment = os.environ | {"TRITON_CACHE_DIR": str(cache_directory)}
    return float(subprocess.check_output([sys.executable, "-c", FIRST_USE_SCRIPT], env=environment))


def print_cuda_targets(directory: Path, round_count: int) -> None:
    write_json_tokenizer(directory)
    tokenizer, rng = load_tokenizer(directory / "tokenizer.json"), np.random.default_rng(0)
    first_use_seconds, second_process_seconds = (measure_first_use(directory / "triton") for _ in range(2))
    bandwidth = measure_copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Copy bandwidth: {bandwidth / 1e9:,.0f} GB/s\n", flush=True)
    rows: dict[str, list[float | None]] = {}

    def build_llama_impl(config: Config, quantize: str | None = None) -> tuple[Backend, int]:
        model = loading.build_random_model(config, torch.bfloat16, torch.device("cuda"), quantize)
        llama = LLaMA(model, tokenizer, frozenset(), 4096, 8, build_decode_step(model, "triton"))
        byte_count = sum(w.nbytes for module in (model.layers, model.lm_head) for w in module.state_dict().values())
        return build_llama_impl_backend(llama), byte_count

    def build_transformers(config: Config, compile: bool = False) -> Backend:
        hf_config = transformers.LlamaConfig(**build_hf_config(config))
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(hf_config, dtype=torch.bfloat16)
        return build_transformers_backend(model.eval(), directory, compile)

    def measure_median(backend: Backend, batch_size: int, length: int, token_count: int, count: int) -> Timing:
        timings = [backend(build_prompts(tokenizer, batch_size, length, rng), token_count) for _ in range(count)]
        return Timing(*map(median, zip(*timings, strict=True)))

    def add_row(name: str, backend: Backend, byte_count: int, batch_size: int = 1, is_static: bool = False) -> float:
        """Returns the tokens per second of the whole call, prefill included."""
        # A static cache is recompiled whenever it grows, so its warm-up is the longest call.
        measure_median(backend, batch_size, 2 * PROMPT_LENGTH, TOKEN_COUNT if is_static else 3, 1)
        timing = measure_median(backend, batch_size, PROMPT_LENGTH, TOKEN_COUNT, round_count)
        steps_per_second = TOKEN_COUNT / timing.total_seconds
        rows[name] = [batch_size * steps_per_second, 100 * byte_count * steps_per_second / bandwidth]
        rows[name] += [batch_size / timing.step_seconds, 100 * byte_count / timing.step_seconds / bandwidth]
        print(f"{name}: {rows[name][0]:,.0f} tokens/s", file=sys.stderr)
        return batch_size * steps_per_second

    def measure_prefill(backend: Backend, length: int) -> float:
        return measure_median(backend, 1, length, 2, 9).first_token_seconds

    (backend, byte_count), reference = build_llama_impl(LLAMA_2_7B), build_transformers(LLAMA_2_7B)
    rate_7b = add_row("7B", backend, byte_count)
    batch_rate = add_row("7B, batch 8", backend, byte_count, 8)
    int8_rate = add_row("7B, int8", *build_llama_impl(LLAMA_2_7B, "int8"))
    transformers_rate = add_row("7B, transformers", reference, byte_count)
    prefill_speedups = [
        measure_prefill(reference, length) / measure_prefill(backend, length)
        for length in (PROMPT_LENGTH, LONG_PROMPT_LENGTH)
    ]
    (backend, byte_count), reference = build_llama_impl(LLAMA_3_2_1B), build_transformers(LLAMA_3_2_1B, compile=True)
    rate_1b = add_row("1B", backend, byte_count)
    static_rate = add_row("1B, transformers, static cache and `torch.compile`", reference, byte_count, is_static=True)

    print_table(["", "Whole call, tokens/s", "% of bandwidth", "Decode only, tokens/s", "% of bandwidth"], rows)
    print()
    targets: dict[str, list[float | None]] = {
        "7B, % of copy bandwidth": [rows["7B"][1], 90],
        "7B, speedup over transformers": [rate_7b / transformers_rate, 3],
        "1B, % of copy bandwidth": [rows["1B"][1], 78],
        "1B, speedup over compiled transformers": [rate_1b / static_rate, 2],
        "7B, batch 8 over batch 1": [batch_rate / rate_7b, 7],
        "7B, int8 over bfloat16": [int8_rate / rate_7b, 1.6],
        f"7B, prefill of {PROMPT_LENGTH} tokens, speedup over transformers": [prefill_speedups[0], 1],
        f"7B, prefill of {LONG_PROMPT_LENGTH:,} tokens, speedup over transformers": [prefill_speedups[1], 1],
        "First use, seconds (at most)": [first_use_seconds, 15],
        "Second process, seconds (at most)": [second_process_seconds, 2],
    }
    print_table(["", "Measured", "Target"], targets)

"""Greedy text generation by llama_impl, transformers and llama.cpp, behind one timing interface."""

import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers

from llama_impl import LLaMA, inference
from llama_impl.tokenizer import Tokenizer
from verify_llama.probes.tokenizer_fixtures import SAMPLE_TEXT


class Timing(NamedTuple):
    first_token_seconds: float
    step_seconds: float  # the mean over the tokens after the first
    total_seconds: float


Backend = Callable[[list[str], int], Timing]  # takes the prompts and the number of new tokens


def read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def build_prompts(tokenizer: Tokenizer, batch_size: int, length: int, rng: np.random.Generator) -> list[str]:
    """A batch of one random passage of about `length` tokens."""
    ids, start = tokenizer.encode(SAMPLE_TEXT * 20), int(rng.integers(1, 200))
    return [tokenizer.decode(ids[start : start + length])] * batch_size


def time_generation(generate: Callable[[list[str], int, Callable[[], None]], None]) -> Backend:
    """`generate` must call its last argument whenever it has computed the logits of a token."""

    def run_backend(prompts: list[str], token_count: int) -> Timing:
        first_token_times: list[float] = []
        start = read_clock()
        generate(prompts, token_count, lambda: None if first_token_times else first_token_times.append(read_clock()))
        end, [first_token_time] = read_clock(), first_token_times
        return Timing(first_token_time - start, (end - first_token_time) / (token_count - 1), end - start)

    return run_backend


def build_llama_impl_backend(llama: LLaMA) -> Backend:
    llama.eos_ids, sample = frozenset(), inference.sample

    def generate(prompts: list[str], token_count: int, record_token: Callable[[], None]) -> None:
        with patch.object(inference, "sample", lambda *arguments: record_token() or sample(*arguments)):
            llama.text_completion(prompts, temperature=0, max_gen_len=token_count)

    return time_generation(generate)


def build_transformers_backend(model: Any, tokenizer_directory: Path, compile: bool = False) -> Backend:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_directory)
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    if compile:
        compile_config = transformers.CompileConfig()
        compile_config._compile_all_devices = True  # by default it compiles only for accelerators
        options |= {"cache_implementation": "static", "compile_config": compile_config}

    def generate(prompts: list[str], token_count: int, record_token: Callable[[], None]) -> None:
        inputs = tokenizer(prompts, return_tensors="pt", return_token_type_ids=False).to(model.device)
        processors = transformers.LogitsProcessorList([lambda ids, scores: record_token() or scores])
        ids = model.generate(**inputs, max_new_tokens=token_count, logits_processor=processors, **options)
        assert ids.shape[1] == inputs.input_ids.shape[1] + token_count
        tokenizer.batch_decode(ids)

    return time_generation(generate)


def build_llama_cpp_backend(gguf_file: Path, tokenizer: Tokenizer) -> Backend:
    """Runs llama.cpp's own benchmark, which excludes tokenization and sampling."""

    def run_backend(prompts: list[str], token_count: int) -> Timing:
        command = ["llama-batched-bench", "-m", gguf_file, "--output-format", "jsonl", "-c", 2048]
        command += ["-npp", len(tokenizer.encode(prompts[0])), "-ntg", token_count, "-npl", len(prompts)]
        command += ["-t", torch.get_num_threads()]
        output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
        row = next(json.loads(line) for line in output.splitlines() if line.startswith("{"))
        return Timing(row["t_pp"], row["t_tg"] / token_count, row["t_pp"] + row["t_tg"])

    return run_backend


def measure_copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, in a large copy on the GPU."""
    source, target = torch.randn(2, 1 << 29, device="cuda")

    def time_copies() -> float:
        start = read_clock()
        for _ in range(10):
            target.copy_(source)
        return (read_clock() - start) / 10

    return 2 * source.nbytes / min(time_copies() for _ in range(5))

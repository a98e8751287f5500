"""Times text generation by llama_impl, transformers and llama.cpp, and compares it with the memory bandwidth.

python benchmarks/speed.py --ckpt HuggingFaceTB/SmolLM2-135M --dtype bfloat16
python benchmarks/speed.py --wide 2 --dtype bfloat16
python benchmarks/speed.py --cuda-targets
"""

import argparse
import math
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import backends
import numpy as np
import torch
import transformers
from backends import Backend, Timing
from common import CLI, measure_process, print_table, write_7b_wide
from cuda_targets import print_cuda_targets

from llama_impl import LLaMA
from llama_impl.checkpoint import Checkpoint, open_checkpoint, resolve_checkpoint_path
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.checkpoint.tensors import EMBEDDING
from llama_impl.tokenizer import Tokenizer, find_tokenizer, load_tokenizer

# Batch size, prompt tokens, new tokens.
SCENARIOS = {"short": (1, 16, 64), "long": (1, 1024, 24), "batch": (8, 16, 24)}
BUILD_OPTIONS = {"eager": {}, "compiled": {"compile": True}, "int8": {"compile": True, "quantize": "int8"}}
BACKEND_NAMES = [*BUILD_OPTIONS, "transformers", "transformers-compiled", "llama.cpp"]
TRANSFORMERS_SCRIPT = """
import sys, torch, transformers as t
path, dtype, device = sys.argv[1:]
model = t.AutoModelForCausalLM.from_pretrained(path, dtype=getattr(torch, dtype)).to(device)
model.generate(**t.AutoTokenizer.from_pretrained(path)("Hello", return_tensors="pt").to(device), max_new_tokens=2)
"""


def build_backend(
    name: str, directory: Path, tokenizer: Tokenizer, dtype: str, device: str, gguf_file: Path
) -> Backend:
    if name in BUILD_OPTIONS:
        return backends.build_llama_impl_backend(
            LLaMA.build(directory, dtype=dtype, device=device, **BUILD_OPTIONS[name])
        )
    if name == "llama.cpp":
        write_gguf(open_checkpoint(directory), gguf_file, dtype)
        return backends.build_llama_cpp_backend(gguf_file, tokenizer)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=getattr(torch, dtype)).to(device)
    return backends.build_transformers_backend(model, directory, compile=name == "transformers-compiled")


def build_memory_timer(checkpoint: Checkpoint, dtype: str, device: str) -> Callable[[], float]:
    """Times one read of the weights of a step: by the copy bandwidth on a GPU, and the fastest reduction on a CPU."""
    is_tied = checkpoint.config.tie_word_embeddings
    element_count = sum(math.prod(shape) for name, shape in checkpoint.shapes.items() if name != EMBEDDING or is_tied)
    byte_count = element_count * getattr(torch, dtype).itemsize
    if device != "cpu":
        return lambda: byte_count / backends.measure_copy_bandwidth()
    memory = torch.ones(byte_count // 4096, 1024)

    def time_call(function: Callable[[], object]) -> float:
        start = backends.read_clock()
        function()
        return backends.read_clock() - start

    reductions = [memory.sum, partial(memory.sum, 1), partial(memory.mv, memory[0].clone())]
    return lambda: min(median(time_call(reduction) for _ in range(7)) for reduction in reductions)


def measure_startup(name: str, directory: Path, dtype: str, device: str) -> tuple[float | None, float | None]:
    """Seconds and peak GB of a new process that generates two tokens, so that it also loads any compiled code."""
    if name == "transformers":
        return measure_process(sys.executable, "-c", TRANSFORMERS_SCRIPT, directory, dtype, device)
    if name not in BUILD_OPTIONS:
        return None, None
    options = {"ckpt": directory, "dtype": dtype, "device": device, "max-gen-len": 2, **BUILD_OPTIONS[name]}
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    return measure_process(*CLI, "generate", "Hello", *flags)


def print_generation_table(directory: Path, arguments: argparse.Namespace, gguf_file: Path) -> None:
    dtype, device, rng = arguments.dtype, arguments.device, np.random.default_rng(0)
    tokenizer = load_tokenizer(find_tokenizer(directory))
    has_llama_cpp = device == "cpu" and shutil.which("llama-batched-bench")
    names = [name for name in arguments.only if name != "llama.cpp" or has_llama_cpp]
    runners = {name: build_backend(name, directory, tokenizer, dtype, device, gguf_file) for name in names}
    time_memory_read = build_memory_timer(open_checkpoint(directory), dtype, device)
    timings: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    memory_seconds = []
    for scenario in arguments.scenarios:
        batch_size, length, token_count = SCENARIOS[scenario]
        # transformers compiles for minutes at each new shape, so it runs only the first scenario.
        active = [name for name in names if name != "transformers-compiled" or scenario == arguments.scenarios[0]]
        for name in set(active) - {"llama.cpp"}:  # warm-up; a static cache must already have its largest size
            warmup_length = length + token_count + 32 if name == "transformers-compiled" else 4
            runners[name](backends.build_prompts(tokenizer, batch_size, warmup_length, rng), 3)
        for index in range(1 if scenario == "long" else arguments.rounds):
            # Each round has a new prompt of a new length, so work that is cached per shape is timed.
            prompts = backends.build_prompts(tokenizer, batch_size, length + index, rng)
            for name in active:
                timings[name, scenario].append(runners[name](prompts, token_count))
            memory_seconds.append(time_memory_read())

    def compute_rate(name: str, scenario: str, field: str, token_count: int) -> float | None:
        samples = [getattr(timing, field) for timing in timings[name, scenario]]
        return token_count / median(samples) if samples else None

    rows = {
        name: [
            compute_rate(name, "short", "total_seconds", SCENARIOS["short"][2]),
            (rate := compute_rate(name, "short", "first_token_seconds", 1)) and 1e3 / rate,
            *(compute_rate(name, scenario, "step_seconds", SCENARIOS[scenario][0]) for scenario in SCENARIOS),
            compute_rate(name, "long", "first_token_seconds", SCENARIOS["long"][1]),
            *(measure_startup(name, directory, dtype, device) if arguments.processes else (None, None)),
        ]
        for name in names
    }
    rows["memory bandwidth limit"] = [None, None, 1 / median(memory_seconds), *[None] * 5]
    model_name = f"7B-wide, {arguments.wide} layers" if arguments.wide else arguments.ckpt
    headings = ["Whole call", "First token, ms", "Decode", "After 1,024", "Batch of 8", "Prefill", "Process, s"]
    print_table([f"{model_name}, {dtype}", *headings, "Peak, GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cuda-targets", action="store_true", help="measure the CUDA targets on random weights")
    parser.add_argument("--ckpt", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--wide", type=int, metavar="LAYERS", help="a generated model with Llama-2-7B's layers")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    default_names = [name for name in BACKEND_NAMES if name != "transformers-compiled"]
    parser.add_argument("--only", nargs="+", choices=BACKEND_NAMES, default=default_names)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--no-processes", dest="processes", action="store_false", help="skip start-up time and memory")
    arguments = parser.parse_args()
    if arguments.cuda_targets and not torch.cuda.is_available():
        parser.error("--cuda-targets requires a CUDA device")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        if arguments.cuda_targets:
            print_cuda_targets(Path(name), arguments.rounds)
        else:
            directory = (
                write_7b_wide(arguments.wide, Path(name, "wide"))
                if arguments.wide
                else resolve_checkpoint_path(arguments.ckpt)
            )
            print_generation_table(directory, arguments, Path(name, "model.gguf"))


if __name__ == "__main__":
    main()

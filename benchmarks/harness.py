"""Times the harness's commands as whole processes, beside the transformers scripts that they replace.

python benchmarks/harness.py commands
python benchmarks/harness.py oracle --rounds 1 [--base CHECKOUT] [--device cuda --layers 32]
python benchmarks/harness.py memory    # writes 14 GB of temporary files
python benchmarks/harness.py layers    # faults in single layers of a real checkpoint
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from common import CLI, measure_process, print_table, write_7b_wide

import verify_llama
from llama_impl.checkpoint import read_config, resolve_checkpoint_path

TRANSFORMERS_SCRIPT = """
import json, sys, torch, transformers
from safetensors.torch import save_file
directory, dtype, tokens, *out = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=getattr(torch, dtype))
with torch.no_grad():
    logits = model(torch.tensor([json.load(open(tokens))])).logits
if out:
    save_file({"logits": logits}, *out)
"""


def write_tokens(count: int, temporary_directory: Path) -> Path:
    file = temporary_directory / f"{count}.json"
    file.write_text(json.dumps(np.random.default_rng(0).integers(0, 32000, count).tolist()))
    return file


def build_reference_command(directory: Path, count: int, temporary_directory: Path) -> list[object]:
    return [
        *CLI,
        "reference",
        "--ckpt",
        directory,
        "--tokens",
        write_tokens(count, temporary_directory),
        "--out",
        temporary_directory / str(count),
    ]


def build_transformers_command(directory: Path, dtype: str, tokens: Path, *out: Path) -> list[object]:
    return [sys.executable, "-c", TRANSFORMERS_SCRIPT, directory, dtype, tokens, *out]


def build_reference_commands(directory: Path, count: int, temporary_directory: Path) -> list[list[object]]:
    """`reference`, and the transformers script that saves the same logits."""
    tokens, out = write_tokens(count, temporary_directory), temporary_directory / "transformers"
    return [
        build_reference_command(directory, count, temporary_directory),
        build_transformers_command(directory, "float64", tokens, out),
    ]


def measure_alternately(commands: list[list[object]], round_count: int) -> list[float]:
    """The median seconds and peak GB of each command, in one list."""
    rounds = [[figure for command in commands for figure in measure_process(*command)] for _ in range(round_count)]
    return [median(figures) for figures in zip(*rounds, strict=True)]


def measure_commands(arguments: argparse.Namespace, temporary_directory: Path) -> None:
    directory = resolve_checkpoint_path(arguments.ckpt)

    jobs = {
        "--help": [[*CLI, "--help"]],
        "check": [
            [*CLI, "check", "--impl", "verify_llama.selftest.model:Model"],
            build_transformers_command(directory, "float32", write_tokens(256, temporary_directory)),
        ],
        "check --ckpt": [[*CLI, "check", "--ckpt", directory]],
        **{f"reference {n}": build_reference_commands(directory, n, temporary_directory) for n in (200, 2000)},
        "compare 200": [[*CLI, "compare", temporary_directory / "200", "--ckpt", directory, "--dtype", "bfloat16"]],
        "diff": [[*CLI, "diff", directory, directory]],
    }
    rows: dict[str, list[float | None]] = {
        name: [*measure_alternately(jobs[name], arguments.rounds), None, None][:4] for name in arguments.only or jobs
    }
    print_table([arguments.ckpt, "Seconds", "Peak, GB", "transformers, seconds", "Peak, GB"], rows)


def measure_oracle(arguments: argparse.Namespace, temporary_directory: Path) -> None:
    """Each row pairs a command with its baseline: transformers in float64, or the same command in `--base`."""
    jobs = {}
    if arguments.device == "cpu":
        jobs["reference, 2,000 tokens"] = build_reference_commands(
            resolve_checkpoint_path(arguments.ckpt), 2000, temporary_directory
        )
    directory = write_7b_wide(arguments.layers, temporary_directory / "model")
    command = [*CLI, "check", "--ckpt", directory, "--dtype", "bfloat16", "--device", arguments.device]
    baseline = [["env", f"--chdir={arguments.base}", "PYTHONPATH=.", *command]] if arguments.base else []
    jobs[f"check --ckpt, 7B-wide, {arguments.layers} layers"] = [command, *baseline]
    rows: dict[str, list[float | None]] = {}
    for name, commands in jobs.items():
        figures = measure_alternately(commands, arguments.rounds)
        rows[name] = [*figures, figures[2] / figures[0]] if len(commands) == 2 else [*figures, None, None, None]
    print_table([arguments.device, "Seconds", "Peak, GB", "Baseline, seconds", "Peak, GB", "Speedup"], rows)


def measure_memory(arguments: argparse.Namespace, temporary_directory: Path) -> None:
    rows = {
        f"{arguments.ckpt}, 4,096 tokens": list(
            measure_process(
                *build_reference_command(resolve_checkpoint_path(arguments.ckpt), 4096, temporary_directory)
            )
        )
    }
    for layers in (1, 8, 32):
        with tempfile.TemporaryDirectory() as directory:
            command = build_reference_command(write_7b_wide(layers, Path(directory)), 128, temporary_directory)
            rows[f"7B-wide, {layers} layers, 128 tokens"] = list(measure_process(*command))
    print_table(["reference", "Seconds", "Peak, GB"], rows)


def measure_layer_faults(arguments: argparse.Namespace, temporary_directory: Path) -> None:
    from verify_llama.selftest.layer_mutants import LAYER_MUTANTS, with_layer_fault

    depth = read_config(arguments.ckpt).num_hidden_layers
    subjects = {f"{b}, layer {n}": with_layer_fault(b, n) for b in LAYER_MUTANTS for n in (1, depth // 2, depth - 1)}
    for name, load in (
        subjects | {name: name for name in ("llama_impl", "transformers", "transformers:eager")}
    ).items():
        report = verify_llama.check(load, arguments.ckpt, "bfloat16", probe="checkpoint")
        worst = max(check.ratio for check in report.checks)
        print(f"{name}: {worst} times the tolerance; {[finding.headline for finding in report.findings]}", flush=True)


def main() -> None:
    actions = {
        "commands": measure_commands,
        "oracle": measure_oracle,
        "memory": measure_memory,
        "layers": measure_layer_faults,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=actions)
    parser.add_argument("--ckpt", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="rows of the commands table")
    parser.add_argument("--base", type=Path, help="oracle: a checkout of an earlier commit to compare with")
    parser.add_argument("--device", default="cpu", help="oracle: the subject's device")
    parser.add_argument("--layers", type=int, default=4, help="oracle: the layer count of the 7B-wide model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        actions[arguments.action](arguments, Path(temporary_directory))


if __name__ == "__main__":
    main()

"""Shared benchmark utilities: checkpoints of Llama-2-7B's shapes, process measurement, and tables."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from llama_impl import Config
from llama_impl.checkpoint import Checkpoint, write_hf
from verify_llama.probes.tokenizer_fixtures import write_json_tokenizer

CLI = [sys.executable, "-m", "verify_llama"]


class SyntheticCheckpoint(Checkpoint):
    """Every matrix repeats one block of random numbers, so that it is made as fast as it can be written."""

    format, path = "generated", Path("<generated>")

    def __init__(self, layer_count: int) -> None:
        self.config = Config(4096, 11008, layer_count, 32, 32, 128, 32000)
        self._block = np.random.default_rng(0).normal(0, 0.01, 1_000_003).astype(ml_dtypes.bfloat16)

    def _read(self, name: str, rows: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, *self.shapes[name][1:])
        return np.resize(self._block, shape) if len(shape) == 2 else np.ones(shape, self._block.dtype)


def write_7b_wide(layer_count: int, directory: Path) -> Path:
    directory.mkdir(exist_ok=True)
    write_hf(SyntheticCheckpoint(layer_count), directory)
    write_json_tokenizer(directory)
    return directory


def measure_process(*command: object) -> tuple[float, float]:
    """Returns the command's wall-clock seconds and peak resident memory in GB. Exits if the command fails."""
    # Linux counts a parent's peak in its child's, so the command is started by a parent that is still small.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    completed_process = subprocess.run(
        [sys.executable, "-S", "-c", launcher, *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
    )
    if completed_process.returncode:
        sys.exit(completed_process.stderr)
    return time.perf_counter() - start, int(completed_process.stdout) * (1 if sys.platform == "darwin" else 1024) / 1e9


def print_table(headings: list[str], rows: dict[str, list[float | None]]) -> None:
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, values in rows.items():
        cells = ("" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

"""Runs a subject on exported cases, so that `cases` and `compare` can be measured like `check`."""

import json
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from llama_impl.checkpoint import open_checkpoint
from verify_llama.contract.case import Case
from verify_llama.contract.limits import Limits
from verify_llama.offline.export_cases import compare_cases, write_cases
from verify_llama.report.model import Report
from verify_llama.subjects.arrays import to_numpy_float32


def answer_cases(load: Callable[[Case], Any], directory: Path, dtype: str, device: str = "cpu") -> None:
    for file in directory.glob("*/calls.json"):
        calls = [(np.array(call["tokens"]), call["start_pos"]) for call in json.loads(file.read_text())]
        batch, length = np.max([(len(tokens), start + tokens.shape[1]) for tokens, start in calls], axis=0)
        for answer in ("error.txt", "logits.bin"):
            file.with_name(answer).unlink(missing_ok=True)
        try:
            forward = load(Case(open_checkpoint(file.parent), dtype, device, batch, length, file.parent))
            file.with_name("logits.bin").write_bytes(
                b"".join(to_numpy_float32(forward(*call)).tobytes() for call in calls)
            )
        except Exception as error:
            file.with_name("error.txt").write_text(str(error))


def check_through_files(load: Callable[[Case], Any], dtype: str, seed: int, device: str) -> Report:
    directory = Path(_export_cases(seed).name)
    answer_cases(load, directory, dtype, device)
    return compare_cases(directory, dtype, "")


@cache
def _export_cases(seed: int) -> tempfile.TemporaryDirectory[str]:
    temporary_directory = tempfile.TemporaryDirectory()
    write_cases(Path(temporary_directory.name), seed, Limits())
    return temporary_directory

"""`cases` and `compare DIRECTORY`: the probes as files, for a program that Python cannot call.

Both use the same executor as `check`. One `load` records the calls that it receives, and the other replays the
logits that the program wrote.
"""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from llama_impl.checkpoint import ArrayCheckpoint, open_checkpoint
from llama_impl.config import require_dtype
from llama_impl.errors import InputError, read_json, translate_read_errors
from verify_llama.checks import coverage
from verify_llama.checks.findings import build_finding
from verify_llama.checks.model import check_probe
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import open_session
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.case import Case
from verify_llama.contract.limits import Limits
from verify_llama.diagnosis.attribution import attribute_failures
from verify_llama.io import write_atomically
from verify_llama.offline.tensor_files import read_tensors, require_storage_dtype
from verify_llama.probes.plan import get_plan
from verify_llama.probes.probe import Probe
from verify_llama.probes.registry import get_role
from verify_llama.report.model import Report
from verify_llama.subjects.executors.in_process import InProcessExecutor

MANIFEST, FORMAT_VERSION = "cases.json", 1
EXPECTED_CONTENT = "a file that `verify-llama cases` wrote"


def write_cases(directory: Path, seed: int, limits: Limits) -> int:
    """Write the cases, and return their count."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory}: already exists; name a new or empty directory")
    if limits.rollback or limits.ragged_batches:
        raise InputError("--limits: rollback and ragged_batches need an adapter; cases cannot store those calls")
    plan, entries, skip_reasons = get_plan(seed, limits), [], {}
    with write_atomically(directory.resolve()) as partial:
        for probe in map(plan.get_probe, plan.get_names(None)):
            if reason := probe.get_skip_reason(limits):
                skip_reasons[probe.name] = reason
            else:
                _write_case(probe, limits, partial / probe.name)
                entries.append(_serialize_probe(probe))
        manifest = {"format_version": FORMAT_VERSION, "seed": seed, "limits": asdict(limits)}
        (partial / MANIFEST).write_text(json.dumps(manifest | {"left_out": skip_reasons, "cases": entries}))
    return len(entries)


def _write_case(probe: Probe, limits: Limits, directory: Path) -> None:
    calls = []

    def load(case: Case) -> Callable[..., np.ndarray]:
        def forward(tokens: np.ndarray, start_pos: int) -> np.ndarray:
            calls.append({"start_pos": start_pos, "tokens": tokens.tolist()})
            return np.zeros((*tokens.shape, case.config.vocab_size), np.float32)

        shutil.copytree(case.path, directory)
        return forward

    execution = open_session(InProcessExecutor(load, limits=limits), "float32").run_probe(probe)
    if error := execution.execution_error or execution.optional_error:
        raise OSError(error.summary)
    (directory / "calls.json").write_text(json.dumps(calls))


def _serialize_probe(probe: Probe) -> dict[str, Any]:
    return {
        "name": probe.name,
        "about": probe.description,
        "block": probe.component,
        "layered": probe.isolates_layers,
        "dtypes": probe.dtypes,
        "uses": sorted(probe.active_components),
        "needs": sorted(probe.required_features),
        "runs": [
            {"tokens": s.tokens.tolist(), "calls": s.chunk_sizes, "rows": s.checked_positions.tolist()}
            for s in probe.call_sequences
        ],
    }


def _deserialize_probe(directory: Path, entry: dict[str, Any]) -> Probe:
    name = Path(entry["name"]).name
    checkpoint = open_checkpoint(directory / name)
    return Probe(
        name,
        entry["about"],
        entry["block"],
        ArrayCheckpoint(checkpoint.config, {tensor: checkpoint.read(tensor) for tensor in checkpoint.shapes}),
        [CallSequence(np.array(run["tokens"]), tuple(run["calls"]), np.array(run["rows"])) for run in entry["runs"]],
        active_components=frozenset(entry["uses"]),
        isolates_layers=entry["layered"],
        required_features=frozenset(entry["needs"]),
        kind="property" if name.startswith("law-") else "model",  # version 1 stores neither kind nor role
        role=get_role(name),
    )


def compare_cases(directory: Path, dtype: str, command: str) -> Report:
    dtype, manifest, results = require_dtype(dtype), read_json(directory / MANIFEST), CheckResults()
    if manifest.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{directory / MANIFEST}: format_version is not {FORMAT_VERSION}")
    with translate_read_errors(directory / MANIFEST, EXPECTED_CONTENT):
        limits, seed = Limits(**manifest["limits"]), manifest["seed"]
        probes = [_deserialize_probe(directory, entry) for entry in manifest["cases"] if dtype in entry["dtypes"]]
        for name, reason in manifest["left_out"].items():
            results.skip(name, reason)
    playback = _Playback()
    session = open_session(InProcessExecutor(playback.load, limits=limits), dtype, seed)
    with threadpool_limits(1, "blas"):
        for probe in probes:
            playback.open_case(directory / probe.name, probe, limits, dtype)
            if playback.outputs is None and probe.has_no_optional_features:
                reason = f"the required case {probe.name} has no logits; pass the program's --limits to `cases`"
                results.inconclusive_reasons.append(reason)
            results.extend(check_probe(session, probe))
        faults = attribute_failures(results.probe_results)
    results.findings = [build_finding(fault, fault.primary_result, command) for fault in faults]
    results.extend(coverage.check_model_coverage(session, results))
    results.inconclusive_reasons += filter(None, [coverage.describe_undeclared_errors(session, results)])
    scope = coverage.describe_scope(session, results, device=False)
    return results.build_report(str(directory), session.settings, session.info.versions, scope)


class _Playback:
    """An adapter that replays the outputs in one case's directory."""

    outputs: list[np.ndarray] | None  # None if the program wrote no file
    error_message: str | None

    def open_case(self, directory: Path, probe: Probe, limits: Limits, dtype: str) -> None:
        with translate_read_errors(directory / "calls.json", EXPECTED_CONTENT):
            token_shapes = [np.shape(call["tokens"]) for call in read_json(directory / "calls.json", list)]
            vocab_size = probe.checkpoint.config.vocab_size
            shapes = [(batch, 1 if limits.last_token_only else length, vocab_size) for batch, length in token_shapes]
        file = next((f for kind in ("bin", "safetensors", "npz") if (f := directory / f"logits.{kind}").exists()), None)
        if not (directory / "error.txt").exists():
            self.outputs, self.error_message = _read_logits(file, shapes, dtype) if file else None, None
        elif file:
            raise InputError(f"{directory}: has both error.txt and {file.name}; remove the stale one")
        else:
            self.outputs, self.error_message = [], (directory / "error.txt").read_text(errors="replace")

    def load(self, case: Case) -> Callable[..., np.ndarray]:
        if self.outputs is None:
            raise NotImplementedError("the program wrote no logits")
        return self.forward

    def forward(self, tokens: np.ndarray, start_pos: int) -> np.ndarray:
        if not self.outputs:
            raise RuntimeError(self.error_message)
        return self.outputs.pop(0)


def _read_logits(file: Path, shapes: Sequence[tuple[int, ...]], dtype: str) -> list[np.ndarray]:
    if file.suffix == ".bin":
        sizes = [math.prod(shape) for shape in shapes]
        if file.stat().st_size != 4 * sum(sizes):
            raise InputError(f"{file}: has {file.stat().st_size} bytes, but calls.json requires {4 * sum(sizes)}")
        chunks = np.split(np.fromfile(file, "<f4"), np.cumsum(sizes))[:-1]
        return [chunk.reshape(shape) for chunk, shape in zip(chunks, shapes, strict=True)]
    tensors, names = read_tensors(file), [str(index) for index in range(len(shapes))]
    for name in names:
        if name not in tensors:
            raise InputError(f"{file}: has no tensor named {name}, for that entry of calls.json")
        require_storage_dtype(file, name, tensors[name], dtype)
    return [tensors[name] for name in names]

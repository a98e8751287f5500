"""Checks every mutant and every correct variant, in parallel."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from llama_impl.config import DTYPES
from llama_impl.devices import resolve_device
from llama_impl.errors import InputError
from verify_llama.checks.model import check_probe
from verify_llama.checks.session import open_session
from verify_llama.contract.parts import Parts
from verify_llama.probes.configs import DEEP
from verify_llama.probes.family_fixtures import write_family_config
from verify_llama.progress import track_progress
from verify_llama.report.model import Report
from verify_llama.runner.adapter import check_subject
from verify_llama.selftest import comparators
from verify_llama.selftest.correct_variants import CORRECT_VARIANTS
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.mutants.families import FAMILY_MUTANTS, FAMILY_VARIANTS, get_family
from verify_llama.selftest.ordering import list_probes
from verify_llama.selftest.results import Result
from verify_llama.selftest.through_files import check_through_files
from verify_llama.selftest.training_model import CORRECT_TRAINING_VARIANTS
from verify_llama.selftest.training_mutants import TRAINING_MUTANTS
from verify_llama.subjects.discovery import resolve_subject
from verify_llama.subjects.executors.in_process import InProcessExecutor


def run_selftest(
    dtypes: Sequence[str],
    device: str,
    seeds: int,
    correct_seeds: int,
    quick: bool,
    jobs: int | None,
    through_files: bool,
    patterns: Sequence[str] = (),
    gradients: bool = False,
    families: bool = False,
    diagnosis: bool = True,
) -> list[Result]:
    if gradients and through_files:
        raise InputError("--gradients cannot be combined with --through-files, since cases hold no gradients")
    if families and (gradients or through_files):
        raise InputError("--families cannot be combined with --gradients or --through-files")
    if not diagnosis and (families or gradients or through_files):
        raise InputError("--no-diagnosis cannot be combined with --families, --gradients or --through-files")
    resolve_device(device)
    dtypes = dtypes or (["bfloat16"] if quick else DTYPES)
    variants = FAMILY_VARIANTS if families else CORRECT_TRAINING_VARIANTS if gradients else CORRECT_VARIANTS
    correct = [name for name in variants if find_spec("transformers") or not name.startswith("transformers")]
    correct = [
        name
        for name in correct
        if not through_files
        or (isinstance(CORRECT_VARIANTS[name], type) and not hasattr(CORRECT_VARIANTS[name], "LIMITS"))
    ]
    faulty = list(FAMILY_MUTANTS if families else TRAINING_MUTANTS if gradients else MUTANTS)
    if patterns:
        selected = select_subjects([*correct, *faulty], patterns)
        correct, faulty = ([name for name in names if name in selected] for names in (correct, faulty))
    elif quick:
        correct, faulty = correct[::3], faulty[::8]
    # Seed by seed, so that each process computes the probes' references once.
    tasks = [
        (name, dtype, seed, device, through_files, diagnosis)
        for seed in range(max(seeds, correct_seeds))
        for dtype in dtypes
        for name in [*correct * (seed < correct_seeds), *faulty * (seed < seeds)]
    ]
    # oneDNN builds a kernel for each shape of product, and by default keeps fewer than the probes have.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "20000")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs or min(os.cpu_count() or 1, 16), context, torch.set_num_threads, (1,)) as pool:
        return list(track_progress(pool.map(run_subject, *zip(*tasks, strict=True)), "selftest", total=len(tasks)))


def select_subjects(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that match any of the glob patterns, each of which must match one."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"--subject {pattern!r} matches no mutant and no correct variant")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def run_subject(name: str, dtype: str, seed: int, device: str, through_files: bool, diagnosis: bool = True) -> Result:
    mutant = (MUTANTS | TRAINING_MUTANTS | FAMILY_MUTANTS).get(name)
    load = mutant.load if mutant else (CORRECT_VARIANTS | CORRECT_TRAINING_VARIANTS | FAMILY_VARIANTS)[name]
    family = get_family(name)
    if is_training := name in TRAINING_MUTANTS or name in CORRECT_TRAINING_VARIANTS:
        parts = Parts(train=resolve_subject(load).parts.train if isinstance(load, str) else load)
        report = check_subject(InProcessExecutor(None, device, parts=parts), dtype=dtype, seed=seed, gradients=True)
    elif family:
        with TemporaryDirectory() as directory:
            config = write_family_config(family, Path(directory))
            report = check_subject(InProcessExecutor(load, device), dtype=dtype, seed=seed, shrink=False, config=config)
    elif mutant and not diagnosis:
        session = open_session(InProcessExecutor(load, device), dtype, seed)
        failures = (check_probe(session, probe) for probe in list_probes(session, mutant.component))
        results = next((one for one in failures if not all(check.passed for check in one.checks)), None)
        report = Report(name, checks=results.checks if results else [])
    elif through_files:
        report = check_through_files(load, dtype, seed, device)
    else:
        report = check_subject(InProcessExecutor(load, device), dtype=dtype, seed=seed, shrink=False)
    measured = [check for check in report.checks if check.ratio is not None]
    worst = max(measured, key=lambda check: check.ratio or 0, default=None)
    return Result(
        name,
        dtype,
        seed,
        faulty=mutant is not None,
        hidden=mutant is not None and dtype in mutant.hidden_in,
        expected=(mutant.component, DEEP.layers - 1 if mutant.layer == -1 else mutant.layer, mutant.cause)
        if mutant
        else None,
        verdict=report.verdict if all(check.passed for check in report.checks) else "fail",
        found=[(finding.block, finding.layer, finding.cause_id) for finding in report.findings],
        worst_ratio=worst.ratio if worst and all(check.passed or check.ratio for check in report.checks) else None,
        worst_check=worst.name if worst else None,
        usual_alarms=comparators.run_comparators(load, seed, dtype, device)
        if find_spec("transformers") and not (is_training or family)
        else {},
        is_direction_correct=report.findings[0].direction == mutant.direction
        if mutant and is_training and report.findings
        else None,
        evidence="" if mutant else _describe_failure(report),
    )


def _describe_failure(report: Report) -> str:
    texts = [text for finding in report.findings for text in (finding.headline, finding.traceback)]
    return "\n".join(filter(None, [*texts, report.inconclusive]))

"""Runs every check that applies to an adapter."""

import os
from collections.abc import Collection
from typing import Any

from threadpoolctl import threadpool_limits

from llama_impl.checkpoint import open_checkpoint
from llama_impl.config import require_dtype
from llama_impl.errors import InputError
from verify_llama.checks import coverage
from verify_llama.checks.checkpoint import check_checkpoint, sample_tokens
from verify_llama.checks.gradients import check_checkpoint_gradients, check_gradients
from verify_llama.checks.quantizer import add_activation_hints, check_quantizer
from verify_llama.checks.results import CheckResults
from verify_llama.checks.sampler import check_sampler
from verify_llama.checks.session import open_session
from verify_llama.checks.tokenizer import check_tokenizer
from verify_llama.contract.features import parse_features
from verify_llama.contract.limits import Limits
from verify_llama.probes.gradients import CHECKPOINT_PROBE, GRADIENT_SPECS
from verify_llama.probes.packed.source import generate_packed_source, recognize_packed_source
from verify_llama.probes.plan import get_plan
from verify_llama.process import reuse_freed_memory
from verify_llama.report.model import Report
from verify_llama.runner.probes import check_all_probes, check_named_probe, check_scale, prefetch_references
from verify_llama.runner.selection import OTHER_CHECKS, validate_probe_name, validate_selection
from verify_llama.runner.verdict import (
    decide_verdict,
    is_same_fault_in_op,
    is_same_fault_on_checkpoint,
    is_same_forward_fault,
    is_same_training_fault,
    merge_results,
)
from verify_llama.subjects.executors.base import Executor


def check_subject(
    executor: Executor,
    ckpt: str | os.PathLike[str] | None = None,
    dtype: Any = "float32",
    seed: int = 0,
    probe: str | None = None,
    length: int | None = None,
    *,
    shrink: bool = True,
    require: Collection[str] = (),
    config: str | os.PathLike[str] | None = None,
    layers: int | None = None,
    max_len: int | None = None,
    gradients: bool = False,
) -> Report:
    dtype, source = require_dtype(dtype), None if ckpt is None else os.fspath(ckpt)
    require = parse_features("require", require, coverage.REQUIRABLE_FEATURES)
    validate_selection(seed, probe, length, source, require)
    reuse_freed_memory()
    checkpoint = None if source is None else open_checkpoint(source)
    settings: dict[str, Any] = {"checkpoint": source} if source else {}
    packed = recognize_packed_source(checkpoint, source, max_len) if checkpoint and source else None
    if config is not None:
        if packed:
            raise InputError(f"{source}: a probe checkpoint has its own config; omit --config")
        packed = generate_packed_source(os.fspath(config), seed, layers, max_len)
        settings |= {"config": os.fspath(config), "layers": packed.checkpoint.config.num_hidden_layers}
    elif layers is not None or (max_len is not None and not packed):
        raise InputError("--layers and --max-len require --config")
    elif packed:
        checkpoint = None  # the probes replace the comparison on text
    if probe == "checkpoint" and checkpoint is None:
        raise InputError(f"{source}: a probe checkpoint is checked by its own probes, not by the one named checkpoint")
    if gradients and probe not in (None, CHECKPOINT_PROBE, *GRADIENT_SPECS):
        raise InputError(f"--gradients does not apply to the probe named {probe}")
    if packed and config is None and seed not in (0, packed.seed):
        raise InputError(f"{source}: was written with seed {packed.seed}; pass --seed to probe-checkpoint instead")
    if packed and (gradients or probe in (CHECKPOINT_PROBE, *GRADIENT_SPECS)):
        raise InputError("--gradients does not apply to --config or a probe checkpoint; use --ckpt with a real one")
    validate_probe_name(probe, packed.get_plan(Limits()) if packed else get_plan(seed, Limits()))
    if checkpoint:
        sample_tokens(checkpoint)  # reports a bad tokenizer before the probes run
        checkpoint.require_finite()

    executor.prefetch_tasks = iter(()) if probe or packed else prefetch_references(get_plan(seed, Limits()), dtype)
    results = CheckResults()
    with threadpool_limits(1, "blas"):  # probes are too small to gain from threads
        session = open_session(executor, dtype, seed, packed)
        if probe in ("tokenizer", "sampler") and not session.info.has_part(probe):
            raise InputError(f"{executor.name} has no {probe} in its PARTS")
        if probe is None:
            session, results = check_all_probes(session, shrink, may_increase_weight_bits=checkpoint is None)
        elif probe not in OTHER_CHECKS:
            results = check_named_probe(session, probe, length)
        if probe in GRADIENT_SPECS or (gradients and probe is None):
            merge_results(results, check_gradients(session, probe), is_same_forward_fault)
    if checkpoint and source and probe in (None, "checkpoint"):
        merge_results(results, check_checkpoint(session, checkpoint, source), is_same_fault_on_checkpoint)
    if checkpoint and (probe == CHECKPOINT_PROBE or (gradients and probe is None)):
        merge_results(results, check_checkpoint_gradients(session, checkpoint, source), is_same_training_fault)
    if stored := packed.checkpoint if packed else checkpoint:
        add_activation_hints(results.findings, stored, session.precision)
    if session.info.has_model and probe in (None, "quantizer"):
        results.extend(check_quantizer(session, checkpoint, source))
    if session.info.has_part("tokenizer") and probe in (None, "tokenizer"):
        results.prepend_findings(check_tokenizer(session, checkpoint, source))
    if session.info.has_part("sampler") and probe in (None, "sampler"):
        results.extend(check_sampler(session))
    if probe is None and not packed and session.info.device.startswith("cuda"):
        merge_results(results, check_scale(session), is_same_fault_in_op)
    results.record_selection(probe)
    return decide_verdict(session, results, require, settings, ckpt=source, gradients=gradients)

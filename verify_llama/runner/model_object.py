"""Checks a transformers model that is in memory."""

from collections.abc import Collection
from contextlib import closing
from typing import Any

from llama_impl.config import require_dtype
from llama_impl.errors import InputError
from verify_llama.checks import coverage
from verify_llama.checks.checkpoint import TOKEN_COUNT, check_checkpoint
from verify_llama.checks.gradients import check_checkpoint_gradients
from verify_llama.checks.session import open_session
from verify_llama.contract.features import parse_features
from verify_llama.contract.limits import Limits
from verify_llama.contract.parts import Parts
from verify_llama.report.model import Report
from verify_llama.runner.selection import validate_selection
from verify_llama.runner.verdict import decide_verdict, is_same_training_fault, merge_results
from verify_llama.subjects.discovery import SubjectDefinition
from verify_llama.subjects.executors.in_process import InProcessExecutor


def check_model_object(
    model: Any,
    dtype: Any,
    device: str | None,
    seed: int,
    limits: Limits | None,
    require: Collection[str],
    gradients: bool,
) -> Report:
    from verify_llama.subjects.builtin.model_object import ModelCheckpoint, build_forward, set_training_flags
    from verify_llama.subjects.builtin.training import build_transformers_step

    require = parse_features("require", require, coverage.REQUIRABLE_FEATURES)
    validate_selection(seed, None, None, None, require)
    checkpoint = ModelCheckpoint(model)
    if device is not None and not str(checkpoint.device).startswith(str(device)):
        raise InputError(f"device={device!r}, but the model is on {checkpoint.device}; move it there or omit device")
    if dtype is not None and require_dtype(dtype) != checkpoint.dtype:
        advice = "convert it, call check under torch.autocast, or omit dtype"
        raise InputError(f"dtype={dtype!r}, but the model computes in {checkpoint.dtype}; {advice}")
    checkpoint.require_finite()
    subject = SubjectDefinition(lambda case: build_forward(model, case.device), name=checkpoint.name)
    names = {name: checkpoint.get_stored_name(name) for name in checkpoint.shapes}
    parts = Parts(train=lambda case: build_transformers_step(model, names))
    with (
        closing(InProcessExecutor(subject, str(checkpoint.device), limits, parts)) as executor,
        set_training_flags(model, False),
    ):
        session = open_session(executor, checkpoint.dtype, seed)
        results = check_checkpoint(session, checkpoint, checkpoint.name)
        if gradients:
            merge_results(results, check_checkpoint_gradients(session, checkpoint, None), is_same_training_fault)
    arguments = {"seed": seed, "limits": limits, "gradients": gradients}
    for finding in results.findings:
        finding.reproduce = f"verify_llama.check(model{''.join(f', {k}={v!r}' for k, v in arguments.items() if v)})"
    report = decide_verdict(session, results, require, {})
    report.scope = (
        f"in {session.dtype} on {session.info.device}; {'gradients not checked; ' * (not gradients)}"
        f"only this model's own weights, on up to {TOKEN_COUNT} tokens"
    )
    return report

"""`check --gradients`: the backward pass of each op in PARTS, and the training step."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from llama_impl.checkpoint import Checkpoint
from oracles import Precision
from oracles.backward import list_unsupported_fields
from verify_llama.checks.checkpoint import sample_tokens
from verify_llama.checks.findings import build_error_finding, build_property_finding
from verify_llama.checks.results import ILL_CONDITIONED, CheckResults
from verify_llama.checks.sensitivity import MIN_SENTINEL_RATIO
from verify_llama.checks.session import Session
from verify_llama.contract.features import get_features, get_optional_features
from verify_llama.contract.gradients import IGNORE_INDEX, OUTPUT, Batch, Outputs
from verify_llama.contract.requests import BackwardRequest, ExecutionResult, TrainRequest
from verify_llama.diagnosis.gradients import (
    GradientResult,
    build_single_label_batches,
    diagnose_gradients,
    find_passing_gradient_sentinel,
)
from verify_llama.probes.gradients import (
    CHECKPOINT_PROBE,
    GRADIENT_SPECS,
    WHOLE_PROBE,
    GradientProbe,
    build_checkpoint_probes,
    get_probe_builder,
)
from verify_llama.report.model import Check, Finding

GRADIENTS_GROUP = "gradients"
GRADIENT_PARTS = tuple(dict.fromkeys(spec.part for spec in GRADIENT_SPECS.values()))


def check_gradients(session: Session, probe_name: str | None = None) -> CheckResults:
    """Runs every gradient probe that the subject has a part for, or only `probe_name`."""
    results, get_probe = CheckResults(), get_probe_builder(session.seed, session.plan_limits)
    for part in filter(session.info.has_part, GRADIENT_PARTS):
        names = [name for name, spec in GRADIENT_SPECS.items() if spec.part == part and probe_name in (None, name)]
        results.extend(_check_part(session, map(get_probe, names)))
    if not results.checks and not results.inconclusive_reasons:
        parts = GRADIENT_SPECS[probe_name].part if probe_name else ", ".join(GRADIENT_PARTS)
        results.inconclusive_reasons.append(f"no gradient could be checked; that requires one of these PARTS: {parts}")
    elif session.info.has_model and not session.info.has_part("train"):
        results.skip("the training step", "PARTS has no train")
    return results


def check_checkpoint_gradients(session: Session, checkpoint: Checkpoint, source: str | None) -> CheckResults:
    """The training step on a real checkpoint."""
    results = CheckResults()
    if unsupported := list_unsupported_fields(checkpoint.config):
        results.skip(CHECKPOINT_PROBE, f"the oracle has no backward pass for {', '.join(unsupported)}")
    elif not session.info.has_part("train"):
        results.skip(CHECKPOINT_PROBE, "PARTS has no train")
    else:
        probes = build_checkpoint_probes(checkpoint, sample_tokens(checkpoint, session.seed)[0], session.limits)
        results = _check_part(session, probes, session.build_command(ckpt=source, probe=CHECKPOINT_PROBE))
    if not results.checks:
        reason = results.not_checked[0].reason
        results.inconclusive_reasons.insert(0, f"the checkpoint's gradients could not be checked: {reason}")
    return results


def _check_part(session: Session, probes: Iterable[GradientProbe], command: str | None = None) -> CheckResults:
    """Runs probes that all exercise the same code, and reports at most one exception and one wrong result."""
    results, gradient_results = CheckResults(), list[GradientResult]()
    for probe in probes:
        if missing := get_features(probe.checkpoint.config) & set(session.limits.unsupported):
            results.skip(probe.name, f"{min(missing)} is declared unsupported")
            continue
        execution = _run_gradient_probe(session, probe)
        results.record_unsupported(probe.name, execution, get_optional_features(probe.checkpoint.config))
        if execution.execution_error:
            results.checks.append(Check(probe.name, GRADIENTS_GROUP, probe.description, False, None))
            if not results.findings:
                reproduce = command or session.build_command(probe=probe.name)
                finding = build_error_finding(probe.component or "", probe.name, reproduce, execution)
                block = None if probe.part == "train" else probe.component
                results.findings.append(replace(finding, block=block, about=probe.description))
            results.findings[0].shown_by.append(probe.name)
        elif not execution.unsupported_reason:
            reference = probe.get_reference(Precision(session.dtype))  # a cache and quantization are inference's
            result = GradientResult(probe, reference, _combine_outputs(probe, execution))
            gradient_results.append(result)
            results.record_comparison(probe.name, GRADIENTS_GROUP, probe.description, result.worst)
            # An op's backward pass does not show that the model's is correct.
            is_complete = probe.part == "train" or not session.info.has_model
            results.checked_features += ["gradients" if is_complete else f"gradients:{probe.part}", probe.part]
            for name in (name for name, comparison in result.comparisons.items() if comparison.ill_conditioned):
                results.skip(f"{name} in {probe.name}", ILL_CONDITIONED)
        elif probe.name == WHOLE_PROBE:
            results.inconclusive_reasons.append(f"the required case {probe.name} was not run")
    if any(result.wrong_names for result in gradient_results):
        results.findings.append(_build_finding(session, gradient_results, command))
    elif sentinel := find_passing_gradient_sentinel(gradient_results, MIN_SENTINEL_RATIO):
        reason = f"an implementation in which {sentinel.description} would have passed too"
        results.inconclusive_reasons.append(f"{reason}; use a finer dtype or less restrictive LIMITS")
    return results


def _run_gradient_probe(session: Session, probe: GradientProbe) -> ExecutionResult:
    if isinstance(probe.call, Batch):
        batches = probe.micro_batches or [probe.call]
        return session.executor.execute(TrainRequest(probe.checkpoint, batches, session.dtype))
    return session.executor.execute(BackwardRequest(probe.checkpoint, probe.call, session.dtype))


def _combine_outputs(probe: GradientProbe, execution: ExecutionResult) -> Outputs:
    outputs = dict(execution.results[0])
    if probe.micro_batches:
        counts = [batch.label_count for batch in probe.micro_batches]
        for name in outputs:
            values = [result[name] for result in execution.results]
            outputs[name] = None if any(value is None for value in values) else np.average(values, 0, counts)
    elif not isinstance(probe.call, Batch) and np.all(probe.call.forward.inputs[-1] == IGNORE_INDEX):
        outputs[OUTPUT] = np.nan_to_num(outputs[OUTPUT])  # the mean of no labels is NaN in PyTorch, and 0 in others
    return outputs


def _build_finding(session: Session, results: Sequence[GradientResult], command: str | None) -> Finding:
    diagnosis = diagnose_gradients(results, lambda result: _has_wrong_token_losses(session, result))
    result, fault = diagnosis.result, diagnosis.fault
    finding = build_property_finding(
        result.comparisons[result.wrong_names[0]],
        diagnosis.block,
        result.probe.name,
        diagnosis.problem,
        command or session.build_command(probe=result.probe.name),
        result.probe.description,
    )
    finding.layer, finding.direction, finding.hint = diagnosis.layer, diagnosis.direction, diagnosis.hint
    finding.shown_by = [result.probe.name for result in results if result.wrong_names]
    if fault:
        finding.block, finding.cause, finding.cause_id, finding.fix = (
            fault.block,
            fault.description,
            fault.name,
            fault.fix,
        )
    return finding


def _has_wrong_token_losses(session: Session, result: GradientResult) -> bool:
    batches = build_single_label_batches(result)
    execution = session.executor.execute(TrainRequest(result.probe.checkpoint, batches, session.dtype, loss_only=True))
    if execution.execution_error or execution.unsupported_reason:
        return False
    return result.reference.compare_losses(batches, np.hstack([step[OUTPUT] for step in execution.results])).failed

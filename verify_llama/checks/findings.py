"""Converts faults and comparisons into the findings of a report."""

import numpy as np

from verify_llama.contract.requests import ExecutionResult
from verify_llama.diagnosis.attribution import Fault
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.numerics.tolerance import Comparison
from verify_llama.probes.probe import Probe
from verify_llama.report.model import Finding, to_json_float
from verify_llama.report.text import format_count

PROFILE_BIN_COUNT = 128


def build_finding(fault: Fault, example: ProbeResult, reproduce: str) -> Finding:
    """`example` is the result that the command `reproduce` repeats."""
    comparison, probe, hypothesis = example.comparison, example.probe, fault.hypothesis
    finding = Finding(
        fault.block,
        fault.layer,
        hypothesis.format_message(fault.primary_result.probe.checkpoint.config) if hypothesis else None,
        to_json_float(comparison.observed),
        to_json_float(comparison.allowed),
        reproduce,
        probe.name,
        probe.description,
        problem=comparison.problem,
        hint=fault.hint,
        traceback=example.execution_error.traceback or None if example.execution_error else None,
        smallest_case=_describe_case(probe) if probe.call_sequences else None,
        shown_by=list(dict.fromkeys(result.probe.name for result in fault.shown_by)),
        error_by=_build_error_profiles(fault.primary_result),
    )
    if hypothesis:
        finding.cause_id, finding.fitted, finding.fix = hypothesis.fault.name, hypothesis.value, hypothesis.fault.fix
    return finding


def build_property_finding(
    comparison: Comparison, component: str | None, name: str, problem: str, reproduce: str, description: str = ""
) -> Finding:
    """A finding for a violated property, which has no cause to search for."""
    errors = to_json_float(comparison.observed), to_json_float(comparison.allowed)
    return Finding(component, None, None, *errors, reproduce, name, description, problem=problem)


def build_error_finding(component: str, name: str, reproduce: str, execution: ExecutionResult) -> Finding:
    finding = Finding(component, None, None, None, None, reproduce, name)
    if error := execution.execution_error:
        finding.problem, finding.traceback = error.summary, error.traceback or None
    return finding


def _describe_case(probe: Probe) -> str:
    sequence = max(probe.call_sequences, key=lambda sequence: sequence.length)
    layers = format_count(probe.checkpoint.config.num_hidden_layers, "layer")
    calls = f" in calls of {', '.join(map(str, sequence.chunk_sizes))}" * (1 < len(sequence.chunk_sizes) <= 6)
    batch_size = max(len(sequence.tokens) for sequence in probe.call_sequences)
    return f"{layers}, {format_count(sequence.length, 'token')}{calls}, batch size {batch_size}"


def _build_error_profiles(result: ProbeResult) -> dict[str, list[list[float | None]]]:
    """The largest error ratio at each position, head and channel. Long axes are binned."""
    comparison, axes = result.comparison, {}
    if comparison.by_row.size:
        axes = {name: (indices, comparison.by_row.ravel()) for name, indices in result.probe.get_axes().items()}
    if comparison.by_channel.size:
        name = "vocabulary id" if result.probe.call_sequences else "channel"
        axes[name] = np.arange(comparison.by_channel.size), comparison.by_channel
    profiles: dict[str, list[list[float | None]]] = {}
    for name, (indices, ratios) in axes.items():
        width = int(indices.max()) // PROFILE_BIN_COUNT + 1 if len(np.unique(indices)) > PROFILE_BIN_COUNT else 1
        bins = indices // width * width
        profiles[name] = [[int(start), to_json_float(ratios[bins == start].max())] for start in np.unique(bins)]
    return profiles

"""Judges a quantizer apart from the arithmetic: its error against the original weights, for its bit width."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.base import Quantization
from oracles import Precision
from oracles.quantization import QuantizerError, measure_quantizer_errors
from verify_llama.checks.declared_weights import DeclaredCheckpoint
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import Session
from verify_llama.contract.limits import Limits
from verify_llama.contract.quantization import infer_serving_limits
from verify_llama.numerics.dequantized import DequantizedCheckpoint
from verify_llama.probes.packed.checkpoint import build_packed_checkpoint
from verify_llama.probes.packed.source import PackedSource
from verify_llama.report.model import Check, Finding, to_json_float

QUANTIZER_CHECK = "quantizer"
ASSUMED_BITS = 4  # if `weight_bits` is not declared
STORED_QUANTIZER, FINER_QUANTIZER = "the checkpoint's quantizer", f"the quantizer beyond {ASSUMED_BITS} bits"
UNQUANTIZED = Quantization("floating point", 16, 1)
_PROBLEMS = {
    "bias": "its values are shifted by {observed:+.1%} of their root mean square",
    "gain": "its values are too {direction} by {magnitude:.1%}",
    "row": "a row has a larger error than {bits} bits allow",
    "value": "a value has a larger error than {bits} bits allow",
}
_HINTS = {
    "bias": "Check the zero point, and that values are rounded to the nearest level.",
    "gain": "Check the scale, and that each group of values is paired with its own.",
    "row": "Check that each group of values is paired with its own scale and zero point, and the order of packing.",
    "value": "Check for overflow at the largest level, and the last group of a row.",
}


@dataclass(frozen=True)
class _Measurement:
    tensor_name: str
    shape: tuple[int, ...]
    bits: int
    error: QuantizerError


def check_quantizer(session: Session, checkpoint: Checkpoint | None, source: str | None) -> CheckResults:
    """Judges PARTS.quantize on every checkpoint of this check, and the quantizer that wrote a probe checkpoint."""
    results, command = (
        CheckResults(),
        session.build_command(probe=QUANTIZER_CHECK, **{"ckpt": source} if checkpoint else {}),
    )
    if session.declared_weights:
        results.extend(_check_declared_quantizer(session, checkpoint, command))
    results.extend(check_stored_quantizer(session.packed, checkpoint, command))
    return results


def check_stored_quantizer(packed: PackedSource | None, checkpoint: Checkpoint | None, command: str) -> CheckResults:
    """Only a probe checkpoint's original weights are known: they are generated again from its seed."""
    results = CheckResults()
    if packed and isinstance(packed.reference, DequantizedCheckpoint):
        results.extend(_compare_with_original(packed.reference, packed.seed, packed.version, command))
    elif checkpoint and any(map(checkpoint.get_quantization, checkpoint.shapes)):
        results.skip(STORED_QUANTIZER, "its original weights are unknown; compare them with `diff`")
    return results


def describe_quantization(limits: Limits, results: CheckResults, is_assumed: bool = False) -> list[str]:
    """The clauses of a verdict line on quantized activations, and on what is unknown of the quantizer."""
    groups = f" in groups of {limits.activation_group_size}" if limits.activation_group_size else ""
    origin = " (assumed from the checkpoint's format)" * is_assumed
    clauses = [f"with {limits.activation_bits}-bit activations{groups}{origin}"] if limits.activation_bits else []
    skipped_names = {skipped.what for skipped in results.not_checked}
    return clauses + [f"{name} not checked" for name in (STORED_QUANTIZER, FINER_QUANTIZER) if name in skipped_names]


def add_activation_hints(findings: Iterable[Finding], checkpoint: Checkpoint, precision: Precision) -> None:
    """Only servers are assumed to quantize activations, since any other subject may dequantize the weights."""
    limits = infer_serving_limits(Limits(), checkpoint)
    if precision.activation_bits or not limits.activation_bits:
        return
    for finding in findings:
        if not finding.cause and not finding.problem:
            advice = f"Engines for this format usually quantize activations; if this one does, declare {limits!r}."
            finding.hint = " ".join(filter(None, [finding.hint, advice]))


def _check_declared_quantizer(session: Session, checkpoint: Checkpoint | None, command: str) -> CheckResults:
    assert session.declared_weights is not None
    names = (name for name in session.plan.get_names(None) if name in (session.info.probe_filter or [name]))
    probes = (probe for probe in map(session.plan.get_probe, names) if session.dtype in probe.dtypes)
    sources = [probe.checkpoint for probe in probes if not probe.get_skip_reason(session.limits)]
    outputs: list[DeclaredCheckpoint] = [
        session.declared_weights.get_checkpoint(source) for source in dict.fromkeys([*sources, checkpoint]) if source
    ]
    bits = session.info.limits.weight_bits or ASSUMED_BITS
    measurements = (
        measurement
        for output in outputs
        for name in output.quantized_names
        for measurement in _measure_tensor(output.source, output, name, bits)
    )
    results = _check_measurements(measurements, f"PARTS.quantize, as {bits} bits", command)
    if not results.checks:
        results.skip(QUANTIZER_CHECK, "PARTS.quantize quantized no matrix")
        return results
    results.checked_features.append("quantize")
    if not session.info.limits.weight_bits:
        results.skip(FINER_QUANTIZER, "LIMITS does not set weight_bits")
        for finding in results.findings:
            finding.hint = f"{finding.hint} If it has fewer than {bits} bits, declare Limits(weight_bits=...)."
    return results


def _compare_with_original(stored: DequantizedCheckpoint, seed: int, version: int, command: str) -> CheckResults:
    quantizations = {name: stored.get_quantization(name) for name in stored.shapes}
    schemes = sorted({quantization.scheme for quantization in quantizations.values() if quantization})
    if "awq" in schemes:
        results = CheckResults()
        results.skip(STORED_QUANTIZER, "AWQ rescales channels, so the original weights do not apply")
        return results
    original = build_packed_checkpoint(stored.config, seed, version)

    def iter_measurements() -> Iterator[_Measurement]:
        for name, quantization in quantizations.items():
            scheme = quantization or UNQUANTIZED
            yield from _measure_tensor(original, stored, name, scheme.bits, scheme.rounding != "nearest")

    return _check_measurements(
        iter_measurements(), f"{', '.join(schemes) or 'the file'} against the original weights", command
    )


def _measure_tensor(
    original: Checkpoint, quantized: Checkpoint, name: str, bits: int, is_calibrated: bool = False
) -> Iterator[_Measurement]:
    for rows in original.iter_row_chunks(name):
        before, after = np.atleast_2d(original.read(name, rows), quantized.read(name, rows))
        for error in measure_quantizer_errors(before, after, bits, is_calibrated):
            yield _Measurement(name, original.shapes.get(name, before.shape), bits, error)


def _check_measurements(measurements: Iterable[_Measurement], description: str, command: str) -> CheckResults:
    results, worst = CheckResults(), dict[str, _Measurement]()
    for measurement in measurements:
        known = worst.setdefault(measurement.error.statistic, measurement)
        if not measurement.error.ratio <= known.error.ratio:
            worst[measurement.error.statistic] = measurement
    ranked = [worst[statistic] for statistic in _PROBLEMS if statistic in worst]
    for error in (measurement.error for measurement in ranked):
        name = f"{QUANTIZER_CHECK}-{error.statistic}"
        results.checks.append(Check(name, QUANTIZER_CHECK, description, error.ratio <= 1, to_json_float(error.ratio)))
    if failing := [measurement for measurement in ranked if not measurement.error.ratio <= 1]:
        # A systematic error also enlarges the others, so it is the more specific finding.
        results.findings.append(_build_finding(failing[0], command))
        results.findings[0].shown_by = [check.name for check in results.checks if not check.passed]
    return results


def _build_finding(measurement: _Measurement, command: str) -> Finding:
    error = measurement.error
    problem = _PROBLEMS[error.statistic].format(
        observed=error.observed,
        magnitude=abs(error.observed),
        direction="large" if error.observed > 0 else "small",
        bits=measurement.bits,
    )
    errors = to_json_float(abs(error.observed)), to_json_float(error.allowed)
    location = f"{measurement.tensor_name} {list(measurement.shape)}"
    hint = _HINTS[error.statistic]
    if measurement.bits == UNQUANTIZED.bits:
        problem = f"{measurement.tensor_name} is not quantized, but differs from the original weights"
        hint = "Check the conversion: tensor names, transposition, and the permutation of the rows of Q and K."
    return Finding(QUANTIZER_CHECK, None, None, *errors, command, QUANTIZER_CHECK, location, problem=problem, hint=hint)

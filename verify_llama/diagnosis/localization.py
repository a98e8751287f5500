"""Infers a fault's layer, component and precision from the pattern of its errors."""

from dataclasses import replace

import numpy as np

from llama_impl.checkpoint.tensors import HEAD
from oracles import Precision
from verify_llama.diagnosis.result import Hypotheses, ProbeResult, select_failing
from verify_llama.numerics.dequantized import DequantizedCheckpoint

# A fault is confined to one layer if that layer's error is this many times every other layer's.
MIN_LAYER_CONTRAST = 2.5


def infer_layer(primary_result: ProbeResult, results: list[ProbeResult], accepted: Hypotheses) -> int | None:
    """The one layer that fails in the probes that isolate layers."""
    probe = primary_result.probe
    layered = select_failing([result for result in results if result.probe.isolates_layers], accepted)
    layered = [result for result in layered if result.compare_with_hypotheses(accepted).by_row.size]
    same_component = [result for result in layered if result.probe.component == probe.component]
    related = [primary_result] if probe.isolates_layers else same_component or layered
    if probe.component == "lm_head" or not related or related[0] not in layered:
        return None
    errors = related[0].compare_with_hypotheses(accepted).by_row.clip(max=1e30)
    row_layers = related[0].probe.get_row_indices()[:, 0]
    layer_errors = np.sqrt(np.bincount(row_layers, errors**2) / np.bincount(row_layers))
    worst, second_worst = np.argsort(layer_errors)[::-1][:2]
    # A shallow model can show only a fault in one of its own layers, or in whichever layer is last.
    possible = worst < probe.checkpoint.config.num_hidden_layers or worst == len(layer_errors) - 1
    if probe.checkpoint is related[0].probe.checkpoint and probe.component and not probe.isolates_layers:
        possible = worst == len(layer_errors) - 1  # the one layer that the other packed probes activate
    return int(worst) if possible and layer_errors[worst] > MIN_LAYER_CONTRAST * layer_errors[second_worst] else None


def infer_component(primary_result: ProbeResult, failing: list[ProbeResult]) -> str | None:
    """The component of the primary result's probe, unless the other failures or the error's direction say more."""
    probe = primary_result.probe
    # A failure that only an option shows points to that option; a user's config has its options in every probe.
    is_general = probe.has_no_optional_features or probe.role is not None
    wrong_scales = {result.probe.component for result in failing if result.probe.role == "output_scale"}
    if probe.role == "output_scale" and wrong_scales >= {"ffn", "attention"}:
        return "residual"
    if probe.component == "lm_head" and is_general and not primary_result.comparison.problem:
        return _infer_head_path_component(primary_result, failing)
    return probe.component


def _infer_head_path_component(result: ProbeResult, failing: list[ProbeResult]) -> str:
    """A probe of the head also runs the embedding and the final norm."""
    role, expected = result.probe.role, result.reference.expected
    is_projected = any(one.checked_ids is not None or one.logprobs for one in result.probe.call_sequences)
    if is_projected or result.probe.checkpoint.format != "arrays":  # the span test needs all logits of a small head
        if np.mean(result.comparison.by_row > 1) < 0.5:
            return "embedding"
        return "norm" if any(other.probe.role == "outliers" for other in failing) else "lm_head"
    error = result.actual - expected
    error_norm = np.linalg.norm(error)
    # A fault before the head can move the logits only within the span of the head's columns.
    head = result.probe.checkpoint.read(HEAD).astype(np.float64)
    outside_span = error.T - head @ np.linalg.lstsq(head, error.T, rcond=None)[0]
    if np.linalg.norm(outside_span) > error_norm / 3 or role == "large_logits":
        return "lm_head"
    if role == "path":  # the norm's input has an RMS of 1, and a wrong embedding would give unrelated logits
        overlap = np.sum((expected + error) * expected, -1)
        is_unrelated = overlap < 0.5 * np.linalg.norm(expected + error, axis=-1) * np.linalg.norm(expected, axis=-1)
        return "embedding" if is_unrelated.any() else "lm_head"
    if np.mean(result.comparison.by_row > 1) < 0.5 or role == "large_vocabulary":
        return "embedding"
    failing_by_role = {other.probe.role: other for other in reversed(failing)}
    gain = np.sum(error * expected) / np.sum(expected**2)
    if np.linalg.norm(error - gain * expected) < error_norm / 2 and (narrow := failing_by_role.get("narrow")):
        # A wrong gain in the norm would vary with the width.
        return "lm_head" if 0.7 < narrow.compute_residual(()) / result.compute_residual(()) < 1.4 else "norm"
    return "norm" if role == "odd_sizes" or "outliers" in failing_by_role else "embedding"


def build_precision_hint(failing: list[ProbeResult]) -> str | None:
    """A hint if the errors are only as large as a coarser format's rounding."""
    declared, checkpoint = failing[0].precision, failing[0].probe.checkpoint
    if any(result.comparison.observed > 1 for result in failing):
        return None
    coarser = [(replace(declared, cache_dtype=name), f"a {name} cache") for name in ("float16", "bfloat16")]
    coarser += [(Precision("float16"), "float16 or TF32 arithmetic"), (Precision("bfloat16"), "bfloat16 arithmetic")]
    coarser *= declared.dtype == "float32"
    if isinstance(checkpoint, DequantizedCheckpoint) and not declared.activation_bits:
        coarser.append((replace(declared, activation_bits=8), "8-bit activations"))
    worst = sorted(failing, key=lambda result: result.comparison.ratio)[-4:]
    for precision, description in coarser:
        if 0.1 < max(ProbeResult(result.probe, precision, result.actual).comparison.ratio for result in worst) <= 1:
            return f"The errors are the size of {description}. If that is intended, declare it in --dtype or LIMITS."
    return None

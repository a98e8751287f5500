"""Groups failing probe results into faults: one for each root cause, with its consequences."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from verify_llama.contract.features import get_optional_features
from verify_llama.diagnosis.fault_model import FaultHypothesis
from verify_llama.diagnosis.localization import build_precision_hint, infer_component, infer_layer
from verify_llama.diagnosis.result import Hypotheses, ProbeResult, select_failing
from verify_llama.diagnosis.search import find_cause
from verify_llama.numerics.dequantized import DequantizedCheckpoint

# Probes do not isolate perfectly: an error below this size, and this fraction of the largest, is another component's.
LEAKAGE_ERROR, LEAKAGE_FRACTION = 2e-3, 1 / 30
CLEAR_FAILURE_RATIO = 5.0
CONSEQUENCE_HINT = "This may follow from a fault above. Fix that one, and check again."


@dataclass(eq=False)
class Fault:
    block: str | None
    primary_result: ProbeResult  # the most isolated result that shows it
    hypothesis: FaultHypothesis | None = None
    layer: int | None = None
    shown_by: list[ProbeResult] = field(default_factory=list)
    hint: str | None = None


def attribute_failures(results: Sequence[ProbeResult], name_causes: bool = True) -> list[Fault]:
    """`results` are in the order of the probe registry, most isolated first, and so are the faults."""
    # Zero weights isolate wrong values, but not an exception or a NaN: attention's reach the earlier path probes too.
    if any(r.comparison.problem and r.probe.component in ("attention", "rope", "kv_cache") for r in results):
        results = sorted(results, key=lambda result: result.probe.role == "path" and bool(result.comparison.problem))
    faults = _find_numeric_faults([result for result in results if not result.execution_error], name_causes)
    error_faults: list[Fault] = []

    def get_index(fault: Fault) -> int:
        return results.index(fault.primary_result)

    for index, result in enumerate(results):
        if not result.execution_error:
            continue
        candidates = [
            *(f for f in error_faults if _can_explain_failure(f, result) or _is_same_error(f.primary_result, result)),
            *(f for f in faults if not f.hypothesis and get_index(f) < index and f.block == result.probe.component),
        ]
        if not candidates:
            # An exception in the very first probe points to no component.
            candidates = [
                Fault(
                    None
                    if index == 0 and result.probe.role == "basic" and result.probe.component == "lm_head"
                    else result.probe.component,
                    result,
                )
            ]
            error_faults += candidates
        candidates[0].shown_by.append(result)
    # A cache that raises on one call sequence is the likely cause of wrong values in another probe of the cache.
    # Wrong values of any other component stay a finding of their own, unless both need an earlier sequence.
    for cache in (fault for fault in error_faults if fault.block == "kv_cache"):
        later = [fault for fault in faults if not fault.hypothesis and get_index(fault) > get_index(cache)]
        is_reused = len(cache.primary_result.probe.requests) > 1
        merged = [f for f in later if f.block == "kv_cache" or (is_reused and _fails_only_on_reuse(f.primary_result))]
        _merge_faults(cache, merged, faults)
    return sorted(faults + error_faults, key=get_index)


def _merge_faults(root_fault: Fault, consequences: list[Fault], faults: list[Fault]) -> None:
    for fault in consequences:
        root_fault.shown_by += fault.shown_by
        faults.remove(fault)


def _fails_only_on_reuse(result: ProbeResult) -> bool:
    sequences, row_errors = result.probe.call_sequences, result.comparison.by_row
    if len(sequences) < 2 or not row_errors.size:
        return False
    return bool(row_errors[: len(sequences[0].get_row_indices())].max() < row_errors.max() / 4)


def _is_same_error(first: ProbeResult, second: ProbeResult) -> bool:
    """Whether both were raised at one line or, without tracebacks, have summaries that start alike."""
    assert first.execution_error and second.execution_error
    origins = [
        [line for line in error.traceback.splitlines() if line.startswith("  File")][-1:] or error.summary[:14]
        for error in (first.execution_error, second.execution_error)
    ]
    return origins[0] == origins[1]


def _find_numeric_faults(results: list[ProbeResult], name_causes: bool) -> list[Fault]:
    faults: list[Fault] = []
    accepted: Hypotheses = ()
    pending = results
    while failing := select_failing(pending, accepted):
        primary_result = _select_primary_result(failing, accepted)
        probe, unnamed = primary_result.probe, [fault for fault in faults if not fault.hypothesis]
        root_fault = next((fault for fault in unnamed if _can_explain_failure(fault, primary_result)), None)
        related = [
            result
            for result in failing
            if result.probe.component == probe.component and result.probe.isolates_layers >= probe.isolates_layers
        ]
        layer = infer_layer(primary_result, results, accepted)
        # An unnamed fault that every input triggers makes later results irreproducible; a rare one does not.
        skip_search = not name_causes or (
            root_fault is not None
            and (
                probe.component in (root_fault.block, None)
                or _is_first_of_component(root_fault.primary_result, results)
                or primary_result.compare_with_hypotheses(accepted).observed < LEAKAGE_ERROR
            )
        )
        cause = None if skip_search else _search_cause(primary_result, related, results, accepted, layer)
        if cause and not (root_fault and root_fault.block == cause.fault.block):
            accepted = (*accepted, cause)
            shown_by = [result for result in failing if not result.compare_with_hypotheses(accepted).failed]
            faults.append(
                Fault(cause.fault.block, primary_result, cause, None if cause.layer is None else layer, shown_by)
            )
            explained = [f for f in unnamed if not f.primary_result.compare_with_hypotheses(accepted).failed]
            _merge_faults(faults[-1], explained, faults)
            continue
        root_fault = root_fault or _find_partial_explanation(faults, primary_result, results, accepted)
        if root_fault is None:
            hint = build_precision_hint(failing)
            if root_fault := next((f for f in faults if hint and f.hint not in (None, CONSEQUENCE_HINT)), None):
                root_fault.block = None  # coarse rounding in several components is one choice of precision
            else:
                root_fault = Fault(infer_component(primary_result, failing), primary_result, layer=layer, hint=hint)
                if not hint and any(_can_explain_failure(fault, primary_result) for fault in faults):
                    root_fault.hint = CONSEQUENCE_HINT
                faults.append(root_fault)
        root_fault.shown_by += related
        pending = [result for result in pending if result not in related]
    return faults


def _select_primary_result(failing: list[ProbeResult], accepted: Hypotheses) -> ProbeResult:
    """The first failing result whose error is not leakage from another component."""
    errors = [result.compare_with_hypotheses(accepted).observed for result in failing]
    threshold = min(LEAKAGE_ERROR, LEAKAGE_FRACTION * max(errors))
    return next(result for result, error in zip(failing, errors, strict=True) if error >= threshold)


def _search_cause(
    primary_result: ProbeResult,
    related: list[ProbeResult],
    results: list[ProbeResult],
    accepted: Hypotheses,
    layer: int | None,
) -> FaultHypothesis | None:
    def get_ratio(result: ProbeResult) -> float:
        return result.compare_with_hypotheses(accepted).ratio

    isolates_layers = primary_result.probe.isolates_layers
    layered_probes = (result.probe for result in [primary_result, *results] if result.probe.isolates_layers)
    layers = [layer]
    if layer == next((probe.checkpoint.config.num_hidden_layers - 1 for probe in layered_probes), -1):
        layers = [layer, -1] if isolates_layers else [-1]
    if layer is not None and isinstance(primary_result.probe.checkpoint, DequantizedCheckpoint):
        layers.append(None)  # weights that quantization made nonzero can dilute one layer's share of a common fault
    # A result that barely fails is weak evidence, so the component's first clear failure and its largest ratio
    # are searched too. The latter may be too extreme to determine a value.
    measurable = [
        result
        for result in related
        if not result.compare_with_hypotheses(accepted).problem and result.probe.isolates_layers == isolates_layers
    ]
    clear_failures = [result for result in [primary_result, *measurable] if get_ratio(result) > CLEAR_FAILURE_RATIO]
    largest = max(measurable, key=get_ratio, default=primary_result)
    for target in dict.fromkeys([*clear_failures[:1], largest, primary_result]):
        cause = find_cause(target, results, accepted, layers)
        if cause and not primary_result.compare_with_hypotheses((*accepted, cause)).failed:
            return cause
    return None


def _is_first_of_component(result: ProbeResult, results: list[ProbeResult]) -> bool:
    return result is next(other for other in results if other.probe.component == result.probe.component)


def _can_explain_failure(fault: Fault, result: ProbeResult) -> bool:
    """Whether `fault` is enough to account for the failure of `result`."""
    probe, fault_probe = result.probe, fault.primary_result.probe
    options, fault_options = (
        get_optional_features(probe.checkpoint.config),
        get_optional_features(fault_probe.checkpoint.config),
    )
    if probe.component is None or probe.part != fault_probe.part:
        return True
    if not fault_options <= options:
        return probe.component == fault.block and bool(options)
    if fault_probe.isolates_layers and not probe.isolates_layers:
        return False
    if fault.block == "kv_cache" and probe.component == "attention" and fault_options:
        return True  # a mask that is wrong at some offsets may show first on a warm cache
    return fault.block in (*probe.active_components, probe.component, None) or fault_probe.component == probe.component


def _find_partial_explanation(
    faults: list[Fault], result: ProbeResult, results: list[ProbeResult], accepted: Hypotheses
) -> Fault | None:
    """A named fault that changes the oracle's output for `result`, but not to the subject's."""
    probe = result.probe
    is_isolated = _is_first_of_component(result, results) and probe.component not in ("kv_cache", None)
    for fault in faults:
        same_component, fault_probe = probe.component == fault.block, fault.primary_result.probe
        if fault.hypothesis is None or (is_isolated and not same_component):
            continue
        others = tuple(hypothesis for hypothesis in accepted if hypothesis != fault.hypothesis)
        effect = result.reference.compute_distance(result.predict_output(accepted), result.predict_output(others))
        has_large_effect = not effect < 0.3 * result.compute_residual(accepted)
        should_reproduce = same_component and get_optional_features(probe.checkpoint.config) <= get_optional_features(
            fault_probe.checkpoint.config
        )
        # A fault that activates every layer of a layer-isolating probe can make it too ill-conditioned to reproduce.
        if should_reproduce and not (has_large_effect and probe.isolates_layers and not fault_probe.isolates_layers):
            fault.hypothesis = None  # the cause was only approximate, and a wrong cause is worse than none
        if has_large_effect or should_reproduce:
            return fault
    return None

"""Searches the catalog for the fault with which the oracle reproduces the subject."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from verify_llama.diagnosis.catalog import CATALOG
from verify_llama.diagnosis.fault_model import FaultHypothesis, FitRange
from verify_llama.diagnosis.result import Hypotheses, ProbeResult, select_failing

# Merely getting within the tolerance is no evidence: a cause must divide the residual by at least this.
MIN_RESIDUAL_REDUCTION = 2.0
# Candidates whose residuals differ by less than this factor are tied.
TIE_FACTOR = 1.25
# Fitting a value is slow, so it is tried only for the components that can cause a failure of the probed one.
SCALING_COMPONENTS = {"embedding", "residual"}
FITTED_COMPONENTS: dict[str | None, set[str]] = {
    "lm_head": {"lm_head", "norm", *SCALING_COMPONENTS},
    "norm": {"norm", *SCALING_COMPONENTS},
    "ffn": {"ffn", *SCALING_COMPONENTS},
    "attention": {"attention", *SCALING_COMPONENTS},
    "residual": {"ffn", "attention", *SCALING_COMPONENTS},
}

Objective = Callable[[float], float]


def find_cause(
    primary_result: ProbeResult,
    results: list[ProbeResult],
    accepted: Hypotheses,
    layers: Sequence[int | None] = (None,),
    blocks: set[str] | None = None,
) -> FaultHypothesis | None:
    """The one fault that, added to `accepted`, reproduces `primary_result` and contradicts no passing result."""
    initial_residual = primary_result.compute_residual(accepted)
    if not math.isfinite(initial_residual):
        return None
    accepted_values = {(hypothesis.fault, hypothesis.value) for hypothesis in accepted}
    component = primary_result.probe.component or ""
    fitted_components = blocks or FITTED_COMPONENTS.get(component, {component})
    failing = select_failing(results, accepted)
    passing = [result for result in results if result not in failing]
    passing.sort(key=lambda result: result.probe.checkpoint.config.num_hidden_layers)  # cheapest first
    explained_by: dict[FaultHypothesis, list[ProbeResult]] = {}
    for fault in CATALOG:
        components = fitted_components if isinstance(fault.values, FitRange) else blocks
        if not primary_result.is_sensitive_to(fault) or (components and fault.block not in components):
            continue
        template = FaultHypothesis(fault, layer=layers[0])
        for value in _iter_values(template, primary_result, failing, accepted, initial_residual):
            for layer in () if (fault, value) in accepted_values else layers:
                hypotheses = (*accepted, FaultHypothesis(fault, value, layer))
                if not any(result.compare_with_hypotheses(hypotheses).failed for result in [primary_result, *passing]):
                    unexplained = select_failing(failing, hypotheses)
                    explained_by[hypotheses[-1]] = [result for result in failing if result not in unexplained]
    return _select_best(explained_by, accepted) if explained_by else None


def _select_best(
    explained_by: dict[FaultHypothesis, list[ProbeResult]], accepted: Hypotheses
) -> FaultHypothesis | None:
    """The candidate that explains most results; in a tie, one without a fitted value or a clearly closer one."""
    max_count = max(map(len, explained_by.values()))
    best = [hypothesis for hypothesis, explained in explained_by.items() if len(explained) == max_count]
    best = [hypothesis for hypothesis in best if not isinstance(hypothesis.fault.values, FitRange)] or best
    if len(best) == 1 or (len({one.fault for one in best}) == 1 and len({one.layer for one in best}) > 1):
        return best[0]
    residuals = np.array(
        [[result.compute_residual((*accepted, one)) for result in explained_by[best[0]]] for one in best]
    )
    # Each candidate's residual relative to the smallest, on the result that separates them most.
    excess = (residuals / residuals.min(0).clip(1e-300)).max(1)
    is_tied = excess <= TIE_FACTOR * excess.min()
    tied = [best[index] for index in np.flatnonzero(is_tied)]
    equivalent = (np.ptp(residuals[is_tied], axis=0) <= 1e-6 * residuals.min(0)).all()
    if len({one.fault for one in tied}) == 1 or (equivalent and len({one.fault.block for one in tied}) == 1):
        return tied[0]
    # On a single config, a wrong constant and a wrong ratio are the same fault. The shorter number is the likelier.
    has_one_config = len({result.probe.checkpoint.config for result in explained_by[best[0]]}) == 1
    are_constants = all(one.fault.config and isinstance(one.fault.values, FitRange) for one in tied)
    if has_one_config and are_constants and len({one.fault.block for one in tied}) == 1:
        return min(tied, key=lambda one: len(f"{one.value:e}".partition("e")[0].rstrip("0")))
    return None


def _iter_values(
    template: FaultHypothesis,
    primary_result: ProbeResult,
    failing: list[ProbeResult],
    accepted: Hypotheses,
    initial_residual: float,
) -> Iterator[object]:
    """The values of `template.fault` that remove most of the residual of `primary_result`."""

    def extend_hypotheses(value: object) -> Hypotheses:
        return (*accepted, replace(template, value=value))

    @cache
    def compute_residual(result: ProbeResult, value: object) -> float:
        return result.compute_residual(extend_hypotheses(value))

    values, objective = template.fault.values, partial(compute_residual, primary_result)
    if not isinstance(values, FitRange):
        yield from (value for value in values if objective(value) * MIN_RESIDUAL_REDUCTION < initial_residual)
        return
    steps = np.union1d(np.geomspace(1e-4, 0.3, 6), np.linspace(0.6, math.log(values.span), 8))
    grid = math.log(values.center) + np.concatenate([-steps[::-1], [0], steps])
    residuals = np.array([objective(math.exp(point)) for point in grid])
    index = int(residuals.argmin())
    if residuals[index] > 0.9 * initial_residual:
        return
    value = _minimize(objective, grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)], grid[index])
    if objective(value) * MIN_RESIDUAL_REDUCTION >= initial_residual:
        return
    value = _round_to_fewest_digits(objective, value)
    # Another probe may be far more sensitive to the value than the one on which it was fitted.
    for result in (result for result in failing if result.probe.component == primary_result.probe.component):
        ratio = result.compare_with_hypotheses(extend_hypotheses(value)).ratio
        if 1 < ratio < result.compare_with_hypotheses(accepted).ratio / 2:
            refine, start = partial(compute_residual, result), math.log(value)
            refined = _round_to_fewest_digits(refine, _minimize(refine, start - 0.1, start + 0.1, start))
            value = refined if objective(refined) < 1.2 * objective(value) else value
            break
    yield value


def _minimize(objective: Objective, low: float, high: float, start: float) -> float:
    """The best value between exp(low) and exp(high), and no worse than exp(start)."""
    from scipy.optimize import minimize_scalar

    solution = minimize_scalar(
        lambda offset: min(objective(math.exp(start + offset)), 1e100) ** 2,
        bounds=(low - start, high - start),
        options={"xatol": 1e-8, "maxiter": 30},
    )
    return min(math.exp(start + solution.x), math.exp(start), key=objective)


def _round_to_fewest_digits(objective: Objective, value: float) -> float:
    """The shortest decimal that fits as well as `value`, since constants in source code are short."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 9))
    return next((candidate for candidate in candidates if objective(candidate) <= 1.05 * objective(value)), value)

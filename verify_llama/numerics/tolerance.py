"""The one rule that decides every comparison with the oracle.

The oracle runs exactly, then several times with the rounding of a conforming implementation. For every k, the
subject's k worst rows may err by `compute_safety_factor(k)` times as much as the k worst rows of any of those
runs. So k = 1 bounds the worst row and k = all the whole output. The largest single error is bounded in the same way.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from oracles.moe import RouterHook, RoutingRecord
from oracles.parallel import TILE_ELEMENT_COUNT, split_range
from oracles.products import run_together
from oracles.rounding import Emulated, Precision, Rounding
from verify_llama.contract.limits import Limits

MARGIN = 1.6
EMULATED_RUNS = 6
# A further run can only raise the tolerance, so clear verdicts need not wait for all of them.
EARLY_PASS_RATIO, EARLY_FAIL_RATIO = 0.7, 20.0
# Where rounding alone may change this fraction of the output, agreement would prove nothing.
MAX_RELATIVE_TOLERANCE = 0.5
# A routing margin is the difference of two logits, each of which may err by MARGIN times the emulated error.
TIE_ERROR_FACTOR = 2 * MARGIN
TIE_RUNS = 3


def get_precision(dtype: str, limits: Limits) -> Precision:
    cache_dtype = None if limits.cache_dtype in (dtype, "float32") else limits.cache_dtype
    # An engine that declares a float16 cache may also sum the cached values in float16, as llama.cpp does.
    accumulator_dtype = "float16" if limits.cache_dtype == "float16" else None
    activation_grid = limits.activation_bits, limits.activation_group_size
    return Precision(dtype, cache_dtype, limits.weight_bits, accumulator_dtype, *activation_grid)


def compute_safety_factor(row_count: np.ndarray | int) -> np.ndarray | float:
    """Larger for fewer rows, whose error is a noisier sample."""
    return MARGIN * (1 + 1 / np.sqrt(row_count))


@dataclass(frozen=True)
class Comparison:
    """Errors are relative to the root mean square of the row that they are in."""

    observed: float
    allowed: float
    problem: str | None = None  # why no error could be measured: a wrong shape, NaN or infinity
    ill_conditioned: bool = False
    by_row: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)), repr=False)  # error ratios
    by_channel: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)

    @property
    def ratio(self) -> float:
        return self.observed / self.allowed

    @property
    def failed(self) -> bool:
        return not self.ratio <= 1

    def __str__(self) -> str:
        return self.problem or f"error {self.observed:.3g}, allowed {self.allowed:.3g} ({self.ratio:.3g}x)"


class ReferenceOutput:
    """The exact result of a computation, and how far rounding can move it.

    Outputs of one memoized computation share its `routing`.
    """

    def __init__(
        self,
        compute: Callable[[Rounding], np.ndarray],
        precision: Precision,
        expected: np.ndarray | None = None,
        routing: RoutingRecord | None = None,
    ) -> None:
        self._compute, self._precision, self.routing = compute, precision, routing or RoutingRecord()
        rounded = None
        if expected is None:  # every comparison needs the first emulated run
            expected, rounded = run_together([self._run_exact, partial(self._run_emulated, 0)])
        self.expected: np.ndarray = expected
        with np.errstate(all="ignore"):
            row_rms = _compute_rms(self.expected)
            # A row that cancels to almost nothing keeps the errors of the terms that cancelled.
            self._scale = np.maximum(row_rms, max(float(np.median(row_rms)) / 16, float(row_rms.max()) / 1e3, 1e-30))
        self._emulated = [] if rounded is None else [self._measure_errors(rounded)[0]]

    def compare_output(self, actual: np.ndarray) -> Comparison:
        if actual.shape != self.expected.shape:
            return self.build_invalid_comparison(f"shape {list(actual.shape)}, expected {list(self.expected.shape)}")
        non_finite = ~np.isfinite(actual).all(-1)
        if non_finite.any() and np.isfinite(self.compute_tolerance(1)).all():
            return self.build_invalid_comparison(
                f"NaN or infinity in {non_finite.sum()} of {non_finite.size} rows", non_finite
            )
        comparison = self._compare_finite(actual)
        if comparison.failed and self.routing.errors and self._tie_factors is not None:
            return self._compare_finite(actual, self._tie_factors)
        return comparison

    def _compare_finite(self, actual: np.ndarray, row_factors: np.ndarray | float = 1.0) -> Comparison:
        """Each row's tolerance is multiplied by its entry of `row_factors`."""
        errors, by_row, by_channel = self._measure_errors(actual, row_factors)
        if not np.isfinite(errors).all() and np.isfinite(self.compute_tolerance(1)).all():
            return self.build_invalid_comparison("values too large to measure")
        for run_count in range(1, EMULATED_RUNS + 1):
            allowed = self.compute_tolerance(run_count)
            if not np.isfinite(allowed).all():  # the declared precision cannot hold these values
                return Comparison(0.0, math.inf, ill_conditioned=True)
            worst = int(np.argmax(errors / allowed))
            ratio = errors[worst] / allowed[worst]
            if ratio < EARLY_PASS_RATIO or (run_count > 1 and ratio > EARLY_FAIL_RATIO):
                break
        ill_conditioned = bool(ratio <= 1 and allowed[-1] * np.median(row_factors) > MAX_RELATIVE_TOLERANCE)
        observed, overall = float(errors[worst]), allowed[-1]
        return Comparison(
            observed, float(allowed[worst]), None, ill_conditioned, by_row / overall, by_channel / overall
        )

    @cached_property
    def _tie_factors(self) -> np.ndarray | None:
        """How much routing ties widen each row's tolerance; None if no margin is within the router's tolerance."""
        rounding_error = self.compute_tolerance(EMULATED_RUNS)[-1] / MARGIN
        if not self.routing.has_ties(TIE_ERROR_FACTOR):
            return None

        def measure_flips(seed: int) -> np.ndarray:
            rounding = Rounding()
            rounding.seed = -1 - seed
            output = self._run(rounding, self.routing.create_tie_flipping_hook(TIE_ERROR_FACTOR, seed))
            return self._measure_errors(output)[1]

        flip_errors = np.max(run_together([partial(measure_flips, seed) for seed in range(TIE_RUNS)]), axis=0)
        return np.hypot(1, flip_errors / rounding_error)[..., None]

    def compute_distance(self, first: np.ndarray | None, second: np.ndarray) -> float:
        """The overall relative difference. It decides nothing; diagnosis ranks candidates by it."""
        return math.inf if first is None else float(_compute_rms(((first - second) / self._scale).ravel())[0])

    def compute_tolerance(self, run_count: int) -> np.ndarray:
        """The tolerance for the worst value, then for the worst 1, 2, ... rows."""
        while len(self._emulated) < run_count:
            self._emulated.append(self._measure_errors(self._run_emulated(len(self._emulated)))[0])
        baseline = np.maximum(np.max(self._emulated[:run_count], axis=0), self._precision.unit_roundoff)
        return baseline * compute_safety_factor(np.arange(len(baseline)).clip(1))

    def _run(self, rounding: Rounding, router_hook: RouterHook) -> np.ndarray:
        rounding.router_hook = router_hook
        with np.errstate(all="ignore"):
            return self._compute(rounding)

    def _run_exact(self) -> np.ndarray:
        return self._run(Rounding(), self.routing.create_recording_hook())

    def _run_emulated(self, seed: int) -> np.ndarray:
        # A flipped routing decision is no rounding error, so it must not enter the tolerance.
        return self._run(Emulated(self._precision, seed), self.routing.create_replay_hook(self._run_exact))

    def _measure_errors(
        self, actual: np.ndarray, row_factors: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The errors that `compute_tolerance` bounds, each row's error, and each channel's error."""
        width = actual.shape[-1]
        actual_rows, expected_rows = actual.reshape(-1, width), self.expected.reshape(-1, width)
        scale = (self._scale * row_factors).reshape(-1, 1)
        worst_value, by_row, channel_squares = 0.0, np.empty(len(scale)), np.zeros(width)
        with np.errstate(all="ignore"):
            for rows in split_range(len(scale), max(1, TILE_ELEMENT_COUNT // width)):
                error = np.subtract(actual_rows[rows], expected_rows[rows], dtype=np.float64)
                error /= scale[rows]
                worst_value = np.maximum(worst_value, max(error.max(), -error.min()))
                # A row's mean error is one noisy number that would dominate; `worst_value` still includes it.
                error -= error.mean(-1, keepdims=True)
                by_row[rows] = _compute_rms(error)[:, 0]
                channel_squares += np.einsum("ij,ij->j", error, error)
            worst_rows = np.sqrt(np.cumsum(np.sort(by_row)[::-1] ** 2) / np.arange(1, len(by_row) + 1))
        by_channel = np.sqrt(channel_squares / len(by_row))
        return np.concatenate([[worst_value], worst_rows]), by_row.reshape(actual.shape[:-1]), by_channel

    def build_invalid_comparison(self, problem: str, non_finite: np.ndarray | None = None) -> Comparison:
        allowed = float(np.nan_to_num(self.compute_tolerance(1)[-1], nan=1, posinf=1))
        by_row = np.zeros((0, 0)) if non_finite is None else np.where(non_finite, np.inf, 0)
        return Comparison(math.inf, allowed, problem, by_row=by_row)


def _compute_rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i->...", x, x) / x.shape[-1])[..., None]

"""Decides from its rounds whether a benchmark got slower. Nothing here reads a clock."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

# Slower: the estimate exceeds TOLERANCE and the lower bound exceeds NEGLIGIBLE.
# No slower: the estimate is within TOLERANCE and the upper bound is below TARGET.
NEGLIGIBLE, TOLERANCE, TARGET = 0.02, 0.06, 0.10
CONFIDENCE = 0.98  # two-sided, so 99% for each bound
TRIM_FRACTION = 0.2  # of the rounds, at each end
# Background load slows the subject and the calibration model by nearly the same factor. The difference is a bias
# that more rounds cannot remove, so the bounds widen by a fraction of the change in calibration time.
DRIFT_FRACTION, MAX_DRIFT = 0.3, 0.06
MIN_MEASUREMENTS, MIN_MEASUREMENTS_TO_FAIL, MAX_MEASUREMENTS = 2, 4, 10
BASELINE_STANDARD_ERROR = 0.005
# Two clean processes differ by a few percent, so a smaller change in process overhead is not corrected for.
MIN_OVERHEAD_CHANGE = 0.06
# Rare, long stalls give a large estimate with wide bounds. Above this estimate, that prevents a pass.
MAX_NOISY_ESTIMATE = 0.25


class Round(NamedTuple):
    ratio: float  # the median, over pairs of samples, of subject time / calibration time
    calibration_seconds: float  # the calibration model's median time
    # The remaining fields are optional in a stored baseline.
    mean_ratio: float | None = None  # total subject time / total calibration time, which includes stalls
    process_overhead: float | None = None  # calibration time in the subject's process / in the control process


Measure = Callable[[], list[Round]]
Verdict = Literal["no slower", "slower", "too noisy", "inconclusive"]


@dataclass(frozen=True)
class Change:
    """Fractions of the baseline: 0.1 is 10% slower."""

    estimate: float
    lower_bound: float
    upper_bound: float
    note: str = ""

    @property
    def is_slower(self) -> bool:
        return self.estimate > TOLERANCE and self.lower_bound > NEGLIGIBLE

    @property
    def is_no_slower(self) -> bool:
        return self.estimate <= TOLERANCE and self.upper_bound < TARGET

    def __str__(self) -> str:
        interval = f"{self.lower_bound:+.1%} to {self.upper_bound:+.1%}"
        return f"{self.estimate:+.1%} ({interval} with {CONFIDENCE:.0%} confidence){self.note}"


def record_rounds(measure: Measure) -> list[Round]:
    """Measures until the standard error is small, since a baseline's error enters every later comparison."""
    rounds = measure()
    for _ in range(MIN_MEASUREMENTS, MAX_MEASUREMENTS + 1):
        rounds += measure()
        standard_error = stats.mstats.trimmed_stde(np.log(_get_column(rounds, "ratio")), (TRIM_FRACTION,) * 2)
        if standard_error < BASELINE_STANDARD_ERROR:
            break
    return rounds


def compare_with_baseline(baseline: Sequence[Round], measure: Measure) -> tuple[Verdict, Change, list[Round]]:
    """Measures until the verdict is clear. A slowdown must also show in the later half of the rounds."""
    rounds = measure()
    for measurement_count in range(MIN_MEASUREMENTS, MAX_MEASUREMENTS + 1):
        rounds += measure()
        median, mean = estimate_changes(baseline, rounds)
        # Outliers widen the bounds of the mean, so only its estimate has to be below TARGET.
        if median.is_no_slower and mean.estimate < TARGET and not mean.is_slower:
            return "no slower", median, rounds
        if measurement_count >= MIN_MEASUREMENTS_TO_FAIL and (median.is_slower or mean.is_slower):
            later_changes = estimate_changes(baseline, rounds[len(rounds) // 2 :])
            for change, later_change in zip((median, mean), later_changes, strict=True):
                if change.is_slower and later_change.is_slower:
                    return "slower", change, rounds
    largest = max(median, mean, key=lambda change: change.estimate)
    return "inconclusive" if largest.estimate > MAX_NOISY_ESTIMATE else "too noisy", largest, rounds


def estimate_changes(baseline: Sequence[Round], current: Sequence[Round]) -> tuple[Change, Change]:
    """The change in the median ratio, and in the mean ratio. Both are the former if `baseline` has no means."""
    drift = math.log(_get_median_calibration_seconds(current) / _get_median_calibration_seconds(baseline))
    margin = min(DRIFT_FRACTION * abs(drift), MAX_DRIFT)
    correction = _compute_overhead_correction(baseline, current)
    note = f"; process-wide state changes the calibration time by {np.median(correction) - 1:+.0%}"
    note = note if (correction != 1).any() else ""

    log_ratios = np.log(_get_column(current, "ratio") * correction), np.log(_get_column(baseline, "ratio"))
    estimate, low, high = _estimate_difference(*log_ratios, TRIM_FRACTION)
    median = Change(math.expm1(estimate), math.expm1(low - margin), math.expm1(high + margin), note)

    before, after = _get_column(baseline, "mean_ratio"), _get_column(current, "mean_ratio") * correction
    if np.isnan(before).any():
        return median, median
    # Neither trimmed nor logarithmic: either would discount a stall that occurs in few rounds.
    estimate, low, high = _estimate_difference(after / before.mean(), before / before.mean(), 0)
    return median, Change(estimate, low - margin, high + margin, f" in mean time, which includes stalls{note}")


def _compute_overhead_correction(baseline: Sequence[Round], current: Sequence[Round]) -> np.ndarray:
    """For each round, the factor by which new process-wide state slowed the calibration model and so hid itself."""
    before, after = _get_column(baseline, "process_overhead"), _get_column(current, "process_overhead")
    if np.isnan(after).any():
        return np.ones(len(current))
    # Under load, the mostly idle control process has cold caches. An overhead below 1 shows that bias, not state.
    before, after = (values / min(float(np.median(values)), 1) for values in (before, after))
    if np.isnan(before).any():  # infer it from the recorded times, without claiming more than is measured now
        clean_seconds = _get_median_calibration_seconds(current) / np.median(after)
        before = _get_column(baseline, "calibration_seconds") / clean_seconds
        before = np.minimum(np.maximum(before, 1), np.median(after))
    _, low, high = _estimate_difference(np.log(after), np.log(before), TRIM_FRACTION)
    return after / np.median(before) if max(low, -high) > MIN_OVERHEAD_CHANGE else np.ones(len(current))


def _estimate_difference(after: np.ndarray, before: np.ndarray, trim: float) -> tuple[float, float, float]:
    """The difference of the trimmed means and its bounds, by Yuen's test. With `trim` 0, that is Welch's test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # constant samples have no variance, and NaN bounds
        interval = stats.ttest_ind(after, before, equal_var=False, trim=trim).confidence_interval(CONFIDENCE)
    estimate = float(stats.trim_mean(after, trim) - stats.trim_mean(before, trim))
    low, high = np.nan_to_num(interval, nan=estimate)
    return estimate, float(low), float(high)


def _get_column(rounds: Sequence[Round], field: str) -> np.ndarray:
    """NaN where the field is None."""
    return np.array([getattr(round_, field) for round_ in rounds], float)


def _get_median_calibration_seconds(rounds: Sequence[Round]) -> float:
    return float(np.median(_get_column(rounds, "calibration_seconds")))

"""The gate's decisions, on synthetic rounds and a fake clock."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from verify_llama.latency import invariants, statistics, timing
from verify_llama.latency.calls import TimedCall, build_decode_call
from verify_llama.latency.context import BenchmarkSkipped
from verify_llama.latency.statistics import Round, compare_with_baseline, estimate_changes, record_rounds
from verify_llama.latency.timing import CallFactories, MeasurementOptions, PairedTimer

MIB = 1 << 20


def build_measure(factor=1.0, noise=0.01, load=1.0, seed=0):
    rng = np.random.default_rng(seed)
    return lambda: [
        Round(1.3 * factor * median, 0.003 * load, 1.3 * factor * mean, overhead)
        for median, mean, overhead in np.exp(rng.normal(0, noise, (5, 3)))
    ]


def build_simulation(get_stall_seconds=lambda position, step_index: 0, subject_factor=1, calibration_factor=1, seed=0):
    """A real PairedTimer that times decoding, at 1 ms for each step, on a fake clock with 2% noise."""
    rng, step_indices, durations = np.random.default_rng(seed), itertools.count(1), []
    samples = [[(None, position) for position in range(first, first + 8)] for first in range(0, 64, 8)]

    def run_subject_step(tokens, position):
        durations.append(0.001 * subject_factor + get_stall_seconds(position, next(step_indices)))
        return []

    def time_sample(call):
        durations.clear()
        call.prepare()
        call.run()
        return sum(durations) * rng.lognormal(0, 0.02) * (call.run != timer._build_calls)

    factories = CallFactories(
        partial(build_decode_call, lambda: run_subject_step, [], samples),
        lambda: TimedCall(lambda: durations.append(0.008 * calibration_factor)),
    )
    control = SimpleNamespace(build_call=lambda factory: None, time_sample=lambda: 0.008 * rng.lognormal(0, 0.02))
    timer = PairedTimer(factories, time_sample, control=control)
    return partial(timer.measure, MeasurementOptions())


def get_verdict(baseline, measure):
    return compare_with_baseline(baseline, measure)[0]


def strip_optional_fields(rounds):
    return [Round(round_.ratio, round_.calibration_seconds) for round_ in rounds]


BASELINE = record_rounds(build_measure(seed=1000))
SIMULATED_BASELINE = record_rounds(build_simulation(seed=1000))


@pytest.mark.parametrize("noise", [0.002, 0.03])
@pytest.mark.parametrize(
    ("factor", "expected"), [(0.5, "no slower"), (1.0, "no slower"), (1.1, "slower"), (20.0, "slower")]
)
def test_verdicts(factor, expected, noise):
    baselines = [record_rounds(build_measure(1, noise, seed=seed)) for seed in range(12)]
    verdicts = {get_verdict(rounds, build_measure(factor, noise, seed=100 + i)) for i, rounds in enumerate(baselines)}
    assert verdicts == {expected}


def test_interval_coverage_matches_its_confidence():
    def measure_twice(factor, seed):
        measure = build_measure(factor, 0.02, seed=seed)
        return measure() + measure()

    changes = [estimate_changes(measure_twice(1, seed), measure_twice(1.1, 1000 + seed))[0] for seed in range(200)]
    assert 0.95 <= np.mean([change.lower_bound < 0.1 < change.upper_bound for change in changes]) < 1


def test_background_load_is_no_slowdown_and_hides_none():
    assert get_verdict(BASELINE, build_measure(load=2)) == "no slower"
    assert get_verdict(BASELINE, build_measure(1.1, load=1.15)) == "slower"
    # At half the speed, the ratio of unchanged code can move by 8%.
    assert get_verdict(BASELINE, build_measure(1.1, load=2)) != "no slower"
    assert get_verdict(BASELINE, build_measure(1.13, load=2)) == "slower"


def test_ratio_that_drifts_with_load_is_no_slowdown():
    assert get_verdict(BASELINE, build_measure(1.075, noise=0.005, load=1.3)) == "too noisy"


def test_transient_slowdown_passes():
    measures = itertools.chain([build_measure(1.3), build_measure(1.3, seed=1)], itertools.repeat(build_measure()))
    assert get_verdict(BASELINE, lambda: next(measures)()) == "no slower"


def test_slowdown_is_measured_again_before_it_fails():
    _, change, rounds = compare_with_baseline(BASELINE, build_measure(20))
    assert len(rounds) == 2 * len(compare_with_baseline(BASELINE, build_measure())[2])
    assert change.lower_bound < 19 < change.upper_bound


def test_noise_is_measured_for_longer_and_then_not_judged():
    def measure():
        return [Round(ratio, 0.003, ratio, 1.0) for ratio in (0.5, 0.7, 1, 1.4, 2)]

    verdict, _, rounds = compare_with_baseline(record_rounds(measure), measure)
    assert (verdict, len(rounds)) == ("too noisy", 5 * statistics.MAX_MEASUREMENTS)


def test_noisy_baseline_is_recorded_for_longer():
    assert len(record_rounds(build_measure(noise=0.03))) > len(record_rounds(build_measure(noise=0.003)))


@pytest.mark.parametrize(
    "get_stall_seconds",
    [
        pytest.param(lambda position, step_index: 0.1 * (position == 56), id="large, at one position"),
        pytest.param(lambda position, step_index: 0.008 * (position == 1), id="12%, at one position"),
        pytest.param(lambda position, step_index: 0.02 * (step_index % 101 == 0), id="20%, every 101 steps"),
        pytest.param(lambda position, step_index: 0.4 * (step_index % 397 == 0), id="in a minority of rounds"),
    ],
)
def test_periodic_stall_fails_unless_the_baseline_has_it(get_stall_seconds):
    verdict, change, rounds = compare_with_baseline(SIMULATED_BASELINE, build_simulation(get_stall_seconds))
    assert verdict == "slower" and "stalls" in str(change)
    assert get_verdict(strip_optional_fields(SIMULATED_BASELINE), build_simulation(get_stall_seconds)) == "no slower"
    assert get_verdict(rounds, build_simulation(get_stall_seconds, seed=1)) in ("no slower", "too noisy")


@pytest.mark.parametrize(("seconds", "expected"), [(0.05, "no slower"), (10, "inconclusive")])
def test_single_stall_is_noise_unless_it_dominates(seconds, expected):
    measure = build_simulation(lambda position, step_index: seconds * (step_index == 100))
    assert get_verdict(SIMULATED_BASELINE, measure) == expected


@pytest.mark.parametrize("baseline", [SIMULATED_BASELINE, strip_optional_fields(SIMULATED_BASELINE)])
@pytest.mark.parametrize(
    ("subject_factor", "calibration_factor", "expected"),
    [(1, 1, "no slower"), (2.2, 2.2, "slower"), (1.15, 1.15, "slower"), (1.3, 2, "slower"), (1, 2, "no slower")],
)
def test_process_wide_state_does_not_cancel_out(baseline, subject_factor, calibration_factor, expected):
    measure = build_simulation(subject_factor=subject_factor, calibration_factor=calibration_factor)
    assert get_verdict(baseline, measure) == expected


def test_process_wide_state_in_the_baseline_is_no_slowdown():
    rounds = record_rounds(build_simulation(subject_factor=2, calibration_factor=2))
    for baseline in (rounds, strip_optional_fields(rounds)):
        assert get_verdict(baseline, build_simulation(subject_factor=2, calibration_factor=2, seed=1)) == "no slower"
    assert get_verdict(record_rounds(build_simulation(calibration_factor=2)), build_simulation()) == "no slower"


def test_slow_control_process_in_the_baseline_is_no_slowdown():
    baseline = [round_._replace(process_overhead=round_.process_overhead * 0.85) for round_ in BASELINE]
    assert get_verdict(baseline, build_measure()) == "no slower"


def test_samples_alternate_and_each_round_rebuilds():
    log = []
    subject, calibration = TimedCall(lambda: log.append("subject")), TimedCall(lambda: log.append("calibration"))

    def time_sample(call):
        call.run()
        return {subject: 0.006, calibration: 0.002}.get(call, 0.0)

    timer = PairedTimer(CallFactories(lambda: log.append("build") or subject, lambda: calibration), time_sample)
    assert timer.measure(MeasurementOptions(seconds=0, round_count=2)) == [Round(3.0, 0.002, 3.0)] * 2
    assert log == ["build", *["subject"] * 2, *["calibration"] * 2, *["subject", "calibration"] * 2] * 2
    assert timer.subject_seconds == [0.006] * 4


@pytest.mark.parametrize(("timeout_seconds", "ratios"), [(math.inf, [2.0, 2.0]), (0, [3.0, 3.0])])
def test_contended_round_is_retried_until_the_timeout(monkeypatch, timeout_seconds, ratios):
    monkeypatch.setattr(timing, "RETRY_TIMEOUT_SECONDS", timeout_seconds)
    subject, calibration, waits = TimedCall(list), TimedCall(dict), []

    def time_sample(call):
        if call not in (subject, calibration):
            return call.run() or 0.0
        is_contended = len(waits) < 12  # three rounds
        waits.append(10**12 * is_contended)
        return 1.0 if call is calibration else 3.0 if is_contended else 2.0

    timer = PairedTimer(CallFactories(lambda: subject, lambda: calibration), time_sample, lambda: sum(waits))
    assert [round_.ratio for round_ in timer.measure(MeasurementOptions(seconds=0, round_count=2))] == ratios


@pytest.mark.parametrize(
    ("step_seconds", "expected"),
    [((1, 1.2), (True, True)), ((2, 20), (False, False)), ((17, 17), (False, True)), ((1, 12), (True, False))],
)
def test_cache_invariants(step_seconds, expected):
    costs = invariants.StepCosts(*step_seconds, recompute_short=2, recompute_long=20)
    assert (invariants.check_step_cost(costs).holds, invariants.check_step_cost_growth(costs).holds) == expected


@pytest.mark.parametrize("check", [invariants.check_step_cost, invariants.check_step_cost_growth])
def test_cache_invariants_are_skipped_if_fixed_costs_dominate(check):
    with pytest.raises(BenchmarkSkipped, match="fixed costs"):
        check(invariants.StepCosts(50, 50, 51, 60))


def test_only_steady_memory_growth_is_a_leak():
    assert invariants.check_memory_growth([size * MIB for size in (100, 164, 164, 164, 190, 190)]).holds
    assert not invariants.check_memory_growth([size * MIB for size in (100, 102, 104, 106, 108, 110)]).holds


@pytest.mark.parametrize(("attempts", "expected"), [([False, False, True], True), ([False] * 3, False)])
def test_invariant_is_retried_before_it_fails(attempts, expected):
    results = (invariants.InvariantResult(holds, "") for holds in attempts)
    assert invariants.retry_invariant(results.__next__).holds == expected

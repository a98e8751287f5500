"""Times the subject and the calibration model alternately, under repeatable conditions."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from verify_llama.latency.calls import CallFactory, TimedCall
from verify_llama.latency.statistics import Round
from verify_llama.process import reuse_freed_memory

if TYPE_CHECKING:
    from verify_llama.latency.control import ControlProcess

MIN_SAMPLE_COUNT = WARM_UP_SAMPLE_COUNT = 2
CONTROL_TIME_FRACTION = 0.25  # of a round, spent in addition on the control process
MAX_REBUILD_SECONDS = 0.5
MAX_WAIT_FRACTION = 0.1  # of a round, spent in the run queue
RETRY_TIMEOUT_SECONDS = 8.0

Timer = Callable[[TimedCall], float]


class CallFactories(NamedTuple):
    subject: CallFactory
    calibration: CallFactory  # picklable, since the control process runs it too


@dataclass(frozen=True)
class MeasurementOptions:
    seconds: float = 1.0
    round_count: int = 5


@contextmanager
def configure_timing(device: str) -> Iterator[Timer]:
    """Sets the conditions for timing, and yields a function that returns the seconds of one sample."""
    reuse_freed_memory()  # otherwise the cost of an allocation depends on the history of this process
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())  # some subjects change it
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        # Threads synchronize, so load on one core would slow all of them by an unrepeatable amount.
        stack.enter_context(threadpool_limits(1))
        torch.set_num_threads(1)
        stack.enter_context(torch.no_grad())
        # An accelerator keeps running while this thread is in the run queue, so there the wait counts.
        read_wait_ns = open_run_queue_timer(stack) if device == "cpu" else lambda: 0

        def time_sample(call: TimedCall) -> float:
            call.prepare()
            start_ns, start_wait_ns = time.perf_counter_ns(), read_wait_ns()
            call.run()
            wait_ns = read_wait_ns() - start_wait_ns
            return max(time.perf_counter_ns() - start_ns - wait_ns, 1) / 1e9

        yield time_sample


def open_run_queue_timer(stack: ExitStack) -> Callable[[], int]:
    """Counts this thread's nanoseconds in the run queue. Wall time minus that includes sleeps; CPU time does not."""
    with suppress(OSError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        stack.callback(os.close, descriptor)
        return lambda: int(os.pread(descriptor, 128, 0).split()[1])
    return lambda: 0


def warm_up(call: TimedCall, sample_count: int = WARM_UP_SAMPLE_COUNT) -> TimedCall:
    for _ in range(sample_count):
        call.prepare()
        call.run()
    return call


@dataclass
class PairedTimer:
    """Measures in rounds. The addresses of tensors bias a time by a few percent, so each round rebuilds the calls,
    unless that takes longer than MAX_REBUILD_SECONDS."""

    factories: CallFactories
    timer: Timer
    read_wait_ns: Callable[[], int] = lambda: 0
    control: "ControlProcess | None" = None
    subject_seconds: list[float] = field(default_factory=list)
    _calls: tuple[TimedCall, ...] = ()
    _build_seconds: float = 0.0
    _should_retry: bool = True

    @property
    def subject_call(self) -> TimedCall:
        return self._calls[0] if self._calls else self.factories.subject()

    def measure(self, options: MeasurementOptions) -> list[Round]:
        # With rounds of equal length, a periodic stall could fall into the untimed warm-up every time.
        weights = np.linspace(0.5, 1.5, options.round_count)
        return [self._measure_round(options.seconds * weight / weights.sum()) for weight in weights]

    def _measure_round(self, seconds: float) -> Round:
        if self._build_seconds < MAX_REBUILD_SECONDS:
            self._build_seconds = self.timer(TimedCall(self._build_calls))
            if self.control:
                self.control.build_call(self.factories.calibration)
        # A process on the same core evicts the caches, which slows the two calls unequally. Retry a round whose
        # run-queue wait exceeds MAX_WAIT_FRACTION, for at most RETRY_TIMEOUT_SECONDS.
        deadline = time.perf_counter() + RETRY_TIMEOUT_SECONDS
        pairs, is_contended = self._sample_pairs(seconds)
        while is_contended and self._should_retry:
            pairs, is_contended = self._sample_pairs(seconds)
            self._should_retry = not is_contended or time.perf_counter() < deadline
        subject, calibration = np.transpose(pairs)
        self.subject_seconds += subject.tolist()
        return Round(
            float(np.median(subject / calibration)),
            float(np.median(calibration)),
            float(subject.sum() / calibration.sum()),
            self._measure_process_overhead(round(len(pairs) * CONTROL_TIME_FRACTION)),
        )

    def _sample_pairs(self, seconds: float) -> tuple[list[list[float]], bool]:
        """Samples of both calls, and whether the core was contended.

        The round covers whole cycles, and a stall does not shorten it, so each cost has its true weight in the mean.
        """
        pairs: list[list[float]] = []
        start, start_wait_ns = time.perf_counter(), self.read_wait_ns()
        while len(pairs) < MIN_SAMPLE_COUNT or len(pairs) * median(map(sum, pairs[-9:])) < seconds:
            pairs += [[self.timer(call) for call in self._calls] for _ in range(self._calls[0].cycle_length)]
        wait_seconds = (self.read_wait_ns() - start_wait_ns) / 1e9
        return pairs, wait_seconds > MAX_WAIT_FRACTION * (time.perf_counter() - start)

    def _measure_process_overhead(self, pair_count: int) -> float | None:
        ratios = []
        for _ in range(max(pair_count, MIN_SAMPLE_COUNT)):
            clean_seconds = self.control and self.control.time_sample()
            if not clean_seconds:
                return None
            ratios.append(self.timer(self._calls[1]) / clean_seconds)
        return median(ratios)

    def _build_calls(self) -> None:
        subject, calibration = (factory() for factory in self.factories)
        # A whole cycle, so that compiling for each new length is not taken for a periodic cost.
        self._calls = warm_up(subject, max(WARM_UP_SAMPLE_COUNT, subject.cycle_length)), warm_up(calibration)

"""Performance invariants: checks that need no baseline, and that a sound implementation meets on any machine."""

import ctypes
import gc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import psutil
import torch

from verify_llama.latency.calls import build_decode_call, build_prefill_call, run_forward_calls
from verify_llama.latency.context import DECODE_LENGTH, LONG_LENGTH, SHORT_LENGTH, BenchmarkContext, BenchmarkSkipped
from verify_llama.latency.timing import Timer

ATTEMPT_COUNT = 3  # an invariant is broken only if every attempt says so
SAMPLE_COUNT = 7
MAX_STEP_FRACTION, MAX_GROWTH_FRACTION = 0.75, 0.5  # both are 1 with recomputation, and about 0.05 with a cache
WINDOW_COUNT, SEQUENCES_PER_WINDOW, MAX_GROWTH_MIB = 5, 12, 1
# An accelerator's time is nearly independent of the token count until that is large.
ACCELERATOR_BATCH_SIZE, ACCELERATOR_LONG_LENGTH = 16, 2048


class InvariantResult(NamedTuple):
    holds: bool
    message: str


@dataclass(frozen=True)
class StepCosts:
    """Seconds for the next token's logits, after a short context and a long one."""

    step_short: float
    step_long: float
    recompute_short: float
    recompute_long: float

    def require_length_dependence(self) -> None:
        if self.recompute_long < 2 * self.recompute_short:
            raise BenchmarkSkipped("fixed costs hide the cost of recomputing at the supported lengths")


def check_step_cost(costs: StepCosts) -> InvariantResult:
    costs.require_length_dependence()
    fraction = costs.step_long / costs.recompute_long
    message = f"a cached step takes {fraction:.0%} of recomputing; allowed {MAX_STEP_FRACTION:.0%}"
    return InvariantResult(fraction < MAX_STEP_FRACTION, message)


def check_step_cost_growth(costs: StepCosts) -> InvariantResult:
    costs.require_length_dependence()
    fraction = (costs.step_long - costs.step_short) / (costs.recompute_long - costs.recompute_short)
    message = f"a long context adds {fraction:.0%} as much to a step as to recomputing"
    return InvariantResult(fraction < MAX_GROWTH_FRACTION, f"{message}; allowed {MAX_GROWTH_FRACTION:.0%}")


def check_memory_growth(byte_counts: list[int]) -> InvariantResult:
    """An allocator grows in a few windows and a leak in all of them, so the median distinguishes the two."""
    growth_mib = float(np.median(np.diff(byte_counts))) / 2**20
    message = f"memory grows by {growth_mib:.2f} MiB in {SEQUENCES_PER_WINDOW} sequences; allowed {MAX_GROWTH_MIB} MiB"
    return InvariantResult(growth_mib < MAX_GROWTH_MIB, message)


def measure_step_costs(context: BenchmarkContext, timer: Timer) -> StepCosts:
    is_cpu = context.device == "cpu"
    batch_size, long_length = (1, LONG_LENGTH) if is_cpu else (ACCELERATOR_BATCH_SIZE, ACCELERATOR_LONG_LENGTH)
    batch_size = min(batch_size, context.limits.max_batch or batch_size)
    long_length = min(long_length, context.max_len - DECODE_LENGTH)
    if long_length <= SHORT_LENGTH:
        raise BenchmarkSkipped(f"it supports only {context.max_len} tokens")
    with ExitStack() as stack:
        forward = context.load(context.open_case(stack, batch_size, long_length + DECODE_LENGTH), needs_cache=True)
        lengths = SHORT_LENGTH, long_length
        calls = [build_decode_call(lambda: forward, *context.plan_decode(batch_size, n, 1)) for n in lengths]
        calls += [build_prefill_call(lambda: forward, context.plan_prefill(batch_size, n + 1)) for n in lengths]
        # Noise only adds time.
        return StepCosts(*(min(timer(call) for _ in range(SAMPLE_COUNT)) for call in calls))


def measure_memory(context: BenchmarkContext) -> list[int]:
    """Bytes in use after each window of sequences. The first window is the warm-up."""
    length, byte_counts = min(LONG_LENGTH // 2, context.max_len), []
    with ExitStack() as stack:
        case = context.open_case(stack, 1, length)
        try:
            forward = context.load(case, needs_cache=True)
            arguments = [*context.plan_prefill(1, length - 1), (context.generate_tokens(1, 1), length - 1)]
        except BenchmarkSkipped:
            forward, arguments = context.load(case), context.plan_prefill(1, length)
        for _ in range(WINDOW_COUNT + 1):
            run_forward_calls(forward, arguments * SEQUENCES_PER_WINDOW)
            byte_counts.append(_count_bytes_in_use(context.device))
    return byte_counts


def _count_bytes_in_use(device: str) -> int:
    gc.collect()
    with suppress(OSError, AttributeError, TypeError):  # glibc keeps freed pages, which a leak could fill unnoticed
        ctypes.CDLL(None).malloc_trim(0)
    device_bytes = torch.cuda.memory_allocated(device) if torch.device(device).type == "cuda" else 0
    return psutil.Process().memory_info().rss + device_bytes


INVARIANTS: dict[str, Callable[[BenchmarkContext, Timer], InvariantResult]] = {
    "cache-beats-recomputation": lambda context, timer: check_step_cost(measure_step_costs(context, timer)),
    "cache-grows-slowly": lambda context, timer: check_step_cost_growth(measure_step_costs(context, timer)),
    "memory-is-level": lambda context, timer: check_memory_growth(measure_memory(context)),
}


def retry_invariant(check: Callable[[], InvariantResult]) -> InvariantResult:
    for _ in range(ATTEMPT_COUNT - 1):
        if (result := check()).holds:
            return result
    return check()

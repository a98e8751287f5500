"""The calls that are timed. The control process imports this module, so it must import no subject."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from verify_llama.contract.case import convert_input
from verify_llama.latency import calibration_model
from verify_llama.subjects.arrays import to_numpy_float32

Forward = Callable[[np.ndarray, int], Any]
ForwardArguments = list[tuple[np.ndarray, int]]  # tokens and start_pos, for each call


@dataclass(frozen=True)
class TimedCall:
    run: Callable[[], object]  # one sample; returns only when the device has finished
    prepare: Callable[[], None] = lambda: None  # runs before each sample, untimed
    cycle_length: int = 1  # the number of samples after which the inputs repeat


CallFactory = Callable[[], TimedCall]


def synchronize_result(result: Any) -> None:
    if isinstance(result, torch.Tensor) and result.is_cuda:
        torch.cuda.synchronize(result.device)
    elif not (isinstance(result, torch.Tensor) and result.is_cpu):
        to_numpy_float32(result)


def run_forward_calls(forward: Forward, arguments: ForwardArguments) -> None:
    for tokens, start_pos in arguments:
        synchronize_result(forward(tokens, start_pos))


def build_op_call(op: Callable[..., Any], arguments: Sequence[Any], dtype: str, device: str, numpy: bool) -> TimedCall:
    converted = [
        convert_input(value, "int64" if value.dtype.kind == "i" else dtype, device, numpy)
        if isinstance(value, np.ndarray)
        else value
        for value in arguments
    ]
    return TimedCall(lambda: synchronize_result(op(*converted)))


def build_prefill_call(load: Callable[[], Forward], prompt: ForwardArguments) -> TimedCall:
    return TimedCall(partial(run_forward_calls, load(), prompt))


def build_decode_call(
    load: Callable[[], Forward], prompt: ForwardArguments, samples: list[ForwardArguments]
) -> TimedCall:
    """A cache cannot be truncated, so each sample continues the previous one. After the last, `prompt` is rerun."""
    forward = load()
    pending: list[ForwardArguments] = []

    def prepare() -> None:
        if not pending:
            run_forward_calls(forward, prompt)
            pending.extend(reversed(samples))

    def run() -> None:
        prepare()  # has an effect only if a profiler repeats a sample without preparing it
        run_forward_calls(forward, pending.pop())

    return TimedCall(run, prepare, len(samples))


def build_completion_call(load: Callable[[], calibration_model.Model], prompts: np.ndarray, count: int) -> TimedCall:
    return TimedCall(partial(load().complete, prompts, count))

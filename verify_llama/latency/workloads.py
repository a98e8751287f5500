"""The benchmarks. Each checks the subject's output, then returns factories for the two calls to time."""

import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint, write_hf
from verify_llama.checks.checkpoint import compare_greedy_tokens, load_checkpoint_tokenizer
from verify_llama.contract.ops import OP_SPECS, OpCall
from verify_llama.latency import calibration_model
from verify_llama.latency.calls import (
    TimedCall,
    build_completion_call,
    build_decode_call,
    build_op_call,
    build_prefill_call,
)
from verify_llama.latency.context import (
    BATCH_SIZE,
    DECODE_LENGTH,
    LONG_LENGTH,
    SHORT_LENGTH,
    VOCAB_SIZE,
    BenchmarkContext,
    BenchmarkSkipped,
    require_within_tolerance,
)
from verify_llama.latency.timing import CallFactories
from verify_llama.probes.ops import sample_normal
from verify_llama.probes.probe import Probe
from verify_llama.probes.tokenizer_fixtures import write_json_tokenizer

STEPS_PER_SAMPLE = 8
PROMPTS, NEW_TOKEN_COUNT = ["The lighthouse at the end of the harbour", "Ships coming from the north"], 16


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    description: str  # stored in baselines: a benchmark whose description has changed counts as new
    set_up: Callable[[BenchmarkContext, ExitStack], CallFactories]


def _set_up_op(op: str, token_count: int, context: BenchmarkContext, stack: ExitStack) -> CallFactories:
    parts, spec, rng = context.subject.definition.parts, OP_SPECS[op], np.random.default_rng(0)
    if op not in context.session.info.parts:
        raise BenchmarkSkipped(f"it offers no PARTS.{op}")
    arrays = {
        name: sample_normal(rng, *shape, std=shape[1] ** -0.5 if len(shape) == 2 else 1)  # matrices keep the scale
        for name, shape in spec.get_shapes(context.config, token_count).items()
    }
    checkpoint = ArrayCheckpoint(context.config, {name: arrays.pop(name) for name in spec.weight_names})
    call = OpCall(op, tuple(arrays.values()))
    context.require_correct_output(Probe(op, op, spec.component, checkpoint, [call], part=op, kind="op"))
    arguments = call.build_arguments(checkpoint, np.asarray), context.dtype, context.device
    return CallFactories(
        partial(build_op_call, getattr(parts, op), *arguments, parts.numpy),
        partial(build_op_call, getattr(calibration_model, op), *arguments, False),
    )


def _require_supported_shape(context: BenchmarkContext, batch_size: int, length: int) -> None:
    context.require_correct_model()
    if batch_size > (context.limits.max_batch or batch_size):
        raise BenchmarkSkipped(f"its max_batch is below {batch_size}")
    if length > context.max_len:
        raise BenchmarkSkipped(f"it supports {context.max_len} tokens, and this needs {length}")


def _set_up_prefill(batch_size: int, length: int, context: BenchmarkContext, stack: ExitStack) -> CallFactories:
    _require_supported_shape(context, batch_size, length)
    case, prompt = context.open_case(stack, batch_size, length), context.plan_prefill(batch_size, length)
    return CallFactories(
        partial(build_prefill_call, partial(context.load, case), prompt),
        partial(build_prefill_call, partial(context.load_calibration_model, batch_size, length), prompt),
    )


def _set_up_decode(batch_size: int, prompt_length: int, context: BenchmarkContext, stack: ExitStack) -> CallFactories:
    length = prompt_length + DECODE_LENGTH
    _require_supported_shape(context, batch_size, length)
    case, plan = (
        context.open_case(stack, batch_size, length),
        context.plan_decode(batch_size, prompt_length, STEPS_PER_SAMPLE),
    )
    return CallFactories(
        partial(build_decode_call, partial(context.load, case, needs_cache=True), *plan),
        partial(build_decode_call, partial(context.load_calibration_model, batch_size, length), *plan),
    )


def _set_up_text_completion(context: BenchmarkContext, stack: ExitStack) -> CallFactories:
    if context.subject.name != "llama_impl":
        raise BenchmarkSkipped("only llama_impl has text_completion")
    from llama_impl import LLaMA

    _require_supported_shape(context, len(PROMPTS), 2 * SHORT_LENGTH)
    if context.ckpt is not None and load_checkpoint_tokenizer(context.checkpoint) is None:
        raise BenchmarkSkipped("the checkpoint has no tokenizer")
    directory = _write_generated_model(context, stack) if context.ckpt is None else context.checkpoint.path
    load = partial(LLaMA.build, directory, max_batch_size=len(PROMPTS), device=context.device, dtype=context.dtype)
    model = load()
    lengths = [len(tokens) for tokens in model.text_completion(PROMPTS, max_gen_len=0)[0]]
    greedy, _ = model.text_completion(PROMPTS, temperature=0, max_gen_len=NEW_TOKEN_COUNT)
    for length, tokens in zip(lengths, greedy, strict=True):
        if len(tokens) > length:
            comparison = compare_greedy_tokens(context.checkpoint, length, tokens, context.session.precision)
            require_within_tolerance(comparison)
    # A real model may emit EOS early, and the calibration model must then stop too.
    sampled, _ = model.text_completion(PROMPTS, max_gen_len=NEW_TOKEN_COUNT, seed=0)
    step_count = 1 + max(len(tokens) - length for length, tokens in zip(lengths, sampled, strict=True))
    return CallFactories(
        lambda: TimedCall(partial(load().text_completion, PROMPTS, max_gen_len=NEW_TOKEN_COUNT, seed=0)),
        partial(
            build_completion_call,
            partial(context.load_calibration_model, len(PROMPTS), max(lengths) + NEW_TOKEN_COUNT),
            context.generate_tokens(len(PROMPTS), max(lengths)),
            min(step_count, NEW_TOKEN_COUNT),
        ),
    )


def _write_generated_model(context: BenchmarkContext, stack: ExitStack) -> Path:
    """Writes it with a tokenizer and no EOS token, so that all samples have the same length."""
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    write_hf(context.checkpoint, directory)
    write_json_tokenizer(directory, VOCAB_SIZE)
    for file, key in (("config.json", "eos_token_id"), ("tokenizer_config.json", "eos_token")):
        (directory / file).write_text(json.dumps(json.loads((directory / file).read_text()) | {key: None}))
    return directory


def _build_workloads() -> list[Workload]:
    ops = {"norm": 1024, "rope": 1024, "attention": 256, "swiglu": 256}
    prefills = {"prefill": (1, 128), "prefill-batch": (BATCH_SIZE, SHORT_LENGTH)}
    decodes = {"decode-short": (1, SHORT_LENGTH), "decode-long": (1, LONG_LENGTH)}
    decodes["decode-batch"] = BATCH_SIZE, SHORT_LENGTH
    steps, texts = f"{STEPS_PER_SAMPLE} steps", f"{len(PROMPTS)} prompts, {NEW_TOKEN_COUNT} sampled tokens"
    return [
        *(Workload(op, "blocks", f"{n} tokens", partial(_set_up_op, op, n)) for op, n in ops.items()),
        *(
            Workload(name, "prefill", f"batch {batch}, {n} tokens", partial(_set_up_prefill, batch, n))
            for name, (batch, n) in prefills.items()
        ),
        *(
            Workload(name, "decode", f"batch {batch}, {steps} after {n} tokens", partial(_set_up_decode, batch, n))
            for name, (batch, n) in decodes.items()
        ),
        Workload("text_completion", "text", texts, _set_up_text_completion),
    ]


WORKLOADS = _build_workloads()

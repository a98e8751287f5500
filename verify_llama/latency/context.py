"""A subject, the model on which it is timed, and the check that its output there is correct."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from llama_impl.checkpoint import Checkpoint, open_checkpoint
from llama_impl.devices import get_processor_name
from verify_llama.checks.checkpoint import build_checkpoint_probe, build_decode_sequence, sample_tokens
from verify_llama.checks.session import open_session
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.case import Case
from verify_llama.contract.features import get_optional_features
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.latency import calibration_model
from verify_llama.latency.baseline import CALIBRATION_DIGEST, normalize_subject
from verify_llama.latency.calls import Forward, ForwardArguments
from verify_llama.numerics.tolerance import Comparison
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.probe import Probe
from verify_llama.probes.weights import WeightSpec
from verify_llama.subjects.driver import NO_CACHE, bind_forward, iter_forward_calls
from verify_llama.subjects.executors.in_process import InProcessExecutor

VOCAB_SIZE = 384
WEIGHT_SPEC = WeightSpec(score_std=1.5, rope_pairs="all", gate_std=1.5, gain=1.0)
# Small on a CPU, so that a sample ends before the machine's load changes. An accelerator needs a larger model.
CPU_SIZES = {"heads": 6, "head_dim": 32, "layers": 2, "vocab": VOCAB_SIZE}
ACCELERATOR_SIZES = {"heads": 16, "head_dim": 64, "layers": 4, "vocab": VOCAB_SIZE}
SHORT_LENGTH, LONG_LENGTH, DECODE_LENGTH, BATCH_SIZE = 32, 512, 64, 8


class BenchmarkSkipped(Exception):
    """The subject does not support this workload. The message says why."""


class IncorrectOutputError(Exception):
    pass


class BenchmarkContext:
    def __init__(self, subject: InProcessExecutor, ckpt: str | None, dtype: str) -> None:
        self.subject, self.ckpt, self.dtype, self.device = subject, ckpt, dtype, subject.device
        self.session = open_session(subject, dtype)
        self.limits = self.session.limits
        if ckpt is None:
            sizes: dict[str, Any] = CPU_SIZES if self.device == "cpu" else ACCELERATOR_SIZES
            config_spec = ConfigSpec(kv_heads=None if "gqa" in self.limits.unsupported else 2, **sizes)
            config = config_spec.build_config(self.limits)
            self.checkpoint: Checkpoint = WEIGHT_SPEC.build_checkpoint(config, np.random.default_rng(0))
        else:
            self.checkpoint = open_checkpoint(ckpt)
        self.config = self.checkpoint.config
        self.max_len = min(self.config.max_position_embeddings, self.limits.max_len or 1 << 30)
        # Takes the batch size and the length. Picklable, for the control process.
        self.load_calibration_model = partial(calibration_model.Model, self.config, dtype, self.device)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The values that two runs must share to be comparable. Baselines store these strings."""
        config = self.config
        heads = f"{config.num_attention_heads}/{config.num_key_value_heads} heads of {config.head_dim}"
        widths = f"width {config.hidden_size}/{config.intermediate_size}/{config.vocab_size}"
        return {
            "subject": normalize_subject(self.subject.name),
            "model": ", ".join(
                [f"{config.num_hidden_layers} layers", heads, widths, *sorted(get_optional_features(config))]
            ),
            "dtype": self.dtype,
            "device": f"{torch.device(self.device).type} ({get_processor_name(self.device)})",
            "calibration model": CALIBRATION_DIGEST,
        }

    def generate_tokens(self, batch_size: int, length: int) -> np.ndarray:
        return np.random.default_rng(0).integers(0, self.config.vocab_size, (batch_size, length))

    def plan_prefill(self, batch_size: int, length: int) -> ForwardArguments:
        """The fewest forward calls in which the subject can take `length` tokens."""
        sequence = CallSequence.from_tokens(self.generate_tokens(batch_size, length)).adapt_to_limits(self.limits)[0]
        return [(call.tokens, call.start_pos) for call in iter_forward_calls(sequence)]

    def plan_decode(
        self, batch_size: int, prompt_length: int, steps_per_sample: int
    ) -> tuple[ForwardArguments, list[ForwardArguments]]:
        """The calls of the prompt, and those of each sample of the next DECODE_LENGTH tokens."""
        tokens = self.generate_tokens(DECODE_LENGTH, batch_size)
        steps = [(column[:, None].copy(), position) for position, column in enumerate(tokens, prompt_length)]
        samples = [steps[index : index + steps_per_sample] for index in range(0, DECODE_LENGTH, steps_per_sample)]
        return self.plan_prefill(batch_size, prompt_length), samples

    def open_case(self, stack: ExitStack, batch_size: int, length: int) -> Case:
        return stack.enter_context(self.subject.open_case(self.checkpoint, self.dtype, batch_size, length))

    def load(self, case: Case, needs_cache: bool = False) -> Forward:
        assert self.subject.definition.load is not None
        model = bind_forward(self.subject.definition.load(case), self.limits)
        if needs_cache and not model.has_cache:
            raise BenchmarkSkipped(NO_CACHE)
        return model.forward

    def require_correct_model(self) -> None:
        if not self.session.info.has_model:
            raise BenchmarkSkipped("it has no load(case)")
        if self._model_error:
            raise self._model_error

    def require_correct_output(self, probe: Probe) -> None:
        if reason := probe.get_skip_reason(self.limits):
            raise BenchmarkSkipped(reason)
        probe = self.session.apply_quantizer(probe)
        execution = self.session.run_probe(probe)
        probe_result = ProbeResult.from_execution(probe, self.session.precision, execution)
        # A subject without a cache does not run the cached sequences, and is not timed on them either.
        if probe_result is None or (execution.unsupported_reason and not execution.cacheless):
            raise BenchmarkSkipped(f"unsupported: {execution.unsupported_reason}")
        require_within_tolerance(probe_result.comparison)

    @cached_property
    def _model_error(self) -> Exception | None:
        if self.ckpt is None:  # the oracle is fast on this model, so it covers the largest shapes that are timed
            shapes = (BATCH_SIZE, SHORT_LENGTH), (1, LONG_LENGTH + DECODE_LENGTH)
            inputs = [self.generate_tokens(*shape) for shape in shapes]
        else:
            inputs = [sample_tokens(self.checkpoint)[0][:, :SHORT_LENGTH]]
        sequences = [build(tokens) for tokens in inputs for build in (CallSequence.from_tokens, build_decode_sequence)]
        try:
            self.require_correct_output(build_checkpoint_probe(self.checkpoint, sequences).adapt_to_limits(self.limits))
        except (BenchmarkSkipped, IncorrectOutputError) as error:
            return error
        return None


def require_within_tolerance(comparison: Comparison) -> None:
    if comparison.failed:
        raise IncorrectOutputError(f"not timed, as its output is wrong: {comparison}; `verify-llama check` says why")
    if comparison.ill_conditioned:
        raise BenchmarkSkipped("its output cannot be checked at this precision")

"""The immutable context of one check: the subject's executor, its limits, the dtype and the seed."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from llama_impl.errors import InputError
from oracles import Precision
from verify_llama.checks.declared_weights import DeclaredCheckpoint, DeclaredWeights
from verify_llama.contract.limits import Limits
from verify_llama.contract.ops import OpCall
from verify_llama.contract.requests import ExecutionResult, ForwardRequest, ModelSpec, OpRequest, SubjectInfo
from verify_llama.numerics.tolerance import get_precision
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.packed.source import PackedSource
from verify_llama.probes.plan import Plan, get_plan
from verify_llama.probes.probe import Probe
from verify_llama.subjects.executors.base import Executor

_model_keys = itertools.count()


@dataclass(frozen=True)
class Session:
    executor: Executor
    info: SubjectInfo
    limits: Limits  # those of `info`, plus a missing cache if `load_shared_model` detected one
    dtype: str
    seed: int
    shared_model: ModelSpec | None = None
    load_failure: ExecutionResult | None = None  # set if `shared_model` could not be loaded
    packed: PackedSource | None = None  # set if all probes of the model share one checkpoint
    declared_weights: DeclaredWeights | None = None  # set if the subject has PARTS.quantize

    @property
    def precision(self) -> Precision:
        precision = get_precision(self.dtype, self.limits)
        return replace(precision, weight_bits=None) if self.declared_weights else precision

    @property
    def plan(self) -> Plan | PackedPlan:
        limits = self.plan_limits
        return self.packed.get_plan(limits) if self.packed else get_plan(self.seed, limits)

    @property
    def plan_limits(self) -> Limits:
        """Capabilities change no probe, so subjects that differ only in them share a plan."""
        return replace(self.limits, rollback=False, ragged_batches=False)

    @property
    def settings(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "device": self.info.device, "seed": self.seed}

    def load_shared_model(self, probes: Sequence[Probe]) -> "Session":
        """Call `load` once for `probes`, which have one checkpoint object, and return a session that reuses the model.

        The signature of `forward` is known only now, so the new session's limits may also lack a cache.
        """
        spec = replace(self._build_model_spec(probes), key=next(_model_keys))
        execution: ExecutionResult = self.executor.execute(ForwardRequest(spec, []))
        limits = replace(self.limits, unsupported=[*self.limits.unsupported, *["cache"] * execution.cacheless])
        has_failed = execution.execution_error or execution.unsupported_reason
        return replace(self, limits=limits, shared_model=spec, load_failure=execution if has_failed else None)

    def apply_quantizer(self, probe: Probe) -> Probe:
        """`probe` with the weights that the subject multiplies by. `run_probe` still loads the original ones."""
        return self.declared_weights.apply(probe) if self.declared_weights else probe

    def is_shared(self, probe: Probe) -> bool:
        spec, probe = self.shared_model, _get_unquantized_probe(probe)
        if self.packed and probe.checkpoint is self.packed.reference:
            return spec is not None
        return spec is not None and spec.checkpoint is probe.checkpoint and spec.padded == (probe.part == "padded")

    def run_probe(self, probe: Probe, trace: bool = False) -> ExecutionResult:
        if isinstance(probe.checkpoint, DeclaredCheckpoint) and probe.checkpoint.failure:
            return probe.checkpoint.failure
        probe = _get_unquantized_probe(probe)
        if op_calls := [request for request in probe.requests if isinstance(request, OpCall)]:
            return self.executor.execute(OpRequest(probe.checkpoint, op_calls, self.dtype))
        if self.shared_model and self.is_shared(probe):
            spec = self.shared_model
            if probe.part == "padded" and not spec.padded:  # PARTS.padded loads its own model, also once
                spec = replace(spec, padded=True, key=~(spec.key or 0))
            return self.load_failure or self.executor.execute(ForwardRequest(spec, probe.call_sequences, trace))
        return self.executor.execute(ForwardRequest(self._build_model_spec([probe]), probe.call_sequences, trace))

    def build_command(self, **options: object) -> str:
        """Return the shell command or Python call that repeats this check with further `options`."""
        options = (self.packed.options if self.packed else {}) | options
        values = {key: value for key, value in (self.settings | options).items() if value not in (None, 0, "float32")}
        if self.executor.spec is None:
            arguments = [self.executor.python_arguments, *(f"{key}={value!r}" for key, value in values.items())]
            return f"verify_llama.check({', '.join(arguments)})"
        flags = []
        for key, value in values.items():
            flags += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
        return shlex.join([*self.executor.program, "check", "--impl", self.executor.spec, *flags])

    def _build_model_spec(self, probes: Sequence[Probe]) -> ModelSpec:
        sequences = [sequence for probe in probes for sequence in probe.call_sequences]
        batch_size = max(len(sequence.tokens) for sequence in sequences)
        checkpoint, limits = probes[0].checkpoint, self.limits
        if self.packed and checkpoint is self.packed.reference:
            checkpoint, limits = self.packed.checkpoint, self.plan.limits
        max_batch, max_len = min(batch_size, limits.max_batch or batch_size), max(s.length for s in sequences)
        return ModelSpec(checkpoint, self.dtype, max_batch, max_len, padded=probes[0].part == "padded")


def _get_unquantized_probe(probe: Probe) -> Probe:
    checkpoint = probe.checkpoint
    return replace(probe, checkpoint=checkpoint.source) if isinstance(checkpoint, DeclaredCheckpoint) else probe


def open_session(executor: Executor, dtype: str, seed: int = 0, packed: PackedSource | None = None) -> Session:
    info = executor.describe()
    if packed and not info.has_model:
        raise InputError(f"{executor.name} has no load(case), which packed probes require")
    # A subject that compiles for each case filters its probes, but packed probes are one case.
    info = replace(info, probe_filter=()) if packed else info
    declared_weights = DeclaredWeights(executor, dtype) if info.has_part("quantize") else None
    return Session(executor, info, info.limits, dtype, seed, packed=packed, declared_weights=declared_weights)

"""`compare FILE`: compares the logits and activations that a program wrote with the oracle's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from llama_impl.checkpoint import open_checkpoint
from llama_impl.errors import InputError
from oracles import Precision
from verify_llama.checks.checkpoint import ACTIVATIONS, build_checkpoint_probe, compare_checkpoint, require_tokens
from verify_llama.checks.findings import build_finding
from verify_llama.checks.model import compare_execution
from verify_llama.checks.quantizer import add_activation_hints, check_stored_quantizer, describe_quantization
from verify_llama.checks.results import ILL_CONDITIONED, CheckResults
from verify_llama.contract.calls import CallSequence, Logprobs
from verify_llama.contract.limits import Limits
from verify_llama.contract.requests import ExecutionResult
from verify_llama.diagnosis.activations import list_activation_names
from verify_llama.diagnosis.attribution import attribute_failures
from verify_llama.offline.tensor_files import get_tokens, read_tensors, require_output_size, require_storage_dtype
from verify_llama.offline.tiled_logits import compare_tiles, count_tiles
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.packed.source import recognize_packed_source
from verify_llama.process import reuse_freed_memory
from verify_llama.report.model import Report
from verify_llama.subjects.arrays import join_top_k
from verify_llama.subjects.errors import InvalidOutputError

OUTPUT_NAMES = ("logits", "logprobs", "logprob_ids")


@dataclass(frozen=True)
class _Dump:
    tokens: np.ndarray
    values: np.ndarray  # [batch, n or 1, width]
    is_logprobs: bool
    top_ids: np.ndarray | None = None

    def get_sequence(self, rows: slice | np.ndarray = slice(None)) -> CallSequence:
        positions = np.arange(self.tokens.shape[1])[-self.values.shape[1] :]
        return CallSequence.from_tokens(self.tokens[rows], checked_positions=positions)

    def get_output(self, rows: slice | np.ndarray = slice(None)) -> np.ndarray | Logprobs:
        values = self.values[rows].reshape(-1, self.values.shape[-1])
        if self.top_ids is not None:
            return Logprobs(self.top_ids[rows].reshape(values.shape), values, is_top_k=True)
        return Logprobs.from_rows(values) if self.is_logprobs else values


def compare_dump(path: Path, source: str, precision: Precision, command: str) -> Report:
    reuse_freed_memory()
    checkpoint, tensors, results = open_checkpoint(source), read_tensors(path), CheckResults()
    config = checkpoint.config
    tokens = require_tokens(get_tokens(tensors, path), checkpoint, path)
    require_output_size(checkpoint, tokens, 0)
    dump = _read_outputs(path, tensors, tokens, config.vocab_size, precision.dtype)
    activation_names, trace = set(list_activation_names(config.num_hidden_layers)), {}
    for name, values in tensors.items():
        if name in activation_names - {"logits"}:
            require_storage_dtype(path, name, values, precision.dtype)
            trace[name] = _reshape_tensor(path, name, values, (*tokens.shape, config.hidden_size))
        elif name not in ("tokens", *OUTPUT_NAMES):
            results.skip(name, "no activation has this name")
    checkpoint.require_finite()
    if dump.values.shape[1] < tokens.shape[1]:
        results.skip("logits before the last token", "the dump does not have them")
    elif not dump.is_logprobs:
        trace["logits"] = dump.values
    has_activations = bool(set(trace) - {"logits"})
    packed = recognize_packed_source(checkpoint, source)
    if packed and not has_activations:
        results.extend(_compare_packed_probes(dump, packed.get_plan(Limits()), precision, command))
    else:
        probe = build_checkpoint_probe(checkpoint, [dump.get_sequence()], f"{tokens.size} tokens")
        if not dump.is_logprobs and count_tiles(dump.values) > 1:
            compare_logits = partial(compare_tiles, probe, precision, dump.values)
        else:
            compare_logits = partial(compare_execution, probe, precision, ExecutionResult([dump.get_output()]))
        if not has_activations:
            results.skip(ACTIVATIONS, "the dump has only logits")
        results.extend(compare_checkpoint(probe, precision, compare_logits, trace, command))
    add_activation_hints(results.findings, checkpoint, precision)
    results.extend(check_stored_quantizer(packed, checkpoint, command))
    if not results.probe_results:
        results.inconclusive_reasons.append(ILL_CONDITIONED)
    limits = Limits(activation_bits=precision.activation_bits, activation_group_size=precision.activation_group_size)
    clauses = [f"in {precision.dtype}", *describe_quantization(limits, results), "gradients not checked"]
    scope = "; ".join([*clauses, f"only these {tokens.size} tokens"])
    return results.build_report(str(path), {"dtype": precision.dtype, "checkpoint": source}, {}, scope)


def _compare_packed_probes(dump: _Dump, plan: PackedPlan, precision: Precision, command: str) -> CheckResults:
    results = CheckResults()
    for spec, rows in plan.group_sequences(dump.tokens):
        probe = plan.create_probe(spec, [dump.get_sequence(rows)])
        results.extend(compare_execution(probe, precision, ExecutionResult([dump.get_output(rows)])))
    results.findings = [build_finding(f, f.primary_result, command) for f in attribute_failures(results.probe_results)]
    return results


def _read_outputs(
    path: Path, tensors: Mapping[str, np.ndarray], tokens: np.ndarray, vocab_size: int, dtype: str
) -> _Dump:
    name = next((name for name in OUTPUT_NAMES[:2] if name in tensors), None)
    if name is None:
        raise InputError(f"{path}: has no tensor named logits or logprobs")
    require_storage_dtype(path, name, tensors[name], dtype)
    ids = tensors.get("logprob_ids") if name == "logprobs" else None
    if ids is None:
        return _Dump(
            tokens, _reshape_tensor(path, name, tensors[name], (*tokens.shape, vocab_size)), name == "logprobs"
        )
    values = _reshape_tensor(path, name, tensors[name], (*tokens.shape, tensors[name].shape[-1]))
    try:
        join_top_k((ids, tensors[name]), vocab_size)
    except InvalidOutputError as error:
        raise InputError(f"{path}: logprob_ids and logprobs are not valid: the program {error}") from None
    return _Dump(tokens, values, True, ids.reshape(values.shape).astype(np.int64))


def _reshape_tensor(path: Path, name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return [batch, n, width]. The batch axis may be omitted, and logits may hold the last token alone."""
    batch_size, length, width = shape
    for count in (length, 1) if name in OUTPUT_NAMES else (length,):
        if [size for size in values.shape if size != 1] == [size for size in (batch_size, count, width) if size != 1]:
            dtype = np.promote_types(values.dtype, np.float32)
            return values.reshape(batch_size, count, width).astype(dtype, copy=False)
    raise InputError(f"{path}: {name} has shape {list(values.shape)}, expected {list(shape)}")

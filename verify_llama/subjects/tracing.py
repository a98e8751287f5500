"""Records the activations of any PyTorch LLaMA, without a map of its module names.

The norms reveal the structure. A norm is a leaf module whose only weight is one vector of the hidden size, and a
LLaMA calls 2 * layer_count + 1 of them. Their inputs are the residual stream, and what runs between two of them is
attention or the FFN. With `output_norms`, as in Gemma, each of those is followed by one more norm.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from llama_impl.config import Config


@dataclass
class _SublayerRecord:
    residual: np.ndarray | None
    normalized: np.ndarray | None = None
    update: np.ndarray | None = None  # from the outermost module that ran entirely between this norm and the next


@contextmanager
def trace_activations(config: Config, length: int, trace: dict[str, np.ndarray]) -> Iterator[None]:
    """Fill `trace` with [1, length, hidden] arrays, if the module calls in the context have a LLaMA's structure."""
    records: list[_SublayerRecord] = []
    record_count_at_entry: dict[int, int] = {}

    def is_norm(module: torch.nn.Module, inputs: tuple[Any, ...]) -> bool:
        if inputs and getattr(inputs[0], "ndim", 0) > 3:  # a Q/K norm, whose head_dim may equal the hidden size
            return False
        weights: list[torch.Tensor] = [*module.parameters(recurse=False)] or [*module.buffers(recurse=False)]
        return [w.shape for w in weights] == [(config.hidden_size,)] and next(module.children(), None) is None

    def copy_activation(value: Any) -> np.ndarray | None:
        value = value[0] if isinstance(value, tuple | list) and value else value
        if type(value) is not torch.Tensor or value.shape[-1:] != (config.hidden_size,):
            return None
        return value.detach().to("cpu", torch.float32, copy=True).numpy().reshape(1, -1, config.hidden_size)

    def record_input(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if is_norm(module, inputs):
            # A norm with two inputs also adds the residual, so its first input is not the residual stream.
            records.append(_SublayerRecord(copy_activation(inputs) if len(inputs) == 1 else None))
        record_count_at_entry[id(module)] = len(records)

    def record_output(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if records and record_count_at_entry.get(id(module)) == len(records):
            setattr(records[-1], "normalized" if is_norm(module, inputs) else "update", copy_activation(output))

    with register_module_forward_pre_hook(record_input), register_module_forward_hook(record_output):
        yield
    if config.output_norms:
        records = _merge_output_norms(records, config.num_hidden_layers)
    trace |= _assemble_trace(records, config.num_hidden_layers, length)


def _merge_output_norms(records: list[_SublayerRecord], layer_count: int) -> list[_SublayerRecord]:
    """Drop each output norm's record, and make its output the update of the sublayer before it."""
    norms_per_call = 4 * layer_count + 1
    merged: list[_SublayerRecord] = []
    for index, record in enumerate(records if len(records) % norms_per_call == 0 else []):
        if index % norms_per_call % 2:
            merged[-1].update = record.normalized
        else:
            merged.append(record)
    return merged


def _assemble_trace(records: list[_SublayerRecord], layer_count: int, length: int) -> dict[str, np.ndarray]:
    norms_per_call = 2 * layer_count + 1
    if len(records) % norms_per_call or any(r.residual is None or r.normalized is None for r in records):
        return {}
    chunks: dict[str, list[Any]] = defaultdict(list)
    for index, record in enumerate(records):
        layer, is_ffn = divmod(index % norms_per_call, 2)
        previous = f"layers.{layer - 1}.output" if layer else "embedding"
        chunks[f"layers.{layer}.middle" if is_ffn else previous].append(record.residual)
        sublayer = f"layers.{layer}.{'ffn' if is_ffn else 'attention'}"
        chunks["norm" if layer == layer_count else f"{sublayer}_norm"].append(record.normalized)
        if layer < layer_count and _is_residual_update(record, records[index + 1]):
            chunks[sublayer].append(record.update)
    activations = {name: np.concatenate(arrays, axis=1) for name, arrays in chunks.items()}
    return {name: values for name, values in activations.items() if values.shape[1] == length}


def _is_residual_update(record: _SublayerRecord, following: _SublayerRecord) -> bool:
    """Whether `record.update` is the term that was added to the residual stream, and not the sum or another value."""
    residual, update, total = record.residual, record.update, following.residual
    if residual is None or update is None or total is None or not residual.shape == update.shape == total.shape:
        return False
    unexplained, size = (np.linalg.norm(x, axis=-1) for x in (total - residual - update, update))
    return not np.array_equal(update, total) and bool(np.median(unexplained / (size + 1e-30)) < 0.25)

"""Runs the oracle on the requests that a subject receives."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import numpy as np

from llama_impl.checkpoint import Checkpoint
from oracles import Oracle, Positions, Rounding
from oracles.frequencies import LENGTH_DEPENDENT_TYPES
from oracles.products import use_array_namespace
from oracles.rounding import Emulated
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.ops import OP_SPECS, OpCall
from verify_llama.numerics.dequantized import DequantizedCheckpoint, DequantizedOracle
from verify_llama.numerics.observables import project_logits
from verify_llama.numerics.tiled import TiledCheckpoint, TiledOracle
from verify_llama.progress import track_progress

Request = CallSequence | OpCall
OracleFactory = Callable[[Checkpoint, Rounding], Oracle]
show_progress = partial(track_progress, description="oracle", unit="layer")


@contextmanager
def use_oracle_device(device: str) -> Iterator[None]:
    """Compute the oracle's large matrix products on `device` if it is a CUDA device and CuPy is installed."""
    kind, _, index = device.partition(":")
    if kind != "cuda" or not find_spec("cupy"):
        yield
        return
    import cupy

    with cupy.cuda.Device(int(index or 0)), use_array_namespace(cupy):
        yield
        cupy.get_default_memory_pool().free_all_blocks()


def create_oracle(checkpoint: Checkpoint, rounding: Rounding) -> Oracle:
    # The error of quantized weights depends on whole rows, so their nonzero parts alone cannot emulate it.
    if isinstance(rounding, Emulated) and rounding.precision.weight_bits:
        return Oracle(checkpoint, rounding)
    if isinstance(checkpoint, DequantizedCheckpoint) and checkpoint.is_sparse:
        return DequantizedOracle(checkpoint, rounding)
    return (TiledOracle if isinstance(checkpoint, TiledCheckpoint) else Oracle)(checkpoint, rounding)


def compute_expected(request: Request, oracle: Oracle) -> np.ndarray:
    """The oracle's output at the request's checked rows, as [rows, width]."""
    if isinstance(request, OpCall):
        inputs = (values.astype(oracle.rounding.compute_dtype) for values in request.inputs)
        output = OP_SPECS[request.op].compute(oracle, Positions.from_chunk_sizes(request.chunk_sizes), *inputs)
        return output.reshape(-1, output.shape[-1])
    if isinstance(oracle, DequantizedOracle):
        oracle.checked_ids = None if request.logprobs else request.checked_ids
    if request.padding is not None:
        output = np.concatenate([_compute_unpadded(request, *row, oracle) for row in enumerate(request.padding)])
    elif request.masked_token is not None:
        kept = np.flatnonzero(request.tokens[0] != request.masked_token)
        positions, rows = Positions.from_chunk_sizes(request.chunk_sizes), kept.searchsorted(request.checked_positions)
        output = oracle.compute_logits(request.tokens[:, kept], positions[kept], rows)
    else:
        rows = request.checked_positions if len(request.checked_positions) < request.length else slice(None)
        period = _find_batch_period(request.tokens)
        output = oracle.compute_logits(request.tokens[:period], Positions.from_chunk_sizes(request.chunk_sizes), rows)
        if period < len(request.tokens):
            output = output[np.arange(len(request.tokens)) % period]
    return project_logits(request, output.reshape(-1, output.shape[-1]), oracle.rounding)


def _find_batch_period(tokens: np.ndarray) -> int:
    """The number of sequences after which the batch repeats itself; its size if it does not."""
    repeats = np.flatnonzero((tokens[1:] == tokens[0]).all(1)) + 1
    return next((int(index) for index in repeats if np.array_equal(tokens[index:], tokens[:-index])), len(tokens))


def _compute_unpadded(request: CallSequence, index: int, padding_length: int, oracle: Oracle) -> np.ndarray:
    """Padding must change nothing, so a padded sequence's reference is the same sequence without it."""
    chunk_sizes = [end - max(start, padding_length) for start, end in request.spans if end > padding_length]
    unpadded = CallSequence.from_tokens(request.tokens[None, index, padding_length:], chunk_sizes)
    positions = request.checked_positions - padding_length
    return compute_expected(unpadded, oracle)[positions[positions >= 0]]


def compute_reference(
    checkpoint: Checkpoint,
    requests: Sequence[Request],
    rounding: Rounding,
    make_oracle: OracleFactory = create_oracle,
    inactive_sublayers: Collection[str] = (),
) -> np.ndarray:
    """The rows of all requests, concatenated. `inactive_sublayers` have zero weights and are not computed."""
    oracle = make_oracle(checkpoint, rounding)
    oracle.inactive_sublayers = inactive_sublayers
    if checkpoint.format != "arrays":
        oracle.progress = show_progress
    # Correct logits do not depend on chunk sizes, so requests that differ only in those share one pass.
    depends_on_chunks = make_oracle is not create_oracle or checkpoint.config.rope_type in LENGTH_DEPENDENT_TYPES
    outputs: dict[object, np.ndarray] = {}
    keys = []
    for request in requests:
        key: object = id(request)
        if isinstance(request, CallSequence) and not depends_on_chunks and request.logprobs is None:
            key = (
                request.tokens.tobytes(),
                request.checked_positions.tobytes(),
                request.padding,
                id(request.checked_ids),
            )
        if key not in outputs:
            with np.errstate(all="ignore"):
                outputs[key] = compute_expected(request, oracle)
        keys.append(key)
    return outputs[keys[0]] if len(keys) == 1 else np.concatenate([outputs[key] for key in keys])

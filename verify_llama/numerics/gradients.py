"""The oracle's outputs and gradients for one backward pass, each under the one tolerance rule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from llama_impl.checkpoint import Checkpoint
from oracles import Positions, Precision, Rounding
from oracles.backward import BackwardOracle
from verify_llama.contract.gradients import OUTPUT, BackwardCall, Batch, project_columns, to_rows
from verify_llama.numerics.tolerance import Comparison, ReferenceOutput


def iter_outputs(oracle: BackwardOracle, call: BackwardCall | Batch) -> Iterator[tuple[str, np.ndarray]]:
    """OUTPUT, then each gradient in the order of the backward pass. A training step reuses `oracle.saved` if set."""
    if isinstance(call, Batch):
        oracle.project = project_columns
        if not oracle.saved:
            oracle.run_forward(call.tokens, call.position_ids)
        yield OUTPUT, to_rows(oracle.compute_loss(call.labels))
        yield from ((name, to_rows(gradient)) for name, gradient in oracle.iter_gradients(call.labels))
        return
    forward, dtype = call.forward, oracle.rounding.compute_dtype
    inputs = [values if values.dtype.kind == "i" else values.astype(dtype) for values in forward.inputs]
    positions = Positions.from_chunk_sizes([forward.start_pos + forward.inputs[0].shape[-2]])
    yield OUTPUT, to_rows(forward.spec.compute(oracle, positions, *inputs))
    input_gradients = forward.spec.differentiate(oracle, positions, call.upstream.astype(dtype), *inputs)
    gradients = dict(zip(forward.spec.input_names, input_gradients, strict=False)) | oracle.gradients
    yield from ((name, to_rows(gradients[name])) for name in call.gradient_names)


class GradientReference:
    """One ReferenceOutput for each tensor. They share their oracle runs."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        call: BackwardCall | Batch,
        precision: Precision,
        oracle_class: type[BackwardOracle] = BackwardOracle,
    ) -> None:
        self.checkpoint, self.call, self.precision, self._oracle_class = checkpoint, call, precision, oracle_class
        self._runs: dict[int | None, tuple[BackwardOracle, dict[str, np.ndarray]]] = {}
        self.exact_oracle, self.expected = self._run_oracle(Rounding())
        self._references = {name: self._build_reference(partial(self._get_output, name)) for name in self.expected}

    def compare_output(self, name: str, actual: np.ndarray | None) -> Comparison:
        """A missing gradient is zero, as in autograd."""
        return self._references[name].compare_output(np.zeros_like(self.expected[name]) if actual is None else actual)

    def compare_losses(self, batches: Sequence[Batch], losses: np.ndarray) -> Comparison:
        """`batches` differ from this reference's batch only in their labels."""

        def compute_losses(rounding: Rounding) -> np.ndarray:
            return np.hstack([self._run_oracle(rounding)[0].compute_loss(batch.labels) for batch in batches])[None]

        return self._build_reference(compute_losses).compare_output(losses)

    def _build_reference(self, compute: Callable[[Rounding], np.ndarray]) -> ReferenceOutput:
        return ReferenceOutput(compute, self.precision, compute(Rounding()))

    def _get_output(self, name: str, rounding: Rounding) -> np.ndarray:
        return self._run_oracle(rounding)[1][name]

    def _run_oracle(self, rounding: Rounding) -> tuple[BackwardOracle, dict[str, np.ndarray]]:
        if rounding.seed not in self._runs:
            oracle = self._oracle_class(self.checkpoint, rounding)
            with np.errstate(all="ignore"):
                self._runs[rounding.seed] = oracle, dict(iter_outputs(oracle, self.call))
        return self._runs[rounding.seed]

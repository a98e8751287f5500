"""The inputs of a backward pass: one op with an upstream gradient, or one batch of a training step."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from verify_llama.contract.ops import OpCall

IGNORE_INDEX = -100  # the oracle has its own copy, since neither it nor a subject may import the other
OUTPUT = "output"  # the name of the forward pass's result, an op's output or the loss, among the gradients
MAX_GRADIENT_WIDTH, PROJECTED_WIDTH = 512, 64
# The strides of an upstream gradient. "broadcast" repeats its first row, and "constant" its first element.
Layout = Literal["contiguous", "strided", "transposed", "broadcast", "constant"]
Outputs = Mapping[str, np.ndarray | None]  # OUTPUT and each gradient, as [rows, width]; None if there is no gradient


@dataclass(frozen=True, eq=False)
class BackwardCall:
    forward: OpCall
    upstream: np.ndarray  # has the shape of the op's output; its values already repeat as `layout` requires
    layout: Layout = "contiguous"
    frozen_weights: bool = False  # as in LoRA, only the inputs require gradients

    @property
    def gradient_names(self) -> list[str]:
        """The arguments whose gradients are judged."""
        spec = self.forward.spec
        inputs = [name for name in spec.input_names[: len(self.forward.inputs)] if name != "labels"]
        return inputs if self.frozen_weights else [*inputs, *spec.weight_names]


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of a training step, each int64 [batch, n]."""

    tokens: np.ndarray
    labels: np.ndarray  # unshifted
    position_ids: np.ndarray  # 0 starts a document

    def __getitem__(self, key: tuple[slice, slice]) -> "Batch":
        return Batch(self.tokens[key], self.labels[key], self.position_ids[key])

    @property
    def label_count(self) -> int:
        return int(np.sum(self.labels[:, 1:] != IGNORE_INDEX))

    @property
    def is_packed(self) -> bool:
        return not self.position_ids[:, 1:].all()

    def split_rows(self) -> list["Batch"]:
        return [self[row : row + 1, :] for row in range(len(self.tokens))]

    def split_documents(self) -> list["Batch"]:
        documents = []
        for row in self.split_rows():
            starts = np.flatnonzero(row.position_ids[0] == 0)
            documents += [row[:, start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        return documents


def project_columns(x: np.ndarray) -> np.ndarray:
    """A random projection of wide rows, to which every element contributes. It preserves their root mean square."""
    return x @ _build_projection(x.shape[-1]) if x.shape[-1] > MAX_GRADIENT_WIDTH else x


@cache
def _build_projection(width: int) -> np.ndarray:
    return np.random.default_rng(width).standard_normal((width, PROJECTED_WIDTH), np.float32) / np.float32(width**0.5)


def to_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)

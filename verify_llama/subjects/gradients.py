"""Runs the backward pass of an op, and a training step, on a subject."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    convert_half_split_to_interleaved,
    convert_interleaved_to_half_split,
)
from verify_llama.contract.gradients import OUTPUT, BackwardCall, Batch, Layout, Outputs, project_columns, to_rows
from verify_llama.contract.ops import Convert
from verify_llama.contract.parts import Parts
from verify_llama.subjects.arrays import convert_output, to_numpy_float32
from verify_llama.subjects.errors import InvalidOutputError


def run_backward_call(call: BackwardCall, parts: Parts, checkpoint: Checkpoint, convert: Convert) -> Outputs:
    if parts.numpy:
        raise NotImplementedError("autograd needs torch tensors, but PARTS sets numpy")
    import torch

    spec, head_dim = call.forward.spec, checkpoint.config.head_dim
    is_interleaved = spec.name == "rope" and parts.rope_layout == "meta"
    arguments = dict(
        zip(spec.arguments, call.forward.build_arguments(checkpoint, convert, parts.rope_layout), strict=True)
    )
    leaves = {name: arguments[name].requires_grad_() for name in call.gradient_names}
    upstream = convert_half_split_to_interleaved(call.upstream.T, head_dim).T if is_interleaved else call.upstream

    def collect(tensor: Any, shape: tuple[int, ...]) -> np.ndarray:
        values = convert_output(tensor, shape)
        return to_rows(convert_interleaved_to_half_split(values.T, head_dim).T if is_interleaved else values)

    with torch.enable_grad():
        # As in a model, inputs are not leaves, so a kernel may overwrite them.
        arguments |= {name: leaves[name].clone() for name in leaves if name not in spec.weight_names}
        output = getattr(parts, spec.name)(*arguments.values())
        outputs: dict[str, np.ndarray | None] = {OUTPUT: collect(output, upstream.shape)}
        if getattr(output, "requires_grad", False):
            output.backward(_apply_layout(convert(upstream).reshape(upstream.shape).to(output.dtype), call.layout))
    return outputs | {name: None if x.grad is None else collect(x.grad, tuple(x.shape)) for name, x in leaves.items()}


def _apply_layout(tensor: Any, layout: Layout) -> Any:
    """The same values with other strides. A kernel that ignores strides reads wrong values, but stays in bounds."""
    if layout == "contiguous":
        return tensor
    if layout == "transposed":
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    buffer = tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1])
    if layout == "strided":
        return buffer[..., ::2].copy_(tensor)
    index = (*[0] * (tensor.ndim - 1), slice(tensor.shape[-1] if layout == "broadcast" else 1))
    return buffer[index].copy_(tensor[index]).expand(tensor.shape)


def run_training_step(step: Callable[..., Any], batch: Batch, checkpoint: Checkpoint, loss_only: bool) -> Outputs:
    result = step(*(np.array(values, np.int64) for values in (batch.tokens, batch.labels, batch.position_ids)))
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InvalidOutputError(f"step returned {type(result).__name__}, expected (loss, {{name: gradient}})")
    loss, gradients = np.float32(result[0]) if isinstance(result[0], float) else result[0], dict(result[1])
    if to_numpy_float32(loss).size != 1:
        raise InvalidOutputError(f"step returned a loss of shape {list(to_numpy_float32(loss).shape)}, not a scalar")
    if checkpoint.config.tie_word_embeddings and HEAD in gradients:
        gradients.setdefault(EMBEDDING, gradients.pop(HEAD))
    if unknown := sorted(map(str, gradients.keys() - checkpoint.shapes.keys())):
        raise InvalidOutputError(f"step returned a gradient named {unknown[0]!r}; expected a name in case.weights()")
    outputs: dict[str, np.ndarray | None] = {OUTPUT: to_numpy_float32(loss).reshape(1, 1)}
    for name, shape in () if loss_only else checkpoint.shapes.items():
        outputs[name] = None
        if gradients.get(name) is not None:
            try:
                values = convert_output(gradients[name], shape)
            except InvalidOutputError as error:
                raise InvalidOutputError(f"for the gradient of {name}, step {error}") from None
            outputs[name] = project_columns(values) if values.ndim == 2 else to_rows(values)
    return outputs

"""From a checkpoint to a Transformer on a device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.files import to_torch
from llama_impl.checkpoint.tensors import get_tensor_shapes
from llama_impl.config import Config, require_dtype
from llama_impl.errors import InputError
from llama_impl.kernels import cpu
from llama_impl.model import Transformer
from llama_impl.quantization import int8

RowChunks = Iterator[tuple[slice, torch.Tensor]]  # row ranges of a tensor, with their values


def resolve_dtype(dtype: str | torch.dtype) -> torch.dtype:
    return getattr(torch, require_dtype(dtype))


def require_quantize(quantize: str | None) -> None:
    if quantize not in (None, "int8"):
        raise InputError(f"unsupported quantize={quantize!r}; supported values: 'int8'")


def build_random_model(
    config: Config, dtype: torch.dtype, device: torch.device, quantize: str | None = None
) -> Transformer:
    """Norm weights of 1, and random matrices that preserve the variance of their input."""
    shapes = get_tensor_shapes(config)

    def iter_chunks(name: str) -> RowChunks:
        values = torch.empty(shapes[name], dtype=dtype, device=device)
        if name.endswith("norm.weight"):
            yield slice(None), values.fill_(1)
        else:
            yield slice(None), values.normal_(std=values.shape[-1] ** -0.5)

    return _assemble_model(config, iter_chunks, dtype, device, quantize)


def load_model(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, quantize: str | None = None
) -> Transformer:
    """Reads the weights in chunks, so that peak memory is one copy of them. `requires_grad_()` makes it trainable."""

    def iter_chunks(name: str) -> RowChunks:
        for rows in checkpoint.iter_row_chunks(name):
            values = to_torch(checkpoint.read(name, rows)).to(device)
            if not torch.stack(values.aminmax()).to(dtype).isfinite().all():
                raise InputError(
                    f"{checkpoint.describe_location(name)} holds NaN or infinity in {require_dtype(dtype)}"
                )
            yield rows, values

    return _assemble_model(checkpoint.config, iter_chunks, dtype, device, quantize)


class _SkipInitialization(torch.overrides.TorchFunctionMode):
    """Initializing weights, even on the meta device, makes torch spend a second importing its compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", "") == "torch.nn.init" else func(*args, **kwargs or {})


def _assemble_model(
    config: Config,
    iter_chunks: Callable[[str], RowChunks],
    dtype: torch.dtype,
    device: torch.device,
    quantize: str | None,
) -> Transformer:
    require_quantize(quantize)
    with torch.device("meta"), _SkipInitialization():
        model = Transformer(config)
        _replace_matrices(model, dtype, quantize)
    weights = {}
    for stored_name, shape in get_tensor_shapes(config).items():
        name = stored_name.removeprefix("model.")
        if quantize and len(shape) == 2:
            weights[name] = weight = torch.empty(shape, dtype=torch.int8, device=device)
            weights[f"{name}_scale"] = scale = torch.empty(shape[0], dtype=int8.SCALE_DTYPE, device=device)
            for rows, values in iter_chunks(stored_name):
                weight[rows], scale[rows] = int8.quantize_weight(values)
        else:
            weights[name] = weight = torch.empty(shape, dtype=dtype, device=device)
            for rows, values in iter_chunks(stored_name):
                weight[rows] = values
    for suffix in model.lm_head.state_dict():  # a tied head is not stored
        weights.setdefault(f"lm_head.{suffix}", weights[f"embed_tokens.{suffix}"])
    model.load_state_dict(weights, assign=True)
    if config.tie_word_embeddings:  # one parameter, so that it receives the sum of both gradients
        model.lm_head.weight = model.embed_tokens.weight
    return model.eval().requires_grad_(False)


def _replace_matrices(model: Transformer, dtype: torch.dtype, quantize: str | None) -> None:
    """Substitutes the faster or the int8 modules, before any weight is allocated."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                module_type = int8.Linear if quantize else cpu.Linear
                setattr(parent, name, module_type(child.in_features, child.out_features, child.bias is not None))
            elif isinstance(child, nn.Embedding) and quantize:
                setattr(parent, name, int8.Embedding(child.num_embeddings, child.embedding_dim, dtype))

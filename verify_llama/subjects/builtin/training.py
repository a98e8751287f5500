"""The training step of a torch module, as `Parts(train=...)` returns it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verify_llama.subjects.builtin.model_object import set_training_flags

Step = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Tensor, dict[str, Tensor | None]]]


def build_step(
    model: nn.Module, compute_loss: Callable[..., Tensor], names: Mapping[str, str], training: bool = True
) -> Step:
    """`compute_loss` receives the step's arguments as tensors. `names` maps Hugging Face's names to the model's."""

    def step(*arrays: np.ndarray) -> Any:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            _substitute_parameters(model),
            set_training_flags(model, training),
        ):
            device = next(model.parameters()).device
            loss = compute_loss(*(torch.from_numpy(values).to(device) for values in arrays))
            loss.backward()
            return loss, {name: model.get_parameter(names[name]).grad for name in names}

    return step


def build_transformers_step(model: Any, names: Mapping[str, str]) -> Step:
    """Runs in training mode, which gradient checkpointing and fused losses need, unless that would enable dropout."""

    def compute_loss(tokens: Tensor, labels: Tensor, position_ids: Tensor) -> Tensor:
        # transformers finds packed documents only if there is neither an attention mask nor a cache.
        return model(tokens, labels=labels, position_ids=position_ids, use_cache=False, return_dict=True).loss

    return build_step(model, compute_loss, names, training=not getattr(model.config, "attention_dropout", 0))


@contextmanager
def _substitute_parameters(model: nn.Module) -> Iterator[None]:
    """Trainable parameters that share storage with the originals, whose `.grad`, flags and hooks stay untouched."""
    substitutes = {
        parameter: nn.Parameter(parameter.clone() if parameter.is_inference() else parameter.detach())
        for parameter in model.parameters()
    }
    originals = [(module, *item) for module in model.modules() for item in module.named_parameters(recurse=False)]
    try:
        for module, name, parameter in originals:
            setattr(module, name, substitutes[parameter])
        yield
    finally:
        for module, name, parameter in originals:
            setattr(module, name, parameter)

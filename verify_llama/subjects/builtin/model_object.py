"""A transformers model in memory: its parameters as a checkpoint, and its forward pass as a subject."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.files import to_numpy
from llama_impl.checkpoint.hugging_face import STACKED_EXPERT_RENAMES
from llama_impl.checkpoint.hugging_face_config import parse_hf_config
from llama_impl.checkpoint.tensors import EMBEDDING, HEAD, get_hf_name, rename_tensor
from llama_impl.config import DTYPES
from llama_impl.errors import InputError

MODEL_TYPE_HINT = "pass a transformers ...ForCausalLM model, or a function load(case) that builds your model"


class ModelCheckpoint(Checkpoint):
    """Reads the model's own parameters, a few rows at a time. Nothing is copied whole."""

    format = "model"

    def __init__(self, model: Any) -> None:
        self.name = type(model).__name__
        model_config: Any = getattr(model, "config", None)
        if not isinstance(model, torch.nn.Module) or not hasattr(model_config, "to_dict"):
            raise InputError(f"cannot read an object of type {self.name}; {MODEL_TYPE_HINT}")
        raw_config, self.path = model_config.to_dict(), _find_tokenizer_directory(model_config.name_or_path)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._require_plain_parameters(raw_config)
        self._has_stacked_experts = any(name.endswith("experts.gate_up_proj") for name in self._parameters)
        embedding, head = (self._parameters.get(self._find_name(name)) for name in (EMBEDDING, HEAD))
        if embedding is None or head is None:
            raise InputError(f"{self.name} has no {HEAD if head is None else EMBEDDING}; {MODEL_TYPE_HINT}")
        try:
            self.config = parse_hf_config(raw_config | {"tie_word_embeddings": head is embedding, "architectures": []})
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        if head is embedding:
            del self._parameters[self._find_name(HEAD)]
        self._stored_names = {name: self._find_name(self._get_hf_name(name)) for name in self.shapes}
        self._require_tensors({name: tuple(p.shape) for name, p in self._parameters.items()}, f"{self.name}.config")
        self.device = embedding.device

    @property
    def dtype(self) -> str:
        """The coarsest dtype that the model computes in, which autocast can lower."""
        dtypes = {parameter.dtype for parameter in self._parameters.values()}
        if torch.is_autocast_enabled(self.device.type):
            dtypes.add(torch.get_autocast_dtype(self.device.type))
        return str(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)).removeprefix("torch.")

    def get_stored_name(self, name: str) -> str:
        return self._stored_names[name]

    def _require_plain_parameters(self, raw_config: dict[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            if ".lora_" in name:
                raise InputError(f"{self.name} has unmerged LoRA weights; pass copy.deepcopy(model).merge_and_unload()")
            if parameter.is_meta:
                raise InputError(f"{self.name}: {name} is offloaded or not loaded; pass a model that is all in memory")
            if raw_config.get("quantization_config") or str(parameter.dtype).removeprefix("torch.") not in DTYPES:
                advice = "write an adapter for it, and pass the saved checkpoint as ckpt"
                raise InputError(f"{self.name}: is quantized or not in {', '.join(DTYPES)}; {advice}")

    def _get_hf_name(self, name: str) -> str:
        if self._has_stacked_experts:
            return rename_tensor(name, STACKED_EXPERT_RENAMES)
        return get_hf_name(name, self.config)

    def _find_name(self, name: str) -> str:
        """The parameter that is `name` inside wrapper modules, such as torch.compile's, if exactly one is."""
        if name in self._parameters:
            return name
        wrapped = [other for other in self._parameters if _is_wrapped_name(name.split("."), other.split("."))]
        return wrapped[0] if len(wrapped) == 1 else name

    def _read(self, name: str, rows: slice) -> np.ndarray:
        stored_name, rows = self._get_stored_rows(name, rows)
        parameter = self._parameters[stored_name].detach()
        return to_numpy((parameter.flatten(0, 1) if parameter.ndim == 3 else parameter)[rows])


def _is_wrapped_name(parts: list[str], wrapped_parts: list[str]) -> bool:
    remaining = iter(wrapped_parts)
    return all(part in remaining for part in parts)


def _find_tokenizer_directory(name_or_path: str) -> Path:
    """Where the model was loaded from, if that has a tokenizer to encode real text with. Nothing is downloaded."""
    if name_or_path and Path(name_or_path).is_dir():
        return Path(name_or_path)
    with suppress(ValueError):  # not a hub id
        if isinstance(file := try_to_load_from_cache(name_or_path, "tokenizer.json"), str):
            return Path(file).parent
    return Path("<model>")


@contextmanager
def set_training_flags(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """Afterwards each module has its own flag again.

    `model.train()` is avoided: in transformers it selects kernels again, which removes a patched `forward`.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = training
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def build_forward(model: Any, device: Any) -> Callable[..., torch.Tensor]:
    cache_key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = None

    def forward(tokens: np.ndarray, start_pos: int, padding: np.ndarray | None = None) -> torch.Tensor:
        nonlocal cache
        inputs = {"input_ids": tokens}
        if padding is not None:
            positions = np.arange(start_pos + tokens.shape[1]) - padding[:, None]
            inputs |= {"attention_mask": positions >= 0, "position_ids": positions[:, start_pos:].clip(0)}
        tensors = {key: torch.from_numpy(value).long().to(device) for key, value in inputs.items()}
        output = model(**tensors, **{cache_key: cache if start_pos else None}, use_cache=True, return_dict=True)
        cache = getattr(output, cache_key)
        return output.logits

    return forward

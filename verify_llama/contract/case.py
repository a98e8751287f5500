"""What an adapter's `load` receives."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from llama_impl.checkpoint import Checkpoint, write_hf
from llama_impl.checkpoint.files import to_torch
from llama_impl.checkpoint.hugging_face import iter_hf_weights
from llama_impl.checkpoint.meta import build_meta_config, iter_meta_weights
from llama_impl.config import Config
from llama_impl.errors import InputError
from llama_impl.tokenizer import find_tokenizer
from llama_impl.tokenizer.synthetic import write_synthetic_tokenizer
from verify_llama.contract.features import RopeParametersConfig
from verify_llama.io import WriteError, translate_write_errors, write_atomically

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json")


class Case:
    """One model to build: its config and weights, and how it will be run."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str, device: str, max_batch: int, max_len: int, temporary_directory: Path
    ) -> None:
        self.checkpoint = checkpoint
        self.config = Config(**checkpoint.config)  # a copy, since rope_scaling can be changed in place
        self.dtype, self.device = dtype, device
        self.max_batch, self.max_len = max_batch, max_len
        self._temporary_directory = temporary_directory
        self.write_error: WriteError | None = None  # recorded, since the adapter may catch or wrap it

    @cached_property
    def path(self) -> Path:
        """A directory in Hugging Face's layout, written on first use unless the checkpoint is one already."""
        if self.checkpoint.format == "hf":
            return self.checkpoint.path
        dtype = self.dtype if self.checkpoint.format in ("arrays", "tiles") else None
        version = 5 if isinstance(self.checkpoint.config, RopeParametersConfig) else 4
        with self._record_write_error():
            write_hf(self.checkpoint, self._temporary_directory / "model", dtype, transformers_version=version)
            write_tokenizer_files(self.checkpoint, self._temporary_directory / "model")
        return self._temporary_directory / "model"

    def gguf(self, dtype: str | None = None) -> Path:
        """A GGUF file: the checkpoint if it is one, else in `self.dtype`. `dtype` may also be "q8_0"."""
        if dtype is None and self.checkpoint.format == "gguf":
            return self.checkpoint.path
        from llama_impl.checkpoint.gguf import write_gguf
        from llama_impl.checkpoint.gguf_config import build_gguf_config

        try:
            build_gguf_config(self.checkpoint.config)
        except InputError as error:  # a limit of the format, not a defect of the subject
            raise NotImplementedError(str(error)) from None
        path = self._temporary_directory / f"model-{dtype or self.dtype}.gguf"
        if not path.exists():  # llama.cpp may have it mapped already
            with self._record_write_error(), write_atomically(path) as partial:
                write_gguf(self.checkpoint, partial, dtype or self.dtype)
        return path

    def weights(self, layout: str = "hf", numpy: bool = False) -> dict[str, Any]:
        """A fresh copy of every tensor in `dtype`, under the names and row order of "hf" or "meta"."""
        if layout not in ("hf", "meta"):
            raise ValueError(f'layout must be "hf" or "meta", got {layout!r}')
        weights = iter_hf_weights(self.checkpoint) if layout == "hf" else iter_meta_weights(self.checkpoint)
        return {name: convert_input(values, self.dtype, self.device, numpy) for name, values in weights}

    def meta_params(self) -> dict[str, Any]:
        """The config under the names of Meta's params.json."""
        return build_meta_config(self.config)

    @contextmanager
    def _record_write_error(self) -> Iterator[None]:
        try:
            with translate_write_errors(self._temporary_directory):
                yield
        except WriteError as error:
            self.write_error = error
            raise


def write_tokenizer_files(checkpoint: Checkpoint, directory: Path) -> None:
    """Copy the checkpoint's tokenizer into `directory`, or write a synthetic one if it has none."""
    tokenizer_path = find_tokenizer(checkpoint.path)
    if tokenizer_path is None or not (checkpoint.path / "tokenizer_config.json").exists():
        write_synthetic_tokenizer(directory, checkpoint.config.vocab_size)
        return
    for name in TOKENIZER_FILES:
        if (checkpoint.path / name).exists():
            shutil.copyfile(checkpoint.path / name, directory / name)


def convert_input(values: np.ndarray, dtype: str, device: str, numpy: bool) -> Any:
    """Copy `values`, so that the subject may keep or overwrite the result."""
    if numpy:
        return values.astype(dtype, order="C")
    import torch

    return to_torch(np.ascontiguousarray(values)).to(device, getattr(torch, dtype), copy=True)

"""Incremental decoding of a batch: owns the KV cache, grows it and rolls it back."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from llama_impl.errors import InputError
from llama_impl.kernels.cpu import KEY_BLOCK
from llama_impl.model import KVCache, Transformer

BoundStep = Callable[[Tensor, int, bool], Tensor]  # from tokens, start_pos and last_only to logits


class DecodeStep(Protocol):
    def bind(self, cache: list[KVCache], padding: Tensor | None) -> BoundStep:
        """Return a step that is valid for as long as `cache` holds the same tensors."""


class Decoder:
    """Runs its inputs through `step`, or through the eager model if `step` is None."""

    def __init__(
        self, model: Transformer, batch_size: int, padding: Tensor | None = None, step: DecodeStep | None = None
    ) -> None:
        self._model, self._padding, self._step = model, padding, step
        self._cache = model.new_cache(batch_size, 0)
        self._length = 0
        self._bound_step: BoundStep | None = None

    @torch.no_grad()
    def __call__(self, tokens: Tensor, last_only: bool = False) -> Tensor:
        """Logits [B, N, vocab] for the next tokens [B, N]."""
        start_pos, end_pos = self._length, self._length + tokens.shape[1]
        if end_pos > self._cache[0].keys.shape[2]:
            self._grow_cache(end_pos)
        self._length = end_pos
        if self._step is None:
            return self._model(tokens, start_pos, self._cache, self._padding, last_only)
        if self._bound_step is None:
            self._bound_step = self._step.bind(self._cache, self._padding)
        return self._bound_step(tokens, start_pos, last_only)

    def truncate_cache(self, start_pos: int) -> None:
        """Roll back to the first `start_pos` tokens, as speculative decoding does after a rejected draft."""
        if not 0 <= start_pos <= self._length:
            raise InputError(f"start_pos must be between 0 and the cached length {self._length}, got {start_pos}")
        if start_pos < self._length:
            for layer_cache in self._cache:
                for tensor in layer_cache:  # the AOTInductor step multiplies masked values by 0, so they must be finite
                    tensor[:, :, start_pos : self._length] = 0
        self._length = start_pos

    def _grow_cache(self, length: int) -> None:
        """The capacity stays close to `length`, because the AOTInductor step reads the whole cache."""
        keys = self._cache[0].keys
        # Growth costs a copy, and on a GPU a graph capture, so the increment is larger there and for long sequences.
        increment = KEY_BLOCK * (4 if keys.is_cuda else 1 + length // 1024)
        extra_slots = (length // increment + 1) * increment - keys.shape[2]
        self._bound_step = None
        for index, layer_cache in enumerate(self._cache):  # layer by layer, so that two caches never coexist
            self._cache[index] = KVCache(*(F.pad(tensor, (0, 0, 0, extra_slots)) for tensor in layer_cache))

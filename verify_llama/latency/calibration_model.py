"""A plain LLaMA that never changes, so that its time measures the machine.

FROZEN. Baselines carry a digest of this file, and any edit to it makes them all unusable. It imports nothing
of the project for the same reason. Its weights are random and it has no options: only its cost counts.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# Layers beyond this many weights reuse earlier ones: no cache holds them, and a large model still fits twice.
MOST_WEIGHTS = 1 << 28


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def rotation(positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size
    angles = positions[:, None] * 10000.0**-exponents
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def rope(x: Tensor, positions: Tensor, config: Any) -> Tensor:
    return rotate(x, *rotation(positions, x.shape[-1]))


def attention(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    copies, queries, keys = q.shape[1] // k.shape[1], q.shape[2], k.shape[2]
    mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    return F.scaled_dot_product_attention(q, k, v, mask)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


class Model:
    def __init__(self, config: Any, dtype: str, device: str, batch: int, length: int) -> None:
        self.device, self.head_dim = device, config.head_dim
        hidden, inner, depth = config.hidden_size, config.intermediate_size, config.num_hidden_layers
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.ones = torch.ones(hidden, dtype=getattr(torch, dtype), device=device)
        self.random = torch.Generator(device).manual_seed(0)
        shapes = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
        shapes += [(inner, hidden), (inner, hidden), (hidden, inner)]
        distinct = min(depth, max(1, MOST_WEIGHTS // sum(rows * columns for rows, columns in shapes)))
        layers = [[self._matrix(*shape) for shape in shapes] for _ in range(distinct)]
        self.layers = [layers[index % distinct] for index in range(depth)]
        self.table = self._matrix(config.vocab_size, hidden)
        cache = (batch, config.num_key_value_heads, length, self.head_dim)
        self.caches = [(self.ones.new_zeros(cache), self.ones.new_zeros(cache)) for _ in range(depth)]

    def __call__(self, tokens: np.ndarray, start_pos: int) -> Tensor:
        return self._logits(torch.from_numpy(tokens).to(self.device), start_pos)

    def complete(self, prompts: np.ndarray, count: int) -> list[list[int]]:
        tokens, start, chosen = torch.from_numpy(prompts).to(self.device), 0, []
        for _ in range(count):
            logits = self._logits(tokens, start)[:, -1]
            start += tokens.shape[1]
            shares, order = (logits.float() / 0.6).softmax(-1).sort(descending=True)
            shares = shares.masked_fill(shares.cumsum(-1) - shares > 0.9, 0)
            tokens = order.gather(-1, torch.multinomial(shares, 1, generator=self.random))
            chosen.append(tokens.flatten().tolist())
        return chosen

    def _logits(self, tokens: Tensor, start: int) -> Tensor:
        end = start + tokens.shape[1]
        cos, sin = rotation(torch.arange(start, end, device=self.device), self.head_dim)
        x = F.embedding(tokens, self.table)
        for (wq, wk, wv, wo, *ffn), (keys, values) in zip(self.layers, self.caches, strict=True):
            h = norm(x, self.ones, 1e-5)
            q, k, v = (F.linear(h, w).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for w in (wq, wk, wv))
            keys[:, :, start:end], values[:, :, start:end] = rotate(k, cos, sin), v
            mixed = attention(rotate(q, cos, sin), keys[:, :, :end], values[:, :, :end])
            x = x + F.linear(mixed.transpose(1, 2).flatten(2), wo)
            x = x + swiglu(norm(x, self.ones, 1e-5), *ffn)
        return F.linear(norm(x, self.ones, 1e-5), self.table)

    def _matrix(self, rows: int, columns: int) -> Tensor:
        return self.ones.new_empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5, generator=self.random)

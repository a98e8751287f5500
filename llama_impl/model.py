"""LLaMA, in the order of its mathematics.

Attribute names are Hugging Face's, so its weights load unmapped. Shapes use these letters:
B batch, N new tokens, S keys (cached and new), D hidden size, H query heads, G key-value heads, d head size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llama_impl.config import Config
from llama_impl.errors import UnsupportedModelError

MODEL_TYPES = ("llama", "qwen2", "qwen3")  # Mistral is a "llama" with a sliding window
FAMILY_FIELDS = ("model_type", "layer_types", "qkv_bias", "qk_norm")


def require_supported(config: Config) -> None:
    """Raise for a config whose mathematics this file does not implement."""
    if config.model_type not in MODEL_TYPES:
        raise UnsupportedModelError(f"llama_impl runs {', '.join(MODEL_TYPES)}, not model_type={config.model_type!r}")
    if config.rope_type == "longrope":
        raise UnsupportedModelError("llama_impl does not implement rope_type='longrope'")
    for name, value in config.family_fields.items():
        if name not in FAMILY_FIELDS:
            raise UnsupportedModelError(f"llama_impl does not implement {name}={value!r}")


class RMSNorm(nn.Module):
    """Scales each token's vector to a root mean square of 1, then each channel by a learned weight."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        upcast = x.float()  # squares overflow float16 from 256 up
        normalized = upcast * torch.rsqrt(upcast.square().mean(-1, keepdim=True) + self.eps)
        return normalized.to(x.dtype) * self.weight


def rope_frequencies(config: Config, length: Tensor) -> Tensor:
    """Radians per position for each pair of channels: [d/2], or [B, 1, d/2] when they depend on `length`.

    A scaling extends the context by dividing frequencies by `factor`: all of them, or only the low ones.
    """
    d, theta, scaling = config.head_dim, config.rope_theta, config.rope_scaling or {}
    pair = torch.arange(d // 2, dtype=torch.float32, device=length.device)
    frequencies = theta ** (-2 * pair / d)
    if not scaling:
        return frequencies
    factor, original_length = scaling["factor"], scaling.get("original_max_position_embeddings", 0)
    if config.rope_type == "linear":
        return frequencies / factor
    if config.rope_type == "dynamic":
        excess = (length / config.max_position_embeddings - 1).clamp(min=0)
        return frequencies * (1 + factor * excess[:, None, None]) ** (-2 * pair / (d - 2))
    if config.rope_type == "llama3":
        rotation_count = original_length * frequencies / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        ramp = (high - rotation_count) / (high - low)
    else:  # YaRN: ramp between the pairs that rotate beta_fast and beta_slow times over original_length
        first, last = (
            d / 2 * math.log(original_length / (2 * math.pi * scaling[beta]), theta)
            for beta in ("beta_fast", "beta_slow")
        )
        if scaling["truncate"]:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, d - 1)
        ramp = (pair - first) / (last - first or 0.001)
    return torch.lerp(frequencies, frequencies / factor, ramp.clamp(0, 1))


def compute_attention_factor(config: Config) -> float:
    """YaRN also scales queries and keys, which keeps attention peaked over a longer context."""
    scaling = config.rope_scaling or {}
    if config.rope_type != "yarn":
        return 1.0
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if "mscale" in scaling and "mscale_all_dim" in scaling:
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


def rope_rotation(config: Config, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines [B, 1, N, d/2] for positions [B, N]. Always float32: bfloat16 cannot represent 257."""
    angles = positions[..., None] * rope_frequencies(config, positions.amax(-1) + 1)
    scale = compute_attention_factor(config)
    return scale * angles.cos()[:, None], scale * angles.sin()[:, None]


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates channels i and i + d/2 of x [B, heads, N, d] as one point in a plane."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def repeat_kv(x: Tensor, group_size: int) -> Tensor:
    """[B, G, S, d] to [B, G * group_size, S, d]: heads 0, 1 become 0, 0, 1, 1, one for each query head."""
    batch, groups, length, d = x.shape
    return x[:, :, None].expand(batch, groups, group_size, length, d).reshape(batch, groups * group_size, length, d)


def attention_mask(query_slots: Tensor, key_count: int, window: int | None, padding: Tensor) -> Tensor:
    """[B, 1, N, S], true for the keys that a query attends to: causal, within the window, and not padding."""
    key_slots = torch.arange(key_count, device=query_slots.device)
    query_slots = query_slots[:, None]
    first = padding[:, None, None, None].minimum(query_slots)  # padding attends to itself: an empty softmax is NaN
    if window:
        first = first.maximum(query_slots - window + 1)
    return (first <= key_slots) & (key_slots <= query_slots)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q k^T / sqrt(d)) v, for q [B, H, N, d] and k, v [B, G, S, d]. A mask of None is causal."""
    batch, heads, count, d = q.shape
    group_size = heads // k.shape[1]
    if count == 1:  # a group's heads act as several queries of one head, so the cache is not copied
        return F.scaled_dot_product_attention(q.reshape(batch, -1, group_size, d), k, v, mask).reshape(q.shape)
    k, v = repeat_kv(k, group_size), repeat_kv(v, group_size)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)


class Positions(NamedTuple):
    """The positions of the new tokens, and what attention derives from them."""

    slots: Tensor  # [N], their indices in the cache
    key_count: int  # S
    rotation: tuple[Tensor, Tensor]
    mask: Tensor | None


class KVCache(NamedTuple):
    """The keys and values of one layer. The caller owns it, so the model itself has no state."""

    keys: Tensor  # [B, G, capacity, d]
    values: Tensor

    def extend(self, positions: Positions, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.keys[:, :, positions.slots], self.values[:, :, positions.slots] = k, v
        return self.keys[:, :, : positions.key_count], self.values[:, :, : positions.key_count]


class SelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        qkv_bias = config.attention_bias or config.qkv_bias
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=qkv_bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=config.attention_bias)
        self.qk_norm = config.qk_norm
        if self.qk_norm:  # Qwen3 normalizes each head of Q and K before RoPE
            self.q_norm, self.k_norm = (RMSNorm(self.head_dim, config.rms_norm_eps) for _ in range(2))

    def forward(self, x: Tensor, positions: Positions, cache: KVCache | None) -> Tensor:
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [B, heads, N, d]
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = apply_rope(q, *positions.rotation), apply_rope(k, *positions.rotation)
        if cache is not None:
            k, v = cache.extend(positions, k, v)
        return self.o_proj(attend(q, k, v, positions.mask).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """SwiGLU: the SiLU of one projection gates another."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class EncoderBlock(nn.Module):
    """One layer. Each sublayer reads a normalized copy of the residual stream and adds its result back."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, positions: Positions, cache: KVCache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        require_supported(config)
        self.config = config
        self.windows = [layer.sliding_window for layer in config.layers]
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(EncoderBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def new_cache(self, batch: int, capacity: int) -> list[KVCache]:
        shape = (batch, self.config.num_key_value_heads, capacity, self.config.head_dim)
        zeros = self.norm.weight.new_zeros
        return [KVCache(zeros(shape), zeros(shape)) for _ in self.layers]

    def forward(
        self,
        tokens: Tensor,
        start_pos: int = 0,
        cache: list[KVCache] | None = None,
        padding: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Logits [B, N, vocab] for tokens [B, N] that follow `start_pos` cached ones.

        Prefill, a chunk and a single step are all this call. `padding` [B] counts each row's left padding.
        """
        batch, count = tokens.shape
        end = start_pos + count
        # Attention is fastest with no mask, which suits a whole prompt or a single token when no key is masked.
        is_causal = padding is None and (start_pos == 0 or count == 1)
        padding = tokens.new_zeros(batch) if padding is None else padding
        slots = torch.arange(start_pos, end, device=tokens.device)
        rotation = rope_rotation(self.config, slots - padding[:, None])
        masks = {
            window: None if is_causal and end <= (window or end) else attention_mask(slots, end, window, padding)
            for window in set(self.windows)
        }
        x = self.embed_tokens(tokens)  # [B, N, D]
        for index, layer in enumerate(self.layers):
            positions = Positions(slots, end, rotation, masks[self.windows[index]])
            x = layer(x, positions, cache[index] if cache else None)
        return self.lm_head(self.norm(x[:, -1:] if last_only else x))

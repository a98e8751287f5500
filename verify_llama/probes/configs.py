"""The model configs that probes use."""

from dataclasses import dataclass, field, replace
from typing import Any

from llama_impl.config import Config
from verify_llama.contract.limits import Limits


@dataclass(frozen=True)
class ConfigSpec:
    """Llama-2's defaults at a small size. The hidden size is heads * head_dim unless given."""

    heads: int = 6
    kv_heads: int | None = None
    head_dim: int = 16
    hidden: int | None = None
    ffn: int | None = None
    vocab: int = 160
    layers: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # further fields of Config
    config_class: type[Config] = Config

    def build_config(self, limits: Limits) -> Config:
        """The nearest config that the subject's kernels accept."""
        step, copies = limits.multiple_of, 1
        head_dim = min(limits.head_dims, key=lambda size: abs(size - self.head_dim), default=self.head_dim)
        heads = self.heads
        if head_dim > self.head_dim and self.kv_heads is None:  # fewer heads keep the model small
            heads = min(heads, max(3, -(-heads * self.head_dim // head_dim)))
        while heads * copies * head_dim < 4 * self.layers and head_dim < self.head_dim:  # 4 channels per layer
            copies += 1
        while heads * head_dim % step and head_dim < 64 and not limits.head_dims:
            head_dim *= 2
        while heads * copies * head_dim % step:
            copies += 1
        hidden = _round_up(self.hidden or heads * copies * head_dim, step)
        return self.config_class(
            hidden_size=hidden,
            intermediate_size=_round_up(self.ffn or _round_up(8 * hidden // 3, 32), step),
            num_hidden_layers=self.layers,
            num_attention_heads=heads * copies,
            num_key_value_heads=1 if self.kv_heads == 1 else (self.kv_heads or heads) * copies,
            head_dim=head_dim,
            vocab_size=_round_up(self.vocab, step),
            **self.options,
        )


def _round_up(size: int, step: int) -> int:
    return size + -size % step


def with_options(base: ConfigSpec | None = None, **options: object) -> ConfigSpec:
    return replace(base or ConfigSpec(), options=options)


def with_scaling(rope_type: str, max_positions: int = 4096, **parameters: object) -> ConfigSpec:
    scaling = {"rope_type": rope_type, **parameters}
    return with_options(ConfigSpec(heads=2, head_dim=32), rope_scaling=scaling, max_position_embeddings=max_positions)


DEFAULT = ConfigSpec()
GROUPED = ConfigSpec(kv_heads=2)
SMALL = ConfigSpec(heads=2)
SMALL_GROUPED = ConfigSpec(heads=6, kv_heads=2, head_dim=8, ffn=64, vocab=64)
MANY_TOKENS, ONE_HEAD = ConfigSpec(heads=2, vocab=512), ConfigSpec(heads=1)
ODD = ConfigSpec(heads=3, head_dim=14, ffn=131, vocab=97)
ALIGNED = ConfigSpec(heads=2, head_dim=128, ffn=768, vocab=256)
LARGE_GROUP = ConfigSpec(heads=34, kv_heads=2, head_dim=8, ffn=32, vocab=64)
DEEP, SHALLOW = ConfigSpec(layers=12), ConfigSpec(layers=4)
WINDOW = with_options(sliding_window=7)
CUSTOM_HEAD_DIM = ConfigSpec(head_dim=24, hidden=96)
TINY = ConfigSpec(heads=1, ffn=32, vocab=64)  # for inputs of many tokens
UNROTATED_THETA = 1e9  # the slowest pair then rotates by less than 0.001 radians over any probe

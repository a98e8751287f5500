"""The architecture of one model, under Hugging Face's field names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import cycle, islice
from typing import Any

from llama_impl.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")
DTYPE_ABBREVIATIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
SIZE_LIMITS = {
    "hidden_size": 1 << 17,
    "intermediate_size": 1 << 19,
    "num_hidden_layers": 1024,
    "num_attention_heads": 1024,
    "num_key_value_heads": 1024,
    "head_dim": 4096,
    "vocab_size": 1 << 22,
    "max_position_embeddings": 1 << 30,
}
MAX_EXPERT_COUNT = 1024  # in one layer
MAX_TOTAL_EXPERT_COUNT = 1 << 15
FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
ORIGINAL_LENGTH = "original_max_position_embeddings"
# For each RoPE scaling type: its required keys, then its optional keys.
SCALING_KEYS = {
    "linear": (["factor"], []),
    "dynamic": (["factor"], []),
    "llama3": (["factor", "low_freq_factor", "high_freq_factor"], [ORIGINAL_LENGTH]),
    "yarn": (["factor"], [ORIGINAL_LENGTH, "beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim"]),
    "longrope": (["short_factor", "long_factor"], [ORIGINAL_LENGTH, "factor", "attention_factor"]),
}


@dataclass(frozen=True)
class LayerConfig:
    """The values that can differ between layers, and the others that RoPE needs. Equal layers compare equal."""

    sliding_window: int | None
    rope_theta: float
    rope_type: str
    rope_scaling: dict[str, Any] | None = field(hash=False)
    head_dim: int
    rotary_dim: int
    max_position_embeddings: int
    intermediate_size: int  # of the dense FFN, or of each expert
    expert_count: int  # 0 for a dense FFN


@dataclass(frozen=True)
class Config(Mapping[str, Any]):
    """Validated on construction. Reads as `config.hidden_size` and as `config["hidden_size"]`.

    As a mapping it holds LLaMA's fields, plus each family field whose value is not the default.
    """

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = field(default=None, hash=False)
    sliding_window: int | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    # Family fields that config.json stores.
    model_type: str = "llama"  # also for Mistral, which is a LLaMA with a sliding_window
    layer_types: list[str] | None = field(default=None, hash=False)  # repeated or truncated to num_hidden_layers
    rope_local_base_freq: float | None = None  # theta of the sliding layers, which then have no RoPE scaling
    partial_rotary_factor: float = 1.0
    hidden_activation: str = "silu"
    query_pre_attn_scalar: float | None = None  # replaces head_dim in the score scale
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    num_local_experts: int | None = None
    num_experts_per_tok: int | None = None
    moe_intermediate_size: int | None = None  # intermediate_size if None
    norm_topk_prob: bool | None = None  # whether the selected experts' probabilities are divided by their sum
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = field(default=None, hash=False)

    # Family fields that config.json implies through model_type.
    qkv_bias: bool = False  # a bias on Q, K and V even without attention_bias
    qk_norm: bool = False  # RMSNorm over each head of Q and K, before RoPE
    norm_unit_offset: bool = False  # every norm multiplies by 1 + weight
    output_norms: bool = False  # RMSNorm on the attention and FFN outputs, before each residual addition
    scale_embeddings: bool = False  # embeddings are multiplied by sqrt(hidden_size); a tied head is not

    def __post_init__(self) -> None:
        values = vars(self)  # the instance is frozen, so normalized values are stored through its dictionary
        for name, limit in SIZE_LIMITS.items():
            require_size(name, values[name], limit)
        for name in ("sliding_window", "moe_intermediate_size"):
            if values[name] is not None:
                require_size(name, values[name])
        for name in _BOOLEAN_FIELDS:
            require_boolean(name, values[name])
        for name, lower_bound in (("rms_norm_eps", 0), ("rope_theta", 1), ("partial_rotary_factor", 0)):
            values[name] = require_number(name, values[name], lower_bound)
        for name in ("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"):
            if values[name] is not None:
                require_number(name, values[name])
        if self.rope_local_base_freq is not None:
            values["rope_local_base_freq"] = require_number("rope_local_base_freq", self.rope_local_base_freq, 1)
        require_choice("hidden_activation", self.hidden_activation, ACTIVATIONS)
        if self.head_dim % 2:
            raise InputError(f"head_dim must be even, since RoPE rotates pairs of channels; got {self.head_dim}")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise InputError(
                f"partial_rotary_factor={self.partial_rotary_factor} selects {self.rotary_dim} channels; "
                f"expected an even count from 2 to head_dim={self.head_dim}"
            )
        if self.num_attention_heads % self.num_key_value_heads:
            raise InputError(
                f"num_attention_heads ({self.num_attention_heads}) is not a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        values["rope_scaling"] = self._normalize_rope_scaling()
        if self.layer_types is not None:
            for layer_type in require_list("layer_types", self.layer_types) or [None]:
                require_choice("layer_types", layer_type, (FULL_ATTENTION, SLIDING_ATTENTION))
            values["layer_types"] = list(islice(cycle(self.layer_types), self.num_hidden_layers))
        if self.num_local_experts is not None:
            limit = min(MAX_EXPERT_COUNT, MAX_TOTAL_EXPERT_COUNT // self.num_hidden_layers)
            require_size("num_local_experts", self.num_local_experts, limit)
            require_size("num_experts_per_tok", self.num_experts_per_tok, self.num_local_experts)
            require_size("decoder_sparse_step", self.decoder_sparse_step)
            require_boolean("norm_topk_prob", self.norm_topk_prob)
        if self.mlp_only_layers is not None:
            indices = require_list("mlp_only_layers", self.mlp_only_layers)
            values["mlp_only_layers"] = [index for index in range(self.num_hidden_layers) if index in indices] or None

    def _normalize_rope_scaling(self) -> dict[str, Any] | None:
        remaining = {key: value for key, value in (self.rope_scaling or {}).items() if value is not None}
        rope_type = remaining.pop("rope_type", remaining.pop("type", None))
        if rope_type == "default" or (rope_type is None and not remaining):
            return None
        required_keys, optional_keys = SCALING_KEYS[require_choice("rope_type", rope_type, tuple(SCALING_KEYS))]
        scaling: dict[str, Any] = {"rope_type": rope_type}
        if rope_type == "yarn":
            truncate = require_boolean("rope_scaling.truncate", remaining.pop("truncate", True))
            scaling |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": truncate}
        for key in required_keys + [key for key in optional_keys if key in remaining]:
            name, value = f"rope_scaling.{key}", remaining.pop(key, None)
            if key in ("short_factor", "long_factor"):
                scaling[key] = [require_number(name, item) for item in require_list(name, value, self.rotary_dim // 2)]
            else:
                scaling[key] = (require_size if key == ORIGINAL_LENGTH else require_number)(name, value)
        if ORIGINAL_LENGTH in optional_keys:
            scaling.setdefault(ORIGINAL_LENGTH, self.max_position_embeddings)
        if unknown_keys := sorted(set(remaining) - {"finetuned", ORIGINAL_LENGTH}):
            raise InputError(f"rope_scaling.{unknown_keys[0]} is not supported for {rope_type} scaling")
        if rope_type == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
            raise InputError("rope_scaling.high_freq_factor must be greater than low_freq_factor")
        if rope_type == "dynamic" and self.rotary_dim == 2:
            raise InputError("dynamic RoPE scaling is undefined for head_dim=2")
        return scaling

    def get_layer(self, index: int) -> LayerConfig:
        is_sliding = self.layer_types[index] == SLIDING_ATTENTION if self.layer_types else bool(self.sliding_window)
        local_theta = self.rope_local_base_freq if is_sliding else None
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        expert_count = 0 if is_dense else self.num_local_experts or 0
        return LayerConfig(
            sliding_window=self.sliding_window if is_sliding else None,
            rope_theta=local_theta or self.rope_theta,
            rope_type="default" if local_theta else self.rope_type,
            rope_scaling=None if local_theta else self.rope_scaling,
            head_dim=self.head_dim,
            rotary_dim=self.rotary_dim,
            max_position_embeddings=self.max_position_embeddings,
            intermediate_size=(expert_count and self.moe_intermediate_size) or self.intermediate_size,
            expert_count=expert_count,
        )

    @property
    def layers(self) -> tuple[LayerConfig, ...]:
        return tuple(map(self.get_layer, range(self.num_hidden_layers)))

    @property
    def rope_type(self) -> str:
        return self.rope_scaling["rope_type"] if self.rope_scaling else "default"

    @property
    def rotary_dim(self) -> int:
        """The number of leading channels of a head that RoPE rotates."""
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def family_fields(self) -> dict[str, Any]:
        """The fields that make this config more than a LLaMA or Mistral. Empty for those two."""
        return {name: vars(self)[name] for name, default in _FAMILY_DEFAULTS.items() if vars(self)[name] != default}

    def __getitem__(self, name: str) -> Any:
        return self.family_fields[name] if name in _FAMILY_DEFAULTS else vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*_LLAMA_FIELDS, *self.family_fields])

    def __len__(self) -> int:
        return len(_LLAMA_FIELDS) + len(self.family_fields)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.items())})"


_FIELD_NAMES = [item.name for item in fields(Config)]
_LLAMA_FIELDS = _FIELD_NAMES[: _FIELD_NAMES.index("model_type")]
_FAMILY_DEFAULTS = {item.name: item.default for item in fields(Config) if item.name not in _LLAMA_FIELDS}
_BOOLEAN_FIELDS = [item.name for item in fields(Config) if item.type is bool]


def require_dtype(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    name = DTYPE_ABBREVIATIONS.get(name, name)
    if name not in DTYPES:
        raise InputError(f"dtype {name!r} is not supported; choose from {', '.join(DTYPES)}")
    return name


def require_size(name: str, value: Any, limit: int = 1 << 30) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a positive integer, got {format_value(value)}")
    if value > limit:
        raise InputError(f"{name}={value} exceeds the limit of {limit}")
    return value


def require_number(name: str, value: Any, lower_bound: float = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lower_bound < value < math.ldexp(1, 100):
        raise InputError(f"{name} must be a finite number greater than {lower_bound}, got {format_value(value)}")
    return float(value)


def require_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, got {format_value(value)}")
    return value


def require_list(name: str, value: Any, length: int | None = None) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list, got {format_value(value)}")
    if length not in (None, len(value)):
        raise InputError(f"{name} must have {length} entries, got {len(value)}")
    return list(value)


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        supported = ", ".join(map(repr, choices or (None,)))
        raise InputError(f"unsupported config value {name}={repr(value)[:60]}; supported values: {supported}")
    return value


def format_value(value: Any) -> str:
    return "no value" if value is None else repr(value)[:60]

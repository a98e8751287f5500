"""The optional features of a model, under the names that `Limits.unsupported` and `--require` take."""

from collections.abc import Collection, Iterable

from llama_impl.config import SCALING_KEYS, Config
from llama_impl.errors import InputError

# Every implementation must run a case whose config has none of these options.
OPTIONS = ("window", "tied", "attention_bias", "mlp_bias", "head_dim", "rope_parameters", *SCALING_KEYS)
FEATURES = (*OPTIONS, "gqa", "cache", "chunks", "extrapolation")
FEATURE_GROUPS = {"scaling": tuple(SCALING_KEYS), "bias": ("attention_bias", "mlp_bias")}


class RopeParametersConfig(Config):
    """`Case.path` stores this config as transformers 5 does, with theta and scaling only under rope_parameters."""


def get_features(config: Config) -> frozenset[str]:
    is_present = {
        "window": config.sliding_window,
        "tied": config.tie_word_embeddings,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "head_dim": config.head_dim * config.num_attention_heads != config.hidden_size,
        "gqa": config.num_key_value_heads != config.num_attention_heads,
        "rope_parameters": isinstance(config, RopeParametersConfig),
        config.rope_type: config.rope_scaling,
    }
    return frozenset(name for name in is_present if is_present[name])


def get_optional_features(config: Config) -> frozenset[str]:
    return get_features(config) & set(OPTIONS)


def is_extrapolation(config: Config, length: int) -> bool:
    """Whether `length` exceeds the context. Only dynamic scaling obliges a model to accept that."""
    return length > config.max_position_embeddings and config.rope_type != "dynamic"


def parse_features(parameter: str, names: Iterable[str], choices: Collection[str] = FEATURES) -> tuple[str, ...]:
    """Validate `names`, expand groups and sort. A string counts as one name."""
    names = [names] if isinstance(names, str) else names
    features = {f for name in names for f in FEATURE_GROUPS.get(name, [name]) if f == name or f in choices}
    if unknown := sorted(features - set(choices)):
        raise InputError(f"{parameter} has {unknown[0]!r}; choose from {', '.join([*choices, *FEATURE_GROUPS])}")
    return tuple(sorted(features))

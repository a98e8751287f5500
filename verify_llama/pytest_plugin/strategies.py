"""Hypothesis strategies for LLaMA architectures. They shrink towards the smallest model with no options."""

from collections.abc import Collection
from typing import Any

from hypothesis import strategies as st

from llama_impl.config import Config
from verify_llama.contract.limits import Limits
from verify_llama.probes.configs import ConfigSpec

__all__ = ["chunk_sizes", "configs", "rope_scalings"]

_FACTOR = {"factor": st.sampled_from([2.0, 3.5, 32.0])}
_EXTENDED_CONTEXT = _FACTOR | {"original_max_position_embeddings": st.sampled_from([64, 1000])}
_SCALING_PARAMETERS: dict[str, dict[str, Any]] = {
    "linear": _FACTOR,
    "dynamic": _FACTOR,
    "llama3": _EXTENDED_CONTEXT | {"low_freq_factor": st.just(1), "high_freq_factor": st.just(4)},
    "yarn": _EXTENDED_CONTEXT,
}


@st.composite
def rope_scalings(draw: st.DrawFn, exclude: Collection[str] = ()) -> dict[str, Any] | None:
    """Values of `rope_scaling` whose `rope_type` is not in `exclude`; mostly None."""
    rope_types = [rope_type for rope_type in _SCALING_PARAMETERS if rope_type not in exclude]
    if not rope_types or draw(st.integers(0, 2)) < 2:
        return None
    rope_type = draw(st.sampled_from(rope_types))
    return {"rope_type": rope_type, **draw(st.fixed_dictionaries(_SCALING_PARAMETERS[rope_type]))}


@st.composite
def configs(
    draw: st.DrawFn,
    limits: Limits | None = None,
    exclude: Collection[str] = (),
    max_layers: int = 3,
    min_group_size: int = 1,
) -> Config:
    """Small configs within `limits`, without the features in `exclude` (named as in `Limits.unsupported`)."""
    limits = limits or Limits()
    excluded = {*exclude, *limits.unsupported}

    def draw_option(feature: str, values: st.SearchStrategy[Any]) -> Any:
        # Mostly None, so that a subject that supports no option still gets enough configs.
        return draw(values) if feature not in excluded and draw(st.integers(0, 5)) == 5 else None

    kv_head_count = draw(st.integers(1, 3))
    head_count = kv_head_count * (1 if "gqa" in excluded else draw(st.integers(min_group_size, 3)))
    options = {
        "rope_scaling": draw(rope_scalings(excluded)),
        "rope_theta": draw(st.sampled_from([10000.0, 500000.0])),
        "sliding_window": draw_option("window", st.integers(2, 9)),
        "tie_word_embeddings": draw_option("tied", st.just(True)),
        "attention_bias": draw_option("attention_bias", st.just(True)),
        "mlp_bias": draw_option("mlp_bias", st.just(True)),
    }
    return ConfigSpec(
        heads=head_count,
        kv_heads=kv_head_count if kv_head_count != head_count else None,
        head_dim=draw(st.sampled_from([8, 10, 16, 32])),
        hidden=draw_option("head_dim", st.integers(8, 20).map(lambda size: size * head_count)),
        vocab=32,
        layers=draw(st.integers(1, max_layers)),
        options={name: value for name, value in options.items() if value},
    ).build_config(limits)


def chunk_sizes(max_size: int = 9, max_count: int = 5) -> st.SearchStrategy[list[int]]:
    """The token counts of two or more successive forward calls on one cache."""
    return st.lists(st.integers(1, max_size), min_size=2, max_size=max_count)

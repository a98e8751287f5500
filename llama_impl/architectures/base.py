"""The record that describes one model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llama_impl.config import FULL_ATTENTION, SLIDING_ATTENTION, Config


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str  # the entry of `architectures` in config.json
    gguf_name: str  # the value of general.architecture
    # transformers' value for each absent key of config.json, where it differs from LLaMA's.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Config fields that config.json stores under the same name, beyond those that every family has.
    stored_fields: tuple[str, ...] = ()
    # Config fields that model_type implies.
    implied_fields: Mapping[str, Any] = field(default_factory=dict)
    # The remaining Config fields from the keys of config.json, and the reverse.
    read_fields: Callable[[dict[str, Any]], dict[str, Any]] = lambda raw_config: {}
    write_keys: Callable[[Config], dict[str, Any]] = lambda config: {}
    # Regular expression substitutions from canonical to stored tensor names. Tensors that get one name are fused.
    tensor_renames: Mapping[str, str] = field(default_factory=dict)
    gguf_tensor_renames: Mapping[str, str] = field(default_factory=dict)  # applied to GGUF's usual names


def get_layer_types(config: Config) -> list[str]:
    return [SLIDING_ATTENTION if layer.sliding_window else FULL_ATTENTION for layer in config.layers]


def build_layer_types(layer_count: int, period: int) -> list[str]:
    """Sliding layers, with a full layer at the end of each period."""
    return [SLIDING_ATTENTION if (index + 1) % period else FULL_ATTENTION for index in range(layer_count)]


def find_layer_period(layer_types: list[str], preferred_period: int) -> int | None:
    """A period for which `build_layer_types` gives `layer_types`, if there is one."""
    periods = (preferred_period, *range(1, len(layer_types) + 2))
    return next((period for period in periods if build_layer_types(len(layer_types), period) == layer_types), None)

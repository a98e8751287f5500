"""PARTS: the functions that an adapter offers besides `load`."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from llama_impl.errors import InputError


@dataclass(frozen=True)
class Parts:
    """Functions of an implementation that are checked in isolation. docs/adapters.md has their signatures."""

    norm: Callable[..., Any] | None = None
    rope: Callable[..., Any] | None = None
    attention: Callable[..., Any] | None = None
    swiglu: Callable[..., Any] | None = None
    padded: Callable[..., Any] | None = None
    tokenizer: Callable[..., Any] | None = None
    sampler: Callable[..., Any] | None = None
    rope_layout: str = "hf"  # "meta" if `rope` rotates interleaved pairs of channels
    numpy: bool = False  # pass NumPy arrays to the ops, the sampler and `quantize`, not torch tensors
    quantize: Callable[..., Any] | None = None
    # These run only when gradients are checked. docs/gradients.md has their signatures.
    cross_entropy: Callable[..., Any] | None = None
    linear_cross_entropy: Callable[..., Any] | None = None
    train: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        for name in PART_NAMES:
            if getattr(self, name) is not None and name not in self.defined_names:
                raise InputError(f"Parts.{name} must be a function, got {getattr(self, name)!r}")
        if self.rope_layout not in ("hf", "meta"):
            raise InputError(f'Parts.rope_layout must be "hf" or "meta", got {self.rope_layout!r}')

    @property
    def defined_names(self) -> frozenset[str]:
        return frozenset(name for name in PART_NAMES if callable(getattr(self, name)))


PART_NAMES = tuple(field.name for field in fields(Parts) if field.default is None)

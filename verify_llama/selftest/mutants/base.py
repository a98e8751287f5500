"""The record of a mutant, and the helpers that several components' mutants share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verify_llama.contract.case import Case
from verify_llama.selftest.model import Model as M
from verify_llama.selftest.model import build_variant


@dataclass(frozen=True)
class Mutant:
    name: str
    component: str
    cause: str | None  # the catalog entry that diagnosis must name, if there is one
    load: type[M]
    layer: int | None
    hidden_in: tuple[str, ...]  # dtypes in which it is no fault, or is provably smaller than rounding
    direction: str | None = None  # the pass that is wrong, if `load` is a PARTS.train


def build_mutant(
    name: str,
    component: str,
    cause: str | None,
    /,
    layer: int | None = None,
    hidden_in: tuple[str, ...] = (),
    **methods: Any,
) -> Mutant:
    return Mutant(name, component, cause, build_variant(name, layer, **methods), layer, hidden_in)


def patch_weights(transform: Callable[[M, str, dict[str, Tensor]], Tensor | None]) -> Any:
    """`transform(model, name, weights)` returns a tensor's new value, or None to keep it."""

    def load(m: M, case: Case) -> dict[str, Tensor]:
        weights = M.load(m, case)
        return weights | {name: new for name in weights if (new := transform(m, name, weights)) is not None}

    return load


def build_full_mask(m: M, key_count: int) -> Tensor:
    return torch.ones(m.token_count, key_count, dtype=torch.bool, device=m.device)

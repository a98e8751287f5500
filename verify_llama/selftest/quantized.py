"""Subjects with quantized weights, activations or caches: correct variants, mutants, and 4-bit copies of any model."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.checks.model import check_probe
from verify_llama.checks.session import Session, open_session
from verify_llama.contract.case import Case
from verify_llama.contract.limits import Limits
from verify_llama.contract.parts import Parts
from verify_llama.probes.probe import Probe
from verify_llama.selftest.model import Model as M
from verify_llama.selftest.model import build_variant
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.ordering import list_probes
from verify_llama.subjects.discovery import SubjectDefinition
from verify_llama.subjects.executors.in_process import InProcessExecutor

GROUP_SIZE = 32
Quantize = Callable[[str, Tensor], Tensor | None]


def _get_values(values: Tensor) -> Tensor:
    return values


def quantize_int4(
    name: str, weight: Tensor, zero_offset: int = 0, transform_scales: Callable[[Tensor], Tensor] = _get_values
) -> Tensor:
    """16 levels from each group's minimum to its maximum, so zeros become nonzero. The options are faults."""
    width = weight.shape[1]
    groups = F.pad(weight.float()[None], (0, -width % GROUP_SIZE), "replicate")[0].unflatten(1, (-1, GROUP_SIZE))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = (high - low) / 15
    levels = ((groups - low) / scales.clamp(min=1e-30)).round()
    values = (levels - 8 - zero_offset) * transform_scales(scales) + (low + 8 * scales)
    return values.flatten(1)[:, :width].to(weight.dtype)


FAULTY_QUANTIZERS: dict[str, Quantize] = {
    "zero-point": partial(quantize_int4, zero_offset=1),
    "scale": partial(quantize_int4, transform_scales=lambda scales: scales * 15 / 16),
    "group-order": partial(quantize_int4, transform_scales=lambda scales: scales.roll(1, 1)),
}


def build_quantized_subject(
    model: Callable[[Case], Any] = M, quantize: Quantize = quantize_int4, declared: Quantize | None = None
) -> SubjectDefinition:
    """`model` on weights that `quantize` has rounded. PARTS.quantize is `declared`, or else the same function."""

    def load(case: Case) -> Any:
        def read_weights(*arguments: Any) -> dict[str, Tensor]:
            weights = case.weights(*arguments)
            quantized = {name: quantize(name, weight) for name, weight in weights.items() if weight.ndim == 2}
            return weights | {name: weight for name, weight in quantized.items() if weight is not None}

        quantized_case = copy(case)
        quantized_case.weights = read_weights  # type: ignore[method-assign, assignment]
        return model(quantized_case)

    return SubjectDefinition(load, Limits(weight_bits=4), Parts(quantize=declared or quantize))


def round_to_int8(x: Tensor, level_count: int = 127, scale_dims: tuple[int, ...] = (-1,)) -> Tensor:
    """A `level_count` of 128 is a fault: the largest positive value wraps around."""
    scales = x.float().abs().amax(scale_dims, keepdim=True).clamp(min=1e-30) / level_count
    return ((x / scales).round().int().to(torch.int8) * scales).to(x.dtype)


def build_activation_variant(**options: Any) -> type[M]:
    def linear(m: M, x: Tensor, name: str) -> Tensor:
        return M.linear(m, round_to_int8(x, **options), name)

    return build_variant("int8-activations", linear=linear, LIMITS=Limits(activation_bits=8))


def build_cache_variant(reuses_first_scale: bool = False) -> type[M]:
    """With the fault, every cached token is dequantized with the scale of the first."""

    def update_cache(m: M, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = M.update_cache(m, round_to_int8(k), round_to_int8(v))
        scales = v.abs().amax(-1, keepdim=True).clamp(min=1e-4)
        return k, v / scales * scales[:, :, :1] if reuses_first_scale and m.start_pos else v

    return build_variant("int8-cache", update_cache=update_cache, LIMITS=Limits(cache_dtype="int8"))


def find_first_failures(names: Sequence[str], dtype: str, seed: int = 0) -> Iterator[tuple[str, str | None]]:
    """Each mutant's first failing probe as a 4-bit subject, or None. All mutants share the oracle's references."""

    def open_mutant(model: Callable[[Case], Any]) -> Session:
        return open_session(InProcessExecutor(build_quantized_subject(model)), dtype, seed)

    def is_failing(session: Session, probe: Probe) -> bool:
        return not all(check.passed for check in check_probe(session, correct.apply_quantizer(probe)).checks)

    correct = open_mutant(M)
    for name in names:
        mutant = MUTANTS[name]
        session = open_mutant(mutant.load)
        ordered = list_probes(correct, mutant.component)
        # A probe that the correct subject fails too detects nothing.
        yield (
            name,
            next((one.name for one in ordered if is_failing(session, one) and not is_failing(correct, one)), None),
        )

"""Validates the options that select checks."""

from collections.abc import Collection
from difflib import get_close_matches
from itertools import chain

from llama_impl.errors import InputError
from verify_llama.contract.ops import OP_SPECS
from verify_llama.probes.gradients import CHECKPOINT_PROBE, GRADIENT_SPECS
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.plan import SCALE_PROBES, Plan

# The values of `probe` that are outside the plan.
OTHER_CHECKS = ("checkpoint", "quantizer", "tokenizer", "sampler", CHECKPOINT_PROBE, *GRADIENT_SPECS)


def validate_selection(
    seed: int, probe: str | None, length: int | None, source: str | None, require: Collection[str]
) -> None:
    if seed < 0:
        raise InputError(f"seed must be >= 0, got {seed}")
    if length is not None and length < 1:
        raise InputError(f"length must be >= 1, got {length}")
    if length is not None and probe is None:
        raise InputError("length requires probe")
    if length is not None and probe in OTHER_CHECKS:
        raise InputError(f"length does not apply to the probe named {probe}")
    if probe and require:
        raise InputError("require applies to the whole check, so it cannot be combined with probe")
    if probe in ("checkpoint", CHECKPOINT_PROBE) and source is None:
        raise InputError(f"the probe named {probe} requires --ckpt")


def validate_probe_name(probe: str | None, plan: Plan | PackedPlan) -> None:
    scale_names = [spec.name for spec in SCALE_PROBES if isinstance(plan, Plan)]
    names = chain(OTHER_CHECKS, scale_names, *map(plan.get_names, (*OP_SPECS, "padded", None)))
    if probe is not None and probe not in (known_names := set(names)):
        raise InputError(
            f"no probe is named {probe!r}; the nearest is {get_close_matches(probe, known_names, 1, 0)[0]}"
        )

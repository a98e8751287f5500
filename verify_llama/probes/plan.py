"""The probes and metamorphic properties that a check runs, for a seed and a subject's limits."""

from collections.abc import Iterator
from functools import cache, cached_property, lru_cache

from verify_llama.contract.limits import Limits
from verify_llama.probes.ops import OP_PROBES, OpProbeSpec
from verify_llama.probes.probe import Probe
from verify_llama.probes.properties import Property, build_seeded_properties
from verify_llama.probes.registry import MODEL_PROBES
from verify_llama.probes.scale import build_scale_specs
from verify_llama.probes.spec import ProbeSpec

_PROBE_SPECS: list[ProbeSpec | OpProbeSpec] = [*MODEL_PROBES, *OP_PROBES]
SCALE_PROBES = build_scale_specs()  # only for CUDA devices, so `get_names` omits them
PROBE_SPECS = {spec.name: spec for spec in [*_PROBE_SPECS, *SCALE_PROBES]}


class Plan:
    """Builds each probe on first use, and caches it together with its reference outputs."""

    def __init__(self, seed: int, limits: Limits) -> None:
        self.seed, self.limits = seed, limits
        self.get_probe = cache(self._build_probe)

    @cached_property
    def properties(self) -> list[Property]:
        return build_seeded_properties(self.seed, self.limits)

    def get_names(self, part: str | None) -> Iterator[str]:
        """The probes that `load` (None) or one of PARTS runs, in order."""
        yield from (spec.name for spec in _PROBE_SPECS if spec.part == part)
        if part is None:
            yield from (probe.name for prop in self.properties for probe in prop.probes)

    def _build_probe(self, name: str) -> Probe:
        if name in PROBE_SPECS:
            return PROBE_SPECS[name].build_probe(self.seed, self.limits)
        return {probe.name: probe for prop in self.properties for probe in prop.probes}[name]


get_plan = lru_cache(maxsize=3)(Plan)

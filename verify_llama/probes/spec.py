"""A probe before it has a seed or a subject's limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from llama_impl.checkpoint import Checkpoint
from llama_impl.config import DTYPES
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.limits import Limits
from verify_llama.probes.configs import DEFAULT, ConfigSpec
from verify_llama.probes.inputs import InputGenerator, create_rng, make_calls
from verify_llama.probes.probe import Probe, Role
from verify_llama.probes.weights import WeightSpec

WIDE_EXPONENT_DTYPES = ("float32", "bfloat16")  # the dtypes with an 8-bit exponent
CACHE, CHUNKS = ("cache",), ("cache", "chunks")
SINGLE_PREFILL = make_calls([24])
MAX_UNROTATED_LENGTH = 30  # up to this length, the rotation of RoPE's slowest pair is negligible


@dataclass(frozen=True)
class ProbeSpec:
    name: str
    component: str | None
    description: str
    weight_spec: WeightSpec
    config_spec: ConfigSpec = DEFAULT
    inputs: InputGenerator = SINGLE_PREFILL
    dtypes: tuple[str, ...] = DTYPES
    requires: tuple[str, ...] = ()  # features
    part: str | None = None
    role: Role | None = None
    checks_op: bool = False  # its config is also used for a probe of the component's op

    def build_probe(self, seed: int, limits: Limits) -> Probe:
        rng, config = create_rng(seed, self.name), self.config_spec.build_config(limits)
        checkpoint = self.weight_spec.build_checkpoint(config, rng)
        return self.create_probe(checkpoint, self.inputs(config, rng)).adapt_to_limits(limits)

    def create_probe(self, checkpoint: Checkpoint, requests: Sequence[CallSequence]) -> Probe:
        weights = self.weight_spec
        has_attention = weights.score_std is not None
        is_rotated = weights.rope_pairs != "none" or requests[0].length > MAX_UNROTATED_LENGTH
        is_active = {
            **dict.fromkeys(("embedding", "norm", "residual", "lm_head"), True),
            "ffn": weights.gate_std is not None,
            "attention": has_attention,
            "rope": bool(weights.score_std) and is_rotated,
            "kv_cache": has_attention and (len(requests) > 1 or len(requests[0].chunk_sizes) > 1),
        }
        return Probe(
            self.name,
            self.description,
            self.component,
            checkpoint,
            requests,
            active_components=frozenset(component for component, active in is_active.items() if active),
            part=self.part,
            isolates_layers=weights.isolates_layers,
            dtypes=self.dtypes,
            required_features=frozenset(self.requires),
            role=self.role,
        )

"""A checkpoint, the requests to run on it, and the component that its failure points to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import EMBEDDING
from llama_impl.config import DTYPES, ORIGINAL_LENGTH
from oracles import Precision, Rounding
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.features import get_features, get_optional_features
from verify_llama.contract.limits import CAPABILITIES, Limits
from verify_llama.numerics.reference import OracleFactory, Request, compute_reference, create_oracle
from verify_llama.numerics.tolerance import ReferenceOutput, get_precision

Kind = Literal["model", "op", "property", "checkpoint"]
# "basic" is the simplest probe of its component, and "path" repeats one with other call shapes. Diagnosis separates
# components by the other roles.
Role = Literal["basic", "large_logits", "odd_sizes", "large_vocabulary", "narrow", "outliers", "output_scale", "path"]


@dataclass(frozen=True, eq=False)
class Probe:
    name: str
    description: str
    component: str | None  # what a failure points to if the preceding probes pass; None for a whole model
    checkpoint: Checkpoint
    requests: Sequence[Request]
    active_components: frozenset[str] = frozenset()  # all that can make it fail; empty if unknown
    part: str | None = None  # the entry of PARTS that runs it; None for `load`
    isolates_layers: bool = False  # only layer i changes sequence i
    dtypes: tuple[str, ...] = DTYPES
    required_features: frozenset[str] = frozenset()  # beyond those in its config
    kind: Kind = "model"
    role: Role | None = None
    _references: dict[Precision, ReferenceOutput] = field(default_factory=dict, init=False, repr=False)

    @property
    def has_no_optional_features(self) -> bool:
        return not get_optional_features(self.checkpoint.config)

    @property
    def is_required(self) -> bool:
        """Whether every implementation must run it."""
        if self.role == "basic" and self.kind == "model":  # a packed one has the options of the config under test
            return True
        return (
            self.has_no_optional_features
            and self.part != "padded"
            and not self.required_features
            and self.kind != "property"
        )

    @property
    def inactive_components(self) -> set[str]:
        """The components that its zero weights disable."""
        sublayers = {"attention", "ffn"} - self.active_components if self.active_components else set()
        return sublayers | {"rope", "kv_cache"} if "attention" in sublayers else sublayers

    @property
    def call_sequences(self) -> list[CallSequence]:
        return [request for request in self.requests if isinstance(request, CallSequence)]

    def get_row_indices(self) -> np.ndarray:
        """(sequence, position) of each checked row."""
        return np.concatenate([sequence.get_row_indices() for sequence in self.call_sequences])

    def get_axes(self) -> dict[str, np.ndarray]:
        """Each checked row's position, and its head if it has one."""
        request_axes = [request.get_axes() for request in self.requests]
        return {name: np.concatenate([axes[name] for axes in request_axes]) for name in request_axes[0]}

    def compute(self, rounding: Rounding, make_oracle: OracleFactory = create_oracle) -> np.ndarray:
        return compute_reference(self.checkpoint, self.requests, rounding, make_oracle, self.inactive_components)

    def get_reference(self, precision: Precision) -> ReferenceOutput:
        if precision not in self._references:
            self._references[precision] = ReferenceOutput(self.compute, precision)
        return self._references[precision]

    def truncate_tokens(self, length: int) -> "Probe":
        requests = [sequence.truncate_tokens(length) for sequence in self.call_sequences]
        return replace(self, requests=requests) if requests else self

    def adapt_to_limits(self, limits: Limits) -> "Probe":
        whole_batch = self.isolates_layers or self.kind != "model"
        requests = [one for sequence in self.call_sequences for one in sequence.adapt_to_limits(limits, whole_batch)]
        return replace(self, requests=requests) if requests else self

    def get_skip_reason(self, limits: Limits) -> str | None:
        """Why a subject with these limits cannot run this probe."""
        config = self.checkpoint.config
        if missing := sorted((get_features(config) | self.required_features) & set(limits.unsupported)):
            return "it has no cache" if missing[0] == "cache" else f"{missing[0]} is declared unsupported"
        if undeclared := [
            name for name in CAPABILITIES if name in self.required_features and not getattr(limits, name)
        ]:
            return f"LIMITS does not set {undeclared[0]}"
        if "stateless" in self.required_features and limits.stateful_dynamic_rope:
            return "its dynamic scaling is declared to keep state"
        if "large_batch" in self.required_features and limits.max_batch:
            return "LIMITS sets max_batch"
        if "wide_accumulator" in self.required_features and get_precision("float32", limits).accumulator_dtype:
            # Equal terms are rounded in the same direction, so the error grows linearly and no tolerance is useful.
            return "it detects a 16-bit sum of values, which a float16 cache_dtype permits"
        if limits.head_dims and config.head_dim not in limits.head_dims:
            return f"a head size of {config.head_dim} is not among its head_dims"
        if config.rope_type == "dynamic" and any(map(self._has_outdated_keys, self.call_sequences)):
            return "past max_position_embeddings, dynamic scaling may or may not rotate cached keys again"
        if config.rope_type == "longrope" and config.rope_scaling:
            threshold = config.rope_scaling[ORIGINAL_LENGTH]
            crossing = (one for one in self.call_sequences if one.length > threshold)
            if any(self._has_rotated_keys(one, max(s for s, _ in one.spans if s <= threshold)) for one in crossing):
                return "when longrope switches to long_factor, cached keys may or may not be recomputed"
        return None

    def _has_outdated_keys(self, sequence: CallSequence) -> bool:
        is_extended = sequence.length > self.checkpoint.config.max_position_embeddings
        return is_extended and self._has_rotated_keys(sequence, sequence.spans[-1][0])

    def _has_rotated_keys(self, sequence: CallSequence, end: int) -> bool:
        """Whether any token at a position from 1 to `end` - 1 has a nonzero embedding."""
        tokens = np.unique(sequence.tokens[:, 1:end])
        return any(self.checkpoint.read(EMBEDDING, slice(token, token + 1)).any() for token in tokens)

"""Compares activations: each oracle component receives the subject's own input, so no error is inherited."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from llama_impl.checkpoint import Checkpoint
from oracles import Oracle, Positions, Precision, Rounding
from oracles.moe import RoutingRecord
from verify_llama.diagnosis.attribution import Fault
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.diagnosis.search import find_cause
from verify_llama.numerics.reference import OracleFactory, create_oracle
from verify_llama.numerics.tolerance import Comparison, ReferenceOutput
from verify_llama.probes.probe import Probe
from verify_llama.progress import track_progress

LAYER_ACTIVATIONS = {
    "attention_norm": "norm",
    "attention": "attention",
    "middle": "residual",
    "ffn_norm": "norm",
    "ffn": "ffn",
    "output": "residual",
}
ACTIVATION_COMPONENTS = {"embedding": "embedding", **LAYER_ACTIVATIONS, "norm": "norm", "logits": "lm_head"}
SEARCH_TOKEN_COUNT = 64


def list_activation_names(layer_count: int) -> list[str]:
    return [
        "embedding",
        *(f"layers.{i}.{name}" for i in range(layer_count) for name in LAYER_ACTIVATIONS),
        "norm",
        "logits",
    ]


def get_layer_index(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("layers.") else None


def get_activation_kind(name: str) -> str:
    return name.rpartition(".")[2]


class _StopForward(Exception):
    pass


@dataclass(eq=False)
class Segment:
    """The activations from one recorded state of the residual (`input_name`) to the next."""

    tokens: np.ndarray
    trace: Mapping[str, np.ndarray]
    input_name: str | None
    names: list[str]
    outputs_by_seed: dict[int | None, dict[str, np.ndarray]] = field(default_factory=dict)
    routing: RoutingRecord = field(default_factory=RoutingRecord)

    def compute_outputs(self, oracle: Oracle, last: str) -> dict[str, np.ndarray]:
        outputs: dict[str, np.ndarray] = {}

        def get_recorded(name: str) -> np.ndarray:
            return self.trace[name][:, : self.tokens.shape[1]].astype(oracle.rounding.compute_dtype)

        def record_output(name: str, value: np.ndarray) -> np.ndarray:
            if name not in self.trace:
                return value
            outputs[name] = value.reshape(-1, value.shape[-1])
            if name == last:
                raise _StopForward
            return get_recorded(name)

        input_layer = get_layer_index(self.input_name) if self.input_name else None
        positions = Positions.from_chunk_sizes([self.tokens.shape[1]])
        with suppress(_StopForward), np.errstate(all="ignore"):
            x = (
                get_recorded(self.input_name)
                if self.input_name
                else record_output("embedding", oracle.embed(self.tokens))
            )
            for index in range(0 if input_layer is None else input_layer + 1, oracle.config.num_hidden_layers):
                x = oracle.run_layer(index, x, positions, slice(None), record_output)
            oracle.run_head(x, record_output)
        return outputs


@dataclass(frozen=True, eq=False)
class ActivationProbe(Probe):
    segment: Segment | None = None

    def get_axes(self) -> dict[str, np.ndarray]:
        assert self.segment is not None
        return {"position": np.indices(self.segment.tokens.shape)[1].ravel()}

    def get_reference(self, precision: Precision) -> ReferenceOutput:
        assert self.segment is not None
        if precision not in self._references:
            self._references[precision] = ReferenceOutput(self.compute, precision, routing=self.segment.routing)
        return self._references[precision]

    def compute(self, rounding: Rounding, make_oracle: OracleFactory = create_oracle) -> np.ndarray:
        segment, oracle = self.segment, make_oracle(self.checkpoint, rounding)
        assert segment is not None
        if make_oracle is not create_oracle:
            # A fault that replaces a whole layer has no activations inside it.
            undefined = np.full((segment.tokens.size, segment.trace[self.name].shape[-1]), np.nan)
            return segment.compute_outputs(oracle, self.name).get(self.name, undefined)
        if rounding.seed not in segment.outputs_by_seed:  # one pass serves all the activations of a segment
            segment.outputs_by_seed[rounding.seed] = segment.compute_outputs(oracle, segment.names[-1])
        return segment.outputs_by_seed[rounding.seed][self.name]


class ActivationParity:
    """`trace` holds any of `list_activation_names`, each [batch, n, width]."""

    def __init__(
        self, checkpoint: Checkpoint, tokens: np.ndarray, trace: Mapping[str, np.ndarray], precision: Precision
    ) -> None:
        self.checkpoint, self.tokens, self.trace, self.precision = checkpoint, tokens, trace, precision
        self.order = list_activation_names(checkpoint.config.num_hidden_layers)
        self.comparisons: dict[str, Comparison] = {}
        for segment in track_progress(list(self._iter_segments()), "block by block"):
            for name in segment.names:
                self.comparisons[name] = self._build_result(name, segment).comparison
                if self.comparisons[name].problem:  # NaN: no later activation can be compared
                    return
            segment.outputs_by_seed.clear()

    def get_passed_results(self) -> list[ProbeResult]:
        """The activations that were judged and passed. Their references are computed again only on demand."""
        passed = {name for name, one in self.comparisons.items() if not (one.failed or one.ill_conditioned)}
        segments = self._iter_segments()
        return [self._build_result(name, segment) for segment in segments for name in segment.names if name in passed]

    def _iter_segments(self) -> Iterator[Segment]:
        input_name, names = None, []
        for name in filter(self.trace.__contains__, self.order):
            names.append(name)
            if get_activation_kind(name) in ("embedding", "output"):
                yield Segment(self.tokens, self.trace, input_name, names)
                input_name, names = name, []
        if names:
            yield Segment(self.tokens, self.trace, input_name, names)

    def _build_result(self, name: str, segment: Segment) -> ProbeResult:
        actual = self.trace[name][:, : segment.tokens.shape[1]]
        description = "given the subject's own input"
        probe = ActivationProbe(
            name, description, ACTIVATION_COMPONENTS[get_activation_kind(name)], self.checkpoint, [], segment=segment
        )
        return ProbeResult(probe, self.precision, actual.reshape(-1, actual.shape[-1]))

    def _get_candidate_components(self, name: str) -> list[str]:
        """The components between the previous recorded activation and this one."""
        end = self.order.index(name)
        start = next((i + 1 for i in reversed(range(end)) if self.order[i] in self.trace), 0)
        return [ACTIVATION_COMPONENTS[get_activation_kind(other)] for other in self.order[start : end + 1]]

    def find_faults(self) -> list[Fault]:
        """The first wrong activation, and the first of each other component that cannot have inherited its error."""
        failing = [name for name, comparison in self.comparisons.items() if comparison.failed]
        names_by_component: dict[str, list[str]] = {}
        for name in failing:
            earlier = self.order[max(self.order.index(name) - 5, 0) : self.order.index(name)]
            if name == failing[0] or all(other in self.trace for other in earlier):
                names_by_component.setdefault(ACTIVATION_COMPONENTS[get_activation_kind(name)], []).append(name)
        return [self._build_fault(names) for names in names_by_component.values()]

    def _build_fault(self, names: list[str]) -> Fault:
        def build_result(name: str, length: int | None = None) -> ProbeResult:
            segment = next(segment for segment in self._iter_segments() if name in segment.names)
            segment.tokens = self.tokens[:, :length]
            return self._build_result(name, segment)

        first, candidate_components = names[0], self._get_candidate_components(names[0])
        weighted = [
            component for component in candidate_components if component not in ("norm", "residual")
        ] or candidate_components
        component = weighted[0] if len(weighted) == 1 else None
        layer = get_layer_index(first) if max(map(candidate_components.count, ("attention", "ffn"))) <= 1 else None
        if len(set(map(get_layer_index, names))) > 1:
            layer = None  # the fault is not confined to the first layer that shows it
        primary_result, worst = build_result(first), max(names, key=lambda name: self.comparisons[name].ratio)
        search_results = [build_result(name, SEARCH_TOKEN_COUNT) for name in dict.fromkeys([worst, first])]
        search_results = (
            search_results
            if all(one.comparison.ratio > 3 for one in search_results)
            else [build_result(worst), primary_result]
        )
        blocks = {*candidate_components, *["rope"] * ("attention" in candidate_components)}
        if self.checkpoint.config.qk_norm or self.checkpoint.config.output_norms:  # norms inside a sublayer
            blocks.add("norm")
        cause = (
            find_cause(search_results[0], search_results, (), blocks=blocks)
            if len(candidate_components) <= len(LAYER_ACTIVATIONS)
            else None
        )
        cause = cause if cause and not primary_result.compare_with_hypotheses((cause,)).failed else None
        hints = []
        if len(names) > 1:
            hints.append(f"This is the first of {len(names)} wrong stages of that block.")
        if not cause and "attention" in candidate_components:
            hints.append("RoPE is inside this stage too, but no known RoPE fault reproduces it.")
        if not cause and len(candidate_components) > 1:
            hints.append("Stages before it were not recorded, so the fault may be in one of them.")
        return Fault(
            cause.fault.block if cause else component,
            primary_result,
            cause,
            layer,
            [primary_result],
            " ".join(hints) or None,
        )

"""A comparison proves something only if a fault could have failed it.

Before a pass, the oracle is run with each of a fixed list of sentinel faults, on the inputs that the subject received.
Its output is judged as the subject's was. If a sentinel passes every comparison, the verdict is inconclusive.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from llama_impl.config import ORIGINAL_LENGTH
from oracles.frequencies import LENGTH_DEPENDENT_TYPES
from oracles.products import run_together
from oracles.rounding import Rounding, Unrounded32
from verify_llama.diagnosis.catalog import CATALOG
from verify_llama.diagnosis.fault_model import FaultHypothesis
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.numerics.tolerance import ReferenceOutput
from verify_llama.probes.probe import Probe

# A sentinel must exceed the tolerance by this factor, since a subject's own rounding can cancel part of a fault.
MIN_SENTINEL_RATIO = 1.2
PREFIX_LENGTH = 8  # tokens of a real checkpoint's input that are tried first; in float32 they usually suffice
MAX_SHARED_PASS_BYTES = 1 << 28  # of the outputs of the sentinels that share one pass over the weights
ADEQUATE_LENGTH = 1024  # from this length on, more tokens are not suggested


@dataclass(frozen=True)
class Sentinel:
    description: str
    fault_name: str  # in the catalog, which also says on which configs the fault is defined
    value: Any = None
    can_occur: Callable[[Probe], bool] = lambda probe: True

    @property
    def hypothesis(self) -> FaultHypothesis:
        return FaultHypothesis(next(fault for fault in CATALOG if fault.name == self.fault_name), self.value)

    def is_applicable_to(self, probe: Probe) -> bool:
        fault = self.hypothesis.fault
        is_in_scope = probe.kind != "op" or probe.component == fault.block
        return is_in_scope and bool(fault.applies_to(probe.checkpoint.config)) and self.can_occur(probe)


def _get_max_length(probe: Probe) -> int:
    return max((sum(request.chunk_sizes) for request in probe.requests), default=0)


def _has_norm_weights(probe: Probe) -> bool:
    """False for a freshly initialized model, whose norm weights have no effect."""
    return bool(np.ptp(probe.checkpoint.read("model.norm.weight").astype(np.float32)))


def _is_scaling_active(probe: Probe) -> bool:
    config = probe.checkpoint.config
    if config.rope_type == "longrope":  # short_factor may be all ones
        return _is_longrope_switch_visible(probe)
    return config.rope_type != "dynamic" or _get_max_length(probe) > config.max_position_embeddings


def _is_longer_than_window(probe: Probe) -> bool:
    return any(_get_max_length(probe) > (layer.sliding_window or np.inf) for layer in probe.checkpoint.config.layers)


def _is_longrope_switch_visible(probe: Probe) -> bool:
    scaling = probe.checkpoint.config["rope_scaling"]
    return scaling["short_factor"] != scaling["long_factor"] and _get_max_length(probe) > scaling[ORIGINAL_LENGTH]


def _has_cached_calls(probe: Probe) -> bool:
    return any(len(sequence.chunk_sizes) > 1 for sequence in probe.call_sequences)


def _has_multi_token_calls(probe: Probe) -> bool:
    """A call of one token has no later key to mask."""
    return any(size > 1 for request in probe.requests for size in request.chunk_sizes)


def _has_several_heads(probe: Probe) -> bool:
    return probe.checkpoint.config.num_attention_heads > 1


def _has_silu(probe: Probe) -> bool:
    return probe.checkpoint.config.hidden_activation == "silu"


# Ordered by decreasing error, since the verdict names the first one that passes.
LLAMA_SENTINELS = (
    Sentinel("no RoPE", "rope-missing"),
    Sentinel("no causal mask", "mask-missing", can_occur=_has_multi_token_calls),
    Sentinel("cycled KV heads", "gqa-cycled"),
    Sentinel("norm weights ignored", "norm-no-weight", can_occur=_has_norm_weights),
    Sentinel("RoPE positions restarting at 0 in each call", "rope-restart", can_occur=_has_cached_calls),
    Sentinel("the sliding window ignored", "window-ignored", can_occur=_is_longer_than_window),
    Sentinel("rope_theta times 10", "rope-theta-ratio", 10.0),
    Sentinel("rope_scaling ignored", "scaling-ignored", can_occur=_is_scaling_active),
    Sentinel("GELU in place of SiLU", "ffn-gelu", "tanh", _has_silu),
    Sentinel("attention scores times 1.2", "scale-ratio", 1.2),
)
FAMILY_SENTINELS = (
    Sentinel("no 1 added to the norm weights", "norm-offset-missing"),
    Sentinel("no output norms", "output-norms-missing"),
    Sentinel("unscaled embeddings", "embedding-scale-missing"),
    Sentinel("no Q/K norms", "qk-norm-missing"),
    Sentinel("Q/K norms over all heads together", "qk-norm-all-heads", can_occur=_has_several_heads),
    Sentinel("the sliding window in every layer", "window-every-layer", can_occur=_is_longer_than_window),
    Sentinel("rope_local_base_freq ignored", "local-theta-ignored"),
    Sentinel("the wrong channels rotated", "partial-rotary-last"),
    Sentinel("long_factor ignored", "longrope-one-list", "short_factor", _is_longrope_switch_visible),
    Sentinel("SiLU in place of GELU", "ffn-silu"),
    Sentinel("no cap on the logits", "logit-cap-missing"),
    Sentinel("no cap on the scores", "score-cap-missing"),
    Sentinel("norm_topk_prob inverted", "router-normalization"),
)
SENTINELS = LLAMA_SENTINELS + FAMILY_SENTINELS
_outcomes: WeakKeyDictionary[ReferenceOutput, dict[Sentinel, bool]] = WeakKeyDictionary()


def explain_insensitivity(results: Sequence[ProbeResult]) -> str | None:
    """Why these passing results do not justify a pass, or None if they detect every sentinel.

    The model and each op are different code, so the results of one give no credit to another.
    """
    for part in dict.fromkeys(result.probe.part for result in results if result.probe.part != "padded"):
        group = [result for result in results if result.probe.part == part]
        if sentinel := find_passing_sentinel(group):
            subject = f"a PARTS.{part}" if part else "an implementation"
            return f"{subject} with {sentinel.description} would have passed too; use {_list_remedies(group)}"
    return None


def find_passing_sentinel(results: Sequence[ProbeResult], sentinels: Sequence[Sentinel] = SENTINELS) -> Sentinel | None:
    """The first sentinel that can occur in these probes and yet would fail none of their comparisons."""
    # A pass over a real model costs more than any other probe, so it is only made for the sentinels that those miss.
    whole_models = [result for result in results if result.probe.kind == "checkpoint" and result.probe.requests]
    others = [result for result in results if result not in whole_models]
    applicable = (
        sentinel for sentinel in sentinels if any(sentinel.is_applicable_to(result.probe) for result in results)
    )
    undetected: Iterable[Sentinel] = (sentinel for sentinel in applicable if not _is_detected(sentinel, others))
    for result in whole_models:
        # Errors in the first rows, with exact values in the rest, are a lower bound that costs a fraction of a pass.
        for probe in (*_get_prefix(result.probe), result.probe):
            undetected = list(_filter_undetected(list(undetected), result, probe))
    return next(iter(undetected), None)


def _is_detected(sentinel: Sentinel, results: Sequence[ProbeResult]) -> bool:
    hypothesis = sentinel.hypothesis

    def get_rank(result: ProbeResult) -> tuple[bool, bool]:
        """The component's own probes are nearly always enough. RoPE is inside the activations of attention."""
        return result.probe.component != hypothesis.fault.block, result.probe.component != "attention"

    candidates = (result for result in sorted(results, key=get_rank) if result.is_sensitive_to(hypothesis.fault))
    for result in candidates:
        outcomes = _outcomes.setdefault(result.reference, {})
        if sentinel not in outcomes:
            outcomes[sentinel] = _is_out_of_tolerance(result, result.predict_output((hypothesis,)))
        if outcomes[sentinel]:
            return True
    return False


def prefetch_sentinels(results: Sequence[ProbeResult]) -> Iterator[object]:
    """Judge one sentinel at each step. No outcome depends on the subject, so `results` need no outputs."""
    for sentinel in SENTINELS:
        yield any(sentinel.is_applicable_to(result.probe) for result in results) and _is_detected(sentinel, results)


def _is_out_of_tolerance(result: ProbeResult, output: np.ndarray) -> bool:
    return result.probe.get_reference(result.precision).compare_output(output).ratio > MIN_SENTINEL_RATIO


def _get_prefix(probe: Probe) -> list[Probe]:
    """The probe's first PREFIX_LENGTH tokens, if it is much longer and their logits do not depend on the rest."""
    sequences = probe.call_sequences
    is_separable = probe.checkpoint.config.rope_type not in LENGTH_DEPENDENT_TYPES and all(
        sequence.logprobs is None and PREFIX_LENGTH - 1 in sequence.checked_positions for sequence in sequences
    )
    return [probe.truncate_tokens(PREFIX_LENGTH)] if is_separable and _get_max_length(probe) > 2 * PREFIX_LENGTH else []


def _filter_undetected(sentinels: Sequence[Sentinel], result: ProbeResult, probe: Probe) -> Iterator[Sentinel]:
    """Runs `sentinels` on `probe`, which is that of `result` or a prefix of it, in shared passes over the weights."""
    expected = result.probe.get_reference(result.precision).expected
    rows = result.probe.get_row_indices()[:, 1] < _get_max_length(probe)
    predict_output = ProbeResult(probe, result.precision, None).predict_output
    rounding = Rounding() if result.precision.dtype == "float32" else Unrounded32()
    group_size = max(1, MAX_SHARED_PASS_BYTES // (rows.sum() * expected[0].nbytes))
    for start in range(0, len(sentinels), group_size):
        group = sentinels[start : start + group_size]
        outputs = run_together([partial(predict_output, (sentinel.hypothesis,), rounding) for sentinel in group])
        for sentinel, output in zip(group, outputs, strict=True):
            if not rows.all():
                prefix_output, output = output, expected.copy()
                output[rows] = prefix_output
            if not _is_out_of_tolerance(result, output):
                yield sentinel


def _list_remedies(results: Sequence[ProbeResult]) -> str:
    precision, probes = results[0].precision, [result.probe for result in results]
    is_dump = all(probe.checkpoint.format != "arrays" for probe in probes)
    is_helpful = {
        "more tokens, and varied ones" if is_dump else "a larger max_len": (
            is_dump or (probes[0].kind != "op" and max(map(_get_max_length, probes)) < ADEQUATE_LENGTH)
        ),
        "block outputs": is_dump and len(probes) == 1,
        "a finer dtype": precision.dtype != "float32",
        "a finer cache_dtype": precision.cache_dtype,
        "Parts(quantize=...), which gives the oracle the quantized weights": precision.weight_bits,
        "more activation_bits, or a smaller activation_group_size": precision.activation_bits,
        "`check --config`, which probes the family's features": any(
            probe.kind == "checkpoint" and probe.checkpoint.config.family_fields for probe in probes
        ),
        "`check` or `cases`, whose weights are chosen to be sensitive": is_dump,
    }
    return "; or ".join(remedy for remedy in is_helpful if is_helpful[remedy]) or "less restrictive LIMITS"

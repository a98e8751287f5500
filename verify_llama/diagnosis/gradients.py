"""Locates a wrong gradient, names its cause, and tests whether the comparisons could have detected one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from llama_impl.checkpoint.tensors import HEAD
from oracles import Rounding
from oracles.model import parse_layer_index
from verify_llama.contract.gradients import IGNORE_INDEX, OUTPUT, Batch, Outputs
from verify_llama.diagnosis.catalog.gradients import GRADIENT_FAULTS, GradientFault
from verify_llama.numerics.gradients import GradientReference, iter_outputs
from verify_llama.numerics.tolerance import Comparison
from verify_llama.probes.gradients import HEAD_PROBE, ROTATED_PROBE, UNROTATED_PROBE, WHOLE_PROBE, GradientProbe

FINAL_NORM = "model.norm.weight"
# Below this error ratio, a fault that merely resembles the subject's would also fit within the tolerance.
MIN_RATIO_FOR_CAUSE = 2.0
LARGE_RELATIVE_ERROR = 0.1
SINGLE_LABEL_BATCH_COUNT = 16
# Modules in the order of the backward pass. For each: its component, and the one whose input gradient it receives.
_STAGES = {
    ("lm_head",): ("lm_head", "loss"),
    ("norm",): ("norm", "lm_head"),
    ("down_proj",): ("ffn", "residual"),
    ("gate_proj", "up_proj"): ("ffn", "ffn"),
    ("post_attention_layernorm",): ("norm", "ffn"),
    ("o_proj",): ("attention", "residual"),
    ("v_proj",): ("attention", "attention"),
    ("q_proj", "k_proj", "q_norm", "k_norm"): ("attention", "rope"),
    ("input_layernorm",): ("norm", "attention"),
    ("embed_tokens",): ("embedding", "embedding"),
}


@dataclass(frozen=True, eq=False)
class GradientResult:
    probe: GradientProbe
    reference: GradientReference
    actual: Outputs

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        """In the order of the backward pass."""
        return {name: self.reference.compare_output(name, self.actual[name]) for name in self.reference.expected}

    @property
    def wrong_names(self) -> list[str]:
        return [name for name, comparison in self.comparisons.items() if comparison.failed]

    @property
    def worst(self) -> Comparison:
        return max(self.comparisons.values(), key=lambda comparison: comparison.ratio)

    def is_zero(self, name: str) -> bool:
        return (values := self.actual[name]) is None or not values.any()


@dataclass(frozen=True)
class GradientDiagnosis:
    result: GradientResult  # the one that shows the fault best
    block: str | None
    layer: int | None
    direction: str

    @cached_property
    def fault(self) -> GradientFault | None:
        return _find_cause(self.result, self.block, self.direction)

    @property
    def problem(self) -> str:
        result, name = self.result, self.result.wrong_names[0]
        detail = f" ({problem})" if (problem := result.comparisons[name].problem) else ""
        if self.direction == "forward":
            return (
                f"the {'loss' if result.probe.part == 'train' or self.block == 'loss' else 'output'} is wrong{detail}"
            )
        state = "missing" if result.actual[name] is None else "zero" if result.is_zero(name) else "wrong"
        return f"the gradient of {name} is {state}{detail}"

    @property
    def hint(self) -> str:
        names = [name for name in self.result.wrong_names if name != OUTPUT]
        first = f", starting with that of {names[0]}" if names else ""
        return f"Wrong gradients: {len(names)} of {len(self.result.comparisons) - 1}{first}."


def diagnose_gradients(
    results: Sequence[GradientResult], has_wrong_token_losses: Callable[[GradientResult], bool]
) -> GradientDiagnosis:
    """`results` are those of one part, and at least one of them failed."""
    first = next(result for result in results if result.wrong_names)
    wrong_output = next((result for result in results if OUTPUT in result.wrong_names), None)
    if first.probe.part != "train":
        return GradientDiagnosis(
            wrong_output or first, first.probe.component, None, "forward" if wrong_output else "backward"
        )
    # The gradient of an untied head depends on every logit, so it is correct only if the forward pass is.
    is_head_correct = HEAD in first.comparisons and HEAD not in first.wrong_names
    is_forward = wrong_output is not None or (not is_head_correct and has_wrong_token_losses(first))
    return GradientDiagnosis(*_locate_training_fault(results, is_forward), "forward" if is_forward else "backward")


def build_single_label_batches(result: GradientResult) -> list[Batch]:
    """A mean loss can hide a wrong forward pass. Each of these batches has one label: the most probable token."""
    batch, predictions = result.probe.call, result.reference.exact_oracle.saved["logits"].argmax(-1)
    assert isinstance(batch, Batch)
    candidates, batches = np.flatnonzero(batch.position_ids.ravel()), []
    for index in candidates[:: -(-len(candidates) // SINGLE_LABEL_BATCH_COUNT)]:
        labels = np.full_like(batch.labels, IGNORE_INDEX)
        labels.flat[index] = predictions[index - 1]
        batches.append(replace(batch, labels=labels))
    return batches


def _locate_training_fault(
    results: Sequence[GradientResult], is_forward: bool
) -> tuple[GradientResult, str | None, int | None]:
    """The result that shows the fault best, the fault's component, and its layer if it is not in every layer."""
    by_name = {result.probe.name: result for result in results}
    failed = [result for result in results if result.wrong_names]
    result, whole, rotated = failed[0], by_name.get(WHOLE_PROBE), by_name.get(ROTATED_PROBE)
    if result.probe.name == UNROTATED_PROBE and rotated and not rotated.wrong_names:
        return result, "rope", None  # only its theta can be the reason
    if whole and whole.wrong_names and not is_forward:
        # A small error exceeds the tolerance only some modules after its origin.
        large_error_results = (other for other in failed if other.worst.observed > LARGE_RELATIVE_ERROR)
        result = next(large_error_results, whole) if whole.worst.observed < LARGE_RELATIVE_ERROR / 10 else whole
    if is_forward or result.probe.component:
        return result, result.probe.component, None
    return result, *_locate_first_wrong_gradient(result, by_name)


def _locate_first_wrong_gradient(
    result: GradientResult, others: Mapping[str, GradientResult]
) -> tuple[str, int | None]:
    """The component and layer where the wrong gradient starts, in a model whose components are all active.

    If the first wrong gradient is followed by a correct one, only that weight's gradient is wrong. Otherwise the
    gradient that reached it was wrong already. `others` are the other training probes, by name.
    """
    wrong = result.wrong_names
    stages = [(key, set(names)) for key, names in groupby(list(result.comparisons)[1:], _get_stage)]
    index = next(index for index, (_, names) in enumerate(stages) if wrong[0] in names)
    own_component, source = _STAGES[stages[index][0]]
    has_propagated = any(names.intersection(wrong) for _, names in stages[index + 1 : index + 2])
    component = source if has_propagated else own_component
    layer = parse_layer_index(wrong[0]) if ".layers." in wrong[0] else None
    is_last_layer = layer == result.probe.checkpoint.config.num_hidden_layers - 1

    head, unrotated = others.get(HEAD_PROBE), others.get(UNROTATED_PROBE)
    if source == "rope":
        component = "rope" if unrotated and not unrotated.wrong_names else "attention"
    elif component == "residual" and is_last_layer and ".down_proj." in wrong[0]:
        component = "norm"  # only the final norm precedes it
    elif component == "residual" and head and not head.wrong_names:  # there, only the residual carries a gradient
        component, layer = "norm", layer if layer is None or ".o_proj." in wrong[0] else layer + 1
    elif wrong[0] == FINAL_NORM and (result.is_zero(FINAL_NORM) or (head and FINAL_NORM not in head.wrong_names)):
        component = "norm"
    elif wrong[0] == FINAL_NORM and has_propagated and HEAD not in result.comparisons:
        component = "loss"  # a tied head has no gradient of its own, which would separate the two
    return component, None if is_last_layer else layer  # a fault in every layer starts in the last one


def _get_stage(name: str) -> tuple[str, ...]:
    return next(modules for modules in _STAGES if name.split(".")[-2] in modules)


def _find_cause(result: GradientResult, block: str | None, direction: str) -> GradientFault | None:
    """A known fault with which the oracle reproduces the subject's output and every gradient."""
    if result.worst.ratio < MIN_RATIO_FOR_CAUSE:
        return None
    probe, blocks = result.probe, (block, "rope") if block == "attention" else (block,)
    for fault in GRADIENT_FAULTS:
        if (block is None or fault.block in blocks) and fault.direction == direction and fault.is_applicable_to(probe):
            reference = GradientReference(probe.checkpoint, probe.call, result.reference.precision, fault.oracle_class)
            comparisons = (reference.compare_output(name, result.actual[name]) for name in result.comparisons)
            if not any(comparison.failed or comparison.ill_conditioned for comparison in comparisons):
                return fault
    return None


def find_passing_gradient_sentinel(results: Sequence[GradientResult], min_ratio: float) -> GradientFault | None:
    """The first sentinel that can occur in these probes and yet would reach `min_ratio` in none of them."""
    for fault in GRADIENT_FAULTS:
        candidates = [result for result in results if fault.is_sentinel and fault.is_applicable_to(result.probe)]
        candidates.sort(key=lambda result: result.probe.component != fault.block)
        if candidates and not any(_is_detected(fault, result.reference, min_ratio) for result in candidates):
            return fault
    return None


def _is_detected(fault: GradientFault, reference: GradientReference, min_ratio: float) -> bool:
    """Reuses the exact forward pass, and stops at the first wrong gradient, which is usually in the last layer."""
    oracle = fault.oracle_class(reference.checkpoint, Rounding())
    oracle.saved = {} if fault.changes_logits else dict(reference.exact_oracle.saved)
    outputs = iter_outputs(oracle, reference.call)
    with np.errstate(all="ignore"):
        return any(reference.compare_output(name, values).ratio > min_ratio for name, values in outputs)

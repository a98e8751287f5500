"""Known faults of training code. In the lambdas, `o` is the oracle and `B.method(o, ...)` is the correct method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oracles import Positions
from oracles.backward import IGNORE_INDEX
from oracles.backward import BackwardOracle as B
from verify_llama.contract.gradients import Batch
from verify_llama.probes.gradients import GradientProbe


@dataclass(frozen=True, eq=False)
class GradientFault:
    name: str
    block: str
    direction: str  # the pass that is wrong: "forward" or "backward"
    description: str
    fix: str
    method: Callable[..., Any]  # the method of the oracle that it replaces
    replacement: Callable[..., Any]
    can_occur: Callable[[GradientProbe], bool] = lambda probe: True
    is_sentinel: bool = True  # a pass requires that the oracle with this fault would have failed

    @property
    def oracle_class(self) -> type[B]:
        return type(self.name, (B,), {self.method.__name__: self.replacement})

    @property
    def changes_logits(self) -> bool:
        return self.method is B.build_attention_mask

    def is_applicable_to(self, probe: GradientProbe) -> bool:
        return (probe.part == "train" or probe.component == self.block) and self.can_occur(probe)


def _has_ignored_labels(probe: GradientProbe) -> bool:
    """A training step always has one, since the last position predicts nothing."""
    return isinstance(probe.call, Batch) or 0 < np.mean(probe.call.forward.inputs[-1] == IGNORE_INDEX) < 1


def _is_grouped(probe: GradientProbe) -> bool:
    return probe.checkpoint.config.num_key_value_heads < probe.checkpoint.config.num_attention_heads


def _build_row_mask(o: B, queries: Positions, keys: Positions) -> np.ndarray:
    query_slots, key_slots = (queries.call_start + queries.index)[:, None], keys.call_start + keys.index
    length = o.saved["tokens"].shape[1]
    return (key_slots <= query_slots) & (key_slots // length == query_slots // length)


def _select_first_head(o: B, gradient: np.ndarray) -> np.ndarray:
    return o.round_activation(gradient[:, :: gradient.shape[1] // o.config.num_key_value_heads])


def _average_heads(o: B, gradient: np.ndarray) -> np.ndarray:
    return B.backward_repeat_kv(o, gradient) * o.config.num_key_value_heads / gradient.shape[1]


# fmt: off
GRADIENT_FAULTS = (
    GradientFault("variance-detached", "norm", "backward", "the variance is treated as a constant",
                  "subtract x_hat * mean(g * weight * x_hat) before dividing by the RMS",
                  B.backward_variance, lambda o, gradient, normalized: np.zeros_like(gradient)),
    GradientFault("rope-not-inverted", "rope", "backward", "the gradient is rotated forwards",
                  "negate sin in the backward pass", B.backward_rope, B.rope),
    GradientFault("rope-gradient-unrotated", "rope", "backward", "the gradient is not rotated back",
                  "rotate the gradient by the negated angles",
                  B.backward_rope, lambda o, gradient, positions: gradient),
    GradientFault("kv-gradient-not-summed", "attention", "backward",
                  "each KV head receives the gradient of only its first query head",
                  "sum dk and dv over the query heads of each group",
                  B.backward_repeat_kv, _select_first_head, _is_grouped),
    GradientFault("kv-gradient-averaged", "attention", "backward", "dk and dv are averaged over each group",
                  "sum them over the query heads of each group",
                  B.backward_repeat_kv, _average_heads, _is_grouped, is_sentinel=False),
    GradientFault("softmax-mean-missing", "attention", "backward", "the softmax gradient lacks its second term",
                  "use p * (dp - sum(p * dp))",
                  B.backward_softmax, lambda o, gradient, p, mean: B.backward_softmax(o, gradient, p, 0 * mean)),
    GradientFault("silu-derivative-sigmoid", "ffn", "backward", "the derivative of SiLU is taken to be the sigmoid",
                  "use sigmoid(x) * (1 + x * (1 - sigmoid(x)))",
                  B.compute_silu_derivative, lambda o, x, sigmoid: sigmoid),
    GradientFault("tied-gradient-lost", "embedding", "backward", "the tied matrix lacks the head's gradient",
                  "make the head and the embedding one parameter, or add their gradients",
                  B.backward_embed, lambda o, gradient, head_gradient: B.backward_embed(o, gradient, None),
                  lambda probe: probe.checkpoint.config.tie_word_embeddings),
    GradientFault("upstream-gradient-ignored", "loss", "backward", "the upstream gradient of the loss is ignored",
                  "multiply the stored gradient by grad_output", B.backward_cross_entropy,
                  lambda o, gradient, *inputs: B.backward_cross_entropy(o, np.ones_like(gradient), *inputs),
                  lambda probe: probe.part != "train"),
    GradientFault("mean-over-ignored", "loss", "forward", "the loss is averaged over ignored labels too",
                  "divide by the number of labels that are not -100",
                  B.count_labels, lambda o, labels: labels.size, _has_ignored_labels),
    GradientFault("labels-shifted-twice", "loss", "forward", "the labels are shifted twice",
                  "shift once, in the model or in the collator",
                  B.shift_labels, lambda o, labels: B.shift_labels(o, B.shift_labels(o, labels)),
                  lambda probe: probe.part == "train"),
    GradientFault("labels-not-shifted", "loss", "forward", "the labels are not shifted",
                  "compare the logits at position i with the label at i + 1",
                  B.shift_labels, lambda o, labels: labels, lambda probe: probe.part == "train", is_sentinel=False),
    GradientFault("attention-across-documents", "attention", "forward", "tokens attend to earlier packed documents",
                  "mask the keys before the last position id of 0", B.build_attention_mask, _build_row_mask,
                  lambda probe: isinstance(probe.call, Batch) and probe.call.is_packed),
)
# fmt: on

"""Faulty training steps. In the lambdas, `m` is the model and `T.method(m, ...)` is the correct method."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.contract.gradients import IGNORE_INDEX
from verify_llama.selftest.model import build_variant
from verify_llama.selftest.mutants.base import Mutant
from verify_llama.selftest.training_model import EMBEDDING, HEAD, FusedTraining, ReplaceBackward
from verify_llama.selftest.training_model import TrainingModel as T


def backward_fault(
    name: str, component: str, cause: str | None = None, base: type[T] = T, layer: int | None = None, **methods: Any
) -> Mutant:
    return Mutant(name, component, cause, build_variant(name, layer, base, **methods), layer, (), "backward")


def forward_fault(name: str, component: str, cause: str | None = None, **methods: Any) -> Mutant:
    return replace(backward_fault(name, component, cause, **methods), direction="forward")


def map_gradient(x: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """The identity, with `transform` applied to the gradient."""
    return ReplaceBackward.apply(torch.clone, lambda gradient, x: [transform(gradient)], x)


def replace_backward(method: Callable[[T, Tensor], Tensor], backward: Callable[[T, Tensor, Tensor], Tensor]) -> Any:
    """`method`, whose input's gradient is `backward(model, gradient, input)`."""
    return lambda m, x: ReplaceBackward.apply(lambda x: method(m, x), lambda g, x: [backward(m, g, x)], x)


def _normalize_with_detached_variance(m: T, x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.detach().float().square().mean(-1, keepdim=True) + m.get_eps())


def _sum_first_sequence(m: FusedTraining, gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
    backward = FusedTraining.backward_norm
    return backward(m, gradient, x, weight)[0], backward(m, gradient[:1], x[:1], weight)[1]


def _omit_weight_from_input_gradient(m: FusedTraining, gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
    return FusedTraining.backward_norm(m, gradient, x, torch.ones_like(weight))


def _rotate_back(m: T, gradient: Tensor, x: Tensor) -> Tensor:
    return T.rotate(m, gradient.roll(x.shape[-1] // 2, -1)).roll(x.shape[-1] // 2, -1)


def _rotate_back_interleaved(m: T, gradient: Tensor, x: Tensor) -> Tensor:
    halves = gradient.unflatten(-1, (-1, 2)).mT.flatten(-2)
    return _rotate_back(m, halves, x).unflatten(-1, (2, -1)).mT.flatten(-2)


def _scale_query_gradient(m: FusedTraining, *arguments: Tensor) -> Any:
    d_q, d_k, d_v = FusedTraining.backward_attend(m, *arguments)
    return d_q / m.get_scale(), d_k, d_v


def _drop_last_key_tile(m: FusedTraining, *arguments: Tensor) -> Any:
    d_q, d_k, d_v = FusedTraining.backward_attend(m, *arguments)
    if (end := d_k.shape[2] // 128 * 128) > 0:
        d_k[:, :, end:] = d_v[:, :, end:] = 0
    return d_q, d_k, d_v


def _recompute_without_mask(m: FusedTraining, q: Tensor, k: Tensor) -> Tensor:
    return m.compute_scores(q.float(), k.float()).softmax(-1)


def _recompute_across_documents(m: FusedTraining, q: Tensor, k: Tensor) -> Tensor:
    mask = super(T, m).build_mask(k.shape[2])
    return m.compute_scores(q.float(), k.float()).masked_fill(~mask, -torch.inf).softmax(-1)


def _overwrite_repeated_tokens(m: T, tokens: Tensor) -> Tensor:
    def scatter(gradient: Tensor, weight: Tensor) -> Any:
        return [torch.zeros_like(weight).index_put_((tokens,), gradient)]

    return ReplaceBackward.apply(lambda weight: weight[tokens], scatter, m.weights[EMBEDDING])


def _run_layer_without_residual_gradient(m: T, x: Tensor) -> Tensor:
    x = x + m.attention(m.apply_attention_norm(x))
    return x.detach() + m.ffn(m.apply_ffn_norm(x))


def _train_on_ignored_rows(m: T, logits: Tensor, labels: Tensor) -> Tensor:
    losses = T.compute_token_losses(m, logits, labels.clamp(min=0))
    return losses - losses.detach() * (labels == IGNORE_INDEX)


def _average_sequence_means(m: T, logits: Tensor, labels: Tensor) -> Tensor:
    return (m.compute_token_losses(logits, labels).sum(1) / (labels != IGNORE_INDEX).sum(1).clamp(min=1)).mean()


# fmt: off
TRAINING_MUTANTS = {mutant.name: mutant for mutant in (
    backward_fault("norm-variance-detached", "norm", "variance-detached", normalize=_normalize_with_detached_variance),
    backward_fault("norm-variance-detached-in-one-layer", "norm", layer=1, normalize=_normalize_with_detached_variance),
    backward_fault("norm-weight-frozen", "norm",
                   norm=lambda m, x, name: m.normalize(x).to(x.dtype) * m.weights[f"{name}.weight"].detach()),
    backward_fault("norm-without-backward", "norm", norm=lambda m, x, name: T.norm(m, x, name).detach()),
    backward_fault("norm-weight-gradient-of-one-sequence", "norm", base=FusedTraining,
                   backward_norm=_sum_first_sequence),
    backward_fault("norm-input-gradient-without-weight", "norm", base=FusedTraining,
                   backward_norm=_omit_weight_from_input_gradient),
    backward_fault("norm-backward-without-eps", "norm", base=FusedTraining,
                   recompute_inverse_rms=lambda m, x: torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-12)),

    backward_fault("rope-not-inverted", "rope", "rope-not-inverted",
                   rotate=replace_backward(T.rotate, lambda m, gradient, x: T.rotate(m, gradient))),
    backward_fault("rope-gradient-unrotated", "rope", "rope-gradient-unrotated",
                   rotate=replace_backward(T.rotate, lambda m, gradient, x: gradient)),
    backward_fault("rope-backward-interleaved", "rope", rotate=replace_backward(T.rotate, _rotate_back_interleaved)),
    backward_fault("rope-backward-without-yarn-factor", "rope", rotate=replace_backward(
                   T.rotate, lambda m, gradient, x: _rotate_back(m, gradient, x) / m.compute_attention_factor())),

    backward_fault("kv-gradient-not-summed", "attention", "kv-gradient-not-summed", repeat_kv=replace_backward(
                   T.repeat_kv, lambda m, gradient, x: gradient.unflatten(1, (x.shape[1], -1))[:, :, 0])),
    backward_fault("kv-gradient-averaged", "attention", "kv-gradient-averaged", repeat_kv=replace_backward(
                   T.repeat_kv, lambda m, gradient, x: gradient.unflatten(1, (x.shape[1], -1)).mean(2))),
    backward_fault("kv-gradient-of-cycled-heads", "attention", repeat_kv=replace_backward(
                   T.repeat_kv, lambda m, gradient, x: gradient.unflatten(1, (-1, x.shape[1])).sum(1))),
    backward_fault("softmax-mean-missing", "attention", "softmax-mean-missing",
                   softmax=replace_backward(T.softmax, lambda m, gradient, scores: gradient * T.softmax(m, scores))),
    backward_fault("query-gradient-unscaled", "attention", base=FusedTraining, backward_attend=_scale_query_gradient),
    backward_fault("last-key-tile-skipped", "attention", base=FusedTraining, backward_attend=_drop_last_key_tile),
    backward_fault("backward-not-causal", "attention", base=FusedTraining,
                   recompute_probabilities=_recompute_without_mask),
    backward_fault("backward-across-documents", "attention", base=FusedTraining,
                   recompute_probabilities=_recompute_across_documents),
    backward_fault("kv-cache-detached", "attention", update_cache=lambda m, k, v: (k.detach(), v.detach())),

    backward_fault("silu-derivative-sigmoid", "ffn", "silu-derivative-sigmoid",
                   apply_activation=lambda m, gate: gate * gate.detach().sigmoid()),
    backward_fault("gate-overwritten-before-backward", "ffn", apply_activation=replace_backward(
                   T.apply_activation, lambda m, gradient, gate: torch.ops.aten.silu_backward(gradient, F.silu(gate)))),
    backward_fault("up-input-gradient-lost", "ffn",
                   project=lambda m, x, name: T.project(m, x.detach() if name == "mlp.up" else x, name)),
    backward_fault("residual-gradient-lost", "residual", run_layer=_run_layer_without_residual_gradient),

    backward_fault("tied-gradient-lost", "embedding", "tied-gradient-lost",
                   get_tied_head=lambda m: m.weights[EMBEDDING].detach()),
    backward_fault("repeated-tokens-overwritten", "embedding", embed=_overwrite_repeated_tokens),
    backward_fault("padding-index-zero", "embedding", embed=lambda m, ids: F.embedding(ids, m.weights[EMBEDDING], 0)),
    backward_fault("head-gradient-doubled", "lm_head",
                   run_head=lambda m, x: F.linear(x.float(), map_gradient(m.weights[HEAD], lambda g: 2 * g).float())),
    backward_fault("ignored-rows-have-gradients", "loss", compute_token_losses=_train_on_ignored_rows),
    backward_fault("loss-gradient-not-averaged", "loss", compute_loss=lambda m, logits, labels: map_gradient(
                   T.compute_loss(m, logits, labels), lambda gradient: gradient * len(labels))),
    backward_fault("gradients-not-cleared", "loss", clear_gradients=lambda m: None),

    forward_fault("labels-shifted-twice", "loss", "labels-shifted-twice",
                  shift_labels=lambda m, labels: T.shift_labels(m, T.shift_labels(m, labels))),
    forward_fault("labels-not-shifted", "loss", "labels-not-shifted", shift_labels=lambda m, labels: labels),
    forward_fault("labels-shifted-across-sequences", "loss", shift_labels=lambda m, labels: labels.roll(-1)),
    forward_fault("mean-over-ignored", "loss", "mean-over-ignored",
                  compute_loss=lambda m, logits, labels: m.compute_token_losses(logits, labels).mean()),
    forward_fault("mean-of-sequence-means", "loss", compute_loss=_average_sequence_means),
    forward_fault("labels-wrap-at-16-bits", "loss",
                  shift_labels=lambda m, labels: T.shift_labels(m, labels.where(labels < 0, labels % 65536))),
    forward_fault("attention-across-documents", "attention", "attention-across-documents",
                  get_document_ids=lambda m: torch.zeros_like(m.position_ids)),
    forward_fault("documents-split-one-late", "attention",
                  get_document_ids=lambda m: F.pad(T.get_document_ids(m), (1, -1), value=1)),
    forward_fault("training-rope-theta", "rope", get_theta=lambda m: 10 * m.config.rope_theta),
)}
# fmt: on

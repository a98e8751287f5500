"""The selftest's model with a training step, and correct variants of it that round differently."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.contract.case import Case
from verify_llama.contract.gradients import IGNORE_INDEX
from verify_llama.selftest.model import Model, matmul

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LOSS_CHUNK_ROWS = 16


class TrainingModel(Model):
    """The class is `PARTS.train`: `TrainingModel(case)` loads, and calling it is `step`."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.parameters = {name: self.weights[name].requires_grad_() for name in case.checkpoint.shapes}
        if self.config.tie_word_embeddings:
            self.weights[HEAD] = self.get_tied_head()

    def get_tied_head(self) -> Tensor:
        return self.weights[EMBEDDING]

    def __call__(self, *arrays: np.ndarray) -> Any:  # type: ignore[override]
        labels, self.position_ids = (torch.from_numpy(values).to(self.device) for values in arrays[1:])
        self.clear_gradients()
        loss = self.compute_loss(super().__call__(arrays[0], 0), self.shift_labels(labels))
        loss.backward()
        return loss, {name: parameter.grad for name, parameter in self.parameters.items()}

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def get_positions(self) -> Tensor:
        return self.position_ids[:, None].float()

    def compute_angles(self) -> Tensor:
        return self.get_positions()[..., None] * self.compute_inverse_frequencies()

    def get_document_ids(self) -> Tensor:
        return (self.position_ids == 0).cumsum(1)

    def build_mask(self, key_count: int) -> Tensor:
        documents = self.get_document_ids()[:, None]
        return super().build_mask(key_count) & (documents[..., None] == documents[:, :, None])

    def shift_labels(self, labels: Tensor) -> Tensor:
        return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)

    def compute_token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), reduction="none").view_as(labels)

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.compute_token_losses(logits, labels).sum() / (labels != IGNORE_INDEX).sum()


class ReplaceBackward(torch.autograd.Function):
    """`forward(*inputs)`, whose inputs' gradients are `backward(gradient, *inputs)`, as in a fused kernel."""

    @staticmethod
    def forward(context: Any, forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor) -> Tensor:
        context.compute_gradients, context.inputs = backward, [x.detach() for x in inputs]
        return forward(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, None, *context.compute_gradients(gradient, *context.inputs)


class Float32Training(TrainingModel):
    """Master weights and activations in float32; only the gradients are stored in the dtype."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.dtype = torch.float32

    def reset(self) -> None:
        super().reset()
        self.weights = {name: parameter.float() for name, parameter in self.parameters.items()}
        self.weights.setdefault(HEAD, self.weights[EMBEDDING])


class NoUpcastTraining(TrainingModel):
    """The norm, the softmax, SiLU and the loss are composed of elementary operations in the dtype."""

    def normalize(self, x: Tensor) -> Tensor:
        x = x.float() if x.dtype == torch.float16 else x  # the backward pass of rsqrt overflows float16
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.get_eps())

    def softmax(self, scores: Tensor) -> Tensor:
        exponentials = (scores - scores.detach().amax(-1, keepdim=True)).exp()
        return exponentials / exponentials.sum(-1, keepdim=True)

    def apply_activation(self, gate: Tensor) -> Tensor:
        return gate * gate.sigmoid()

    def compute_token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels != IGNORE_INDEX)


class SdpaTraining(TrainingModel):
    """PyTorch's own fused attention and norm."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, self.build_mask(k.shape[2]))

    def norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.get_eps())


class FusedTraining(TrainingModel):
    """Handwritten backward passes that recompute their activations, as flash attention and fused norms do."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ReplaceBackward.apply(super().attend, self.backward_attend, q, k, v)

    def recompute_probabilities(self, q: Tensor, k: Tensor) -> Tensor:
        scores = self.apply_mask(self.compute_scores(q.float(), k.float()))
        return (scores - scores.logsumexp(-1, keepdim=True)).exp()

    def backward_attend(self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        p = self.recompute_probabilities(q, k)
        delta = (gradient.float() * matmul(p.to(v.dtype), v)).sum(-1, keepdim=True)
        d_scores = (p * (gradient.float() @ v.float().mT - delta) * self.get_scale()).to(q.dtype)
        return matmul(d_scores, k), matmul(d_scores.mT, q), matmul(p.to(v.dtype).mT, gradient)

    def norm(self, x: Tensor, name: str) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        return ReplaceBackward.apply(lambda x, w: self.normalize(x).to(x.dtype) * w, self.backward_norm, x, weight)

    def recompute_inverse_rms(self, x: Tensor) -> Tensor:
        return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.get_eps())

    def backward_norm(self, gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
        inverse_rms, scaled = self.recompute_inverse_rms(x), (gradient * weight).float()
        d_x = inverse_rms * (scaled - x * inverse_rms**2 * (scaled * x).mean(-1, keepdim=True))
        return d_x.to(x.dtype), (gradient * (x * inverse_rms).to(x.dtype)).float().sum((0, 1)).to(x.dtype)


class ChunkedLossTraining(TrainingModel):
    """The head and the loss run on a few rows at a time, and the head's gradient accumulates in the dtype."""

    def run_head(self, x: Tensor) -> Tensor:
        return x

    def compute_token_losses(self, x: Tensor, labels: Tensor) -> Tensor:
        chunks = zip(x.flatten(0, 1).split(LOSS_CHUNK_ROWS), labels.flatten().split(LOSS_CHUNK_ROWS), strict=True)
        compute_losses = super().compute_token_losses
        return torch.cat([compute_losses(self.linear(rows, "lm_head"), targets) for rows, targets in chunks])


CORRECT_TRAINING_VARIANTS: dict[str, Any] = {
    "train-llama_impl": "llama_impl",
    "transformers-train-sdpa": "transformers",
    "transformers-train-eager": "transformers:eager",
    "transformers-train-checkpointing": "transformers:checkpointing",
    "train-plain": TrainingModel,
    "train-float32": Float32Training,
    "train-no-upcast": NoUpcastTraining,
    "train-sdpa": SdpaTraining,
    "train-fused": FusedTraining,
    "train-chunked-loss": ChunkedLossTraining,
}

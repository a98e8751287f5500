"""Mutants of RMSNorm."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_mutant


def compute_mean_square(x: Tensor) -> Tensor:
    return x.float().pow(2).mean(-1, keepdim=True)


def normalize_after_rescaling(m: M, x: Tensor) -> Tensor:
    return M.normalize(m, x.float() / x.float().abs().amax(-1, keepdim=True).clamp(min=1))


def fix_eps_of_norm(suffix: str) -> Callable[[M, Tensor, str], Tensor]:
    def norm(m: M, x: Tensor, name: str) -> Tensor:
        eps = 1e-6 if name.endswith(suffix) else m.get_eps()
        return (x.float() * torch.rsqrt(compute_mean_square(x) + eps)).to(x.dtype) * m.weights[f"{name}.weight"]

    return norm


# fmt: off
MUTANTS = [
    build_mutant("eps-fixed-1e-6", "norm", "norm-eps", get_eps=lambda m: 1e-6),
    build_mutant("eps-fixed-1e-5", "norm", "norm-eps", get_eps=lambda m: 1e-5),
    build_mutant("eps-outside-root", "norm", "norm-eps-outside",
        normalize=lambda m, x: x.float() / (compute_mean_square(x).sqrt() + m.get_eps())),
    build_mutant("eps-missing", "norm", None, normalize=lambda m, x: x.float() * compute_mean_square(x).rsqrt()),
    build_mutant("eps-inflated-by-overflow-guard", "norm", None, normalize=normalize_after_rescaling),
    build_mutant("layer-norm", "norm", "norm-centred",
        normalize=lambda m, x: F.layer_norm(x.float(), x.shape[-1:], eps=m.get_eps())),
    build_mutant("squares-in-float16", "norm", "norm-overflow",
        normalize=lambda m, x: x.float() * torch.rsqrt(
            torch.where(x.half().pow(2).isinf(), math.inf, x.float().pow(2)).mean(-1, keepdim=True) + m.get_eps())),
    build_mutant("mean-over-n-minus-1", "norm", "norm-unbiased",
        normalize=lambda m, x:
            x.float() * torch.rsqrt(x.float().pow(2).sum(-1, keepdim=True) / (x.shape[-1] - 1) + m.get_eps())),
    build_mutant("one-plus-weight", "norm", "norm-one-plus",
        norm=lambda m, x, n: (m.normalize(x) * (1 + m.weights[f"{n}.weight"].float())).to(x.dtype)),
    build_mutant("norms-swapped", "norm", "norms-swapped", apply_attention_norm=M.apply_ffn_norm,
        apply_ffn_norm=M.apply_attention_norm),
    build_mutant("final-norm-missing", "norm", "norm-missing",
        norm=lambda m, x, n: x if n == "model.norm" else M.norm(m, x, n)),
    build_mutant("norm-reads-4096-channels", "norm", None,
        normalize=lambda m, x:
            x.float() * torch.rsqrt(x[..., :4096].float().pow(2).sum(-1, keepdim=True) / x.shape[-1] + m.get_eps())),
    build_mutant("eps-wrong-in-layer-2", "norm", "norm-eps", 2, get_eps=lambda m: 1e-6),
    build_mutant("attention-norm-eps-1e-6", "norm", "norm-eps-attention", norm=fix_eps_of_norm("input_layernorm")),
    build_mutant("ffn-norm-eps-1e-6", "norm", "norm-eps-ffn", norm=fix_eps_of_norm("post_attention_layernorm")),
    build_mutant("final-norm-eps-1e-6", "norm", "norm-eps-final", norm=fix_eps_of_norm("model.norm")),
    build_mutant("eps-added-twice", "norm", "norm-eps-ratio", get_eps=lambda m: 2 * M.get_eps(m)),
    build_mutant("eps-added-to-sum", "norm", "norm-eps-in-sum",
        normalize=lambda m, x:
            x.float() * torch.rsqrt((x.float().pow(2).sum(-1, keepdim=True) + m.get_eps()) / x.shape[-1])),
    build_mutant("eps-as-floor", "norm", "norm-eps-floor",
        normalize=lambda m, x: x.float() * compute_mean_square(x).clamp(min=m.get_eps()).rsqrt()),
    build_mutant("variance-for-mean-square", "norm", "norm-variance",
        normalize=lambda m, x: x.float() * torch.rsqrt(x.float().var(-1, correction=0, keepdim=True) + m.get_eps())),
    build_mutant("squares-summed", "norm", "norm-sum",
        normalize=lambda m, x: x.float() * torch.rsqrt(x.float().pow(2).sum(-1, keepdim=True) + m.get_eps())),
    build_mutant("norm-weight-ignored", "norm", "norm-no-weight", norm=lambda m, x, n: m.normalize(x).to(x.dtype)),
    build_mutant("norm-weight-applied-first", "norm", "norm-weight-first",
        norm=lambda m, x, n: m.normalize(x.float() * m.weights[f"{n}.weight"]).to(x.dtype)),
    build_mutant("attention-norm-reused", "norm", "norm-reused", apply_ffn_norm=M.apply_attention_norm),
]
# fmt: on

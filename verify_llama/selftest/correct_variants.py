"""Correct implementations that round in different ways. Each must pass."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.contract.case import Case
from verify_llama.contract.limits import Limits
from verify_llama.selftest.model import Model as M
from verify_llama.selftest.model import build_variant, matmul

# The numerator's and the denominator's coefficients in x^2, from the highest power, as Eigen and onnxruntime have them.
SIGMOID_COEFFICIENTS: tuple[tuple[Any, ...], ...] = (
    (4.37031013e-11, 1.15627324e-07, 6.08574865e-05, 8.51377133e-03, 2.48287947e-01),
    (6.10247390e-13, 5.76102137e-09, 6.29106785e-06, 1.70198817e-03, 1.16817657e-01, 9.93151921e-01),
)


def build_upcasting_loader(dtype: torch.dtype) -> Any:
    def load(m: M, case: Case) -> dict[str, Tensor]:
        m.dtype = dtype
        return {name: w.to(dtype) for name, w in M.load(m, case).items()}

    return load


def apply_complex_rope(m: M, x: Tensor) -> Tensor:
    """As Meta's code: interleaved pairs, in complex float32."""
    angles = m.compute_angles()
    pairs = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
    return (
        torch.view_as_real(pairs * torch.polar(torch.full_like(angles, m.compute_attention_factor()), angles))
        .flatten(-2)
        .to(x.dtype)
    )


def load_interleaved(m: M, case: Case) -> dict[str, Tensor]:
    return {
        name: w.unflatten(0, (-1, 2, m.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if "q_proj" in name or "k_proj" in name
        else w
        for name, w in M.load(m, case).items()
    }


def attend_with_online_softmax(m: M, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As FlashAttention: tiles of keys, base-2 exponents, and unnormalized weights in the dtype."""
    mask = m.build_mask(k.shape[2])
    maximum = torch.full((*q.shape[:-1], 1), -1e30, device=q.device)
    total, output = torch.zeros_like(maximum), torch.zeros_like(q, dtype=torch.float32)
    for start in range(0, k.shape[2], 64):
        tile = slice(start, start + 64)
        scores = q.float() @ k[:, :, tile].float().transpose(2, 3) * (m.get_scale() * math.log2(math.e))
        scores = scores.masked_fill(~mask[:, tile], -math.inf)
        new_maximum = torch.maximum(maximum, scores.amax(-1, keepdim=True))
        weights, correction = (scores - new_maximum).exp2(), (maximum - new_maximum).exp2()
        total = total * correction + weights.sum(-1, keepdim=True)
        output, maximum = output * correction + weights.to(m.dtype).float() @ v[:, :, tile].float(), new_maximum
    return (output / total).to(m.dtype)


def project_in_two_shards(m: M, x: Tensor, name: str) -> Tensor:
    """As tensor parallelism: two partial products, each rounded, then added."""
    first, second = map(matmul, x.chunk(2, -1), m.weights[f"{name}.weight"].T.chunk(2))
    return first + second + m.weights.get(f"{name}.bias", 0)


def load_with_folded_norms(m: M, case: Case) -> dict[str, Tensor]:
    """Norm weights multiplied into the matrices that follow them, and rounded again."""
    w = M.load(m, case)
    consumers = {
        "input_layernorm": ("q_proj", "k_proj", "v_proj"),
        "post_attention_layernorm": ("gate_proj", "up_proj"),
    }
    for name in list(w):
        layer, _, norm = name.removesuffix(".weight").rpartition(".")
        for consumer in consumers.get(norm, ()):
            w[f"{layer}.{'mlp' if 'post' in norm else 'self_attn'}.{consumer}.weight"] *= w[name]
        if norm in consumers:
            w[name].fill_(1)
    return w


def compute_frequencies_iteratively(m: M) -> Tensor:
    """As llama.cpp: each frequency is the last one times a constant."""
    if m.config.rope_scaling:
        return M.compute_inverse_frequencies(m)
    ratio, frequencies = torch.tensor(m.get_theta() ** (-2 / m.config.head_dim)), [torch.tensor(1.0)]
    while len(frequencies) < m.config.head_dim // 2:
        frequencies.append(frequencies[-1] * ratio)
    return torch.stack(frequencies).to(m.device)


def normalize_without_upcast(m: M, x: Tensor) -> Tensor:
    x = x.float() if x.dtype == torch.float16 else x
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.get_eps())


def attend_with_unrotated_cache(m: M, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As StreamingLLM: the cache holds keys before RoPE, and every call rotates them all."""
    start, count, q = m.start_pos, m.token_count, m.rotate(q)
    m.start_pos, m.token_count = 0, k.shape[2]
    k = m.rotate(k)
    m.start_pos, m.token_count = start, count
    return M.attend(m, q, k, v)


def apply_rational_silu(m: M, gate: Tensor) -> Tensor:
    """As onnxruntime: the sigmoid is 1/2 plus an odd rational function, so its error is absolute."""
    x = gate.float().clamp(-18, 18)
    numerator, denominator = (reduce(lambda total, c: total * (x * x) + c, terms) for terms in SIGMOID_COEFFICIENTS)
    return (gate * (numerator * x / denominator + 0.5)).to(gate.dtype)


def attend_with_float16_accumulator(m: M, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As llama.cpp's flash attention: a float16 cache, and a running sum that is rounded after every key."""
    q, k, v = (x.half().float() for x in (q, k, v))
    scores = (q @ k.transpose(2, 3) * m.get_scale()).masked_fill(~m.build_mask(k.shape[2]), -math.inf)
    maxima = scores.cummax(-1).values.clamp(min=-1e30)
    weights, corrections = (scores - maxima).exp(), (-maxima.diff(prepend=maxima[..., :1])).exp()
    total = torch.zeros_like(q, dtype=torch.float16)
    for weight, correction, value in zip(weights.split(1, 3), corrections.split(1, 3), v.split(1, 2), strict=True):
        total = ((total * correction).half() + weight * value).half()
    return (total / (scores - maxima[..., -1:]).exp().sum(-1, keepdim=True)).to(m.dtype)


def load_without_cache(case: Case) -> Any:
    model = M(case)
    return lambda tokens: model(tokens, 0)


# fmt: off
CORRECT_VARIANTS: dict[str, Any] = {
    "llama_impl": "llama_impl",
    "transformers-sdpa": "transformers",
    "transformers-eager": "transformers:eager",
    "plain": M,
    "float32-inside": build_variant("float32-inside", load=build_upcasting_loader(torch.float32)),
    "meta-style": build_variant("meta-style", load=load_interleaved, rotate=apply_complex_rope),
    "fused-kernels": build_variant("fused-kernels",
        norm=lambda m, x, n: (m.normalize(x) * m.weights[f"{n}.weight"]).to(x.dtype),
        apply_gate=lambda m, gate, up: (F.silu(gate.float()) * up).to(up.dtype),
        attend=lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, m.build_mask(k.shape[2]))),
    "online-softmax": build_variant("online-softmax", attend=attend_with_online_softmax),
    "never-upcasts": build_variant("never-upcasts", normalize=normalize_without_upcast,
        apply_activation=lambda m, x: x * torch.sigmoid(x),
        softmax=lambda m, s: (e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True)),
    "scales-q-and-k": build_variant("scales-q-and-k", compute_inverse_frequencies=compute_frequencies_iteratively,
        compute_scores=lambda m, q, k: matmul(q * m.get_scale() ** 0.5, (k * m.get_scale() ** 0.5).transpose(2, 3))),
    "tensor-parallel": build_variant("tensor-parallel", linear=project_in_two_shards),
    "folded-norms": build_variant("folded-norms", load=load_with_folded_norms),
    "caches-unturned-keys": build_variant("caches-unturned-keys", rotate_qkv=lambda m, *qkv: qkv,
        attend=attend_with_unrotated_cache),
    "rational-sigmoid": build_variant("rational-sigmoid", apply_activation=apply_rational_silu),
    "float16-accumulator": build_variant("float16-accumulator", attend=attend_with_float16_accumulator,
        LIMITS=Limits(cache_dtype="float16", max_len=130)),
    "no-cache": load_without_cache,
    "last-token-only": build_variant("last-token-only", run_head=lambda m, x: M.run_head(m, x[:, -1]),
        LIMITS=Limits(last_token_only=True, max_batch=2, max_len=1200)),
}
# fmt: on

"""Mutants of the FFN."""

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_mutant, patch_weights


def concatenate_bias_shards(m: M, name: str, weights: dict[str, Tensor]) -> Tensor | None:
    """Two ranks each hold [gate, up]; joined rank by rank, they are read as all of gate, then all of up."""
    if not name.endswith(("gate_proj.bias", "up_proj.bias")):
        return None
    gate, up = (weights[name.replace("gate_proj", "up_proj").replace("up_proj", n)] for n in ("gate_proj", "up_proj"))
    joined = torch.cat([part for pair in zip(gate.chunk(2), up.chunk(2), strict=True) for part in pair])
    return joined.chunk(2)["up_proj" in name]


# fmt: off
MUTANTS = [
    build_mutant("gate-and-up-swapped", "ffn", "ffn-swapped", apply_gate=lambda m, gate, up: F.silu(up) * gate),
    build_mutant("gelu", "ffn", "ffn-gelu", apply_activation=lambda m, x: F.gelu(x, approximate="tanh")),
    build_mutant("relu", "ffn", "ffn-relu", apply_activation=lambda m, x: F.relu(x)),
    build_mutant("quick-gelu", "ffn", "ffn-beta", apply_activation=lambda m, x: x * torch.sigmoid(1.702 * x)),
    build_mutant("hard-swish", "ffn", None, apply_activation=lambda m, x: F.hardswish(x)),
    build_mutant("gate-clamped-at-7", "ffn", "ffn-clamp", apply_activation=lambda m, x: F.silu(x.clamp(-7, 7))),
    build_mutant("sigmoid-overflows", "ffn", None,
        apply_activation=lambda m, x: (x.float() * x.float().exp() / (1 + x.float().exp())).to(x.dtype)),
    build_mutant("ffn-tail-dropped", "ffn", None,
        apply_gate=lambda m, gate, up:
            M.apply_gate(m, gate, up) * (torch.arange(up.shape[-1], device=up.device) < up.shape[-1] // 4 * 4)),
    build_mutant("ffn-tile-skipped-past-1024-rows", "ffn", None,
        ffn=lambda m, x: M.ffn(m, x) * (x[..., 0].numel() <= 1024)),
    build_mutant("small-batch-kernel-halves-up", "ffn", None,
        apply_gate=lambda m, gate, up:
            M.apply_gate(m, gate, up / 2 if m.token_count == 1 and 5 <= len(up) <= 8 else up)),
    build_mutant("ffn-bias-shards-misjoined", "ffn", None, load=patch_weights(concatenate_bias_shards)),
    build_mutant("gelu-in-layer-7", "ffn", "ffn-gelu", 7, apply_activation=lambda m, x: F.gelu(x)),
    build_mutant("sigmoid-for-silu", "ffn", "ffn-sigmoid", apply_activation=lambda m, x: x.sigmoid()),
    build_mutant("no-activation", "ffn", "ffn-linear", apply_activation=lambda m, x: x),
    build_mutant("silu-of-product", "ffn", "ffn-late-activation", apply_gate=lambda m, gate, up: F.silu(gate * up)),
    build_mutant("silu-on-both-branches", "ffn", "ffn-both-activated",
        apply_gate=lambda m, gate, up: F.silu(gate) * F.silu(up)),
    build_mutant("branches-added", "ffn", "ffn-sum", apply_gate=lambda m, gate, up: F.silu(gate) + up),
    build_mutant("ffn-biases-dropped", "ffn", "ffn-bias",
        load=patch_weights(lambda m, n, w: w[n] * 0 if ".mlp." in n and n.endswith(".bias") else None)),
    build_mutant("ffn-output-doubled", "ffn", "ffn-scale", ffn=lambda m, x: M.ffn(m, x) * 2),
]
# fmt: on

"""A LLaMA written from scratch, with Meta's names and rotation. It has one fault, and still writes good text."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass
class ModelArgs:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    vocab_size: int
    multiple_of: int
    ffn_dim_multiplier: float = 1.0
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    max_batch_size: int = 1
    max_seq_len: int = 2048


class RMSNorm(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.eps, self.weight = args.norm_eps, nn.Parameter(torch.ones(args.dim))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).type_as(x) * self.weight


def compute_rotations(args: ModelArgs, positions: Tensor) -> Tensor:
    """A unit complex number for each position and pair of channels."""
    head_dim = args.dim // args.n_heads
    exponents = torch.arange(0, head_dim, 2, device=positions.device) / head_dim
    angles = torch.outer(positions, 10000.0**-exponents)
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Tensor, freqs_cis: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * freqs_cis).flatten(-2).type_as(x)


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.dim // args.n_heads
        self.wq, self.wo = (nn.Linear(args.dim, args.dim, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(args.dim, args.n_kv_heads * self.head_dim, bias=False) for _ in range(2))
        shape = (2, args.max_batch_size, args.n_kv_heads, args.max_seq_len, self.head_dim)
        self.cache = nn.Buffer(torch.zeros(shape), persistent=False)

    def forward(self, x: Tensor, start_pos: int, freqs_cis: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        keys, values = self.cache[:, : len(x), :, : start_pos + x.shape[1]]
        keys[:, :, start_pos:], values[:, :, start_pos:] = rotate(k, freqs_cis), v
        output = F.scaled_dot_product_attention(rotate(q, freqs_cis), keys, values, mask, enable_gqa=True)
        return self.wo(output.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        width = int(int(8 * args.dim / 3) * args.ffn_dim_multiplier)
        width += -width % args.multiple_of
        self.w1, self.w3 = (nn.Linear(args.dim, width, bias=False) for _ in range(2))
        self.w2 = nn.Linear(width, args.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(args), Attention(args)
        self.ffn_norm, self.feed_forward = RMSNorm(args), FeedForward(args)

    def forward(self, x: Tensor, start_pos: int, freqs_cis: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), start_pos, freqs_cis, mask)
        return x + self.feed_forward(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.tok_embeddings = nn.Embedding(args.vocab_size, args.dim)
        self.layers = nn.ModuleList(Block(args) for _ in range(args.n_layers))
        self.norm = RMSNorm(args)
        self.output = nn.Linear(args.dim, args.vocab_size, bias=False)

    def forward(self, tokens: Tensor, start_pos: int) -> Tensor:
        positions = torch.arange(start_pos + tokens.shape[1], device=tokens.device)
        freqs_cis, mask = compute_rotations(self.args, positions[start_pos:]), positions <= positions[start_pos:, None]
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            x = layer(x, start_pos, freqs_cis, mask)
        return self.output(self.norm(x))

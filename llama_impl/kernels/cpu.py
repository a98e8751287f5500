"""Faster forms of matrix products and attention, mainly for CPUs. They change only the order of summation."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

KEY_BLOCK = 64  # the cache capacity is always a multiple of this
MAX_GEMV_ROWS = 8  # up to this many input rows, multiply-and-sum is faster than a library's matrix product
TILE_COUNT = 4
TILE_ELEMENT_COUNT = 1 << 20  # an upcast weight tile of this size stays in the CPU cache
HAS_ONEDNN_AND_MKL = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


@cache
def has_native_matmul(dtype: torch.dtype) -> bool:
    """Whether this x86 CPU has matrix instructions for `dtype`. Without them, torch multiplies row by row."""
    suffix = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return suffix is None or getattr(torch.ops.mkldnn, f"_is_mkldnn_{suffix}_supported")()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, except that large products on x86 use oneDNN: torch's default, MKL, is slow on AMD CPUs."""
    if (
        x.is_cpu
        and HAS_ONEDNN_AND_MKL
        and weight.numel() >= 1 << 16
        # The oneDNN operator supports no sharding, tracing or autograd.
        and type(x) is Tensor
        and not torch.compiler.is_compiling()
        and not (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad))
    ):
        row_count = x.numel() // x.shape[-1]
        if IS_INTEL and row_count < MAX_GEMV_ROWS:  # MKL is then up to twice as fast
            return F.linear(x, weight, bias)
        # MKL does use AVX2, so on an AVX2 CPU it is slower only for a few rows of a large matrix.
        if x.dtype == torch.float32 and (not ONLY_AVX2 or (row_count < 128 and weight.numel() >= 1 << 19)):
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        if row_count >= MAX_GEMV_ROWS and not has_native_matmul(x.dtype):
            return multiply_upcast(x, weight, bias)
    return F.linear(x, weight, bias)


def multiply_upcast(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A half-precision linear layer computed in float32, which is its accumulation dtype in any case."""
    upcast, y = x.float(), x.new_empty(*x.shape[:-1], len(weight))
    for rows in split_row_tiles(weight):
        y[..., rows] = linear(upcast, weight[rows].float(), None if bias is None else bias[rows].float())
    return y


def split_row_tiles(weight: Tensor) -> list[slice]:
    step = max(1, TILE_ELEMENT_COUNT // weight.shape[1])
    return [slice(start, start + step) for start in range(0, len(weight), step)]


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def multiply_and_reduce(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in float32, as multiply-and-sum, which compiles to one pass over the weight."""
    rows, multiply = (x.float() if x.is_cpu else x).flatten(0, -2), _multiply_elements
    if x.is_cpu and ONLY_AVX2 and weight.dtype == torch.int8 and weight.shape[1] % 4 == 0:
        # For AVX2 the compiler loads integers through the stack, 10 times slower than the same bits as floats.
        rows, weight, multiply = rows.unflatten(1, (-1, 4)).mT, weight.view(torch.float32), _multiply_packed_bytes
    rows = _materialize_tensor(rows)
    # The compiler fuses these sums into one loop. Each weight is then loaded once for all rows, and with a single
    # row each core streams several tiles at once, which raises the memory bandwidth that it reaches.
    tiles = weight.chunk(TILE_COUNT if x.is_cpu and len(rows) == 1 else 1)
    return torch.cat([multiply(tile, row).sum(-1) for row in rows for tile in tiles]).view(*x.shape[:-1], -1)


def _multiply_elements(weight: Tensor, row: Tensor) -> Tensor:
    return weight.float() * row


def _multiply_packed_bytes(weight: Tensor, row: Tensor) -> Tensor:
    """Each float of `weight` [height, width / 4] holds four int8 weights; row[i] multiplies byte i of each."""
    bits = weight.view(torch.int32)
    a, b, c, d = (((bits << (24 - 8 * i)) >> 24).float() * row[i] for i in range(4))
    return a + b + c + d


def _compute_step_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if len(x) > (MAX_GEMV_ROWS if x.is_cpu else 1):
        return F.linear(x, weight, bias)
    y = multiply_and_reduce(x, weight)
    return (y if bias is None else y + bias).to(x.dtype)


def _compute_step_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, is_causal: bool = False) -> Tensor:
    """Attention of a few queries q [B, heads, N, d] over k, v [B, heads, S, d]. A step always has a mask."""
    queries = _materialize_tensor(q.float() * q.shape[-1] ** -0.5)
    scores = (queries[:, :, :, None] * k[:, :, None]).sum(-1)
    probabilities = _materialize_tensor(scores.masked_fill(~mask, -torch.inf).softmax(-1))
    weighted = probabilities[..., None] * v[:, :, None]
    if q.is_cuda:  # a reduction in two stages has more parallelism
        weighted = weighted.unflatten(-2, (-1, KEY_BLOCK)).sum(-2)
    return weighted.sum(-2).to(q.dtype)


def _materialize_tensor(x: Tensor) -> Tensor:
    """Make the compiler store x. It would otherwise recompute x for each row that reads it."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


class StepKernels(torch.overrides.TorchFunctionMode):
    """Replaces torch's linear and attention functions with the forms above while a decode step is traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacements: dict[Any, Any] = {
            F.linear: _compute_step_linear,
            F.scaled_dot_product_attention: _compute_step_attention,
        }
        return replacements.get(func, func)(*args, **kwargs or {})

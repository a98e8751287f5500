"""Triton kernels for one decode step: RMSNorm, projection and attention.

From compute capability 9.0 they use programmatic dependent launch (PDL): a kernel starts while its predecessor is
still running and loads weights or cached keys, so that memory stays busy between kernels. Before `gdc_wait` a
kernel must write nothing, and read nothing that the step writes.
"""

# mypy: disable-error-code="no-untyped-def"
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from llama_impl.kernels.tiles import MAX_SPLITS, select_attention_tile, select_projection_tile


class Matrix(NamedTuple):
    weight: Tensor  # [out_features, in_features], floating point or int8
    scale: Tensor | None = None  # [out_features], for int8
    bias: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class StepState(NamedTuple):
    """The device tensors that attention reads in every layer."""

    slot: Tensor  # [1], the cache index of the new token
    padding: Tensor  # [B]
    cos: Tensor  # [capacity, d/2]
    sin: Tensor
    counters: Tensor  # [B * G] int32, the number of finished splits; zero between launches


@triton.jit
def _prefetch_rows(weight_ptr, rows, row_count, width, PREFETCH_BYTES: tl.constexpr):
    """Start to copy the beginning of each row into the L2 cache. Rows must be 16-byte aligned."""
    ELEMENT_BYTES: tl.constexpr = weight_ptr.dtype.element_ty.primitive_bitwidth // 8
    byte_counts = tl.where(rows < row_count, tl.minimum(width * ELEMENT_BYTES, PREFETCH_BYTES), 0)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [(weight_ptr + rows.to(tl.int64) * width).to(tl.int64), byte_counts], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def norm_kernel(x_ptr, weight_ptr, out_ptr, width, eps, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """RMSNorm of one row."""
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    weight = tl.load(weight_ptr + columns, mask, 0.0).to(tl.float32)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + offsets, x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight, mask)


@triton.jit
def _get_weight_rows(lanes, height, SWIGLU: tl.constexpr):
    """For SwiGLU, adjacent lanes hold a gate row and its up row."""
    return tl.where(lanes < height, lanes // 2 + lanes % 2 * (height // 2), height) if SWIGLU else lanes


@triton.jit(do_not_specialize=["batch_size"])
def projection_kernel(
    x_ptr, norm_ptr, weight_ptr, scale_ptr, bias_ptr, residual_ptr, out_ptr, batch_size, height, width, eps,
    SWIGLU: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE_COUNT: tl.constexpr, PREFETCH_BYTES: tl.constexpr, THREAD_COUNT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """x [batch_size, width] times weight [height, width] transposed. Only BLOCK_B = 1 supports `norm_ptr`."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    lanes = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, columns = _get_weight_rows(lanes, height, SWIGLU), tl.arange(0, BLOCK_K)
    VECTOR: tl.constexpr = 128 // dtype.primitive_bitwidth  # the elements of x in one load
    if BLOCK_B == 1:  # int8 weights get the thread layout of x, so that no value crosses threads
        columns = tl.max_contiguous(columns, VECTOR)
    columns = columns[None, :]
    sequences = tl.program_id(1) * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]
    weight_ptrs, row_mask = weight_ptr + rows[:, None].to(tl.int64) * width + columns, lanes[:, None] < height
    if PDL:
        gdc_launch_dependents()
    if BLOCK_B == 1:
        next_tile = tl.load(weight_ptrs, row_mask & (columns < width), 0, eviction_policy="evict_first")
    if PREFETCH_BYTES:
        threads = tl.arange(0, THREAD_COUNT)
        thread_lanes = tl.where(threads < BLOCK_N, tl.program_id(0) * BLOCK_N + threads, height)
        _prefetch_rows(weight_ptr, _get_weight_rows(thread_lanes, height, SWIGLU), height, width, PREFETCH_BYTES)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr + rows, lanes < height, 0.0).to(tl.float32)
    if PDL:
        gdc_wait()
    out_mask = (sequences < batch_size) & (lanes[None, :] < height)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + sequences * height + lanes[None, :], out_mask, 0.0)

    if BLOCK_B == 1:
        sums, squares = tl.zeros((BLOCK_N, BLOCK_K // VECTOR), tl.float32), tl.zeros((1, BLOCK_K // VECTOR), tl.float32)
        for start in tl.static_range(0, TILE_COUNT * BLOCK_K, BLOCK_K):
            tile, mask = next_tile, start + columns < width
            if start + BLOCK_K < TILE_COUNT * BLOCK_K:
                next_mask = row_mask & (start + BLOCK_K + columns < width)
                next_tile = tl.load(weight_ptrs + start + BLOCK_K, next_mask, 0, eviction_policy="evict_first")
            x = tl.load(x_ptr + start + columns, mask, 0.0).to(tl.float32)
            if norm_ptr is not None:
                squares += tl.sum(tl.reshape(x * x, (1, BLOCK_K // VECTOR, VECTOR)), 2)
                x *= tl.load(norm_ptr + start + columns, mask, 0.0).to(tl.float32)
            sums += tl.sum(tl.reshape(tile.to(dtype).to(tl.float32) * x, (BLOCK_N, BLOCK_K // VECTOR, VECTOR)), 2)
        y = tl.sum(sums, 1)[None, :]
        if norm_ptr is not None:  # the norm's scale is a scalar, so it can follow the product
            y *= tl.rsqrt(tl.sum(squares) / width + eps)
    else:
        y = tl.zeros((BLOCK_B, BLOCK_N), tl.float32)
        for start in range(0, width, BLOCK_K):
            mask = start + columns < width
            tile = tl.load(weight_ptrs + start, row_mask & mask, 0, eviction_policy="evict_first")
            x = tl.load(x_ptr + sequences * width + start + columns, (sequences < batch_size) & mask, 0.0)
            y = tl.dot(x, tl.trans(tile.to(dtype)), y, input_precision="ieee")

    if scale_ptr is not None:
        y *= scale[None, :]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows, lanes < height, 0.0).to(tl.float32)[None, :]
    if residual_ptr is not None:
        y += residual.to(tl.float32)
    if SWIGLU:
        gate, up = tl.split(tl.reshape(y, (BLOCK_B, BLOCK_N // 2, 2)))
        units = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        unit_mask = (sequences < batch_size) & (units < height // 2)
        tl.store(out_ptr + sequences * (height // 2) + units, gate * tl.sigmoid(gate) * up, unit_mask)
    else:
        tl.store(out_ptr + sequences * height + lanes[None, :], y, out_mask)


@triton.jit
def _load_rotated_heads(head_ptrs, mask, norm_ptr, eps, cos, sin, channels, HEAD_DIM: tl.constexpr):
    """Heads [n, BLOCK_D] after the optional per-head RMSNorm and RoPE. `sin` is negated in the first half."""
    partners = tl.where(channels < HEAD_DIM // 2, channels + HEAD_DIM // 2, channels - HEAD_DIM // 2)
    x = tl.load(head_ptrs + channels, mask, 0.0).to(tl.float32)
    partner = tl.load(head_ptrs + partners, mask, 0.0).to(tl.float32)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        x *= scale * tl.load(norm_ptr + channels, channels < HEAD_DIM, 0.0).to(tl.float32)
        partner *= scale * tl.load(norm_ptr + partners, channels < HEAD_DIM, 0.0).to(tl.float32)
    return (x * cos + partner * sin).to(head_ptrs.dtype.element_ty)


@triton.jit(do_not_specialize=["kv_head_count", "group_size", "capacity", "window"])
def attention_kernel(
    qkv_ptr, q_norm_ptr, k_norm_ptr, key_ptr, value_ptr, out_ptr, partial_ptr, statistics_ptr,
    slot_ptr, padding_ptr, cos_ptr, sin_ptr, counter_ptr, kv_head_count, group_size, capacity, window, eps,
    HEAD_DIM: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr,
    MIN_SPAN: tl.constexpr, MAX_SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """RoPE, the cache write and attention for the queries of one KV head, over one split of the cached keys.

    Split 0 also handles the new key. The last split to finish merges the partial results.
    """
    if PDL:
        gdc_launch_dependents()
    group, split = tl.program_id(0), tl.program_id(1)
    sequence, kv_head = group // kv_head_count, group % kv_head_count
    slot = tl.load(slot_ptr).to(tl.int32)
    padding = tl.minimum(tl.load(padding_ptr + sequence).to(tl.int32), slot)  # padding attends to itself
    first_slot = tl.maximum(padding, slot + 1 - window)
    span = tl.maximum(tl.cdiv(tl.cdiv(slot - first_slot, tl.num_programs(1)), BLOCK_S) * BLOCK_S, MIN_SPAN)
    split_count = tl.maximum(tl.cdiv(slot - first_slot, span), 1)
    if split >= split_count:
        return
    begin = first_slot + split * span
    end = tl.minimum(begin + span, slot)

    heads, channels, lanes = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_S)
    channel_mask = channels < HEAD_DIM
    key_ptr += group.to(tl.int64) * capacity * HEAD_DIM
    value_ptr += group.to(tl.int64) * capacity * HEAD_DIM
    offsets = (begin + lanes[:, None]).to(tl.int64) * HEAD_DIM + channels
    next_keys = tl.load(key_ptr + offsets, (begin + lanes[:, None] < end) & channel_mask, 0.0)
    next_values = tl.load(value_ptr + offsets, (begin + lanes[:, None] < end) & channel_mask, 0.0)
    pairs = (slot - padding) * (HEAD_DIM // 2) + channels % (HEAD_DIM // 2)
    cos, sin = tl.load(cos_ptr + pairs), tl.load(sin_ptr + pairs) * tl.where(channels < HEAD_DIM // 2, -1.0, 1.0)
    if PDL:
        gdc_wait()

    qkv_ptr += sequence * kv_head_count * (group_size + 2) * HEAD_DIM
    query_ptrs = qkv_ptr + (kv_head * group_size + heads[:, None]) * HEAD_DIM
    new_key_ptr = qkv_ptr + (kv_head_count * group_size + kv_head) * HEAD_DIM
    head_mask = (heads[:, None] < group_size) & channel_mask
    new_value = tl.load(new_key_ptr + kv_head_count * HEAD_DIM + channels, channel_mask, 0.0)
    new_key = _load_rotated_heads(new_key_ptr, channel_mask, k_norm_ptr, eps, cos, sin, channels, HEAD_DIM)
    queries = _load_rotated_heads(query_ptrs, head_mask, q_norm_ptr, eps, cos, sin, channels, HEAD_DIM)
    if split == 0:
        tl.store(key_ptr + slot.to(tl.int64) * HEAD_DIM + channels, new_key, channel_mask)
        tl.store(value_ptr + slot.to(tl.int64) * HEAD_DIM + channels, new_value, channel_mask)

    # Online softmax, initialized with the new key, whose weight is 0 in all splits but the first.
    maximum = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * HEAD_DIM**-0.5
    total = tl.zeros((BLOCK_G,), tl.float32) + tl.where(split == 0, 1.0, 0.0)
    result = total[:, None] * new_value.to(tl.float32)
    for start in range(begin, end, BLOCK_S):
        keys, values = next_keys, next_values
        next_slots = start + BLOCK_S + lanes[:, None]
        next_offsets, next_mask = next_slots.to(tl.int64) * HEAD_DIM + channels, (next_slots < end) & channel_mask
        next_keys = tl.load(key_ptr + next_offsets, next_mask, 0.0)
        next_values = tl.load(value_ptr + next_offsets, next_mask, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        scores = tl.where(start + lanes[None, :] < end, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        probabilities, rescale = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total, maximum = total * rescale + tl.sum(probabilities, 1), new_maximum
        result = tl.dot(probabilities.to(values.dtype), values, result * rescale[:, None], input_precision="ieee")

    out_rows = group * group_size + heads
    if split_count == 1:
        tl.store(out_ptr + out_rows[:, None] * HEAD_DIM + channels, result / total[:, None], head_mask)
        return
    partial_rows = out_rows * tl.num_programs(1) + split
    tl.store(partial_ptr + partial_rows[:, None] * HEAD_DIM + channels, result, head_mask)
    tl.store(statistics_ptr + 2 * partial_rows, maximum, heads < group_size)
    tl.store(statistics_ptr + 2 * partial_rows + 1, total, heads < group_size)
    tl.debug_barrier()  # the atomic must publish the stores of all threads
    if tl.atomic_add(counter_ptr + group, 1) == split_count - 1:
        tl.store(counter_ptr + group, 0)
        splits = tl.arange(0, MAX_SPLITS)[:, None]
        for out_row in range(group * group_size, (group + 1) * group_size):
            rows, mask = out_row * tl.num_programs(1) + splits, splits < split_count
            maxima = tl.load(statistics_ptr + 2 * rows, mask, float("-inf"), cache_modifier=".cg")
            totals = tl.load(statistics_ptr + 2 * rows + 1, mask, 0.0, cache_modifier=".cg")
            partials = tl.load(partial_ptr + rows * HEAD_DIM + channels, mask & channel_mask, 0.0, cache_modifier=".cg")
            weights = tl.exp(maxima - tl.max(maxima))
            merged = tl.sum(partials * weights, 0)[None, :] / tl.sum(totals * weights)
            tl.store(out_ptr + out_row * HEAD_DIM + channels, merged, channel_mask)


@functools.cache
def supports_dependent_launch(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    dependent_launch = supports_dependent_launch(arguments[0].device)
    kernel[grid](*arguments, PDL=dependent_launch, launch_pdl=dependent_launch, enable_fp_fusion=True, **options)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x, out, width = x.contiguous(), x.new_empty(*x.shape), x.shape[-1]
    block = max(1024, triton.next_power_of_2(width))
    grid, warp_count = (x.numel() // width,), min(block // 256, 16)
    _launch_kernel(norm_kernel, grid, x, norm.weight, out, width, norm.eps, block, num_warps=warp_count)
    return out


def project_rows(
    x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None, swiglu: bool = False
) -> Tensor:
    """residual + matrix(norm(x)) for x [B, in_features]. For `swiglu`, the up rows follow the gate rows."""
    batch_size, (height, width) = len(x), matrix.weight.shape
    if norm and batch_size > 1:  # every program would otherwise normalize the whole batch
        x, norm = rms_norm(x, norm), None
    norm_weight, eps = norm or (None, 0.0)
    out, tile = (
        x.new_empty(batch_size, height // 2 if swiglu else height),
        select_projection_tile(batch_size, matrix.weight),
    )
    block_b = 1 if batch_size == 1 else 16 if batch_size <= 16 else 32
    block_k = tile.columns * 2 // x.itemsize
    tile_count = triton.cdiv(width, block_k) if batch_size == 1 else 0  # only this loop is unrolled
    can_prefetch = supports_dependent_launch(x.device) and width % 16 == 0
    _launch_kernel(
        projection_kernel, (triton.cdiv(height, tile.rows), triton.cdiv(batch_size, block_b)),
        x, norm_weight, *matrix, residual, out, batch_size, height, width, eps,
        swiglu, block_b, tile.rows, block_k, tile_count, tile.prefetch_bytes * can_prefetch, 32 * tile.warp_count,
        num_warps=tile.warp_count, num_stages=tile.stage_count,
    )  # fmt: skip
    return out


def attend_to_cache(
    qkv: Tensor, keys: Tensor, values: Tensor, state: StepState, window: int | None, norms: tuple[Norm, Norm] | None
) -> Tensor:
    """Attention output [B, H * d] for the unrotated qkv [B, (H + 2G) * d]. Also writes the new key and value."""
    batch_size, kv_head_count, capacity, head_dim = keys.shape
    group_count, group_size = batch_size * kv_head_count, qkv.shape[1] // (kv_head_count * head_dim) - 2
    block_g, block_d = (max(16, triton.next_power_of_2(size)) for size in (group_size, head_dim))
    tile = select_attention_tile(head_dim)
    block_s = min(max(tile.key_bytes // (block_d * keys.itemsize), 16), tile.min_span)
    split_count = min(triton.cdiv(tile.program_count, group_count), triton.cdiv(capacity, tile.min_span), MAX_SPLITS)
    out = qkv.new_empty(batch_size, kv_head_count * group_size * head_dim)
    partials, statistics = (
        qkv.new_empty(group_count * group_size, split_count, size, dtype=torch.float32) for size in (head_dim, 2)
    )
    (q_norm, eps), (k_norm, _) = norms or [(None, 0.0)] * 2
    _launch_kernel(
        attention_kernel, (group_count, split_count),
        qkv, q_norm, k_norm, keys, values, out, partials, statistics, *state,
        kv_head_count, group_size, capacity, window or capacity, eps,
        head_dim, block_g, block_d, block_s, tile.min_span, MAX_SPLITS, num_warps=tile.warp_count, num_stages=1,
    )  # fmt: skip
    return out

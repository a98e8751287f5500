"""Launch configurations of the Triton kernels."""

from typing import NamedTuple

import torch
from torch import Tensor


class ProjectionTile(NamedTuple):
    rows: int
    columns: int  # for 16-bit activations
    warp_count: int
    stage_count: int
    prefetch_bytes: int  # of each row, copied to the L2 cache while the previous kernel runs


class AttentionTile(NamedTuple):
    key_bytes: int  # of the keys in one iteration
    min_span: int  # the fewest keys that are worth a split of their own
    warp_count: int
    program_count: int  # the keys are split until the launch has about this many programs


MAX_SPLITS = 32
# By the kind of product, and whether the matrix has more than 4,096 rows.
PROJECTION_TILES = {
    ("gemv", False): ProjectionTile(4, 2048, 8, 1, 0),
    ("gemv", True): ProjectionTile(8, 2048, 8, 1, 0),
    ("narrow_gemv", False): ProjectionTile(4, 2048, 8, 1, 0),
    ("narrow_gemv", True): ProjectionTile(8, 2048, 8, 1, 0),
    ("int8_gemv", False): ProjectionTile(8, 2048, 8, 1, 0),
    ("int8_gemv", True): ProjectionTile(8, 2048, 8, 1, 0),
    ("gemm", False): ProjectionTile(32, 256, 4, 4, 2048),
    ("gemm", True): ProjectionTile(32, 256, 4, 4, 2048),
}
# By whether head_dim is more than 64.
ATTENTION_TILES = {
    False: AttentionTile(16384, 256, 4, 256),
    True: AttentionTile(16384, 256, 4, 256),
}


def select_projection_tile(batch_size: int, weight: Tensor) -> ProjectionTile:
    if weight.is_cpu:  # the interpreter's time is proportional to the number of programs
        return ProjectionTile(128, 128, 4, 1, 0)
    height, width = weight.shape
    gemv_kind = "int8_gemv" if weight.dtype == torch.int8 else "narrow_gemv" if width <= 2048 else "gemv"
    return PROJECTION_TILES[gemv_kind if batch_size == 1 else "gemm", height > 4096]


def select_attention_tile(head_dim: int) -> AttentionTile:
    return ATTENTION_TILES[head_dim > 64]

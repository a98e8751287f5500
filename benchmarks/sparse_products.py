"""Weight products for subjects that run a probe checkpoint on a CPU. Only the order of summation changes.

They skip inputs that are zero and multiply repeated rows once, which is most of the work at a real config.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from llama_impl.kernels import cpu
from verify_llama.selftest import model

MIN_WEIGHT_SIZE = 1 << 16
MAX_CACHED_WEIGHTS = 40


def factor_rows(weight: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For the even and the odd columns: the distinct rows, transposed, and each row's index among them."""
    factors = []
    for half in (weight[:, 0::2].contiguous(), weight[:, 1::2].contiguous()):
        indices = {}
        row_map = np.array([indices.setdefault(row.tobytes(), len(indices)) for row in half.view(torch.uint8).numpy()])
        distinct_rows = half[np.unique(row_map, return_index=True)[1]]
        factors.append((distinct_rows.T.contiguous().float(), torch.from_numpy(row_map)))
    return factors


@contextmanager
def use_sparse_products() -> Iterator[None]:
    cache = {}
    dense_linear, dense_matmul = F.linear, model.matmul

    def is_large(weight: Tensor) -> bool:
        return weight.is_cpu and weight.ndim == 2 and weight.numel() >= MIN_WEIGHT_SIZE

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not is_large(weight):
            return dense_linear(x, weight, bias)
        key = weight.data_ptr(), weight.shape
        if key not in cache:
            if len(cache) == MAX_CACHED_WEIGHTS:
                cache.clear()
            cache[key] = weight, factor_rows(weight.detach())  # the reference keeps the address in use
        rows, parts = x.flatten(0, -2).float(), []
        for parity, (table, row_map) in enumerate(cache[key][1]):
            half = rows[:, parity::2]
            used = half.any(0).nonzero()[:, 0]
            columns = slice(used[0], used[-1] + 1) if len(used) else slice(0)
            parts.append((half[:, columns] @ table[columns], row_map))
        y = x.new_empty(len(rows), len(weight))
        for start in range(0, len(rows), 8):  # the temporaries stay in the CPU cache
            even, odd = (product[start : start + 8].index_select(1, row_map) for product, row_map in parts)
            y[start : start + 8] = even.add_(odd) if bias is None else even.add_(odd).add_(bias)
        return y.unflatten(0, x.shape[:-1])

    def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(a, b.T, bias) if is_large(b) else dense_matmul(a, b, bias)

    with ExitStack() as stack:
        for module in (F, cpu):
            stack.enter_context(patch.object(module, "linear", linear))
        for name, module in list(sys.modules.items()):
            if name.startswith("verify_llama.selftest") and hasattr(module, "matmul"):
                stack.enter_context(patch.object(module, "matmul", matmul))
        yield

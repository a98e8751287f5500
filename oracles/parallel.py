"""Spreads large array operations over as many threads as BLAS is allowed. NumPy releases the GIL in each."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

TILE_ELEMENT_COUNT = 1 << 16  # the temporaries of one tile stay in a core's cache
MIN_PARALLEL_ELEMENT_COUNT = 1 << 18

RunTasks = Callable[[Callable[[Any], None], Sequence[Any]], None]


@cache
def _get_blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def run_tasks(function: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Call `function` on each item, in any order. BLAS has one thread meanwhile, so nested calls are serial."""
    thread_count = min((library["num_threads"] for library in _get_blas().info()), default=os.cpu_count() or 1)
    context = copy_context()  # holds np.errstate
    if thread_count == 1 or len(items) == 1:
        for item in items:
            context.copy().run(function, item)
        return
    with _get_blas().limit(limits=1), ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(lambda item: context.copy().run(function, item), items))


def split_range(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def map_rows(function: Callable[..., np.ndarray], *arrays: np.ndarray, run: RunTasks = run_tasks) -> np.ndarray:
    """`function(*arrays)` for a function that treats axis -2 element-wise and keeps the first array's shape."""
    first = arrays[0]
    if first.size < MIN_PARALLEL_ELEMENT_COUNT or first.ndim < 2:
        return function(*arrays)
    row_count = first.shape[-2]
    first_tile, *tiles = split_range(row_count, max(1, TILE_ELEMENT_COUNT * row_count // first.size))
    first_output = function(*(array[..., first_tile, :] for array in arrays))
    output = np.empty(first.shape, first_output.dtype)
    output[..., first_tile, :] = first_output

    def compute_tile(tile: slice) -> None:
        output[..., tile, :] = function(*(array[..., tile, :] for array in arrays))

    run(compute_tile, tiles)
    return output

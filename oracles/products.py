"""Products with large weight matrices: several oracle runs share one pass over them, on NumPy or on CuPy.

`run_together` makes each run a coroutine that is suspended at every such product. The matrix that comes first in
the model is then read and converted once, and multiplied with the stacked inputs of all runs that wait for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from threading import Lock
from typing import Any

import ml_dtypes
import numpy as np
from greenlet import getcurrent, greenlet

from oracles.parallel import run_tasks
from oracles.rounding import Rounding

_namespace: ContextVar[Any] = ContextVar("namespace", default=np)


@contextmanager
def use_array_namespace(xp: Any) -> Iterator[None]:
    """Compute large products with the array API namespace `xp`, such as `cupy`."""
    token = _namespace.set(xp)
    try:
        yield
    finally:
        _namespace.reset(token)


@dataclass(eq=False)
class _Product:
    x: np.ndarray
    weights: Any
    name: str
    rounding: Rounding
    y: np.ndarray | None = None


class _Run(greenlet):
    """Switches to its parent with the list of products that it waits for."""


def multiply_weight(x: np.ndarray, weights: Any, name: str, rounding: Rounding) -> np.ndarray:
    """x [rows, inputs] times the transpose of the tensor `name`."""
    product = _Product(x, weights, name, rounding)
    while product.y is None:
        _advance([product])
    return product.y


def run_together(functions: Sequence[Callable[[], Any]]) -> list[Any]:
    """The functions' results. One runs at a time, and they are resumed in this order. Calls may be nested."""
    runs = [_Run(function) for function in functions]
    for run in runs:
        run.gr_context = copy_context()
    results: dict[_Run, Any] = {}
    try:
        while True:
            results |= {run: run.switch() for run in runs if not run.dead}
            if not (products := [product for run in runs if not run.dead for product in results[run]]):
                return [results[run] for run in runs]
            _advance(products)
    finally:
        for run in filter(None, runs):  # those that an exception left suspended
            run.throw()


def _advance(products: list[_Product]) -> None:
    """Compute the earliest of `products`, or let an enclosing `run_together` choose among its own too."""
    if isinstance(current := getcurrent(), _Run):
        current.parent.switch(products)
        return
    first = products[0]
    if len(names := {product.name for product in products}) > 1:
        order = [name for name in first.weights.shapes if name in names]  # a tied head is absent, and last
        first = next((product for product in products if [product.name] == order[:1]), first)
    _compute_products([one for one in products if one.weights is first.weights and one.name == first.name])


def _compute_products(products: list[_Product]) -> None:
    xp, weights, name = _namespace.get(), products[0].weights, products[0].name
    row_chunks, stored_dtype = list(weights.iter_row_chunks(name)), weights.read(name, slice(0, 1)).dtype
    # Runs that use the stored values unchanged are stacked by compute dtype; any other rounds its own copy.
    groups: dict[object, list[_Product]] = {}
    duplicates: dict[_Product, _Product] = {}  # runs that a hook gave the same input as an exact run
    for product in products:
        if not product.rounding.is_lossless(stored_dtype):
            groups[product] = [product]
        elif original := next((one for one in groups.get(np.float64, ()) if np.array_equal(one.x, product.x)), None):
            duplicates[product] = original
        else:
            groups.setdefault(product.rounding.compute_dtype, []).append(product)
    inputs, outputs = {}, {}
    for key, group in groups.items():
        x = group[0].x if len(group) == 1 else np.concatenate([product.x for product in group])
        inputs[key] = xp.asarray(x.astype(group[0].rounding.compute_dtype, copy=False))
        outputs[key] = xp.empty((len(x), row_chunks[-1].stop), dtype=inputs[key].dtype)
    lock = Lock()  # a checkpoint's reader is not thread-safe

    def multiply_chunk(rows: slice) -> None:
        with lock:
            stored = weights.read(name, rows)
        shared = None
        for key, x in inputs.items():
            if isinstance(key, _Product):
                w = xp.asarray(key.rounding.round_weight(stored))
            else:
                w = shared = _upload_weight(stored, xp) if shared is None else shared
            outputs[key][:, rows] = x @ w.astype(x.dtype, copy=False).T

    if xp is np and all(product.rounding.has_deterministic_weights for product in products):
        run_tasks(multiply_chunk, row_chunks)
    else:
        for rows in row_chunks:
            multiply_chunk(rows)
    for key, group in groups.items():
        y = outputs[key] if xp is np else xp.asnumpy(outputs[key])
        for product, part in zip(group, np.split(y, np.cumsum([len(one.x) for one in group])[:-1]), strict=True):
            product.y = part
    for product, original in duplicates.items():
        product.y = np.array(original.y, product.rounding.compute_dtype)


def _upload_weight(stored: np.ndarray, xp: Any) -> Any:
    """The values in `xp`'s memory, as float32 or wider."""
    if stored.dtype == ml_dtypes.bfloat16:  # the upper half of a float32; not every namespace has the dtype
        bits = xp.asarray(stored.view(np.uint16)).astype(xp.uint32)
        bits <<= 16
        return bits.view(xp.float32)
    return xp.asarray(stored).astype(np.promote_types(stored.dtype, np.float32), copy=False)

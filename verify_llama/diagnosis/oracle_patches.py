"""Replacements for oracle methods that the faults of several components share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from oracles import Oracle, Positions
from verify_llama.diagnosis.fault_model import Methods

# Values to try for table sizes and for off-by-one faults.
POWERS_OF_TWO = tuple(2**power for power in range(3, 14))
OFFSETS = (1, -1, 2, -2)


def patch_result(method: str, transform: Callable[[Any, Any], Any]) -> Methods:
    """`method` returns `transform(its result, the fault's value)`."""
    return {method: lambda o, original, v, *arguments: transform(original(*arguments), v)}


def remap_weights(names: dict[str, str]) -> Methods:
    """Tensor names are rewritten by the substring pairs in `names`."""

    def read_weight(o: Oracle, original: Any, v: None, name: str, *rows: Any) -> np.ndarray:
        old = next((old for old in names if old in name), None)
        return original(name.replace(old, names[old]) if old else name, *rows)

    return {"read_weight": read_weight}


def swap_weights(first: str, second: str) -> Methods:
    return remap_weights({first: second, second: first})


def patch_weight(suffix: str | tuple[str, ...], transform: Callable[[Oracle, np.ndarray], np.ndarray]) -> Methods:
    """Tensors whose names end in `suffix` are read as `transform(oracle, tensor)`."""

    def read_weight(o: Oracle, original: Any, v: None, name: str, rows: slice = slice(None)) -> np.ndarray:
        return transform(o, original(name))[rows] if name.endswith(suffix) else original(name, rows)

    return {"read_weight": read_weight}


def patch_mask(transform: Callable[[np.ndarray, Positions, np.ndarray, Any], np.ndarray]) -> Methods:
    """The mask is `transform(correct mask, queries as a column, key positions, value)`, up to each call's end."""

    def build_mask(o: Oracle, original: Any, v: Any, queries: Positions, keys: Positions) -> np.ndarray:
        column = queries[:, None]
        return transform(original(queries, keys), column, keys.index, v) & (keys.index < column.call_end)

    return {"build_attention_mask": build_mask}


def patch_positions(transform: Callable[[Positions, Any], np.ndarray]) -> Methods:
    return {"compute_angles": lambda o, original, v, p: original(replace(p, index=transform(p, v)))}


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))

"""Compares the tensors of two checkpoints, and names the conversion fault behind a difference."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.base import is_all_finite
from llama_impl.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    convert_half_split_to_interleaved,
    convert_interleaved_to_half_split,
    is_rotated,
)
from llama_impl.errors import InputError
from verify_llama.offline.checkpoint_diff.rounding import Match, find_narrowest_dtype, match_values
from verify_llama.progress import track_progress
from verify_llama.report.model import Check, Finding, Report, to_json_float

COMPONENT_BY_SUBSTRING = {
    "norm": "norm",
    **dict.fromkeys(("rope", "position"), "rope"),
    **dict.fromkeys(("attn", "attention", "heads", "head_dim", "window"), "attention"),
    **dict.fromkeys(("mlp", "intermediate"), "ffn"),
    **dict.fromkeys(("lm_head", "tie_"), "lm_head"),
    **dict.fromkeys(("embed", "vocab"), "embedding"),
}
AWQ_RESCALING = "AWQ rescales channels between a layer's tensors, so they cannot be compared one by one"


@dataclass(frozen=True)
class Difference:
    cause_id: str
    message: str
    component: str | None = None
    hint: str | None = None


def compare_tensors(report: Report, first: Checkpoint, second: Checkpoint, command: str, allow_rounding: bool) -> None:
    first_shapes, second_shapes = ({HEAD: side.shapes[EMBEDDING], **side.shapes} for side in (first, second))
    names = [name for name in dict.fromkeys([*first.shapes, HEAD]) if first_shapes[name] == second_shapes.get(name)]
    if unmatched_names := (first_shapes.keys() | second_shapes.keys()) - set(names):
        report.skip(f"{len(unmatched_names)} tensors", "the configs give them different shapes, or only one has them")
    comparer = TensorComparer(first, second)
    matches = {name: comparer.match(name) for name in track_progress(names, "comparing")}
    different_names = [name for name in names if matches[name] == Match.DIFFERENT]
    differences = {name: comparer.explain(name, different_names) for name in different_names}
    awq_sides = [any(q and q.scheme == "awq" for q in map(side.get_quantization, names)) for side in (first, second)]
    rescaled_names = [name for name in differences if differences[name].cause_id == "values" and ".layers." in name]
    if allow_rounding and sum(awq_sides) == 1 and rescaled_names:
        report.skip(f"{len(rescaled_names)} tensors", AWQ_RESCALING)
        report.inconclusive = AWQ_RESCALING
        for name in rescaled_names:
            del matches[name], differences[name]
    rounded_names = [name for name, match in matches.items() if match in (Match.ROUNDED, Match.WITHIN_ERROR)]
    if rounded_names and not allow_rounding:
        dtypes = (
            ", ".join(sorted({_describe_dtype(side, name) for name in rounded_names})) for side in (first, second)
        )
        message = "tensors differ only by rounding: {} in the first and {} in the second".format(*dtypes)
        hint = "With --allow-rounding, this does not count as a difference."
        differences |= dict.fromkeys(rounded_names, Difference("rounding", message, hint=hint))
    if count := sum(match == Match.WITHIN_ERROR for match in matches.values()):
        reason = "their quantizer may choose values jointly, so it need not preserve their order"
        report.skip(f"changes below the quantization error in {count} tensors", reason)
    report.checks += [Check(name, get_component(name) or "", "", name not in differences, None) for name in matches]
    for difference in dict.fromkeys(differences.values()):
        affected_names = [name for name in differences if differences[name] == difference]
        report.findings.append(_build_finding(difference, affected_names, comparer, command))


def get_component(name: str) -> str | None:
    return next((component for substring, component in COMPONENT_BY_SUBSTRING.items() if substring in name), None)


def _describe_dtype(checkpoint: Checkpoint, name: str) -> str:
    if quantization := checkpoint.get_quantization(name):
        return quantization.scheme
    values = checkpoint.read(name, next(checkpoint.iter_row_chunks(name)))
    narrowest_dtype = find_narrowest_dtype(values) if values.dtype == np.float32 else values.dtype.name
    return narrowest_dtype if narrowest_dtype == values.dtype.name else f"{narrowest_dtype} stored as float32"


def _build_finding(difference: Difference, names: list[str], comparer: "TensorComparer", command: str) -> Finding:
    layers = {int(match[1]) if (match := re.search(r"layers\.(\d+)", name)) else None for name in names}
    stored_names = dict.fromkeys(side.get_stored_name(names[0]) for side in (comparer.first, comparer.second))
    return Finding(
        difference.component,
        layers.pop() if len(layers) == 1 else None,
        difference.message,
        to_json_float(comparer.compute_relative_error(names[0])),
        None,
        command,
        " / ".join(stored_names),
        f"and {len(names) - 1} more" if len(names) > 1 else "",
        cause_id=difference.cause_id,
        hint=difference.hint,
        shown_by=names,
    )


@dataclass(frozen=True)
class TensorComparer:
    first: Checkpoint
    second: Checkpoint

    def match(self, name: str, source_name: str | None = None) -> Match:
        """Compare the second's tensor `name` with the first's `source_name`, which defaults to `name`."""
        source_name, result = source_name or name, Match.EQUAL
        quantizations = self.first.get_quantization(source_name), self.second.get_quantization(name)
        # GGUF stores 1 + weight, which loses the low bits of a small weight.
        has_offset = self.first.config.norm_unit_offset and name.endswith("norm.weight")
        for x, y in self._iter_chunk_pairs(name, source_name):
            if has_offset and np.array_equal(x.astype(np.float32) + 1, y.astype(np.float32) + 1):
                continue
            result = min(result, match_values(x, y, quantizations))
            if result == Match.DIFFERENT:
                break
        return result

    def compute_relative_error(self, name: str) -> float:
        squares = [
            [np.square(x.astype(np.float64) - y.astype(np.float64)).sum(), np.square(x.astype(np.float64)).sum()]
            for x, y in self._iter_chunk_pairs(name, name)
        ]
        squared_error, energy = np.sum(squares, axis=0)
        return float(np.sqrt(squared_error / energy)) if energy else np.inf

    def explain(self, name: str, different_names: list[str]) -> Difference:
        role, component, shapes = _get_role(name), get_component(name), self.first.shapes
        shape = shapes.get(name, shapes[EMBEDDING])
        for other in dict.fromkeys([*different_names, *shapes]):
            if other != name and shapes.get(other, shapes[EMBEDDING]) == shape and self._is_copy(name, other):
                is_same_layer = other.split(".")[:3] == name.split(".")[:3] or "layers" not in name
                scope = "" if is_same_layer else " across layers"
                if other in different_names and self._is_copy(other, name):
                    roles = " and ".join(sorted({role, _get_role(other)}))
                    return Difference("swapped", f"{roles} tensors are swapped{scope}", component)
                return Difference("copied", f"the second's {role} is the first's {_get_role(other)}{scope}", component)
        quantizations = self.first.get_quantization(name), self.second.get_quantization(name)
        if name not in (EMBEDDING, HEAD):  # the others are small enough to read whole
            x, y = self.first.read(name), self.second.read(name)
            for difference, rearrange in self._iter_rearrangements(name, x, y):
                if match_values(rearrange(x), y, quantizations) != Match.DIFFERENT:
                    return difference
        hint = "The quantized tensor was made from other values, as when a fine-tune was not merged."
        return Difference("values", f"{role} has other values", component, hint if any(quantizations) else None)

    def _iter_chunk_pairs(self, name: str, source_name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows in self.second.iter_row_chunks(name):
            yield _read_finite(self.first, source_name, rows), _read_finite(self.second, name, rows)

    def _is_copy(self, name: str, source_name: str) -> bool:
        x, y = (side.read(key, slice(1)).astype("f4") for side, key in ((self.first, source_name), (self.second, name)))
        # The first row rules out most pairs without reading them.
        return bool(np.abs(x - y).max() <= np.abs(x).max() / 4) and self.match(name, source_name) != Match.DIFFERENT

    def _iter_rearrangements(
        self, name: str, x: np.ndarray, y: np.ndarray
    ) -> Iterator[tuple[Difference, Callable[[np.ndarray], np.ndarray]]]:
        config, role, component, shape = self.first.config, _get_role(name), get_component(name), x.shape
        head_dim = config.head_dim
        permutations = [
            partial(convert, head_dim=head_dim)
            for convert in (convert_half_split_to_interleaved, convert_interleaved_to_half_split)
        ]
        if is_rotated(name):
            difference = Difference("permutation", "the Q/K permutation is missing, or was applied twice", "rope")
            yield from ((difference, permute) for permute in permutations)
            difference = Difference("permutation-heads", "the Q/K permutation used the wrong number of heads", "rope")
            query_heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
            for head_count in {query_heads, kv_heads, query_heads // kv_heads}:
                if shape[0] % (2 * head_count) == 0:
                    yield difference, partial(_permute_twice, first_dim=head_dim, second_dim=shape[0] // head_count)
                    yield difference, partial(_permute_twice, first_dim=shape[0] // head_count, second_dim=head_dim)
        elif ".v_proj." in name:
            difference = Difference("permutation-values", "v_proj was permuted, but only Q and K should be", component)
            yield from ((difference, permute) for permute in permutations)
        if len(shape) == 2:
            yield Difference("transposed", f"{role} is transposed", component), lambda values: values.T.reshape(shape)
        for axis in range(len(shape)):
            message = f"{role} has the same {('rows', 'columns')[axis]} in another order, as when shards are misjoined"
            yield (
                Difference("reordered", message, component),
                partial(np.take, indices=_find_order(x, y, axis), axis=axis),
            )


def _read_finite(checkpoint: Checkpoint, name: str, rows: slice) -> np.ndarray:
    values = checkpoint.read(name, rows)
    if not is_all_finite(values):
        raise InputError(f"{checkpoint.describe_location(name)} holds NaN or infinity")
    return values


def _find_order(x: np.ndarray, y: np.ndarray, axis: int) -> np.ndarray:
    """The indices along `axis` that put the sums of `x` in the order of those of `y`."""
    matrices = (np.ascontiguousarray(np.moveaxis(values, axis, 0), np.float32) for values in (x, y))
    x_sums, y_sums = (matrix.reshape(len(matrix), -1).sum(-1, dtype=np.float64) for matrix in matrices)
    return np.argsort(x_sums)[np.argsort(np.argsort(y_sums))]


def _permute_twice(rows: np.ndarray, first_dim: int, second_dim: int) -> np.ndarray:
    """Convert to the interleaved order with head size `first_dim`, and back with `second_dim`."""
    return convert_interleaved_to_half_split(convert_half_split_to_interleaved(rows, first_dim), second_dim)


def _get_role(name: str) -> str:
    return name.split(".")[-2] + (" bias" if name.endswith("bias") else "")

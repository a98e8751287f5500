"""Threads, shared passes and array namespaces change how the oracle runs, and never what it computes."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from llama_impl.checkpoint import ArrayCheckpoint, build_config
from llama_impl.checkpoint.tensors import get_tensor_shapes
from oracles import Oracle, Precision, Rounding
from oracles.products import run_together, use_array_namespace
from oracles.rounding import Emulated
from verify_llama.numerics.tolerance import ReferenceOutput

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 70}
TOKENS = np.random.default_rng(0).integers(0, 70, (2, 30))
ROUNDINGS = [
    Rounding,
    partial(Emulated, Precision("bfloat16"), 0),
    partial(Emulated, Precision("float16"), 1),
    partial(Emulated, Precision("float32", weight_bits=8), 2),
]


def build_checkpoint(model_type="llama", dtype="bfloat16"):
    config, rng = build_config(model_type, **SIZES, num_key_value_heads=2), np.random.default_rng(0)
    shapes = get_tensor_shapes(config)
    return ArrayCheckpoint(config, {name: rng.normal(0, 0.3, shape).astype(dtype) for name, shape in shapes.items()})


def compute_logits(checkpoint, rounding):
    return Oracle(checkpoint, rounding).compute_logits(TOKENS)


@pytest.fixture
def small_tiles(monkeypatch):
    """Returns a function after which every array of these tests counts as large."""

    def shrink_tiles():
        monkeypatch.setattr("llama_impl.checkpoint.base.CHUNK_ELEMENT_COUNT", 300)
        monkeypatch.setattr("oracles.parallel.TILE_ELEMENT_COUNT", 500)
        monkeypatch.setattr("oracles.blocks.QUERY_TILE_SIZE", 7)
        for module in ("parallel", "blocks"):
            monkeypatch.setattr(f"oracles.{module}.MIN_PARALLEL_ELEMENT_COUNT", 900)

    return shrink_tiles


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_tiles_preserve_exact_logits(small_tiles, dtype):
    checkpoint = build_checkpoint(dtype=dtype)
    expected = compute_logits(checkpoint, Rounding())
    small_tiles()
    with threadpool_limits(3, "blas"):
        np.testing.assert_allclose(compute_logits(checkpoint, Rounding()), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("create_rounding", ROUNDINGS)
def test_logits_do_not_depend_on_the_thread_count(small_tiles, create_rounding):
    small_tiles()
    with threadpool_limits(1, "blas"):
        expected = compute_logits(build_checkpoint(), create_rounding())
    with threadpool_limits(3, "blas"):
        np.testing.assert_array_equal(compute_logits(build_checkpoint(), create_rounding()), expected)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_nested_runs_read_each_matrix_once(small_tiles, monkeypatch, model_type):
    small_tiles()
    checkpoint, read_counts = build_checkpoint(model_type), Counter()
    build_reference = partial(ReferenceOutput, partial(compute_logits, checkpoint))
    alone, read = build_reference(Precision("bfloat16")), checkpoint.read

    def count_reads(name, rows=slice(None)):
        read_counts[name] += bool(rows.start) and rows.stop == checkpoint.shapes[name][0]  # the last chunk
        return read(name, rows)

    monkeypatch.setattr(checkpoint, "read", count_reads)
    references = run_together([partial(build_reference, Precision(dtype)) for dtype in ("bfloat16", "float16")])
    assert {count for name, count in read_counts.items() if name.endswith(("proj.weight", "head.weight"))} == {1}
    for reference in references:
        np.testing.assert_allclose(reference.expected, alone.expected, rtol=0, atol=1e-13)
    tolerances = [reference.compute_tolerance(1)[-1] for reference in (alone, *references)]
    assert tolerances[1] == pytest.approx(tolerances[0], rel=0.2) and tolerances[2] < tolerances[0] / 4


def test_exception_in_one_run_ends_the_others(small_tiles):
    small_tiles()
    events = []

    def run_until_ended():
        try:
            compute_logits(build_checkpoint(), Rounding())
            events.append("finished")
        finally:
            events.append("ended")

    with pytest.raises(ZeroDivisionError):
        run_together([run_until_ended, lambda: 1 / 0])
    assert events == ["ended"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("create_rounding", ROUNDINGS)
def test_cupy_matches_numpy(small_tiles, create_rounding, dtype):
    cupy = pytest.importorskip("cupy")
    small_tiles()
    checkpoint = build_checkpoint(dtype=dtype)
    expected, on_cpu = (compute_logits(checkpoint, rounding) for rounding in (Rounding(), create_rounding()))
    with use_array_namespace(cupy):
        on_gpu = compute_logits(checkpoint, create_rounding())
    assert np.linalg.norm(on_gpu - expected) == pytest.approx(np.linalg.norm(on_cpu - expected), rel=0.3, abs=1e-12)

"""Each engine's rounding is within the tolerance only because the emulated runs model it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llama_impl import Config
from oracles import Blocks, Positions, Precision
from oracles.rounding import Emulated, round_to_dtype
from verify_llama import Limits, check
from verify_llama.numerics.tolerance import ReferenceOutput, get_precision
from verify_llama.selftest.correct_variants import (
    CORRECT_VARIANTS,
    apply_rational_silu,
    attend_with_float16_accumulator,
)

CONFIG = Config(32, 32, 1, 1, 1, 32, 8)


def compare_output(compute, precision, actual, *inputs):
    def run_oracle(rounding):
        return compute(Blocks(CONFIG, rounding), *(x.astype(rounding.compute_dtype) for x in inputs))

    return ReferenceOutput(run_oracle, precision).compare_output(actual.numpy())


def test_sigmoid_with_an_absolute_error_passes(monkeypatch):
    gates = np.random.default_rng(0).uniform(-14, -7, (50, 64)).astype(np.float32)
    arguments = Blocks.apply_activation, Precision(), apply_rational_silu(None, torch.from_numpy(gates)), gates
    assert not compare_output(*arguments).failed
    monkeypatch.setattr(Emulated, "round_sigmoid", Emulated.round_activation)
    assert compare_output(*arguments).failed


def test_float16_accumulator_passes_only_with_a_declared_float16_cache():
    length = 300
    q, k, v = np.random.default_rng(0).normal(0, 0.5, (3, 1, 1, length, 32)).astype(np.float32)
    mask, positions = torch.ones(length, length, dtype=torch.bool).tril(), Positions.from_chunk_sizes([length])
    model = SimpleNamespace(dtype=torch.float32, get_scale=lambda: 1 / math.sqrt(32), build_mask=lambda count: mask)
    actual = attend_with_float16_accumulator(model, *map(torch.from_numpy, (q, k, v)))

    def is_failure(precision):
        return compare_output(
            lambda blocks, *qkv: blocks.attend(*qkv, positions, positions), precision, actual, q, k, v
        ).failed

    for dtype in ("float32", "float16"):
        assert not is_failure(get_precision(dtype, Limits(cache_dtype="float16")))
    assert is_failure(get_precision("float16", Limits()))
    assert is_failure(Precision("float32", cache_dtype="float16"))


def test_sum_of_equal_values_is_not_checked_with_a_declared_float16_cache():
    subject = CORRECT_VARIANTS["float16-accumulator"]
    declared, undeclared = (
        check(subject, dtype="float16", probe="history-sum", limits=Limits(cache_dtype=cache_dtype, max_len=300))
        for cache_dtype in ("float16", None)
    )
    assert undeclared.findings and not declared.checks and "16-bit sum" in str(declared.not_checked)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("max_exponent", [6, 14, 126])
def test_vectorized_rounding_equals_a_cast(dtype, max_exponent):
    rng = np.random.default_rng(0)
    # With few significant bits, many values are ties.
    x = np.ldexp(rng.integers(-4096, 4096, 50000) / 4096, rng.integers(-140, max_exponent, 50000)).astype(np.float32)
    np.testing.assert_array_equal(round_to_dtype(x, dtype), x.astype(dtype).astype(np.float32))

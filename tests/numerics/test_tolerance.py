import numpy as np
import pytest

from llama_impl.config import DTYPES
from oracles import Precision
from verify_llama.numerics.tolerance import ReferenceOutput

VALUES = np.random.default_rng(0).normal(size=(200, 64))


def build_reference(dtype="bfloat16", values=VALUES):
    return ReferenceOutput(lambda rounding: rounding.round_activation(values), Precision(dtype))


def round_values(dtype):
    return VALUES.astype(dtype).astype(np.float32)


@pytest.mark.parametrize("declared", DTYPES)
@pytest.mark.parametrize("used", DTYPES)
def test_only_rounding_coarser_than_the_declared_dtype_fails(declared, used):
    assert build_reference(declared).compare_output(round_values(used)).failed == (
        Precision(used).unit_roundoff > Precision(declared).unit_roundoff
    )


@pytest.mark.parametrize(
    ("index", "error"), [(np.s_[7, 3], 0.1), (np.s_[7, ::2], 0.03), (np.s_[:, ::2], 0.015), (np.s_[:], 0.1)]
)
def test_error_in_one_value_one_row_or_all_rows_fails(index, error):
    actual = round_values("bfloat16")
    actual[index] += error
    assert build_reference().compare_output(actual).failed


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_value_fails(value):
    actual = round_values("bfloat16")
    actual[3, 4] = value
    assert (
        build_reference().compare_output(actual).failed
        and "1 of 200 rows" in build_reference().compare_output(actual).problem
    )


@pytest.mark.parametrize("actual", [VALUES[:1], VALUES.T, VALUES[None]])
def test_a_wrong_shape_fails_even_if_it_broadcasts(actual):
    assert build_reference().compare_output(actual).failed


def test_ratio_is_scale_invariant():
    assert build_reference(values=VALUES * 1024).compare_output(round_values("bfloat16") * 1024).ratio == pytest.approx(
        build_reference().compare_output(round_values("bfloat16")).ratio
    )


def test_catastrophic_cancellation_is_ill_conditioned():
    reference = ReferenceOutput(lambda rounding: rounding.round_activation(VALUES + 4096) - 4096, Precision("bfloat16"))
    assert reference.compare_output(np.zeros_like(VALUES)).ill_conditioned


def test_values_whose_error_overflows_fail():
    assert build_reference().compare_output(np.sign(VALUES) * 1.7e308).failed

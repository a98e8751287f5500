"""Copy this into your own test suite."""

import pytest

import verify_llama

IMPLEMENTATION = "llama_impl"  # replace with the path of your adapter, or with its `load` function


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_my_llama_conforms(dtype):
    verify_llama.assert_conforms(IMPLEMENTATION, dtype=dtype, require=["cache"])

"""The error that a quantizer may have, on matrices alone."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from oracles.quantization import measure_quantizer_errors, round_to_integers

WEIGHT = np.random.default_rng(0).normal(0, 0.02, (96, 256)).astype(np.float32)


def quantize_groups(bits, round_levels=np.rint, zero_offset=0, transform_scales=lambda scales: scales):
    groups = WEIGHT.reshape(len(WEIGHT), -1, 32)
    scales = np.abs(groups).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)
    return ((round_levels(groups / scales) - zero_offset) * transform_scales(scales)).reshape(WEIGHT.shape)


def list_violations(quantized, bits, original=WEIGHT):
    return [error.statistic for error in measure_quantizer_errors(original, quantized, bits) if error.ratio > 1]


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_one_scale_for_each_group_or_row_conforms(bits):
    assert not list_violations(quantize_groups(bits), bits)
    assert not list_violations(round_to_integers(WEIGHT, bits), bits)


@pytest.mark.parametrize(("scheme", "bits"), [("Q4_0", 4), ("Q4_1", 4), ("MXFP4", 4), ("Q5_1", 5), ("Q8_0", 8)])
@pytest.mark.parametrize("scale", [1, 1e-3])
def test_gguf_schemes_conform_also_with_subnormal_scales(scheme, bits, scale):
    encoding, original = gguf.GGMLQuantizationType[scheme], WEIGHT * np.float32(scale)
    assert not list_violations(gguf.dequantize(gguf.quantize(original, encoding), encoding), bits, original)


def test_float8_conforms_but_six_bits_are_not_eight():
    scale = np.abs(WEIGHT).max() / 448
    assert not list_violations((WEIGHT / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale, 8)
    assert list_violations(quantize_groups(6), 8) == ["row"]


@pytest.mark.parametrize("bits", [4, 8])
def test_faults_are_named_by_their_statistic(bits):
    level_count = 2 ** (bits - 1)
    assert list_violations(quantize_groups(bits, zero_offset=1), bits)[0] == "bias"
    assert list_violations(quantize_groups(bits, np.floor), bits)[0] == "bias"
    wrong_scale = quantize_groups(bits, transform_scales=lambda scales: scales * (level_count - 1) / level_count)
    assert list_violations(wrong_scale, bits)[0] == "gain"
    assert list_violations(quantize_groups(bits, transform_scales=lambda scales: np.roll(scales, 1, 1)), bits)
    wrapped = quantize_groups(bits)
    wrapped.flat[WEIGHT.argmax()] *= -1
    assert "value" in list_violations(wrapped, bits)


def test_zeros_conform_to_no_bit_width():
    assert list_violations(np.zeros_like(WEIGHT), 2) == ["gain"]


def test_activations_keep_zeros_and_use_one_scale_for_each_group():
    x = np.array([[0, 1, 0.3, 127, 1]], np.float32)
    assert round_to_integers(x, 8).tolist() == [[0, 1, 0, 127, 1]]
    assert round_to_integers(x, 8, group_size=3)[0] == pytest.approx([0, 1, 38 / 127, 127, 1], rel=1e-3)
    assert not round_to_integers(0 * x, 8).any()

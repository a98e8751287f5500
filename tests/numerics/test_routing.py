import numpy as np
import pytest

from llama_impl.checkpoint import ArrayCheckpoint, build_config
from llama_impl.checkpoint.tensors import get_tensor_shapes
from oracles import Oracle, Precision
from oracles.moe import compute_routing_margin
from verify_llama.numerics.tolerance import ReferenceOutput

MLP = "model.layers.0.mlp"
TIED_ROW, CLEAR_ROW = 0, 1
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 8}
CONFIG = build_config("mixtral", **SIZES, num_local_experts=4, num_experts_per_tok=2)


def compute_ffn(rounding=None, tie_gap=1e-4, flipped_row=None):
    """The router reads the first four channels. Experts 1 and 2 are `tie_gap` apart in row 0, and 1 elsewhere."""
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 1 / 8, shape) for name, shape in get_tensor_shapes(CONFIG).items()}
    tensors[f"{MLP}.gate.weight"] = np.eye(4, 64)
    x = rng.normal(size=(20, 64))
    x[:, :4], x[TIED_ROW, 2] = [2, 1.5, 0.5, -1], 1.5 - tie_gap
    oracle = Oracle(ArrayCheckpoint(CONFIG, tensors), rounding)
    if flipped_row is not None:
        oracle.select_experts = lambda logits: np.where(np.arange(20)[:, None] == flipped_row, [0, 2], [0, 1])
    return oracle.ffn(x.astype(oracle.rounding.compute_dtype), MLP)


def test_routing_margin():
    logits = np.array([[0.5, 3, -1, 1]])
    assert [compute_routing_margin(logits, top_k)[0] for top_k in (1, 2, 4)] == [2, 0.5, np.inf]


@pytest.mark.parametrize("expected", [None, compute_ffn()])
def test_tie_does_not_widen_the_tolerance(expected):
    with_tie = ReferenceOutput(compute_ffn, Precision("bfloat16"), expected)
    without_tie = ReferenceOutput(lambda rounding: compute_ffn(rounding, tie_gap=1), Precision("bfloat16"))
    np.testing.assert_allclose(with_tie.compute_tolerance(6), without_tie.compute_tolerance(6), rtol=0.25)


@pytest.mark.parametrize(
    ("dtype", "flipped_row", "is_failure"),
    [("bfloat16", TIED_ROW, False), ("bfloat16", CLEAR_ROW, True), ("float32", TIED_ROW, True)],
)
def test_only_a_margin_within_the_tolerance_may_flip(dtype, flipped_row, is_failure):
    comparison = ReferenceOutput(compute_ffn, Precision(dtype)).compare_output(compute_ffn(flipped_row=flipped_row))
    assert comparison.failed == is_failure and not comparison.ill_conditioned


def test_flipped_tie_does_not_hide_an_error_in_another_row():
    actual = compute_ffn(flipped_row=TIED_ROW)
    actual[CLEAR_ROW] *= 1.06
    assert ReferenceOutput(compute_ffn, Precision("bfloat16")).compare_output(actual).failed

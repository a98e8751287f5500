"""Pins the backward oracle to float64 finite differences of the forward oracle."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from llama_impl import Config
from llama_impl.checkpoint import ArrayCheckpoint
from llama_impl.checkpoint.tensors import get_tensor_shapes
from oracles import Oracle, Positions
from oracles.backward import BackwardOracle
from verify_llama.contract.gradients import OUTPUT, BackwardCall, to_rows
from verify_llama.contract.ops import LOSS_SPECS, OP_SPECS, OpCall
from verify_llama.numerics.gradients import iter_outputs
from verify_llama.probes.gradients import build_batch

STEP = 1e-6
OPTIONS = {
    "tie_word_embeddings": True,
    "attention_bias": True,
    "mlp_bias": True,
    "qk_norm": True,
    "sliding_window": 2,
    "rms_norm_eps": 0.3,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
}
SEEDS, OPTION_NAMES = st.integers(0, 2**32), st.sets(st.sampled_from(sorted(OPTIONS)))
KV_HEAD_COUNTS = st.sampled_from([1, 2, 4])


def build_config(kv_head_count, option_names):
    return Config(6, 5, 2, 4, kv_head_count, 4, 7, **{name: OPTIONS[name] for name in option_names})


def assert_directional_derivatives(function, tensors, gradients, rng):
    """Along one random direction for each tensor, the gradient predicts the central difference of `function`."""
    for name, gradient in gradients.items():
        direction = rng.standard_normal(tensors[name].shape)
        after, before = (function(tensors | {name: tensors[name] + step * direction}) for step in (STEP, -STEP))
        expected = (after - before) / (2 * STEP)
        assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-5, abs=1e-6), name


@settings(max_examples=10, deadline=None)
@given(SEEDS, KV_HEAD_COUNTS, OPTION_NAMES, st.integers(2, 5))
@example(0, 2, set(OPTIONS), 4)
def test_training_step(seed, kv_head_count, option_names, document_length):
    rng, config = np.random.default_rng(seed), build_config(kv_head_count, option_names)
    tensors = {name: rng.normal(0, 0.5, shape) for name, shape in get_tensor_shapes(config).items()}
    batch = build_batch(rng.integers(0, 7, (2, 6)), [[document_length, 6 - document_length], [6]], [6, 4])

    def compute_loss(tensors):
        """Each document alone, through the forward oracle and SciPy."""
        oracle, losses = Oracle(ArrayCheckpoint(config, tensors)), []
        for document in batch.split_documents():
            logprobs = log_softmax(oracle.compute_logits(document.tokens)[0], -1)
            losses += [-logprobs[index, label] for index, label in enumerate(document.labels[0, 1:]) if label >= 0]
        return np.mean(losses)

    gradients = dict(iter_outputs(BackwardOracle(ArrayCheckpoint(config, tensors)), batch))
    assert gradients.pop(OUTPUT).item() == pytest.approx(compute_loss(tensors), rel=1e-12)
    assert gradients.keys() == tensors.keys()
    assert_directional_derivatives(compute_loss, tensors, gradients, rng)


@pytest.mark.parametrize("spec", (OP_SPECS | LOSS_SPECS).values(), ids=lambda spec: spec.name)
@settings(max_examples=10, deadline=None)
@given(SEEDS, KV_HEAD_COUNTS, OPTION_NAMES)
def test_op(spec, seed, kv_head_count, option_names):
    rng = np.random.default_rng(seed)
    config = build_config(kv_head_count, option_names - {"mlp_bias", "tie_word_embeddings"})
    tensors = {name: rng.standard_normal(shape) for name, shape in spec.get_shapes(config, 5).items()}
    tensors |= {"labels": np.array([0, -100, 6, 3, 3])}

    def get_inputs(tensors):
        return tuple(tensors[name] for name in spec.input_names if name in tensors)

    def compute_output(tensors):
        oracle = (BackwardOracle if spec.name in LOSS_SPECS else Oracle)(ArrayCheckpoint(config, tensors))
        return spec.compute(oracle, Positions.from_chunk_sizes([5]), *get_inputs(tensors))

    upstream = rng.standard_normal(compute_output(tensors).shape)
    call = BackwardCall(OpCall(spec.name, get_inputs(tensors)), upstream)
    gradients = dict(iter_outputs(BackwardOracle(ArrayCheckpoint(config, tensors)), call))
    np.testing.assert_array_equal(gradients.pop(OUTPUT), to_rows(compute_output(tensors)))
    assert gradients.keys() == tensors.keys() - {"labels"}
    assert_directional_derivatives(lambda values: np.vdot(upstream, compute_output(values)), tensors, gradients, rng)

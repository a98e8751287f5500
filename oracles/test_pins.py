"""Pins the oracle to external references: closed-form values and transformers."""

import math

import numpy as np
import pytest

from llama_impl import Config
from oracles import Blocks, Oracle, Positions, Precision
from oracles.frequencies import compute_attention_factor, compute_inverse_frequencies
from oracles.sampling import compute_token_distribution
from verify_llama.checks.session import open_session
from verify_llama.contract.calls import CallSequence
from verify_llama.probes.fixtures import VARIANTS, build_variant_checkpoint
from verify_llama.probes.probe import Probe
from verify_llama.subjects.executors.in_process import InProcessExecutor


def build_blocks(**options):
    return Blocks(Config(4, 4, 1, 1, 1, 4, 4, **{"rms_norm_eps": 1e-12, **options}))


def round_to_4_decimals(values):
    return np.round(values, 4).tolist()


def test_rms_norm():
    x = np.array([2.0, -1, 3, 0])
    assert round_to_4_decimals(build_blocks().compute_rms(x)) == [1.8708]
    assert round_to_4_decimals(build_blocks().rms_norm(x, np.ones(4))) == [1.0690, -0.5345, 1.6036, 0]
    assert round_to_4_decimals(build_blocks(rms_norm_eps=0.5).rms_norm(x, np.array([1, 2, -1, 5]))) == [1, -1, -1.5, 0]


def test_rope_rotates_channel_i_with_channel_i_plus_half():
    # At position 1 with theta 100, the pairs (1, 0) and (0, 2) rotate by 1 and 0.1 radians.
    rotated = build_blocks(rope_theta=100).rope(np.array([[1.0, 0, 0, 2]] * 2), Positions.from_chunk_sizes([2]))
    assert round_to_4_decimals(rotated) == [[1, 0, 0, 2], [0.5403, -0.1997, 0.8415, 1.9900]]


@pytest.mark.parametrize(
    ("scaling", "length", "expected"),
    [
        ({"rope_type": "linear", "factor": 4}, 0, [0.25, 0.025]),
        ({"rope_type": "dynamic", "factor": 2}, 100, [1, 0.1]),
        ({"rope_type": "dynamic", "factor": 2}, 200, [1, 0.0333]),  # theta grows by 3 squared
        # The slow pair makes 1.5915 rotations in 100 tokens: 0.1972 of the way up the band.
        ({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, 0, [1, 0.0298]),
        ({"rope_type": "yarn", "factor": 4}, 0, [1, 0.0625]),  # the ramp runs from pair 0 to pair 2
    ],
)
def test_scaled_frequencies(scaling, length, expected):
    config = build_blocks(rope_theta=100, max_position_embeddings=100, rope_scaling=scaling).config
    assert round_to_4_decimals(compute_inverse_frequencies(config, length)) == expected
    assert round_to_4_decimals(compute_attention_factor(config)) == (1.1386 if scaling["rope_type"] == "yarn" else 1)


@pytest.mark.parametrize(("window", "expected"), [(None, [10, 17.5, 24.2857]), (2, [10, 17.5, 26.6667])])
def test_attention(window, expected):
    q, k, v = np.zeros((3, 1, 1, 3, 4))
    q[..., 0], k[..., 0], v[..., 0] = 2, [0, math.log(3), math.log(3)], [10, 20, 100 / 3]  # weights 1, 3, 3
    positions = Positions.from_chunk_sizes([3])
    assert (
        round_to_4_decimals(build_blocks(sliding_window=window).attend(q, k, v, positions, positions)[0, 0, :, 0])
        == expected
    )


def test_swiglu():
    assert round_to_4_decimals(build_blocks().apply_gate(np.array([1.0, -2, -1000]), np.array([3.0, 1, 1]))) == [
        2.1932,
        -0.2384,
        0,
    ]


def test_top_p_keeps_the_token_that_crosses_it():
    logits = np.log([0.5, 0.41, 0.09])
    assert round_to_4_decimals(compute_token_distribution(logits, 1, 0.9)) == [0.5495, 0.4505, 0]
    assert round_to_4_decimals(compute_token_distribution(logits, 1, 0.8, top_k=1)) == [1, 0, 0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_agrees(variant):
    pytest.importorskip("transformers")
    checkpoint = build_variant_checkpoint(variant)
    tokens = np.random.default_rng(0).integers(0, checkpoint.config.vocab_size, (2, 200))
    probe = Probe(variant, "", None, checkpoint, [CallSequence.from_tokens(tokens)])
    (actual,) = open_session(InProcessExecutor("transformers:eager", "cpu"), "float32").run_probe(probe).results
    assert not probe.get_reference(Precision("float32")).compare_output(actual).failed


def test_reading_weights_in_chunks_preserves_logits(monkeypatch):
    checkpoint, tokens = build_variant_checkpoint("biases"), np.arange(300)[None]
    reference = Probe("", "", None, checkpoint, [CallSequence.from_tokens(tokens)]).get_reference(Precision("float32"))
    monkeypatch.setattr("llama_impl.checkpoint.base.CHUNK_ELEMENT_COUNT", 700)
    monkeypatch.setattr("oracles.blocks.QUERY_TILE_SIZE", 7)
    assert len(list(checkpoint.iter_row_chunks("lm_head.weight"))) > 10
    assert not reference.compare_output(Oracle(checkpoint).compute_logits(tokens)[0]).failed

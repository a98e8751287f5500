"""The checks that people use without a harness, for comparison.

Each compares one prefill of a randomly initialized 4-layer model, as a parity test in a repository would.
"""

from functools import cache
from typing import Any

import numpy as np
import torch

from oracles import Rounding
from verify_llama.checks.session import open_session
from verify_llama.contract.calls import CallSequence
from verify_llama.contract.limits import Limits
from verify_llama.probes.configs import ConfigSpec
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.probe import Probe
from verify_llama.probes.weights import WeightSpec
from verify_llama.subjects.executors.in_process import InProcessExecutor

COMPARATORS = ("assert_close", "fixed atol", "top-5 agreement", "2x transformers' error")
ATOL = {"float32": 1e-4, "bfloat16": 1e-1, "float16": 1e-2}


@cache
def _build_baseline(seed: int, dtype: str, device: str) -> tuple[Probe, np.ndarray, np.ndarray]:
    rng, config = (
        create_rng(seed, "usual rules"),
        ConfigSpec(heads=8, kv_heads=2, vocab=512, layers=4).build_config(Limits()),
    )
    weight_spec = WeightSpec(varied_norms=True, score_std=1.5, rope_pairs="all", gate_std=1.0, gain=1.0)
    sequence = CallSequence.from_tokens(rng.integers(0, config.vocab_size, (2, 64)))
    probe = Probe("usual", "", None, weight_spec.build_checkpoint(config, rng), [sequence])
    session = open_session(InProcessExecutor("transformers", device), dtype)
    return probe, probe.compute(Rounding()), session.run_probe(probe).results[0]


def run_comparators(load: Any, seed: int, dtype: str, device: str) -> dict[str, bool]:
    """Whether each comparator rejects the subject. Empty for a subject that does not return every logit."""
    probe, expected, reference = _build_baseline(seed, dtype, device)
    session = open_session(InProcessExecutor(load, device), dtype)
    if session.limits.last_token_only:
        return {}
    execution = session.run_probe(probe)
    if execution.execution_error or not np.isfinite(actual := execution.results[0]).all():
        return dict.fromkeys(COMPARATORS, True)
    try:
        torch.testing.assert_close(*(torch.from_numpy(x).to(getattr(torch, dtype)) for x in (actual, reference)))
        close = True
    except AssertionError:
        close = False
    accepted = (
        close,
        np.abs(actual - reference).max() <= ATOL[dtype],
        (np.argsort(reference)[:, -5:] == actual.argmax(-1)[:, None]).any(-1).all(),
        np.abs(actual - expected).max() <= 2 * np.abs(reference - expected).max(),
    )
    return {name: not ok for name, ok in zip(COMPARATORS, accepted, strict=True)}

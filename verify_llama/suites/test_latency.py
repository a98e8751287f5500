"""Fails if the subject is slower than its baseline, or breaks a performance invariant."""

import pytest

from verify_llama.latency.invariants import INVARIANTS
from verify_llama.latency.workloads import WORKLOADS
from verify_llama.pytest_plugin import register_latency_plugin
from verify_llama.pytest_plugin.assertions import exit_on_input_error


@pytest.fixture(scope="module")
def latency(pytestconfig):
    with exit_on_input_error():
        plugin = register_latency_plugin(pytestconfig)
        _ = plugin.gate  # imports the subject
    return plugin


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_latency(workload, latency, benchmark):
    latency.assert_no_slower(workload, benchmark)


@pytest.mark.parametrize("name", INVARIANTS)
def test_invariant(name, latency):
    latency.assert_invariant_holds(name)

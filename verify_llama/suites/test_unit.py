"""Each component of the subject against its oracle, on ordinary and extreme inputs."""

import pytest

from llama_impl.config import DTYPES
from verify_llama.checks.quantizer import check_quantizer
from verify_llama.probes.plan import PROBE_SPECS, get_plan

pytestmark = pytest.mark.unit

# These isolate a component in a one-layer model, so they also reach components that PARTS does not offer.
MODEL_PROBE_NAMES = ["head", "head-tied", "norm", "ffn", "values", "scores", "rope", "residual", "cache-steps"]
PROBE_NAMES = [name for name, spec in PROBE_SPECS.items() if spec.part not in (None, "padded")] + MODEL_PROBE_NAMES


def pytest_generate_tests(metafunc):
    if "name" not in metafunc.fixturenames:
        return
    selected_dtype = metafunc.config.getoption("llama_dtype")
    dtypes = [selected_dtype] if selected_dtype else DTYPES
    cases = [(name, dtype) for name in PROBE_NAMES for dtype in dtypes if dtype in PROBE_SPECS[name].dtypes]
    metafunc.parametrize(("name", "llama_dtype"), cases)


def test_block(llama_checker, name):
    llama_checker.assert_probe_passes(get_plan(0, llama_checker.session.limits).get_probe(name))


def test_quantizer(llama_checker):
    """The other tests take the values of PARTS.quantize as given."""
    llama_checker.require_part("quantize")
    llama_checker.assert_results_pass(check_quantizer(llama_checker.session, None, None))

import numpy as np
import pytest

from oracles import Precision
from verify_llama.contract.limits import Limits
from verify_llama.contract.requests import ExecutionError
from verify_llama.diagnosis.attribution import attribute_failures
from verify_llama.diagnosis.catalog import CATALOG
from verify_llama.diagnosis.fault_model import FaultHypothesis, KnownFault
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.probes.plan import get_plan


@pytest.mark.parametrize(("name", "components"), [("rope-yarn", ["kv_cache", "rope"]), ("cache-chunks", ["kv_cache"])])
def test_cache_exception_absorbs_only_numeric_failures_of_the_cache(name, components):
    plan, precision = get_plan(0, Limits()), Precision("bfloat16")
    raised = ProbeResult(plan.get_probe("cache-steps"), precision, None, ExecutionError("IndexError"))
    probe = plan.get_probe(name)
    wrong = ProbeResult(probe, precision, -probe.get_reference(precision).expected)
    assert [fault.block for fault in attribute_failures([raised, wrong], name_causes=False)] == components


@pytest.mark.parametrize(("first_wrong_row", "components"), [(-1, ["kv_cache"]), (0, ["kv_cache", "rope"])])
def test_exception_on_reuse_absorbs_only_errors_that_need_an_earlier_sequence(first_wrong_row, components):
    plan, precision = get_plan(0, Limits()), Precision("bfloat16")
    raised = ProbeResult(plan.get_probe("cache-reuse"), precision, None, ExecutionError("IndexError"))
    probe = plan.get_probe("rope-reuse")
    actual = probe.get_reference(precision).expected.copy()
    actual[first_wrong_row:] *= -1
    faults = attribute_failures([raised, ProbeResult(probe, precision, actual)], name_causes=False)
    assert [fault.block for fault in faults] == components


def predict_change(probe_name, fault_name, value):
    result = ProbeResult(get_plan(0, Limits()).get_probe(probe_name), Precision(), None)
    hypothesis = FaultHypothesis(next(fault for fault in CATALOG if fault.name == fault_name), value)
    return np.abs(result.predict_output((hypothesis,)) - result.reference.expected).max()


def test_finite_mask_exposes_no_key_of_a_later_call():
    assert predict_change("cache-from-one", "mask-finite", 1.0) < 1e-9 < predict_change("values", "mask-finite", 1.0)


def test_hypothesis_with_an_invalid_config_changes_nothing():
    assert predict_change("rope", "rope-theta", 0.5) == 0 < predict_change("rope", "rope-theta", 5.0)


def test_known_fault_rejects_an_unknown_oracle_method():
    with pytest.raises(ValueError, match="no_such_method"):
        KnownFault("typo", "norm", "", "", {"no_such_method": print})

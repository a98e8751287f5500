"""`verify-llama selftest` has the full measure of this."""

from collections import Counter

import pytest

import verify_llama
from verify_llama import Limits
from verify_llama.diagnosis.catalog import CATALOG
from verify_llama.report.model import BLOCKS
from verify_llama.selftest import runner
from verify_llama.selftest.model import Model, build_variant
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.results import Result, Summary

SHORT = Limits(max_len=64)


def findings(load, **options):
    return verify_llama.check(load, limits=SHORT, **options).findings


def test_a_value_is_fitted_and_the_smallest_case_fails_alone():
    load = build_variant("odd-eps", get_eps=lambda m: 3.7e-4)
    (finding,) = findings(load)
    assert (finding.block, finding.layer, finding.fitted) == ("norm", None, 3.7e-4)
    assert finding.smallest_case == "1 layer, 1 token, batch size 3" and finding.fix
    assert findings(load, probe=finding.probe, length=1) and not findings(Model, probe=finding.probe, length=1)


def test_two_faults_give_two_findings():
    load = build_variant("two", get_theta=lambda m: 10000.0, apply_activation=lambda m, x: x.relu())
    assert [finding.cause_id for finding in findings(load, dtype="bfloat16")] == ["ffn-relu", "rope-theta"]


def test_a_fault_in_one_layer_is_placed():
    (finding,) = findings(MUTANTS["no-rope-in-layer-3"].load, dtype="bfloat16")
    assert (finding.block, finding.layer, finding.cause_id) == ("rope", 3, "rope-missing")


def test_an_unknown_fault_gets_a_block_and_no_cause():
    (finding,) = findings(MUTANTS["hard-swish"].load)
    assert (finding.block, finding.cause) == ("ffn", None)


def test_a_coarser_precision_is_one_finding_that_says_so():
    (finding,) = findings(
        build_variant("coarse", project=lambda m, x, name: Model.project(m, x.bfloat16().float(), name))
    )
    assert finding.cause is None and "bfloat16" in finding.hint


def test_the_catalogue_is_sound():
    assert max(Counter(fault.name for fault in CATALOG).values()) == 1
    assert {fault.block for fault in CATALOG} <= set(BLOCKS)
    assert {seeded.cause for seeded in MUTANTS.values()} <= {None, *(fault.name for fault in CATALOG)}


@pytest.mark.parametrize(
    ("faulty", "verdict", "found", "note"),
    [
        (True, "pass", [], "missed"),
        (True, "fail", [("ffn", None, "ffn-gelu")], "wrong cause"),
        (False, "fail", [("ffn", None, None)], "false alarm"),
        (False, "inconclusive", [], "false alarm"),
    ],
)
def test_the_selftest_can_fail(faulty, verdict, found, note):
    expected = ("ffn", None, "ffn-relu") if faulty else None
    summary = Summary([Result("relu", "float32", 0, faulty, False, expected, verdict, found, 1.0, "ffn", {})], "cpu")
    assert summary.verdict == "fail" and summary.list_notes()[0].startswith(note)


def test_a_false_alarm_keeps_its_traceback(monkeypatch):
    def run_step(*arguments, **options):
        raise OSError("transient failure")

    monkeypatch.setitem(runner.CORRECT_TRAINING_VARIANTS, "crashing", lambda case: run_step)
    (note, *_) = Summary([runner.run_subject("crashing", "float32", 0, "cpu", False)], "cpu").list_notes()
    assert note.startswith("false alarm") and "transient failure" in note and "Traceback" in note

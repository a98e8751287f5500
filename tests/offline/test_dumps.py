"""`reference`, `compare` and `cases`"""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from verify_llama import Limits, Report
from verify_llama.offline.export_cases import write_cases
from verify_llama.selftest.model import Model
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.through_files import answer_cases


@pytest.fixture
def golden(cli, shared_model, tmp_path):
    out = tmp_path / "golden.safetensors"
    assert (
        cli(
            "reference", "--ckpt", shared_model, "--text", "Ships coming from the north", "--out", out, "--trace"
        ).status
        == 0
    )
    return {name: values.astype(np.float32) if name != "tokens" else values for name, values in load_file(out).items()}


@pytest.fixture
def compare(cli, shared_model, tmp_path):
    def run(tensors, dtype="float32"):
        np.savez(tmp_path / "dump.npz", **tensors)
        completed = cli(
            "compare", tmp_path / "dump.npz", "--ckpt", shared_model, "--dtype", dtype, "--json", tmp_path / "r"
        )
        completed.report = Report.read_json(tmp_path / "r") if completed.status < 2 else None
        return completed

    return run


def test_a_reference_file_is_versioned_and_passes_as_a_dump(cli, golden, shared_model, tmp_path):
    file = tmp_path / "golden.safetensors"
    metadata = safe_open(file, "numpy").metadata()
    assert metadata["format_version"] == "1" and len(golden) == 4 + 2 * 6
    assert cli("compare", file, "--ckpt", shared_model, "--dtype", "float32").status == 0
    save_file(golden, tmp_path / "later", metadata | {"format_version": "2"})
    cli("compare", tmp_path / "later", "--ckpt", shared_model, "--dtype", "float32").assert_refused("upgrade")


def test_logits_alone_are_judged_at_the_declared_dtype(compare, golden):
    rounded = {"tokens": golden["tokens"][0], "logits": golden["logits"][0].astype(np.float16)}
    compare(rounded, "float32").assert_refused("stored as float16")
    rounded["logits"] = rounded["logits"].astype(np.float32)
    assert (compare(rounded, "float16").status, compare(rounded, "float32").status) == (0, 1)
    assert "only logits" in compare(rounded, "float16").out


def test_last_token_logits_are_accepted(compare, golden):
    completed = compare({"tokens": golden["tokens"], "logits": golden["logits"][0, -1]})
    assert completed.status == 0 and "before the last token" in completed.out


@pytest.mark.parametrize("wrong_position", [None, 0, -1])
def test_large_logits_are_compared_in_tiles(compare, golden, monkeypatch, wrong_position):
    monkeypatch.setattr("verify_llama.offline.tiled_logits.TILE_BYTES", golden["logits"].nbytes // 2)
    if wrong_position is not None:
        golden["logits"][0, wrong_position, 7] += 0.01
    report = compare({"tokens": golden["tokens"], "logits": golden["logits"]}).report
    assert [check.passed for check in report.checks] == [wrong_position is None]
    if wrong_position is not None:
        failing = [position for position, ratio in report.findings[0].error_by["position"] if ratio > 1]
        assert failing == [wrong_position % golden["tokens"].size]


def test_activations_locate_the_first_wrong_component(compare, golden):
    golden["layers.1.ffn"] *= 1.5
    first = compare(golden).report.findings[0]
    assert (first.block, first.layer, first.fitted) == ("ffn", 1, 1.5)


def test_a_misnamed_activation_is_listed(compare, golden):
    golden["layer.0.ffn"] = golden.pop("layers.0.ffn")
    assert "layer.0.ffn: no activation has this name" in compare(golden).out


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda t: t.pop("tokens"), "tokens"),
        (lambda t: t.pop("logits"), "logits"),
        (lambda t: t.update(logits=t["logits"][..., 1:]), "shape"),
        (lambda t: t.update(logits=np.array([object()])), ".npz"),
    ],
)
def test_a_bad_dump(compare, golden, change, word):
    change(golden)
    compare(golden).assert_refused(word)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "absent/out"])
def test_an_output_never_replaces_a_checkpoint(cli, model, name):
    before = {file: file.read_bytes() for file in model.iterdir()}
    cli("reference", "--ckpt", model, "--text", "Ships", "--out", model / name).assert_refused(name)
    assert before == {file: file.read_bytes() for file in model.iterdir()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")
    write_cases(directory, 0, Limits(max_len=40))
    return directory


@pytest.fixture
def cases(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "cases")


@pytest.mark.parametrize("name", [None, "theta-fixed-10000", "kv-heads-not-expanded"])
def test_cases_give_the_diagnosis_of_check(cli, cases, tmp_path, name):
    answer_cases(MUTANTS[name].load if name else Model, cases, "bfloat16")
    assert cli("compare", cases, "--dtype", "bfloat16", "--json", tmp_path / "r").status == bool(name)
    found = [
        (finding["block"], finding["cause_id"]) for finding in json.loads((tmp_path / "r").read_text())["findings"]
    ]
    assert found == ([(MUTANTS[name].component, MUTANTS[name].cause)] if name else [])


def test_cases_without_logits_are_inconclusive(cli, cases):
    assert cli("compare", cases, "--dtype", "float32").status == 2
    (cases / "head/logits.bin").write_bytes(bytes(8))
    cli("compare", cases, "--dtype", "float32").assert_refused("logits.bin", "8 bytes")
    cli("cases", cases).assert_refused("already exists")

"""Files of each released format version must open in full and be judged as before. Never edit tests/stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from verify_llama import Report
from verify_llama.latency.baseline import read_baseline

STORED = Path(__file__).with_name("stored")


def test_report_1():
    file = STORED / "report-1.json"
    assert Report.read_json(file).to_dict() == json.loads(file.read_text())


def test_baseline_1():
    file = STORED / "baseline-1.json"
    assert json.loads(json.dumps(read_baseline(file).as_json())) == json.loads(file.read_text())


@pytest.fixture
def cases(tmp_path):
    """Seven of the cases that version 0.1.0 wrote, with the logits of a correct implementation."""
    shutil.unpack_archive(STORED / "cases-1.tar.xz", tmp_path, filter="data")
    return tmp_path / "cases-1"


def test_cases_1(cli, cases, tmp_path):
    def compare_cases():
        cli("compare", cases, "--dtype", "float32", "--json", tmp_path / "report.json")
        return Report.read_json(tmp_path / "report.json")

    report = compare_cases()
    assert report.verdict == "pass" and len(report.checks) == 7, str(report)
    (np.fromfile(cases / "ffn/logits.bin", "<f4") * np.float32(1.001)).tofile(cases / "ffn/logits.bin")
    assert [finding.block for finding in compare_cases().findings] == ["ffn"]


def test_reference_1(cli, cases, tmp_path):
    file, options = STORED / "reference-1.safetensors", ["--ckpt", cases / "law-cache-a", "--dtype", "float32"]
    completed = cli("compare", file, *options)
    assert completed.status == 0, completed.out
    tensors = load_file(file)
    save_file(tensors | {"layers.0.attention": tensors["layers.0.attention"] * 1.5}, tmp_path / "wrong.safetensors")
    completed = cli("compare", tmp_path / "wrong.safetensors", *options)
    assert completed.status == 1 and "attention, layer 0" in completed.out

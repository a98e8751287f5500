"""`check --url` on a small server with seeded faults, in each reply format."""

import pytest

from llama_impl.checkpoint import open_checkpoint
from llama_impl.tokenizer import find_tokenizer, load_tokenizer
from tests.servers.toy_server import serve_checkpoint
from verify_llama import Report
from verify_llama.probes.packed.source import generate_packed_checkpoint


@pytest.fixture
def check_url(cli, probe_checkpoint, tmp_path):
    def run_check(*arguments, checkpoint=probe_checkpoint, **options):
        with serve_checkpoint(checkpoint, **options) as url:
            arguments += ("--max-len", 96) * (checkpoint is probe_checkpoint)
            completed = cli("check", "--url", url, "--ckpt", checkpoint.path, "--json", tmp_path / "out", *arguments)
        assert (tmp_path / "out").exists(), completed.err
        report = Report.read_json(tmp_path / "out")
        assert completed.status == report.exit_status
        return report

    return run_check


@pytest.mark.parametrize(("owner", "top_k"), [("sglang", 20), ("someone", 5)])
def test_correct_server_passes(check_url, owner, top_k):
    report = check_url(owner=owner, max_top_k=top_k)
    assert report.verdict == "pass", str(report)
    assert "in bfloat16 (assumed; --dtype sets it)" in report.summary and f"top {top_k} " in report.summary
    assert {"generation", "prefix", "concurrent", "conversation", "repeat"} <= {check.name for check in report.checks}
    assert "prefix hits" not in str(report)


@pytest.mark.parametrize(
    ("fault", "owner", "problem"),
    [
        ("prefix-key", "vllm", "wrong only on a prefix hit"),
        ("prefix-position", "sglang", "wrong only on a prefix hit"),
        ("batch-position", "vllm", "wrong only under concurrency"),
        ("late-decode", "vllm", None),
    ],
)
def test_engine_fault_is_reported_with_its_condition(check_url, fault, owner, problem):
    (finding,) = check_url("--probe", "engine", owner=owner, fault=fault).findings
    assert (finding.block, finding.problem) == ("kv_cache", problem)
    assert finding.reproduce.endswith("--probe engine")


def test_model_fault_is_diagnosed_and_not_blamed_on_the_engine(check_url):
    (finding,) = check_url(fault="eps").findings
    assert finding.block == "norm" and finding.fitted == pytest.approx(1e-4, rel=0.01)


def test_shifted_token_ids_are_not_mistaken_for_another_model(check_url):
    assert check_url("--probe", "head", fault="token-shift").verdict == "fail"


def test_failures_before_an_error_status_are_reported(check_url):
    report = check_url(fault="nan")
    assert "NaN" in report.findings[0].problem and "HTTP status 500" in str(report)


def test_server_that_never_decodes_is_inconclusive(check_url, shared_model):
    report = check_url("--dtype", "float32", checkpoint=open_checkpoint(shared_model), fault="one-token")
    assert report.verdict == "inconclusive" and "too few to check decoding" in report.summary


def test_another_model_is_refused(cli, probe_checkpoint, config_file, shared_model):
    with serve_checkpoint(generate_packed_checkpoint(str(config_file), 1, None)) as url:
        cli("check", "--url", url, "--ckpt", probe_checkpoint.path).assert_refused("another model", "unrelated")
        cli("check", "--url", url, "--ckpt", shared_model).assert_refused("another model", "vocab_size=400")


def test_real_checkpoint_is_audited_with_its_tokenization(check_url, shared_model):
    checkpoint, encode = open_checkpoint(shared_model), load_tokenizer(find_tokenizer(shared_model)).encode
    report = check_url("--dtype", "float32", checkpoint=checkpoint, tokenize=encode)
    assert report.verdict == "pass", str(report)
    assert {"checkpoint", "tokenizer-checkpoint", "concurrent"} <= {check.name for check in report.checks}
    report = check_url(
        "--dtype", "float32", checkpoint=checkpoint, fault="batch-position", tokenize=lambda text: encode(text)[1:]
    )
    assert [finding.block for finding in report.findings] == ["tokenizer", "kv_cache"]
    assert "no /tokenize" in str(check_url("--probe", "tokenizer", checkpoint=checkpoint))


def test_api_key_is_sent_and_never_printed(check_url, cli, probe_checkpoint, monkeypatch):
    monkeypatch.setenv("VERIFY_LLAMA_API_KEY", "example/key")
    report = check_url("--probe", "head", fault="nan", api_key="example/key")
    assert report.findings and "example/key" not in str(report.to_dict())
    with serve_checkpoint(probe_checkpoint, api_key="another") as url:  # its error repeats the header
        completed = cli("check", "--url", url, "--ckpt", probe_checkpoint.path)
    completed.assert_refused("401", "Bearer <VERIFY_LLAMA_API_KEY>")

import json
import shutil

import pytest

from llama_impl.checkpoint import open_checkpoint
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.tokenizer.vocabulary import TokenType
from tests.writers import edit_json, write_meta
from verify_llama.offline.checkpoint_diff import diff
from verify_llama.probes.tokenizer_fixtures import TOKENIZER_FIXTURES, write_sentencepiece_tokenizer


def list_failed_checks(first, second):
    return [finding.probe for finding in diff(str(first), str(second), "").findings]


@pytest.mark.parametrize("fixture_name", TOKENIZER_FIXTURES)
def test_faithful_gguf_conversion_passes(model, tmp_path, fixture_name):
    (model / "tokenizer.json").unlink()
    TOKENIZER_FIXTURES[fixture_name][1](model)
    write_gguf(open_checkpoint(model), tmp_path / "model.gguf")
    report = diff(str(model), str(tmp_path / "model.gguf"), "")
    assert report.verdict == "pass" and not report.not_checked
    assert "tokenizer vocabulary" in [check.name for check in report.checks]


def test_faithful_meta_conversion_passes(model, tmp_path):
    (model / "tokenizer.json").unlink()
    write_sentencepiece_tokenizer(model)
    shutil.copy(model / "tokenizer.model", meta := write_meta(open_checkpoint(model), tmp_path / "meta"))
    edit_json(model / "tokenizer_config.json", chat_template="{{ messages }}")
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    assert list_failed_checks(meta, model) == []


@pytest.mark.parametrize(
    ("file_name", "changes", "expected"),
    [
        ("generation_config.json", {"transformers_version": "5.0", "top_k": 50, "eos_token_id": [2]}, []),
        ("generation_config.json", {"temperature": 0.6}, ["generation_config.temperature"]),
        ("generation_config.json", {"eos_token_id": [2, 7]}, ["EOS ids"]),
        ("config.json", {"eos_token_id": 7}, ["EOS ids"]),
        ("config.json", {"bos_token_id": 7}, ["generation_config.bos_token_id"]),
        ("tokenizer_config.json", {"add_bos_token": False}, ["tokenizer add_bos_token"]),
        ("tokenizer_config.json", {"eos_token": "<unk>"}, ["tokenizer EOS id"]),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}, ["tokenizer chat template"]),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, ["tokenizer token ids"]),
        ("tokenizer.json", {"decoder": {"type": "Fuse"}}, ["tokenizer token ids"]),
        (
            "tokenizer.json",
            {"truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0}},
            ["tokenizer truncation"],
        ),
    ],
)
def test_changed_file_is_named(shared_model, model, file_name, changes, expected):
    (model / "generation_config.json").write_text("{}")
    edit_json(model / file_name, **changes)
    assert list_failed_checks(shared_model, model) == expected


@pytest.mark.parametrize(
    ("fixture_name", "edit_vocabulary", "expected"),
    [
        ("json", lambda v: v.set_token(300, "other", TokenType.NORMAL), "tokenizer vocabulary"),
        ("json", lambda v: v.set_token(2, "</s>", TokenType.NORMAL), "tokenizer token types"),
        ("json", lambda v: v.merges.reverse(), "tokenizer merges"),
        ("json", lambda v: v.special_ids.update(bos=0), "tokenizer BOS id"),
        ("json", lambda v: v.special_ids.update(eos=7), "EOS ids"),
        ("json", lambda v: setattr(v, "add_bos", False), "tokenizer add_bos_token"),
        ("json", lambda v: setattr(v, "pre_tokenizer", None), "tokenizer.ggml.pre"),
        ("json", lambda v: setattr(v, "pre_tokenizer", "qwen2"), "tokenizer.ggml.pre"),
        ("metaspace", lambda v: setattr(v, "scores", None), "tokenizer scores"),
        ("sentencepiece", lambda v: v.scores.reverse(), "tokenizer scores"),
        ("sentencepiece", lambda v: setattr(v, "add_space_prefix", False), "tokenizer add_space_prefix"),
    ],
)
def test_changed_gguf_metadata_is_named(model, tmp_path, fixture_name, edit_vocabulary, expected):
    (model / "tokenizer.json").unlink()
    TOKENIZER_FIXTURES[fixture_name][1](model)
    checkpoint = open_checkpoint(model)
    edit_vocabulary(vocabulary := checkpoint.read_vocabulary())
    checkpoint.read_vocabulary = lambda: vocabulary
    write_gguf(checkpoint, tmp_path / "model.gguf")
    assert expected in list_failed_checks(model, tmp_path / "model.gguf")


def test_missing_tokenizer_is_not_checked(shared_model, model):
    (model / "tokenizer.json").unlink()
    assert [skipped.what for skipped in diff(str(shared_model), str(model), "").not_checked] == ["tokenizer"]

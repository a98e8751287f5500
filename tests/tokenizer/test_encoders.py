"""llama_impl's tokenizers. These tests also run with tokenizers 1.0, so they do not import transformers."""

import base64
import json

import numpy as np
import pytest

from llama_impl import InputError
from llama_impl.tokenizer import find_tokenizer, load_tokenizer
from oracles.tokenizer import build_reference_encoder
from tests.writers import edit_json
from verify_llama.probes import tokenizer_fixtures as fixtures
from verify_llama.probes.tokenizer_fixtures import EDGE_CASE_TEXTS, write_json_tokenizer, write_sentencepiece_tokenizer


def assert_matches_reference(path):
    tokenizer = load_tokenizer(path)
    vocabulary = tokenizer.build_vocabulary()
    texts = [*EDGE_CASE_TEXTS, *fixtures.build_vocabulary_texts(vocabulary, np.random.default_rng(0))]
    texts += fixtures.build_added_token_texts(vocabulary) if path.suffix == ".json" else []
    assert list(map(tokenizer.encode, texts)) == list(map(build_reference_encoder(path), texts))


@pytest.mark.parametrize("fixture_name", fixtures.TOKENIZER_FIXTURES)
def test_ids_match_reference_encoder_and_decode(tmp_path, fixture_name):
    fixtures.TOKENIZER_FIXTURES[fixture_name][1](tmp_path)
    assert_matches_reference(find_tokenizer(tmp_path))
    tokenizer = load_tokenizer(find_tokenizer(tmp_path))
    assert tokenizer.decode([*tokenizer.encode(fixtures.SAMPLE_TEXT), 2, 9999]) == fixtures.SAMPLE_TEXT
    assert tokenizer.eos_ids == {2}


def test_llama_2_tokenizer(data):
    tokenizer = load_tokenizer(data / "llama-2-tokenizer/tokenizer.model")
    assert (tokenizer.encode("Hello world"), tokenizer.vocab_size, tokenizer.eos_ids) == ([1, 15043, 3186], 32000, {2})
    assert 2 not in tokenizer.encode("</s>")  # as in Meta's code, since no tokenizer_config.json names it


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    write_json_tokenizer(tmp_path)
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    edit_json(tmp_path / "tokenizer.json", truncation=truncation, padding=padding)
    assert_matches_reference(tmp_path / "tokenizer.json")


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("add_bos", [False, True, ...])
def test_add_bos_token_overrides_post_processor(tmp_path, has_template, add_bos):
    write_json_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=add_bos, bos_token={"content": "<s>"})
    edit_json(tmp_path / "tokenizer.json", **{} if has_template else {"post_processor": None})
    assert load_tokenizer(tmp_path / "tokenizer.json").encode("Hello").count(1) == (
        has_template if add_bos is ... else add_bos
    )
    assert_matches_reference(tmp_path / "tokenizer.json")


@pytest.mark.parametrize("write_tokenizer", [write_json_tokenizer, write_sentencepiece_tokenizer])
def test_added_tokens_in_other_files_are_single_ids(tmp_path, write_tokenizer):
    write_tokenizer(tmp_path)
    end_token = {"content": "<|im_end|>", "special": True, "lstrip": True}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={"400": end_token}, eos_token="<|im_end|>")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<tool>": 401}))
    tokenizer = load_tokenizer(find_tokenizer(tmp_path))
    ids = tokenizer.encode("Hello <|im_end|><s><tool>")
    assert ids == [*tokenizer.encode("Hello"), 400, 1, 401] and tokenizer.decode(ids) == "Hello<tool>"
    assert (tokenizer.vocab_size, tokenizer.eos_ids) == (402, {400})


@pytest.mark.parametrize(("legacy", "expected"), [(True, "a b"), (False, "ab")])
def test_legacy_prefixes_text_after_special_token(tmp_path, legacy, expected):
    write_sentencepiece_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", legacy=legacy)
    tokenizer = load_tokenizer(tmp_path / "tokenizer.model")
    assert tokenizer.decode(tokenizer.encode("a</s>b")) == expected


@pytest.mark.parametrize("changes", [{"add_bos_token": "false"}, {"added_tokens_decoder": {"x": 1}}])
def test_malformed_config_is_refused(tmp_path, changes):
    write_json_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **changes)
    with pytest.raises(InputError, match=r"tokenizer_config\.json"):
        load_tokenizer(tmp_path / "tokenizer.json")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_tiktoken_file_in_parent_directory(tmp_path, line_end):
    tokens = [bytes([byte]) for byte in range(256)] + [b"12", b"123", b"1234"]
    lines = [f"{base64.b64encode(token).decode()} {rank}{line_end}" for rank, token in enumerate(tokens)]
    (tmp_path / "tokenizer.model").write_bytes("".join(lines).encode())
    (tmp_path / "8B").mkdir()
    (tmp_path / "8B/params.json").touch()
    tokenizer = load_tokenizer(find_tokenizer(tmp_path / "8B"))
    assert tokenizer.encode("1234<|eot_id|>") == [259, 257, ord("4"), 268]  # digits split in threes
    assert tokenizer.encode("<|image|><|reserved_special_token_245|>") == [259, 270, 514]
    assert tokenizer.eos_ids == {260, 267, 268} and tokenizer.decode([259, 257, 260]) == "123"
    assert tokenizer.build_vocabulary().merges == ["1 2", "12 3", "123 4"]
    assert_matches_reference(tmp_path / "tokenizer.model")

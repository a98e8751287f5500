"""The parity suite for both the subject and transformers, and parity tests of llama_impl's tokenizer and generation."""

import pytest
from sentencepiece import SentencePieceProcessor

from llama_impl import LLaMA
from llama_impl.errors import read_json
from llama_impl.model import MODEL_TYPES
from llama_impl.tokenizer import find_tokenizer
from verify_llama.checks.checkpoint import load_checkpoint_tokenizer, sample_tokens
from verify_llama.probes.tokenizer_fixtures import SAMPLE_TEXT
from verify_llama.subjects.executors.in_process import InProcessExecutor
from verify_llama.suites.test_parity import *  # noqa: F403
from verify_llama.suites.test_parity import NEW_TOKEN_COUNT, PROMPT_LENGTH, assert_tokens_are_greedy


@pytest.fixture(params=["impl", "transformers"])
def llama_subject(request, llama_subject):
    if request.param == "impl":
        return llama_subject
    pytest.importorskip("transformers")
    return InProcessExecutor("transformers", llama_subject.device)


def test_token_ids(checkpoint):
    """The reference is the library that defines the file's format. transformers only converts a tokenizer.model."""
    file = find_tokenizer(checkpoint.path)
    if file is None:
        pytest.skip("not checked: the checkpoint has no tokenizer, so the other tests run on random ids")
    settings_file = file.with_name("tokenizer_config.json")
    add_bos = read_json(settings_file).get("add_bos_token") if settings_file.exists() else None
    if file.name == "tokenizer.json":
        auto_tokenizer = pytest.importorskip("transformers").AutoTokenizer
        reference = auto_tokenizer.from_pretrained(file.parent, trust_remote_code=False)
        if add_bos is not None:  # transformers 5 ignores the key, but the model's authors and llama.cpp do not
            reference.add_bos_token = add_bos
        expected = reference.encode(SAMPLE_TEXT)
    else:
        try:
            reference = SentencePieceProcessor(model_file=str(file))
        except (OSError, RuntimeError):
            pytest.skip(f"not checked: neither transformers nor sentencepiece reads {file.name} without converting it")
        expected = reference.encode(SAMPLE_TEXT, add_bos=add_bos is not False)
    assert load_checkpoint_tokenizer(checkpoint).encode(SAMPLE_TEXT) == expected


@pytest.mark.parametrize("llama_subject", ["impl"], indirect=True)
def test_llama_impl_generates_the_greedy_text(llama_checker, checkpoint):
    session = llama_checker.session
    if session.executor.name != "llama_impl" or not find_tokenizer(checkpoint.path):
        pytest.skip("this tests llama_impl's own generation, which needs a tokenizer")
    if checkpoint.config.model_type not in MODEL_TYPES:
        pytest.skip(f"llama_impl does not run {checkpoint.config.model_type}")
    model = LLaMA.build(checkpoint.path, device=session.info.device, dtype=session.dtype)
    model.eos_ids = frozenset()
    prompt = sample_tokens(checkpoint)[0][0, :PROMPT_LENGTH].tolist()
    tokens, _ = model.generate([prompt, prompt * 2], temperature=0, max_gen_len=NEW_TOKEN_COUNT)  # so it is padded
    assert_tokens_are_greedy(llama_checker, checkpoint, tokens)

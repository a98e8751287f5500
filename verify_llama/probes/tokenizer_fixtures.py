"""The text on which checkpoints and tokenizers are compared, and small tokenizers trained on it."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llama_impl.tokenizer.vocabulary import BYTE_LEVEL, BYTE_SPELLINGS, TokenType, Vocabulary

SAMPLE_TEXT = (
    "The lighthouse at the end of the harbour wall was built in 1874, and for ninety years its keeper "
    "climbed 112 steps each evening to light the lamp. Ships coming from the north could see it from "
    'twenty miles away. "It is not the light that matters," he wrote in his log, "but the dark between '
    'the flashes, because that is how a sailor tells one coast from another."\n\n'
    "def period(flashes, seconds):\n    return seconds / len(flashes)\n\n"
    "Today the lamp is electric, and the keeper's house is a small museum."
)
# Tokenizers have disagreed on each of these.
EDGE_CASE_TEXTS = (
    "Hello world",
    "1234 + 56789 = 58023, and 3.14159 is not 22/7",
    "I'M sure they'LL say it's fine",
    "two  spaces,   three spaces,\ta tab\r\nand a CRLF\n\n\n    indented",
    " a leading and a trailing space ",
    "naïve café, Straße, 東京, 🦙, e\u0301 and \ufb01",
    SAMPLE_TEXT,
)
SAMPLED_TOKEN_COUNT, TOKENS_PER_TEXT, ADDED_TOKEN_COUNT = 4000, 20, 64


def build_vocabulary_texts(vocabulary: Vocabulary, rng: np.random.Generator) -> list[str]:
    """Texts that spell a sample of the ordinary tokens: on separate lines, and then joined."""
    normal_ids = np.flatnonzero(np.array(vocabulary.types) == TokenType.NORMAL)
    tokens = [vocabulary.tokens[index] for index in rng.permutation(normal_ids)[:SAMPLED_TOKEN_COUNT]]
    if vocabulary.algorithm == BYTE_LEVEL:
        byte_values = {code_point: byte for byte, code_point in BYTE_SPELLINGS.items()}
        tokens = [token.translate(byte_values).encode("latin-1", "ignore").decode(errors="ignore") for token in tokens]
    tokens = [token.replace("▁", " ") for token in tokens if token.strip(" \t\r\n").isprintable()]
    batches = [tokens[start : start + TOKENS_PER_TEXT] for start in range(0, len(tokens), TOKENS_PER_TEXT)]
    texts = [separator.join(["A", *batch]) for separator in ("\n", "") for batch in batches]
    added_tokens = _list_added_tokens(vocabulary)
    return [text for text in texts if not any(token in text for token in added_tokens)]


def build_added_token_texts(vocabulary: Vocabulary) -> list[str]:
    """Texts with an added token between words, with and without spaces around it."""
    tokens = _list_added_tokens(vocabulary)
    if len(tokens) > ADDED_TOKEN_COUNT:
        tokens = tokens[: ADDED_TOKEN_COUNT // 2] + tokens[-ADDED_TOKEN_COUNT // 2 :]
    return [f"one{token}two {token} three" for token in tokens]


def _list_added_tokens(vocabulary: Vocabulary) -> list[str]:
    added_types = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    return [token for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True) if kind in added_types]


def write_json_tokenizer(
    directory: Path, vocab_size: int = 400, edit_definition: Callable[[dict[str, Any]], None] | None = None
) -> None:
    """A byte-level BPE in Llama 3's style, of up to 400 tokens.

    It has merges for EDGE_CASE_TEXTS, even across groups of digits, so a wrong split changes the ids.
    It is stored trained, since tokenizers 1.0 has no trainers.
    """
    definition = json.loads(Path(__file__).with_name("sample_tokenizer.json").read_bytes())
    model = definition["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < vocab_size}
    model["merges"] = [merge for merge in model["merges"] if merge.replace(" ", "") in model["vocab"]]
    if edit_definition:
        edit_definition(definition)
    (directory / "tokenizer.json").write_text(json.dumps(definition))
    _write_config(directory, "PreTrainedTokenizerFast", add_bos=definition["post_processor"] is not None)


def _add_whole_words(definition: dict[str, Any]) -> None:
    """As in Llama 3: ignore_merges, tokens that no merge produces, and merges stored as pairs."""
    model = definition["model"]
    model["vocab"] |= {token: index for index, token in enumerate(["Ġlighthouse", "Ġharbour"], len(model["vocab"]))}
    model |= {"ignore_merges": True, "merges": [merge.split(" ") for merge in model["merges"]]}


def _add_normalizer(definition: dict[str, Any]) -> None:
    """As in Qwen and SmolLM: NFC, single digits, GPT-2's split pattern, and no BOS."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    steps = [{"type": "Digits", "individual_digits": True}, byte_level]
    definition["pre_tokenizer"]["pretokenizers"] = steps
    definition |= {"normalizer": {"type": "NFC"}, "post_processor": None}


def _add_tokens(definition: dict[str, Any]) -> None:
    """As in Phi-3 and Qwen: added tokens that strip spaces, that are not special, or that prefix another."""
    entries = [{"content": "<|user|>", "rstrip": True}, {"content": "<mask>", "lstrip": True}]
    entries += [{"content": content, "special": False} for content in ("<tool>", "<tool>call")]
    for index, entry in enumerate(entries, len(definition["model"]["vocab"])):
        definition["added_tokens"].append(definition["added_tokens"][0] | entry | {"id": index})


def _add_byte_fallback(definition: dict[str, Any]) -> None:
    """As in Llama 2: characters instead of bytes, byte fallback, and "▁" for a space and before the text."""
    model = definition["model"]
    tokens = [token.replace("Ġ", "▁") for token in model["vocab"] if token.replace("Ġ", "").isascii()]
    tokens[3:3] = [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [merge.replace("Ġ", "▁") for merge in model["merges"] if merge.replace("Ġ", "").isascii()]
    model |= {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    model |= {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    normalizers = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    decoders += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    definition["normalizer"], definition["pre_tokenizer"] = {"type": "Sequence", "normalizers": normalizers}, None
    definition["decoder"] = {"type": "Sequence", "decoders": decoders}


def _add_metaspace(definition: dict[str, Any]) -> None:
    """As in Mistral: Llama 2's model, with "▁" only before the first segment, and only if it has none."""
    _add_byte_fallback(definition)
    pre_tokenizer = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    definition |= {"normalizer": None, "pre_tokenizer": pre_tokenizer}


def write_sentencepiece_tokenizer(directory: Path, vocab_size: int = 400) -> None:
    """A BPE with byte fallback in Llama 2's style."""
    import sentencepiece

    with (directory / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(EDGE_CASE_TEXTS),
            model_writer=file,
            model_type="bpe",
            vocab_size=vocab_size,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    _write_config(directory, "LlamaTokenizer", add_bos=True)


def _write_config(directory: Path, class_name: str, add_bos: bool) -> None:
    config = {"tokenizer_class": class_name, "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": add_bos}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))


# The name of each check, without "tokenizer-"; its description; and the function that writes its directory.
TOKENIZER_FIXTURES: dict[str, tuple[str, Callable[[Path], None]]] = {
    "json": ("byte-level BPE with Llama 3's split pattern", write_json_tokenizer),
    "ignore-merges": (
        "byte-level BPE with ignore_merges",
        partial(write_json_tokenizer, edit_definition=_add_whole_words),
    ),
    "normalizer": ("NFC, single digits and no BOS", partial(write_json_tokenizer, edit_definition=_add_normalizer)),
    "added-tokens": ("added tokens with lstrip and rstrip", partial(write_json_tokenizer, edit_definition=_add_tokens)),
    "byte-fallback": ("BPE with byte fallback", partial(write_json_tokenizer, edit_definition=_add_byte_fallback)),
    "metaspace": ("BPE with a Metaspace pre-tokenizer", partial(write_json_tokenizer, edit_definition=_add_metaspace)),
    "sentencepiece": ("a SentencePiece model", write_sentencepiece_tokenizer),
}

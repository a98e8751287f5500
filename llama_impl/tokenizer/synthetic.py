"""A tokenizer of any size for checkpoints that have none, since servers and exporters require one.

It encodes ASCII text one character at a time. The remaining ids decode to "[id]", so every id has a distinct, valid
UTF-8 string. It has Llama 2's structure, which llama.cpp's converter accepts without a known pre-tokenizer.
"""

import json
import string
from pathlib import Path

from llama_impl.tokenizer.vocabulary import SENTENCEPIECE, TokenType, Vocabulary

# llama.cpp makes "</s>" and "<eos>" control tokens whatever their type, and returns those as empty strings.
SPECIAL_TOKENS = {"unk": "<unknown>", "bos": "<start>", "eos": "<stop>"}
CHARACTERS = "▁\n" + string.ascii_lowercase + string.digits + string.punctuation + string.ascii_uppercase + "\t\r"


def build_synthetic_vocabulary(vocab_size: int) -> Vocabulary:
    tokens = [*SPECIAL_TOKENS.values(), *CHARACTERS][:vocab_size]
    tokens += [f"[{index}]" for index in range(len(tokens), vocab_size)]
    types: list[int] = [TokenType.USER_DEFINED] * len(SPECIAL_TOKENS)
    types += [TokenType.NORMAL] * vocab_size
    special_ids = dict(zip(SPECIAL_TOKENS, range(vocab_size), strict=False))
    return Vocabulary(
        SENTENCEPIECE,
        tokens,
        types[:vocab_size],
        special_ids=special_ids,
        add_bos=True,
        add_eos=False,
        add_space_prefix=False,
    )


def write_synthetic_tokenizer(directory: Path, vocab_size: int) -> None:
    """Write tokenizer.json and tokenizer_config.json with exactly `vocab_size` tokens."""
    tokens = build_synthetic_vocabulary(vocab_size).tokens
    bos, first, second = (
        {kind: {"id": name, "type_id": 0}}
        for kind, name in (("SpecialToken", SPECIAL_TOKENS["bos"]), ("Sequence", "A"), ("Sequence", "B"))
    )
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    restore_spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, **flags} for i, text in enumerate(SPECIAL_TOKENS.values())],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {text: {"id": text, "ids": [1], "tokens": [text]} for text in [SPECIAL_TOKENS["bos"]]},
        },
        "decoder": {"type": "Sequence", "decoders": [restore_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "unk_token": SPECIAL_TOKENS["unk"],
            "byte_fallback": True,
            "vocab": dict(zip(tokens, range(vocab_size), strict=True)),
            "merges": [],
        },
    }
    config = {f"{role}_token": text for role, text in SPECIAL_TOKENS.items()}
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True, "add_prefix_space": False}
    (directory / "tokenizer.json").write_text(json.dumps(definition))
    (directory / "tokenizer_config.json").write_text(json.dumps(config | options, indent=2))

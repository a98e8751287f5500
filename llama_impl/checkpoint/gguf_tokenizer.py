"""A vocabulary as the tokenizer.* metadata of a GGUF file, and back."""

from dataclasses import replace

import gguf

from llama_impl.checkpoint.gguf_file import GGUFFile
from llama_impl.errors import InputError
from llama_impl.tokenizer.synthetic import build_synthetic_vocabulary
from llama_impl.tokenizer.vocabulary import BYTE_LEVEL, PRE_TOKENIZERS, SENTENCEPIECE, TokenType, Vocabulary

PREFIX = "tokenizer.ggml."
SPECIAL_ID_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
FLAG_KEYS = {"add_bos": "add_bos_token", "add_eos": "add_eos_token", "add_space_prefix": "add_space_prefix"}


def read_gguf_vocabulary(file: GGUFFile) -> Vocabulary | None:
    """Return the file's vocabulary, with llama.cpp's defaults for absent keys, or None if it has no tokens."""
    tokens = file.read_array(PREFIX + "tokens")
    if not tokens:
        return None
    settings = {key.removeprefix(PREFIX): value for key, value in file.settings.items()}
    types = file.read_array(PREFIX + "token_type") or [TokenType.NORMAL] * len(tokens)
    scores = file.read_array(PREFIX + "scores")
    if not isinstance(tokens[0], str) or len(types) < len(tokens) or (scores and len(scores) < len(tokens)):
        raise InputError(f"{file.path}: {PREFIX}tokens must be strings, each with a token_type and a score")
    algorithm = str(settings.get("model"))
    special_ids = {role: settings[key] for role, key in SPECIAL_ID_KEYS.items() if isinstance(settings.get(key), int)}
    vocabulary = Vocabulary(algorithm, tokens, types[: len(tokens)], special_ids=special_ids, add_eos=False)
    if algorithm == SENTENCEPIECE:
        vocabulary.scores = (scores or [0.0] * len(tokens))[: len(tokens)]
        vocabulary.special_ids = {"unk": 0, "bos": 1, "eos": 2} | special_ids
        vocabulary.add_bos = vocabulary.add_space_prefix = True
    else:
        vocabulary.merges = file.read_array(PREFIX + "merges")
        vocabulary.pre_tokenizer = name = str(settings.get("pre", "default"))
        if name in ("llama-bpe", "llama3", "llama-v3"):
            vocabulary.add_bos = True
        elif any(name in names for names in PRE_TOKENIZERS.values()):
            vocabulary.add_bos = False
    for field, key in FLAG_KEYS.items():
        if key in settings:
            setattr(vocabulary, field, bool(settings[key]))
    vocabulary.chat_template = file.settings.get("tokenizer.chat_template") or None
    return vocabulary


def add_gguf_vocabulary(
    writer: gguf.GGUFWriter, vocabulary: Vocabulary | None, vocab_size: int, eos_ids: frozenset[int]
) -> None:
    """Add exactly `vocab_size` tokens: those of `vocabulary` if it is a BPE, else the synthetic ones."""
    if vocabulary is None or vocabulary.algorithm not in (SENTENCEPIECE, BYTE_LEVEL):
        vocabulary = build_synthetic_vocabulary(vocab_size)
        if eos_ids:
            vocabulary = replace(vocabulary, special_ids=vocabulary.special_ids | {"eos": min(eos_ids)})
    padding_count = vocab_size - len(vocabulary.tokens)
    tokens = (vocabulary.tokens + [""] * padding_count)[:vocab_size]
    writer.add_tokenizer_model(vocabulary.algorithm)
    writer.add_token_list([text or f"[PAD{index}]" for index, text in enumerate(tokens)])
    writer.add_token_types(list(map(int, vocabulary.types + [TokenType.UNUSED] * padding_count))[:vocab_size])
    if vocabulary.algorithm == BYTE_LEVEL:
        writer.add_token_merges(vocabulary.merges or [])
        if vocabulary.pre_tokenizer:  # without the key, llama.cpp warns that it splits text differently
            writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    elif vocabulary.scores:
        writer.add_token_scores((vocabulary.scores + [0.0] * padding_count)[:vocab_size])
    special_ids = {SPECIAL_ID_KEYS[role]: token_id for role, token_id in vocabulary.special_ids.items()}
    other_eos_ids = sorted(eos_ids - {special_ids.get("eos_token_id")})
    eos_keys = [key for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key not in special_ids]
    for key, token_id in (special_ids | dict(zip(eos_keys, other_eos_ids, strict=False))).items():
        if 0 <= token_id < vocab_size:
            writer.add_uint32(PREFIX + key, token_id)
    for field, key in FLAG_KEYS.items():
        if getattr(vocabulary, field) is not None:
            writer.add_bool(PREFIX + key, getattr(vocabulary, field))
    if vocabulary.chat_template:
        writer.add_chat_template(vocabulary.chat_template)

"""A tokenizer as format-independent data: what GGUF stores, and what `diff` compares."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

SENTENCEPIECE, BYTE_LEVEL = "llama", "gpt2"  # GGUF's names for the two BPE algorithms
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The split patterns, in order of application, that each value of tokenizer.ggml.pre selects in llama.cpp.
# The first name of each entry is the one that is written.
PRE_TOKENIZERS = {
    (LLAMA3_SPLIT,): ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx"),
    (LLAMA3_SPLIT.replace("{1,3}", ""),): ("qwen2", "deepseek-r1-qwen", "stablelm2"),
    (r"\p{N}", GPT2_SPLIT): ("smollm", "starcoder", "refact", "command-r"),
    (GPT2_SPLIT,): ("gpt-2", "phi-2", "olmo", "mpt"),
}
_PRINTABLE_BYTES = {*range(33, 127), *range(161, 173), *range(174, 256)}
# Byte-level BPE spells the other bytes as the code points from 256. For str.translate on Latin-1 text.
BYTE_SPELLINGS = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE_BYTES))}


class TokenType(IntEnum):
    """The values of SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    """A field is None where the file does not determine it."""

    algorithm: str
    tokens: list[str]  # by id; "" for an id without a token
    types: list[int]
    scores: list[float] | None = None  # SENTENCEPIECE: the pair whose concatenation scores highest merges first
    merges: list[str] | None = None  # "left right", in order of priority
    pre_tokenizer: str | None = None  # BYTE_LEVEL: llama.cpp's name, as in PRE_TOKENIZERS
    special_ids: dict[str, int] = field(default_factory=dict)  # by role: "bos", "eos", "unk" or "pad"
    add_bos: bool | None = None
    add_eos: bool | None = None
    add_space_prefix: bool | None = None
    chat_template: str | None = None

    def set_token(self, token_id: int, text: str, token_type: int) -> None:
        missing_count = token_id + 1 - len(self.tokens)
        self.tokens += [""] * missing_count
        self.types += [TokenType.UNUSED] * missing_count
        if self.scores is not None:
            self.scores += [0.0] * missing_count
        self.tokens[token_id], self.types[token_id] = text, token_type


def build_json_vocabulary(definition: dict[str, Any]) -> Vocabulary:
    """Convert the contents of tokenizer.json, without the settings that other files hold."""
    model = definition["model"]
    steps = _flatten_steps(definition.get("normalizer")) + _flatten_steps(definition.get("pre_tokenizer"))
    algorithm = BYTE_LEVEL if any(step["type"] == "ByteLevel" for step in steps) else SENTENCEPIECE
    if isinstance(model["vocab"], list):
        token_ids, algorithm = {text: index for index, (text, _) in enumerate(model["vocab"])}, "unigram"
    else:
        token_ids = model["vocab"]
    texts = {index: text for text, index in token_ids.items()}
    tokens = [texts.get(index, "") for index in range(max(texts) + 1)]
    vocabulary = Vocabulary(algorithm, tokens, [TokenType.NORMAL if text else TokenType.UNUSED for text in tokens])
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])]
    vocabulary.merges = [" ".join(pair) for pair in pairs]
    if algorithm == BYTE_LEVEL:
        vocabulary.pre_tokenizer = PRE_TOKENIZERS.get(_get_split_patterns(steps), [None])[0]
    elif algorithm == SENTENCEPIECE:
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
        vocabulary.scores = [-float(ranks.get(text, len(pairs))) for text in tokens]
        vocabulary.add_space_prefix = any(map(_has_space_prefix, steps))
        for byte in range(256):
            if (index := token_ids.get(f"<0x{byte:02X}>")) is not None:
                vocabulary.types[index] = TokenType.BYTE
    for entry in definition.get("added_tokens", []):
        token_type = TokenType.CONTROL if entry["special"] else TokenType.USER_DEFINED
        vocabulary.set_token(entry["id"], entry["content"], token_type)
    return vocabulary


def _flatten_steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [
        leaf for child in step.get("normalizers") or step.get("pretokenizers", []) for leaf in _flatten_steps(child)
    ]


def _has_space_prefix(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("add_prefix_space") is not False and step.get("prepend_scheme") != "never"
    return bool(step["type"] == "Prepend")


def _get_split_patterns(steps: list[dict[str, Any]]) -> tuple[str, ...]:
    """A step that is not a plain split is given by its type, which matches no entry of PRE_TOKENIZERS."""
    patterns = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [GPT2_SPLIT] * step.get("use_regex", True)
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(r"\p{N}")
        elif step["type"] == "Split" and step["behavior"] == "Isolated":
            patterns += step["pattern"].values()
        elif step["type"] != "NFC":  # llama.cpp's converter gives Qwen, which has this step, the name qwen2
            patterns.append(step["type"])
    return tuple(patterns)


def build_rank_vocabulary(ranks: dict[bytes, int]) -> Vocabulary:
    """Convert tiktoken's ranks: every split of a token into two tokens is a merge, at that token's rank."""
    token_ids = {token.decode("latin-1").translate(BYTE_SPELLINGS): rank for token, rank in ranks.items()}
    tokens = sorted(token_ids, key=token_ids.__getitem__)
    merges = []
    for text in tokens:
        splits = ((token_ids.get(text[:index]), token_ids.get(text[index:])) for index in range(1, len(text)))
        pairs = sorted((left, right) for left, right in splits if left is not None and right is not None)
        merges += [f"{tokens[left]} {tokens[right]}" for left, right in pairs]
    return Vocabulary(BYTE_LEVEL, tokens, [TokenType.NORMAL] * len(tokens), merges=merges, pre_tokenizer="llama-bpe")

"""One tokenizer class for each file format."""

import base64
import re
from abc import ABC, abstractmethod
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from llama_impl.errors import InputError, read_json
from llama_impl.tokenizer.settings import AddedToken, read_settings
from llama_impl.tokenizer.vocabulary import (
    LLAMA3_SPLIT,
    SENTENCEPIECE,
    TokenType,
    Vocabulary,
    build_json_vocabulary,
    build_rank_vocabulary,
)

MAX_TOKEN_ID = 1 << 22
# normalizer_spec {add_dummy_prefix: false}, which protobuf merges into the message that it is appended to.
NO_SPACE_PREFIX = b"\x1a\x02\x18\x00"
# Llama 3's 256 special tokens follow the ranks. The file does not store their names.
LLAMA3_SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"),
        *("python_tag", "image", *(f"reserved_special_token_{index}" for index in range(2, 246))),
    )
]


class Tokenizer(ABC):
    """Applies what the formats share: added tokens, and the ids before and after a prompt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = read_settings(path.parent)
        self.special_ids: dict[str, int] = {}  # by role: "bos", "eos", "unk" or "pad"
        self.prefix_ids: list[int] = []
        self.suffix_ids: list[int] = []
        self._added_tokens: dict[str, AddedToken] = {}  # those that the format's library does not match itself
        model_size = self._load_model()
        for role, text in self.settings.special_tokens.items():
            token_id = self._added_tokens[text].id if text in self._added_tokens else self._get_token_id(text)
            if token_id is not None:
                self.special_ids[role] = token_id
        self.prefix_ids = self._apply_setting(self.settings.add_bos, "bos", self.prefix_ids)
        self.suffix_ids = self._apply_setting(self.settings.add_eos, "eos", self.suffix_ids)
        for text, token in self._added_tokens.items():
            if not text or not 0 <= token.id < MAX_TOKEN_ID:
                raise InputError(f"{path}: added token {text!r} must be non-empty, with an id below {MAX_TOKEN_ID}")
        self._added_texts = {token.id: "" if token.special else text for text, token in self._added_tokens.items()}
        longest_first = sorted(self._added_tokens, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.vocab_size = max(model_size, max(self._added_texts, default=0) + 1)
        end_ids = (self._added_tokens[text].id for text in ("<|eom_id|>", "<|eot_id|>") if text in self._added_tokens)
        self.eos_ids = frozenset({self.special_ids.get("eos", -1), *end_ids} - {-1})

    def encode(self, text: str) -> list[int]:
        """Return the ids of a prompt, with BOS if the model uses it."""
        parts = self._added_pattern.split(text)  # segments of text at even indices, added tokens at odd ones
        token_ids = list(self.prefix_ids)
        for index in range(0, len(parts), 2):
            segment = parts[index]
            if index and self._added_tokens[parts[index - 1]].rstrip:
                segment = segment.lstrip()
            next_token = self._added_tokens[parts[index + 1]] if index + 1 < len(parts) else None
            if next_token and next_token.lstrip:
                segment = segment.rstrip()
            token_ids += self._encode_segment(segment, is_first=index == 0) if segment else []
            token_ids += [next_token.id] if next_token else []
        return token_ids + self.suffix_ids

    def decode(self, ids: list[int]) -> str:
        """Return the text, without special tokens and without ids that only pad the model's embedding."""
        visible_ids = (index for index in ids if index < self.vocab_size and self._added_texts.get(index) != "")
        return "".join(
            "".join(map(self._added_texts.__getitem__, run)) if is_added else self._decode_run(list(run), position == 0)
            for position, (is_added, run) in enumerate(groupby(visible_ids, self._added_texts.__contains__))
        )

    def build_vocabulary(self) -> Vocabulary:
        vocabulary = self._build_model_vocabulary()
        for text, token in self._added_tokens.items():
            vocabulary.set_token(token.id, text, TokenType.CONTROL if token.special else TokenType.USER_DEFINED)
        vocabulary.special_ids = self.special_ids | dict(zip(["bos"], self.prefix_ids, strict=False))
        vocabulary.add_bos, vocabulary.add_eos = bool(self.prefix_ids), bool(self.suffix_ids)
        vocabulary.chat_template = self.settings.chat_template
        return vocabulary

    def _apply_setting(self, is_added: bool | None, role: str, default_ids: list[int]) -> list[int]:
        """add_bos_token and add_eos_token override the tokenizer file, as in llama.cpp."""
        if is_added and not default_ids and role in self.special_ids:
            return [self.special_ids[role]]
        return default_ids if is_added in (None, True) else []

    @abstractmethod
    def _load_model(self) -> int:
        """Load `path`, set the format's defaults for the attributes, and return the number of tokens in the file."""

    @abstractmethod
    def _get_token_id(self, text: str) -> int | None: ...

    @abstractmethod
    def _encode_segment(self, text: str, is_first: bool) -> list[int]: ...

    @abstractmethod
    def _decode_run(self, ids: list[int], is_first: bool) -> str: ...

    @abstractmethod
    def _build_model_vocabulary(self) -> Vocabulary: ...


class JsonTokenizer(Tokenizer):
    def _load_model(self) -> int:
        import tokenizers

        model: Any = tokenizers.Tokenizer.from_str(self.path.read_text(encoding="utf-8-sig"))
        # Files saved after fine-tuning often keep that run's truncation and padding.
        if tokenizers.__version__.startswith("0."):  # which transformers 4 and 5 require
            model.no_truncation()
            model.no_padding()
        else:
            model.truncation = model.padding = None
            model = model.compile()
        self._model = model
        template_ids = model.encode("").ids
        id_pairs = zip(template_ids, model.encode("a").ids, strict=False)
        self.prefix_ids = [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], id_pairs)]
        self.suffix_ids = template_ids[len(self.prefix_ids) :]
        added_tokens = self.settings.added_tokens.items()
        self._added_tokens = {text: token for text, token in added_tokens if model.id_to_token(token.id) is None}
        return model.get_vocab_size()

    def _get_token_id(self, text: str) -> int | None:
        return self._model.token_to_id(text)

    def _encode_segment(self, text: str, is_first: bool) -> list[int]:
        return self._model.encode(text, add_special_tokens=False).ids

    def _decode_run(self, ids: list[int], is_first: bool) -> str:
        return self._model.decode(ids)

    def _build_model_vocabulary(self) -> Vocabulary:
        return build_json_vocabulary(read_json(self.path))


class SentencePieceTokenizer(Tokenizer):
    def _load_model(self) -> int:
        from sentencepiece import SentencePieceProcessor

        self._unprefixed_model = SentencePieceProcessor(model_proto=self.path.read_bytes() + NO_SPACE_PREFIX)
        is_unprefixed = self.settings.add_prefix_space is False
        model = self._unprefixed_model if is_unprefixed else SentencePieceProcessor(model_file=str(self.path))
        self._model = model
        default_ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id()}
        self.special_ids = {role: index for role, index in default_ids.items() if index >= 0}
        self.prefix_ids = [model.bos_id()] if model.bos_id() >= 0 else []
        # Meta's code reads "</s>" as text. A directory saved by transformers names the tokens that it matches.
        named_ids = {text: self._get_token_id(text) for text in self.settings.special_tokens.values()}
        self._added_tokens = {text: AddedToken(index, True) for text, index in named_ids.items() if index is not None}
        self._added_tokens |= self.settings.added_tokens
        if bos_token := self._added_tokens.get(self.settings.special_tokens.get("bos", "")):
            self.prefix_ids = [bos_token.id]
        return model.vocab_size()

    def _get_token_id(self, text: str) -> int | None:
        token_id = self._model.piece_to_id(text)
        return token_id if self._model.id_to_piece(token_id) == text else None

    def _select_model(self, is_first: bool) -> Any:
        return self._model if is_first or self.settings.legacy else self._unprefixed_model

    def _encode_segment(self, text: str, is_first: bool) -> list[int]:
        return self._select_model(is_first).encode(text)

    def _decode_run(self, ids: list[int], is_first: bool) -> str:
        return self._select_model(is_first).decode([index for index in ids if index < self._model.vocab_size()])

    def _build_model_vocabulary(self) -> Vocabulary:
        model, ids = self._model, list(range(self._model.vocab_size()))
        types: list[int] = [TokenType.NORMAL] * len(ids)
        for token_type in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED, TokenType.BYTE):
            for index in filter(getattr(model, f"is_{token_type.name.lower()}"), ids):
                types[index] = token_type
        add_space_prefix = model.normalize("a") != "a"
        return Vocabulary(
            SENTENCEPIECE, model.id_to_piece(ids), types, model.get_score(ids), add_space_prefix=add_space_prefix
        )


class TiktokenTokenizer(Tokenizer):
    def _load_model(self) -> int:
        import tiktoken

        # tiktoken's own loader caches by path, so it would return stale ranks for a replaced file.
        lines = (line.split() for line in self.path.read_text(encoding="utf-8-sig").splitlines() if line.strip())
        self._ranks = ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < 256:
            raise InputError(f"{self.path}: the ranks have gaps, so the file is damaged or truncated")
        self._model = tiktoken.Encoding(self.path.name, pat_str=LLAMA3_SPLIT, mergeable_ranks=ranks, special_tokens={})
        renamed_ids = {token.id for token in self.settings.added_tokens.values()}
        special_tokens = enumerate(LLAMA3_SPECIAL_TOKENS, len(ranks))
        self._added_tokens = {text: AddedToken(i, True) for i, text in special_tokens if i not in renamed_ids}
        self._added_tokens |= self.settings.added_tokens
        self.special_ids, self.prefix_ids = {"bos": len(ranks), "eos": len(ranks) + 1}, [len(ranks)]
        return len(ranks)

    def _get_token_id(self, text: str) -> int | None:
        return self._ranks.get(text.encode())

    def _encode_segment(self, text: str, is_first: bool) -> list[int]:
        return self._model.encode_ordinary(text)

    def _decode_run(self, ids: list[int], is_first: bool) -> str:
        return self._model.decode([index for index in ids if index < len(self._ranks)])

    def _build_model_vocabulary(self) -> Vocabulary:
        return build_rank_vocabulary(self._ranks)

"""Reference tokenization in plain Python. It shares no code with llama_impl or with the tokenizers library.

A SentencePiece model has no specification but its library, so that library encodes the text between added tokens.
An option that is not implemented here raises NotImplementedError.
"""

import base64
import json
import math
import unicodedata
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import regex

WORD_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_HIDDEN_BYTES = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
BYTE_CHARACTERS = [chr(256 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte) for byte in range(256)]
Step = dict[str, Any]


def build_reference_encoder(path: Path) -> Callable[[str], list[int]]:
    """Return a function from a prompt to its ids, for tokenizer.json or tokenizer.model at `path`."""
    config = _read_json(path.with_name("special_tokens_map.json")) | _read_json(path.with_name("tokenizer_config.json"))
    added_ids = _read_json(path.with_name("added_tokens.json"))
    added = {text: {"id": index, "content": text} for text, index in added_ids.items()}
    added |= {
        entry["content"]: entry | {"id": int(i)} for i, entry in (config.get("added_tokens_decoder") or {}).items()
    }
    model: JsonModel | SentencePieceModel | TiktokenModel
    if path.suffix == ".json":
        model = JsonModel(_read_json(path))
    else:
        model = SentencePieceModel(path, config) if path.read_bytes()[:1] == b"\n" else TiktokenModel(path)
    added |= model.added
    boundary_ids = {}
    for role, default_ids in (("bos", model.prefix), ("eos", model.suffix)):
        entry, is_added = config.get(f"{role}_token"), config.get(f"add_{role}_token")
        text = entry["content"] if isinstance(entry, dict) else entry or ""
        token_id = added[text]["id"] if text in added else model.vocabulary.get(text)
        if is_added and not default_ids and token_id is not None:
            default_ids = [token_id]
        boundary_ids[role] = [] if is_added is False else default_ids
    by_stage: dict[bool, dict[str, Step]] = {False: {}, True: {}}
    for text, entry in added.items():
        is_normalized = bool(entry.get("normalized")) and text in model.added
        by_stage[is_normalized][model.normalize(text) if is_normalized else text] = entry
    split_raw, split_normalized = _build_splitter(by_stage[False]), _build_splitter(by_stage[True])

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        for outer in split_raw(text):
            for part in [outer] if isinstance(outer, int) else split_normalized(model.normalize(outer)):
                ids += [part] if isinstance(part, int) else model.encode(part, is_first=not ids)
        return boundary_ids["bos"] + ids + boundary_ids["eos"]

    return encode


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _build_splitter(tokens: dict[str, Step]) -> Callable[[str], Iterator[str | int]]:
    """The splitter yields the id of each added token, longest match first, and the text between them."""
    if any(entry.get("single_word") for entry in tokens.values()):
        raise NotImplementedError("an added token with single_word")
    pattern = regex.compile(r"\L<tokens>", tokens=list(tokens)) if tokens else regex.compile("(?!)")

    def split(text: str) -> Iterator[str | int]:
        while match := pattern.search(text):
            entry, before, text = tokens[match[0]], text[: match.start()], text[match.end() :]
            yield from filter(None, [before.rstrip() if entry.get("lstrip") else before])
            yield entry["id"]
            text = text.lstrip() if entry.get("rstrip") else text
        yield from filter(None, [text])

    return split


def merge_symbols(symbols: list[Any], get_rank: Callable[[tuple[Any, Any]], float]) -> list[Any]:
    """BPE: merge the leftmost adjacent pair of lowest rank, until no pair has a finite rank."""
    ranks = list(map(get_rank, pairwise(symbols)))
    while (rank := min(ranks, default=math.inf)) < math.inf:
        index = ranks.index(rank)
        symbols[index : index + 2] = [symbols[index] + symbols[index + 1]]
        start = max(index - 1, 0)
        ranks[start : index + 2] = map(get_rank, pairwise(symbols[start : index + 2]))
    return symbols


def _split_isolated(pattern: str, text: str) -> list[str]:
    offsets = [0, *(offset for match in regex.finditer(pattern, text) for offset in match.span()), len(text)]
    return [text[start:stop] for start, stop in pairwise(offsets) if start < stop]


def _list_steps(step: Step | None, key: str) -> list[Step]:
    if step and step["type"] == "Sequence":
        return [leaf for child in step[key] for leaf in _list_steps(child, key)]
    return [step] if step else []


def _get_pattern(step: Step) -> str:
    return step["pattern"].get("Regex") or regex.escape(step["pattern"]["String"])


class JsonModel:
    def __init__(self, definition: Step) -> None:
        self.options = options = definition["model"]
        if options.get("type", "BPE") != "BPE":
            raise NotImplementedError(f"the {options['type']} model")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if options.get(key):
                raise NotImplementedError(f"BPE with {key}")
        self.vocabulary = options["vocab"]
        pairs = (tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in options["merges"])
        self.ranks = {pair: rank for rank, pair in enumerate(pairs)}
        self.added = {entry["content"]: entry for entry in definition.get("added_tokens", [])}
        self.normalizers = _list_steps(definition.get("normalizer"), "normalizers")
        self.pre_tokenizers = _list_steps(definition.get("pre_tokenizer"), "pretokenizers")
        self.prefix: list[int] = []
        self.suffix: list[int] = []
        for step in _list_steps(definition.get("post_processor"), "processors"):
            if step["type"] not in ("TemplateProcessing", "ByteLevel"):
                raise NotImplementedError(f"the {step['type']} post-processor")
            target = self.prefix
            for item in step.get("single", []):
                if "Sequence" in item:
                    target = self.suffix
                else:
                    target += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]

    def normalize(self, text: str) -> str:
        for step in self.normalizers:
            if step["type"] in ("NFC", "NFD", "NFKC", "NFKD"):
                text = unicodedata.normalize(step["type"], text)
            elif step["type"] == "Prepend":
                text = text and step["prepend"] + text
            elif step["type"] == "Replace":
                text = regex.sub(_get_pattern(step), step["content"].replace("\\", r"\\"), text)
            else:
                raise NotImplementedError(f"the {step['type']} normalizer")
        return text

    def encode(self, text: str, is_first: bool) -> list[int]:
        words = [text]
        for step in self.pre_tokenizers:
            words = [part for i, word in enumerate(words) for part in self._split(step, word, is_first and i == 0)]
        return [token_id for word in words for token_id in self._encode_word(word)]

    def _split(self, step: Step, text: str, is_first: bool) -> list[str]:
        if step["type"] == "Split" and step["behavior"] == "Isolated":
            return _split_isolated(_get_pattern(step), text)
        if step["type"] == "Split" and step["behavior"] == "MergedWithPrevious" and not step["invert"]:
            return _split_isolated(rf"(?s).*?(?:{_get_pattern(step)})", text)
        if step["type"] == "Digits":
            return _split_isolated(r"\p{N}" if step["individual_digits"] else r"\p{N}+", text)
        if step["type"] == "ByteLevel":
            text = " " + text.removeprefix(" ") if step.get("add_prefix_space") else text
            words = _split_isolated(WORD_SPLIT, text) if step.get("use_regex", True) else [text]
            return ["".join(BYTE_CHARACTERS[byte] for byte in word.encode()) for word in words]
        if step["type"] == "Metaspace":
            space, scheme = step["replacement"], step.get("prepend_scheme", "always")
            text = text.replace(" ", space)
            if step.get("add_prefix_space", True) and (scheme == "always" or (scheme == "first" and is_first)):
                text = space + text.removeprefix(space)
            return _split_isolated(f"{space}[^{space}]*", text) if step.get("split", True) else [text]
        raise NotImplementedError(f"the {step['type']} pre-tokenizer {step.get('behavior', '')}".rstrip())

    def _encode_word(self, word: str) -> list[int]:
        if self.options.get("ignore_merges") and word in self.vocabulary:
            return [self.vocabulary[word]]
        symbols: list[str] = []
        unknown = self.options.get("unk_token")
        for character in word:
            byte_tokens = [f"<0x{byte:02X}>" for byte in character.encode()]
            if character in self.vocabulary:
                symbols.append(character)
            elif self.options.get("byte_fallback") and all(token in self.vocabulary for token in byte_tokens):
                symbols += byte_tokens
            elif unknown and not (self.options.get("fuse_unk") and symbols[-1:] == [unknown]):
                symbols.append(unknown)
        return [
            self.vocabulary[symbol] for symbol in merge_symbols(symbols, lambda pair: self.ranks.get(pair, math.inf))
        ]


class TiktokenModel:
    normalize = staticmethod(str)

    def __init__(self, path: Path) -> None:
        fields = path.read_text(encoding="utf-8-sig").split()
        self.vocabulary: dict[Any, int] = dict(
            zip(map(base64.b64decode, fields[::2]), map(int, fields[1::2]), strict=True)
        )
        offsets = {"<|end_of_text|>": 1, "<|start_header_id|>": 6, "<|end_header_id|>": 7, "<|eot_id|>": 9}
        self.added: dict[str, Step] = {text: {"id": len(self.vocabulary) + offset} for text, offset in offsets.items()}
        self.prefix, self.suffix = [len(self.vocabulary)], list[int]()

    def encode(self, text: str, is_first: bool) -> list[int]:
        ids: list[int] = []
        for word in map(str.encode, regex.findall(LLAMA3_SPLIT, text)):
            symbols = [word] if word in self.vocabulary else [bytes([byte]) for byte in word]
            ids += map(self.vocabulary.__getitem__, merge_symbols(symbols, self._get_rank))
        return ids

    def _get_rank(self, pair: tuple[bytes, bytes]) -> float:
        return self.vocabulary.get(b"".join(pair), math.inf)


class SentencePieceModel:
    normalize = staticmethod(str)

    def __init__(self, path: Path, config: Step) -> None:
        from sentencepiece import SentencePieceProcessor

        if config.get("add_prefix_space") is False:
            path_bytes = path.read_bytes() + bytes([0x1A, 2, 0x18, 0])  # normalizer_spec {add_dummy_prefix: false}
        else:
            path_bytes = path.read_bytes()
        self.processor = processor = SentencePieceProcessor(model_proto=path_bytes)
        self.vocabulary = {processor.id_to_piece(index): index for index in range(processor.vocab_size())}
        self.added: dict[str, Step] = {}
        self.prefix, self.suffix = [processor.bos_id()] * (processor.bos_id() >= 0), list[int]()

    def encode(self, text: str, is_first: bool) -> list[int]:
        if not is_first:
            raise NotImplementedError("text after an added token, which libraries prefix differently")
        return self.processor.encode(text)

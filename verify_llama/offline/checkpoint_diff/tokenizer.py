"""Compares what surrounds the weights: the tokenizer, the EOS ids and the generation defaults."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.errors import read_json
from llama_impl.tokenizer import TiktokenTokenizer, Tokenizer, find_tokenizer, load_tokenizer
from llama_impl.tokenizer.vocabulary import BYTE_LEVEL, PRE_TOKENIZERS, TokenType, Vocabulary
from verify_llama.offline.checkpoint_diff.rounding import has_inversion
from verify_llama.probes.tokenizer_fixtures import EDGE_CASE_TEXTS, build_added_token_texts, build_vocabulary_texts
from verify_llama.report.model import Check, Finding, Report

PADDING_TOKEN = re.compile(r"\[PAD\d+\]|<dummy\d+>")
# llama.cpp also stops at these tokens, which it finds by name, so a GGUF file need not list them.
GGUF_EOS_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"}
GGUF_EOS_TOKENS |= {"<end_of_turn>", "<eos>", "</s>", "<EOT>"}
GGUF_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
GGUF_SAMPLING_KEYS |= {key: key for key in ("top_k", "top_p", "min_p")}
GENERATION_DEFAULTS = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}
GENERATION_DEFAULTS |= {"num_beams": 1, "max_length": 20, "min_length": 0}
INERT_GENERATION_KEY = re.compile(r"_.*|transformers_version|use_cache|cache_implementation|output_.*|pad_token_id")


@dataclass(frozen=True)
class Recorder:
    report: Report
    command: str

    def record_check(self, name: str, cause: str | None, component: str = "tokenizer") -> None:
        """`cause` describes the difference, or is None if there is none."""
        self.report.checks.append(Check(name, component, "", cause is None, None))
        if cause:
            cause_id = "tokenizer" if component == "tokenizer" else "generation"
            self.report.findings.append(
                Finding(component, None, cause, None, None, self.command, name, cause_id=cause_id)
            )

    def compare_values(self, name: str, left: Any, right: Any, component: str = "tokenizer") -> None:
        self.record_check(name, None if left == right else _describe_pair(name, left, right), component)


def _describe_pair(name: str, left: Any, right: Any) -> str:
    return f"{name} is {left!r:.80} in the first and {right!r:.80} in the second"


@dataclass(frozen=True)
class Side:
    checkpoint: Checkpoint
    vocabulary: Vocabulary | None
    tokenizer: Tokenizer | None  # None for GGUF, whose vocabulary is read but not run

    def get_eos_ids(self) -> tuple[set[int], set[int]]:
        """The ids that the files declare as EOS, and those at which the format's engine may also stop."""
        declared_ids = set(self.checkpoint.eos_ids)
        if self.tokenizer:
            is_named_in_code = isinstance(self.tokenizer, TiktokenTokenizer)
            eos_id = None if is_named_in_code else self.tokenizer.special_ids.get("eos")
            return declared_ids or ({eos_id} if eos_id is not None else set()), set(self.tokenizer.eos_ids)
        tokens = self.vocabulary.tokens if self.vocabulary else []
        return declared_ids, {index for index, text in enumerate(tokens) if text in GGUF_EOS_TOKENS}


def compare_tokenizers(report: Report, first: Checkpoint, second: Checkpoint, command: str) -> None:
    recorder = Recorder(report, command)
    left, right = (
        Side(side, side.read_vocabulary(), load_tokenizer(path) if (path := find_tokenizer(side.path)) else None)
        for side in (first, second)
    )
    if left.vocabulary and right.vocabulary:
        sides = left, right
        _compare_tokens(recorder, left.vocabulary, right.vocabulary, sides)
        _compare_settings(recorder, left.vocabulary, right.vocabulary, sides)
        if left.tokenizer and right.tokenizer:
            _compare_token_ids(recorder, left.tokenizer, right.tokenizer, left.vocabulary)
        elif left.vocabulary.algorithm == right.vocabulary.algorithm == BYTE_LEVEL:
            _compare_pre_tokenizers(recorder, left.vocabulary.pre_tokenizer, right.vocabulary.pre_tokenizer, sides)
    else:
        owner = "the second has no" if left.vocabulary else "the first has no" if right.vocabulary else "neither has a"
        report.skip("tokenizer", f"{owner} tokenizer")
    _compare_eos_ids(recorder, left, right)
    _compare_generation_configs(recorder, first, second)


def _compare_tokens(recorder: Recorder, left: Vocabulary, right: Vocabulary, sides: tuple[Side, Side]) -> None:
    recorder.compare_values("tokenizer algorithm", left.algorithm, right.algorithm)
    has_tiktoken = any(isinstance(side.tokenizer, TiktokenTokenizer) for side in sides)
    vocab_size = min(side.checkpoint.config.vocab_size for side in sides)  # converters drop tokens without a row
    token_cause = type_cause = None
    for index, texts in enumerate(zip_longest(left.tokens[:vocab_size], right.tokens[:vocab_size], fillvalue="")):
        if texts[0] != texts[1]:
            spellings = {"" if PADDING_TOKEN.fullmatch(text) else text.replace("▁", " ") for text in texts}
            # A tiktoken file does not name its special tokens, and each release uses more of the reserved ones.
            if len(spellings) == 2 and not (has_tiktoken and "reserved_special_token" in "".join(texts)):
                token_cause = token_cause or _describe_pair(f"token {index}", *texts)
        elif {left.types[index], right.types[index]} == {TokenType.NORMAL, TokenType.CONTROL}:
            owner = "first" if left.types[index] == TokenType.CONTROL else "second"
            type_cause = type_cause or f"token {index}, {texts[0]!r}, is a special token only in the {owner}"
    recorder.record_check("tokenizer vocabulary", token_cause)
    recorder.record_check("tokenizer token types", type_cause)
    if token_cause:
        return
    if left.merges is not None and right.merges is not None:
        # tiktoken ranks the merged tokens, not the pairs.
        lists = [
            list(dict.fromkeys(m.replace(" ", "") for m in v.merges or [])) if has_tiktoken else v.merges or []
            for v in (left, right)
        ]
        mismatches = (row for row in enumerate(zip_longest(*lists)) if row[1][0] != row[1][1])
        cause = next((_describe_pair(f"merge {index}", *merges) for index, merges in mismatches), None)
        recorder.record_check("tokenizer merges", cause)
    elif left.scores and right.scores:
        merges = left.merges if left.merges is not None else right.merges
        merged_texts = {merge.replace(" ", "") for merge in merges} if merges is not None else set(left.tokens)
        rows = zip(left.tokens, left.types, left.scores, right.scores, strict=False)
        scores = np.array(
            [s for text, kind, *s in rows if kind == TokenType.NORMAL and text[1:] and text in merged_texts]
        )
        is_same = not scores.size or not (has_inversion(*scores.T) or np.ptp(scores, axis=0).astype(bool).sum() == 1)
        recorder.record_check("tokenizer scores", None if is_same else "the scores give the merges a different order")


def _compare_settings(recorder: Recorder, left: Vocabulary, right: Vocabulary, sides: tuple[Side, Side]) -> None:
    pairs = {
        "tokenizer BOS id": (left.special_ids.get("bos"), right.special_ids.get("bos")),
        "tokenizer add_bos_token": (left.add_bos, right.add_bos),
        "tokenizer add_eos_token": (left.add_eos, right.add_eos),
        "tokenizer add_space_prefix": (left.add_space_prefix, right.add_space_prefix),
    }
    if all(side.checkpoint.format != "meta" for side in sides):  # Meta's code holds these
        pairs["tokenizer EOS id"] = left.special_ids.get("eos"), right.special_ids.get("eos")
        templates = [(side.chat_template or "").replace("\r\n", "\n").strip() for side in (left, right)]
        index = next((i for i, (x, y) in enumerate(zip_longest(*templates)) if x != y), None)
        name = f"the chat template from character {index}"
        cause = None if index is None else _describe_pair(name, *(template[index:] for template in templates))
        recorder.record_check("tokenizer chat template", cause)
    for name, values in pairs.items():
        if None not in values:
            recorder.compare_values(name, *values)
        elif name == "tokenizer add_bos_token":
            recorder.report.skip(name, "the GGUF file leaves it to llama.cpp's default for its pre-tokenizer")


def _compare_pre_tokenizers(recorder: Recorder, left: str | None, right: str | None, sides: tuple[Side, Side]) -> None:
    canonical_names = {name: names[0] for names in PRE_TOKENIZERS.values() for name in names} | {"default": "default"}
    if all(side.tokenizer is None for side in sides) or {left, right} <= canonical_names.keys():
        left_name, right_name = (canonical_names.get(name or "", name) for name in (left, right))
        recorder.compare_values("tokenizer.ggml.pre", left_name, right_name)
    else:
        recorder.report.skip("tokenizer.ggml.pre", "the split pattern is not that of Llama 3, Qwen, SmolLM or GPT-2")


def _compare_token_ids(recorder: Recorder, left: Tokenizer, right: Tokenizer, vocabulary: Vocabulary) -> None:
    texts = [*EDGE_CASE_TEXTS, *build_vocabulary_texts(vocabulary, np.random.default_rng(0))]
    if type(left) is type(right):
        # Meta's SentencePiece file has no config that names special tokens, so its code reads them as text.
        if left.path.suffix == ".json" or (left.settings.special_tokens and right.settings.special_tokens):
            texts += build_added_token_texts(vocabulary)
    elif vocabulary.algorithm != BYTE_LEVEL:
        texts = [text.lstrip(" ") for text in texts]
        recorder.report.skip("spaces at the start of a text or after a special token", "the two formats differ there")
    if left.path.suffix == right.path.suffix == ".json":
        definitions = read_json(left.path), read_json(right.path)
        for key in ("truncation", "padding"):  # the tokenizers library applies these to every prompt
            recorder.compare_values(f"tokenizer {key}", *(definition.get(key) for definition in definitions))
    cause = None
    for text in texts:
        ids = [side.encode(text)[len(side.prefix_ids) : -len(side.suffix_ids) or None] for side in (left, right)]
        if ids[0] != ids[1]:
            cause = _describe_pair(f"the encoding of {text!r:.60}", *ids)
        elif type(left) is type(right) and left.decode(ids[0]) != right.decode(ids[0]):
            cause = _describe_pair(f"the decoding of {ids[0]!r:.60}", left.decode(ids[0]), right.decode(ids[0]))
        if cause:
            break
    recorder.record_check("tokenizer token ids", cause)


def _compare_eos_ids(recorder: Recorder, left: Side, right: Side) -> None:
    (left_ids, left_implied), (right_ids, right_implied) = left.get_eos_ids(), right.get_eos_ids()
    if not (left_ids | left_implied and right_ids | right_implied):
        recorder.report.skip("EOS ids", "only one checkpoint, or neither, stores any")
        return
    if left.checkpoint.format == right.checkpoint.format == "hf":  # transformers stops only at declared ids
        left_implied = right_implied = set()
    is_same = left_ids <= right_ids | right_implied and right_ids <= left_ids | left_implied
    id_lists = sorted(left_ids or left_implied), sorted(right_ids or right_implied)
    recorder.record_check("EOS ids", None if is_same else _describe_pair("the set of EOS ids", *id_lists))


def _compare_generation_configs(recorder: Recorder, first: Checkpoint, second: Checkpoint) -> None:
    left, right = map(_read_generation_config, (first, second))
    stores_all_keys = first.format == second.format == "hf"
    for key in sorted(left.keys() | right.keys()):
        if stores_all_keys or (key in left and key in right):
            left_value, right_value = (side.get(key, GENERATION_DEFAULTS.get(key)) for side in (left, right))
            recorder.compare_values(f"generation_config.{key}", left_value, right_value, component="sampling")
        elif not key.endswith("_token_id"):
            recorder.report.skip(f"generation_config.{key}", "only one checkpoint stores it")


def _read_generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.format == "gguf":
        metadata = getattr(checkpoint, "settings", {})
        values = {key: metadata.get(f"general.sampling.{name}") for key, name in GGUF_SAMPLING_KEYS.items()}
    elif checkpoint.format == "hf":
        path, model_config = checkpoint.path / "generation_config.json", read_json(checkpoint.path / "config.json")
        values = {key: model_config.get(key) for key in ("bos_token_id", "eos_token_id")}
        values |= {key: value for key, value in (read_json(path) if path.exists() else {}).items() if value is not None}
        # An id that only config.json lists does not stop generation. Other differences are those of the EOS ids.
        eos_ids: Any = values.pop("eos_token_id")
        values["ignored_eos_token_id"] = sorted(checkpoint.eos_ids - set(np.ravel(eos_ids).tolist())) or None
    else:
        values = {}
    return {
        key: value for key, value in values.items() if value is not None and not INERT_GENERATION_KEY.fullmatch(key)
    }

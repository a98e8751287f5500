"""The files that transformers saves beside a tokenizer: special tokens, added tokens and BOS handling."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_impl.errors import InputError, read_json, translate_read_errors


@dataclass(frozen=True)
class AddedToken:
    """A string that is matched in the text before the tokenizer's model runs."""

    id: int
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class TokenizerSettings:
    special_tokens: dict[str, str]  # by role: "bos", "eos", "unk" or "pad"
    added_tokens: dict[str, AddedToken]
    add_bos: bool | None  # None where the key is absent
    add_eos: bool | None
    add_prefix_space: bool | None
    legacy: bool  # whether text after an added token also gets SentencePiece's space prefix
    chat_template: str | None


def read_settings(directory: Path) -> TokenizerSettings:
    config_path = directory / "tokenizer_config.json"
    config, token_map, added_ids = (
        read_json(path) if path.exists() else dict[str, Any]()
        for path in (config_path, directory / "special_tokens_map.json", directory / "added_tokens.json")
    )
    for key in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"):
        if config.get(key) not in (None, True, False):
            raise InputError(f"{config_path}: {key} must be true or false, got {str(config[key])[:60]!r}")
    with translate_read_errors(config_path if config else directory / "added_tokens.json", "a tokenizer config"):
        entries = {role: (token_map | config).get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")}
        special_tokens = {role: _get_content(entry) for role, entry in entries.items() if entry}
        special_texts = {
            *special_tokens.values(),
            *map(_get_content, (token_map | config).get("additional_special_tokens") or []),
        }
        added_tokens = {text: AddedToken(int(index), text in special_texts) for text, index in added_ids.items()}
        for index, entry in (config.get("added_tokens_decoder") or {}).items():
            flags = (bool(entry.get(flag)) for flag in ("special", "lstrip", "rstrip"))
            added_tokens[entry["content"]] = AddedToken(int(index), *flags)
        chat_template = config.get("chat_template")
        if isinstance(chat_template, list):
            chat_template = {entry["name"]: entry["template"] for entry in chat_template}.get("default")
    if (template_path := directory / "chat_template.jinja").exists():
        with translate_read_errors(template_path, "UTF-8 text"):
            chat_template = template_path.read_text(encoding="utf-8-sig")
    return TokenizerSettings(
        special_tokens,
        added_tokens,
        config.get("add_bos_token"),
        config.get("add_eos_token"),
        config.get("add_prefix_space"),
        config.get("legacy") is not False,
        chat_template,
    )


def _get_content(entry: Any) -> str:
    return entry if isinstance(entry, str) else entry["content"]

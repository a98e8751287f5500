"""Text to token ids and back, from tokenizer.json, SentencePiece or Llama 3's tiktoken file."""

from pathlib import Path

from llama_impl.errors import translate_read_errors
from llama_impl.tokenizer.encoders import JsonTokenizer, SentencePieceTokenizer, TiktokenTokenizer, Tokenizer

__all__ = [
    "JsonTokenizer",
    "SentencePieceTokenizer",
    "TiktokenTokenizer",
    "Tokenizer",
    "find_tokenizer",
    "load_tokenizer",
]


def load_tokenizer(path: Path) -> Tokenizer:
    """Load the tokenizer file at `path`, with the settings stored beside it."""
    with translate_read_errors(path, "a tokenizer"):
        if path.suffix == ".json":
            return JsonTokenizer(path)
        # Llama 2 and 3 both name the file tokenizer.model. A SentencePiece protobuf starts with the tag of field 1.
        with path.open("rb") as file:
            is_protobuf = file.read(1) == b"\n"
        return SentencePieceTokenizer(path) if is_protobuf else TiktokenTokenizer(path)


def find_tokenizer(directory: Path) -> Path | None:
    """Return a checkpoint directory's tokenizer file. Meta ships Llama 1 and 2 with it in the parent directory."""
    candidates = [directory / "tokenizer.json", directory / "tokenizer.model"]
    if (directory / "params.json").exists():
        candidates.append(directory.resolve().parent / "tokenizer.model")
    return next((path for path in candidates if path.exists()), None)

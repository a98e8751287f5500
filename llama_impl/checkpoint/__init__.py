"""Checkpoint reading and writing, for llama_impl and the oracle alike. torch is imported only to unpickle."""

import os
import re
from pathlib import Path

from llama_impl.checkpoint.base import ArrayCheckpoint, Checkpoint
from llama_impl.checkpoint.hugging_face import HuggingFaceCheckpoint, write_hf
from llama_impl.checkpoint.hugging_face_config import build_config, parse_hf_config
from llama_impl.checkpoint.meta import MetaCheckpoint, parse_meta_config
from llama_impl.config import Config
from llama_impl.errors import InputError, prefix_errors_with_path, read_json, translate_read_errors

__all__ = [
    "ArrayCheckpoint",
    "Checkpoint",
    "build_config",
    "open_checkpoint",
    "read_config",
    "resolve_checkpoint_path",
    "write_hf",
]

HUB_ID = re.compile(
    r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(?:@(?P<revision>refs/pr/\d+|\w[\w.-]*))?(?P<path>(?:/\w[^/\\]*)*)/?"
)


def resolve_checkpoint_path(source: str | os.PathLike[str], include_weights: bool = True) -> Path:
    """The local path of a checkpoint. A hub id, OWNER/NAME[@REVISION][/PATH], is downloaded first."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.fspath(source) and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name too long)
        return path
    hub_id = HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub_id and not os.path.isdir(hub_id["owner"]):  # noqa: PTH112
        from llama_impl.checkpoint.hub import download_checkpoint

        repo_id = f"{hub_id['owner']}/{hub_id['name']}"
        return download_checkpoint(repo_id, hub_id["revision"], hub_id["path"].lstrip("/"), include_weights)
    raise InputError(f"{os.fspath(source)!r}: no such file or directory")


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a directory, a GGUF file or a hub id, and validate its tensors' names and shapes against its config."""
    path = resolve_checkpoint_path(source)
    if _is_gguf(path):
        from llama_impl.checkpoint.gguf import GGUFCheckpoint

        return GGUFCheckpoint(path)
    return MetaCheckpoint(path) if _find_config_file(path).name == "params.json" else HuggingFaceCheckpoint(path)


def read_config(source: str | os.PathLike[str], vocab_size: int | None = None) -> Config:
    """The config of a JSON file, a directory, a GGUF file or a hub id. There need be no weights.

    `vocab_size` replaces the -1 that older params.json files store.
    """
    path = resolve_checkpoint_path(source, include_weights=False)
    if _is_gguf(path):
        return open_checkpoint(path).config
    file = _find_config_file(path) if path.is_dir() else path
    raw_config = read_json(file)
    is_meta = file.name == "params.json" or ("n_layers" in raw_config and "hidden_size" not in raw_config)
    if is_meta and vocab_size is None and raw_config.get("vocab_size", -1) == -1 and _has_meta_weights(file.parent):
        return MetaCheckpoint(file.parent).config
    with prefix_errors_with_path(file):
        return parse_meta_config(raw_config, vocab_size) if is_meta else parse_hf_config(raw_config)


def _is_gguf(path: Path) -> bool:
    """By suffix, or by content for the blobs of a download cache."""
    if not path.is_file():
        return False
    with translate_read_errors(path, "a checkpoint"), path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _has_meta_weights(directory: Path) -> bool:
    return any(directory.glob("consolidated.*"))


def _find_config_file(directory: Path) -> Path:
    """config.json or params.json: if there are both, the one that has weights, by default config.json."""
    if not directory.is_dir():
        raise InputError(f"{directory}: this is a file; pass the directory that holds the checkpoint")
    config_file, params_file = directory / "config.json", directory / "params.json"
    if not config_file.exists() and not params_file.exists():
        if gguf_file := min(directory.glob("*.gguf"), default=None):
            raise InputError(f"{directory}: name one of its GGUF files, such as {gguf_file}")
        raise InputError(f"{directory}: not a checkpoint; it has neither config.json nor params.json")
    has_hf_weights = any(directory.glob("model*.safetensors")) or any(directory.glob("pytorch_model*.bin"))
    is_meta = not config_file.exists() or (params_file.exists() and _has_meta_weights(directory) and not has_hf_weights)
    return params_file if is_meta else config_file

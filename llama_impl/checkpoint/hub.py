"""Checkpoints named by their id on the Hugging Face Hub."""

import glob
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError, tqdm

from llama_impl.checkpoint.hugging_face import WEIGHT_FILES, list_weight_files
from llama_impl.checkpoint.hugging_face_config import parse_hf_config
from llama_impl.checkpoint.quantized import read_quantization_config
from llama_impl.errors import InputError, prefix_errors_with_path, read_json

CONFIG_FILES = ("config.json", "params.json")
METADATA_FILES = [
    *(*CONFIG_FILES, "generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
]
MAX_TIMEOUT_SECONDS = 3600


class HubUnavailableError(InputError):
    """The Hub could not be reached, and the cache lacks a requested file."""


class _DelayedProgressBar(tqdm):
    """Appears only on a terminal, and only if a download takes more than a second."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options |= {"delay": 1, "leave": False, "disable": options.get("disable") or None}
        super().__init__(*arguments, **options)


@dataclass(frozen=True)
class HubLocation:
    repo_id: str
    revision: str | None
    subdirectory: str  # empty, or ending in "/"

    def fetch_files(self, patterns: list[str]) -> Path:
        """Download the files of the subdirectory that match `patterns`, and return the snapshot's root."""
        # These variables override the library's arguments, and httpcore2 2.19 overflows on very large values.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
        patterns = [glob.escape(self.subdirectory) + pattern for pattern in patterns]
        logger = logging.getLogger(snapshot_download.__module__)
        logger.addFilter(_hide_no_match_warning)
        try:
            root = snapshot_download(
                self.repo_id, revision=self.revision, allow_patterns=patterns, tqdm_class=_DelayedProgressBar
            )
        except GatedRepoError:
            raise InputError(
                f"{self.repo_id} is gated: request access at https://huggingface.co/{self.repo_id}, "
                "then run `hf auth login` or set HF_TOKEN"
            ) from None
        except RepositoryNotFoundError:
            raise InputError(
                f"{self.repo_id}: no such local path, and no such model on the Hugging Face Hub; "
                "if it is private, run `hf auth login` or set HF_TOKEN"
            ) from None
        except Exception as error:
            cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
            reason = f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
            error_type = HubUnavailableError if isinstance(error, LocalEntryNotFoundError) else InputError
            raise error_type(f"{self.repo_id}: the download from the Hugging Face Hub failed ({reason})") from error
        finally:
            logger.removeFilter(_hide_no_match_warning)
        return Path(root)

    def fetch_metadata(self) -> Path:
        """Download the config and tokenizer files, and return the snapshot's root."""
        try:
            return self.fetch_files(METADATA_FILES)
        except HubUnavailableError:  # a cache that transformers filled has only some of these files
            for name in (self.subdirectory + name for name in CONFIG_FILES):
                if isinstance(path := try_to_load_from_cache(self.repo_id, name, revision=self.revision), str):
                    return Path(path).parents[name.count("/")]
            raise


def _hide_no_match_warning(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No files matched")


def download_checkpoint(repo_id: str, revision: str | None, path: str, include_weights: bool) -> Path:
    """Download a GGUF file, or a directory's metadata and one of its sets of weights."""
    parent, separator, file_name = path.rpartition("/")
    if file_name.lower().endswith(".gguf"):
        pattern = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-?????", glob.escape(file_name))
        file = HubLocation(repo_id, revision, parent + separator).fetch_files([pattern]) / path
        if not file.exists():
            raise InputError(f"{repo_id}: the repository has no file {path}")
        return file
    subdirectory = parent if file_name in CONFIG_FILES else path
    location = HubLocation(repo_id, revision, subdirectory and f"{subdirectory}/")
    root = location.fetch_metadata()
    directory = root / subdirectory
    if not any((directory / name).exists() for name in CONFIG_FILES):
        raise InputError(
            f"{repo_id}: the repository has no {location.subdirectory}config.json or params.json; "
            f"name a subdirectory or a GGUF file, as in {repo_id}/model.gguf"
        )
    if include_weights:
        _fetch_weights(replace(location, revision=root.name), directory)  # the commit, in case the branch moves
    return directory


def _fetch_weights(location: HubLocation, directory: Path) -> None:
    if (directory / "config.json").exists():
        raw_config = read_json(directory / "config.json")
        with prefix_errors_with_path(directory / "config.json"):  # refuse before downloading weights
            parse_hf_config(raw_config)
            read_quantization_config(raw_config)
        for name in WEIGHT_FILES:
            if not (directory / name).exists():
                location.fetch_files([name])
            if (directory / name).exists():
                if missing := [file for file in list_weight_files(directory) if not (directory / file).exists()]:
                    location.fetch_files([glob.escape(file) for file in missing])
                return
    location.fetch_files(["consolidated.safetensors"])
    if not (directory / "consolidated.safetensors").exists():
        location.fetch_files(["consolidated.*.pth"])

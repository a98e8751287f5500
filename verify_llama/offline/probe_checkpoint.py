"""`probe-checkpoint`: writes the packed probes' checkpoint, for the user to convert, quantize or serve."""

import json
from pathlib import Path

from llama_impl.checkpoint import write_hf
from llama_impl.config import require_choice
from llama_impl.errors import InputError
from verify_llama.contract.case import write_tokenizer_files
from verify_llama.contract.limits import Limits
from verify_llama.io import write_atomically
from verify_llama.probes.packed.checkpoint import PackedCheckpoint
from verify_llama.probes.packed.plan import PackedPlan

TOKENS_FILE = "probe_tokens.json"


def require_new_output(path: Path, file_format: str | None) -> str:
    """Return the format, which the suffix of `path` implies if it is not given."""
    file_format = require_choice(
        "--format", file_format or ("gguf" if path.suffix == ".gguf" else "hf"), ("hf", "gguf")
    )
    if path.exists() and (file_format == "gguf" or not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path}: already exists; choose a new name")
    if not path.parent.is_dir():
        raise InputError(f"{path}: its directory does not exist")
    return file_format


def write_probe_checkpoint(checkpoint: PackedCheckpoint, path: Path, file_format: str, dtype: str) -> Path:
    """Return the path of a JSON file with one sequence for each probe, to run and then pass to `compare`."""
    tokens = json.dumps(PackedPlan(checkpoint, checkpoint.seed, Limits()).generate_dump_tokens().tolist())
    with write_atomically(path) as partial:
        if file_format == "hf":
            write_hf(checkpoint, partial, dtype)
            write_tokenizer_files(checkpoint, partial)
            (partial / TOKENS_FILE).write_text(tokens)
            return path / TOKENS_FILE
        from llama_impl.checkpoint.gguf import write_gguf

        write_gguf(checkpoint, partial, dtype)
    with write_atomically(tokens_path := path.with_suffix(f".{TOKENS_FILE}")) as partial:
        partial.write_text(tokens)
    return tokens_path

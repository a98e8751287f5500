"""`reference`: writes the oracle's tensors, for a program in any language to compare itself with."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from llama_impl.checkpoint import open_checkpoint
from llama_impl.errors import InputError
from oracles import Oracle
from verify_llama.checks.checkpoint import load_checkpoint_tokenizer, require_tokens
from verify_llama.diagnosis.activations import list_activation_names
from verify_llama.io import require_writable, write_atomically
from verify_llama.numerics.reference import show_progress
from verify_llama.offline.tensor_files import FORMAT, FORMAT_VERSION, read_tokens, require_output_size
from verify_llama.process import reuse_freed_memory


def write_reference(source: str, out: Path, tokens_file: Path | None, text: str | None, trace: bool) -> np.ndarray:
    """Write the oracle's float64 logits, and return them."""
    if (tokens_file is None) == (text is None):
        raise InputError("pass exactly one of --tokens and --text")
    require_writable(out, tokens_file, source)
    reuse_freed_memory()
    checkpoint = open_checkpoint(source)
    if tokens_file:
        tokens = read_tokens(tokens_file)
    elif tokenizer := load_checkpoint_tokenizer(checkpoint):
        tokens = np.array([tokenizer.encode(text or "")])
        if not tokens.size:
            raise InputError("--text is empty")
    else:
        raise InputError(f"{checkpoint.path}: has no tokenizer, so --text cannot be used; pass --tokens")
    tokens = require_tokens(tokens, checkpoint, tokens_file or "--text")
    require_output_size(checkpoint, tokens, trace * len(list_activation_names(checkpoint.config.num_hidden_layers)))
    checkpoint.require_finite()
    tensors = {"tokens": np.ascontiguousarray(tokens)}

    def record_activation(name: str, value: np.ndarray) -> np.ndarray:
        if trace or name == "logits":
            tensors[name] = np.ascontiguousarray(value)
        return value

    oracle = Oracle(checkpoint)
    oracle.progress = show_progress
    oracle.compute_logits(tokens, hook=record_activation)
    metadata = {"format": FORMAT, "format_version": FORMAT_VERSION, "config": json.dumps(dict(checkpoint.config))}
    with write_atomically(out) as partial:
        save_file(tensors, partial, metadata)
    return tensors["logits"]

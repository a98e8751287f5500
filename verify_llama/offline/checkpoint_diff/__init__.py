"""`diff`: whether two checkpoints, in any formats, are the same model."""

import numpy as np

from llama_impl.checkpoint import Checkpoint, open_checkpoint
from verify_llama.offline.checkpoint_diff.tensors import compare_tensors, get_component
from verify_llama.offline.checkpoint_diff.tokenizer import compare_tokenizers
from verify_llama.report.model import Check, Finding, Report
from verify_llama.version import __version__

# Formats spell these in several ways. They matter only through `Config.layers`.
PER_LAYER_KEYS = ("layer_types", "sliding_window", "rope_local_base_freq", "partial_rotary_factor")


def diff(first: str, second: str, command: str, allow_rounding: bool = False) -> Report:
    checkpoints = open_checkpoint(first), open_checkpoint(second)
    report = Report(f"{first} and {second}", versions={"verify-llama": __version__})
    _compare_configs(report, *checkpoints, command)
    compare_tokenizers(report, *checkpoints, command)
    compare_tensors(report, *checkpoints, command, allow_rounding)
    return report


def _compare_configs(report: Report, first: Checkpoint, second: Checkpoint, command: str) -> None:
    has_same_layers = first.config.layers == second.config.layers
    for key in dict.fromkeys([*first.config, *second.config]):
        if key == "tie_word_embeddings":  # a storage choice: the heads themselves are compared
            continue
        if key == "max_position_embeddings" and "meta" in (first.format, second.format):
            report.skip(key, "Meta's format does not store it")
            continue
        left, right = getattr(first.config, key), getattr(second.config, key)
        is_equal = _is_same_value(left, right) or (key in PER_LAYER_KEYS and has_same_layers)
        report.checks.append(Check(key, "config", "", is_equal, None))
        if not is_equal:
            cause = f"{key} is {left} in the first and {right} in the second"
            report.findings.append(
                Finding(get_component(key), None, cause, None, None, command, key, cause_id="config")
            )


def _is_same_value(left: object, right: object) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_is_same_value(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_is_same_value, left, right))
    if isinstance(left, float) and isinstance(right, float):
        return bool(np.float32(left) == np.float32(right))  # GGUF stores them as float32
    return left == right
